import pytest
from stored import exported, feed, managed

import attnprep


def test_a_cancelled_step_frees_its_pages_and_its_message_begins_nothing(client):
    runner, sequences = managed(client)
    chat = sequences.create("chat").id
    feed(runner, sequences, chat, 100)
    before, pools = exported(sequences, "chat"), sequences.status().pools
    first, second = sequences.append({chat: 200}), sequences.append({chat: 200})
    with pytest.raises(attnprep.FailedPreconditionError, match="only the last step, 3"):
        sequences.cancel(first)
    for step in (second, first, first):
        sequences.cancel(step)
    assert sequences.status().pools == pools and exported(sequences, "chat") == before

    other = sequences.append({chat: 5})
    assert (other.step, list(other.starts)) == (first.step, [100])
    sequences.cancel(first)  # A late repeat leaves its successor alone.
    runner.begin(first)
    runner.end()
    with pytest.raises(attnprep.DeadlineExceededError, match="refused"):
        sequences.commit(other, timeout=0.2)
    sequences.cancel(other)
    feed(runner, sequences, chat, 5)
    assert sequences.get("chat").length == 105


def test_a_step_that_has_begun_is_not_cancelled(client):
    runner, sequences = managed(client)
    step = sequences.append({sequences.create("chat").id: 3})
    runner.begin(step)
    client.synchronize()
    with pytest.raises(attnprep.FailedPreconditionError, match="has begun step 1"):
        sequences.cancel(step)
    runner.end()
    assert list(sequences.commit(step, [0]).lengths) == [0]


def test_a_step_says_which_sequences_decode(client):
    runner, sequences = managed(client, max_draft_tokens=4)
    single, drafting, new = (sequences.create(key).id for key in "abc")
    feed(runner, sequences, drafting, 10)
    tokens = {single: 1, drafting: 4, new: 4}
    for given, decoding in ((None, 5), (0, 0), (3, 9)):
        step = sequences.append(tokens, decode_sequences=given)
        assert runner.layers.batch_of(step).decode_tokens == decoding
        sequences.cancel(step)
    with pytest.raises(attnprep.InvalidArgumentError, match="decode_sequences is 4"):
        sequences.append(tokens, decode_sequences=4)
