"""A managed cache's prefixes, as a scheduler and a router see them."""

import hashlib
import struct

import pytest
import torch
from helpers import V4, metric
from stored import GLM, exported, feed, managed, set_weights

import attnprep

PROMPT = list(range(300))


def serve(runner, sequences, prompt=PROMPT, **options):
    chat = sequences.create("chat", prompt, **options)
    feed(runner, sequences, chat.id, len(prompt) - chat.length)
    return chat


def rows(sequences, sequence):
    fork = sequences.fork(sequence, "rows").id
    data = exported(sequences, "rows")
    sequences.release(fork)
    return data


@pytest.mark.parametrize("config", [GLM, V4], ids=["glm", "v4"])
def test_the_next_turn_has_the_rows_of_the_last(client, service, config):
    hits = 'attnprep_prefix_lookups_total{outcome="hit"}'
    runner, sequences = managed(client, config=config)
    chat, before = serve(runner, sequences), metric(service, hits)
    first = rows(sequences, chat.id)
    sequences.release(chat.id)
    pools = sequences.status().pools
    assert not any(pool.used_pages for pool in pools) and pools[0].cached_pages > 0
    again = sequences.create("again", [*PROMPT, 7])
    assert again.length == 300 and rows(sequences, again.id) == first
    assert sequences.create("again", [*PROMPT, 7]) == again
    assert sequences.token_ids("again") == PROMPT
    assert sequences.create("salted", [*PROMPT, 7], salt="tenant").length == 0
    assert metric(service, hits) == before + 1
    with pytest.raises(attnprep.AlreadyExistsError):
        sequences.create("again", [*PROMPT, 8])
    with pytest.raises(attnprep.OutOfRangeError, match="1025 tokens"):
        sequences.create("long", range(1025))


@pytest.mark.parametrize("change", ["set", "mapping", "id", "keep"])
def test_prefixes_go_with_the_weights_that_made_them(client, change):
    runner, sequences = managed(client)
    sequences.declare_weights("old")
    chat = serve(runner, sequences).id
    if change == "keep":
        sequences.declare_weights("new", keep_sequences=True)
        feed(runner, sequences, chat, 1)
    sequences.release(chat)
    if change == "set":
        set_weights(runner, norm=2)
    elif change == "mapping":
        client.open_cache("kv").tensor("layers.0.kv_norm").fill_(2)
        client.synchronize()
    elif change == "id":
        sequences.declare_weights("new")
    assert serve(runner, sequences).length == 0


def test_a_router_follows_the_blocks_and_computes_their_hashes(client):
    runner, sequences = managed(client)
    changes = attnprep.watch_directory("kv", client.address)
    assert not next(changes).stored
    sequences.release(serve(runner, sequences, salt="tenant").id)
    hashes, digest = {}, hashlib.sha256(b"tenant").digest()
    for end in range(64, 300, 64):
        digest = hashlib.sha256(digest + struct.pack("<64I", *PROMPT[end - 64 : end])).digest()
        hashes[digest] = end
    assert {block.hash: block.tokens for block in next(changes).stored} == hashes
    assert [(info.cache, info.published) for info in client.list_directories()] == [("kv", 4)]
    client.clear_directory("kv")
    assert {block.hash for block in next(changes).removed} == set(hashes)
    assert sequences.create("chat", PROMPT, salt="tenant").length == 0
    client.delete_cache("kv")
    with pytest.raises(attnprep.NotFoundError):
        next(changes)


def test_a_router_follows_an_engines_own_directory_too(client):
    client.create_cache("own", config=GLM, max_context=128, max_sequences=1, max_step_tokens=8)
    with attnprep.Directory(
        "own", engine="run", blocks=8, identity={"a": "b"}, address=client.address
    ) as directory:
        directory.publish(3, 1, b"first", 64)
        changes = attnprep.watch_directory("own", client.address)
        assert [(b.block, b.group, b.hash) for b in next(changes).stored] == [(3, 1, b"first")]
        directory.withdraw(3)
        assert [block.hash for block in next(changes).removed] == [b"first"]
        changes.close()


def test_a_commit_records_the_accepted_tokens(client):
    runner, sequences = managed(client, max_draft_tokens=4)
    chat = serve(runner, sequences, [1, 2]).id
    step = sequences.append({chat: 4})
    runner.begin(step)
    runner.end(accepted=runner.share(torch.tensor([2], dtype=torch.int32, device=client.device)))
    with pytest.raises(attnprep.InvalidArgumentError, match="kept only 2"):
        sequences.commit(step, [3])
    with pytest.raises(attnprep.InvalidArgumentError, match="2 tokens are accepted"):
        sequences.commit(step, token_ids=[3, 4, 5])
    sequences.commit(step, token_ids=[3, 4])
    assert sequences.token_ids("chat") == [1, 2, 3, 4]
