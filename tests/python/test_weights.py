"""Rows go on only under the weights that made them."""

import io

import pytest
from stored import GLM, SMALL, exported, feed, managed, set_weights

import attnprep


def refused() -> pytest.RaisesExc[attnprep.FailedPreconditionError]:
    return pytest.raises(attnprep.FailedPreconditionError, match="other weights")


def test_other_weights_are_refused_until_asked_for(client: attnprep.Client) -> None:
    runner, sequences = managed(client, norm=3)
    chat = sequences.create("chat").id
    feed(set_weights(runner), sequences, chat, 10)
    set_weights(runner)
    with refused():
        set_weights(runner, norm=2)
    assert runner.cache.tensor("layers.0.kv_norm").eq(1).all()
    feed(runner, sequences, chat, 1)

    sequences.declare_weights("", keep_sequences=True)
    feed(set_weights(runner, norm=2), sequences, chat, 1)
    with refused():
        set_weights(runner)
    sequences.release(chat)
    feed(set_weights(runner), sequences, sequences.create("next").id, 1)


def test_a_new_engine_that_writes_through_its_mapping_gets_no_step(client: attnprep.Client) -> None:
    runner, sequences = managed(client)
    feed(runner, sequences, chat := sequences.create("chat").id, 10)
    weight = client.open_cache("kv").tensor("layers.1.index_norm_bias")
    weight[5] = 1
    client.synchronize()
    with pytest.raises(attnprep.FailedPreconditionError, match=r"layers\.1\.index_norm_bias"):
        sequences.append({chat: 1})
    weight[5] = 0
    client.synchronize()
    feed(runner, sequences, chat, 1)


@pytest.mark.parametrize(("norm", "name"), [(2, "base"), (1, "tuned")], ids=["values", "id"])
def test_an_export_knows_its_weights(client: attnprep.Client, norm: float, name: str) -> None:
    runner, sequences = managed(client, "from")
    sequences.declare_weights("base")
    feed(runner, sequences, sequences.create("chat").id, 10)
    data = exported(sequences, "chat")
    _, other = managed(client, "to", norm=norm)
    other.declare_weights(name)
    with refused():
        other.load(io.BytesIO(data))
    assert other.all() == []
    other.load(io.BytesIO(data), accept_other_weights=True)
    assert other.get("chat").length == 10

    # An import may come before the engine.
    late = attnprep.ModelRunner(client.create_cache("late", config=GLM, managed=True, **SMALL))
    early = attnprep.Sequences("late", client.address)
    early.load(io.BytesIO(data))
    with refused():
        early.declare_weights(name)
        set_weights(late, norm)
    feed(set_weights(late), early, early.get("chat").id, 1)


def test_token_ids_follow_their_tokens(client: attnprep.Client) -> None:
    runner, sequences = managed(client)
    feed(runner, sequences, chat := sequences.create("chat").id, 5)
    for start, count in ((1, 2), (0, 6)):
        with pytest.raises(attnprep.OutOfRangeError, match="has 5 tokens"):
            sequences.record_tokens(chat, start, range(count))
    sequences.append({chat: 2})
    sequences.record_tokens(chat, 0, range(10, 17))
    sequences.recover()
    feed(runner, sequences, chat, 2)
    sequences.fork(chat, "fork", 3)
    sequences.load(io.BytesIO(exported(sequences, "chat")), "copy")
    sequences.truncate(chat, 1)
    ids = [sequences.token_ids(key) for key in ("chat", "fork", "copy")]
    assert ids == [[10], [10, 11, 12], [10, 11, 12, 13, 14]]
