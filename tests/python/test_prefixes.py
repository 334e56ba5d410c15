"""The directory of an engine's prefixes, and the identity of its weights."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch

import attnprep
from attnprep.prefixes import Record

LAYOUT = {"views": [{"name": "kv", "format": "bf16", "page_rows": 1, "pages": 8}]}
IDENTITY = {"weights": "a", "rank": "0"}


@pytest.fixture
def join(client):
    client.create_cache("kv", layout=LAYOUT)

    def join(engine, **options):
        options = {"blocks": 8, "identity": IDENTITY} | options
        return attnprep.Directory("kv", engine=engine, address=client.address, **options)

    return join


def test_the_next_engine_finds_what_was_published_and_not_withdrawn(join):
    with join("first") as directory:
        directory.set_last_use(7, 1 << 63)
        directory.publish(7, 3, b"\0" * 48, 256)
        directory.publish(0, 0, b"a long hash", 64)
        directory.publish(0, 1, b"short", 128)
        directory.publish(2, 0, b"gone", 64)
        directory.withdraw(2)
    with join("second") as directory:
        assert directory.records() == [
            Record(0, 1, b"short", 128, 0),
            Record(7, 3, b"\0" * 48, 256, 1 << 63),
        ]


@pytest.mark.parametrize(
    "other",
    [{"blocks": 7}, {"identity": {"weights": "b", "rank": "0"}}, {"identity": {"rank": "0"}}],
)
def test_is_empty_under_any_other_identity(join, other):
    with join("first") as directory:
        directory.publish(1, 0, b"x", 64)
    with join("second", blocks=0, identity={}) as directory:
        assert (dict(directory.info.identity), directory.info.published) == (IDENTITY, 1)
    with join("third", **other) as directory:
        assert directory.records() == []


def test_nobody_else_joins_until_the_last_process_of_an_engine_has_ended(client, join):
    holding = "import attnprep, sys; d = attnprep.Directory('kv', engine='old', name='worker', "
    holding += "address=sys.argv[1]); print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", holding, client.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        with join("old") as directory:
            directory.publish(1, 0, b"x", 64)
        with pytest.raises(attnprep.FailedPreconditionError, match='through "worker"'):
            join("new", identity={"weights": "b"})
        worker.kill()
    deadline = time.monotonic() + 60
    while client.list_directories()[0].holders:
        assert time.monotonic() < deadline
    with join("new") as directory:
        assert len(directory.records()) == 1


def test_ends_with_its_cache_even_while_that_is_open(client, join):
    with join("first") as old:
        kept = client.open_cache("kv")
        client.delete_cache(kept.name)
        assert client.list_directories() == []
        client.create_cache("kv", layout=LAYOUT)
        with join("second") as new:
            old.publish(1, 0, b"x", 64)
            assert new.records() == []


def test_status_shows_it_and_it_can_be_cleared(client, join):
    with join("first") as directory:
        directory.publish(1, 0, b"x", 64)
        directory.count(adopted=5, reused=2)
        status = [os.environ["ATTNPREP_BINARY"], "status", f"--address={client.address}"]
        assert ["kv", "8", "1", "5", "2", "1"] in [
            line.split() for line in subprocess.check_output(status, text=True).splitlines()
        ]
        (listed,) = json.loads(subprocess.check_output([*status, "--json"]))["directories"]
        assert listed["identity"] == IDENTITY
        client.clear_directory("kv")
        assert directory.records() == []


def test_refuses_bad_requests(client, join):
    for options, words in [
        ({"engine": ""}, "engine has 0 bytes"),
        ({"engine": "e", "blocks": 1 << 25}, "blocks is"),
        ({"engine": "e", "identity": {}}, "both blocks and identity"),
        ({"engine": "e", "identity": {"a": "x" * 5000}}, "identity has 5001"),
    ]:
        with pytest.raises(attnprep.InvalidArgumentError, match=words):
            join(**options)
    with pytest.raises(attnprep.NotFoundError):
        attnprep.Directory("other", engine="e", address=client.address)
    with join("e") as directory:
        for block in (-1, 8):
            with pytest.raises(attnprep.OutOfRangeError):
                directory.withdraw(block)
        with pytest.raises(attnprep.InvalidArgumentError):
            directory.publish(0, 0, b"x" * 49, 1)


def test_a_fingerprint_shows_any_change_and_is_the_same_on_every_device(device):
    torch.manual_seed(0)
    a, b = torch.randn(300, 301).bfloat16(), torch.randn(3)
    want = attnprep.fingerprint([("a", a), ("b", b), ("c", b[:0])])

    def of(a=a, b=b, name="b"):
        return attnprep.fingerprint([("c", b[:0]), (name, b.to(device)), ("a", a.to(device))])

    assert of() == of(a.T.contiguous().T) == want
    signs, last = a.clone(), a.clone()
    signs[0, [3, 7]] *= -1
    last[-1, -1] += 1
    others = [of(signs), of(last), of(a.flip(0)), of(a.view(301, 300)), of(b=-b), of(name="B")]
    assert len({want, *others}) == 1 + len(others)
