"""What a scheduler needs when pages run out, and when a rank, an engine or the service goes."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import V4, only_cpu
from stored import GLM, contents, exported, feed, managed

import attnprep


def used(sequences):
    return [pool.used_pages for pool in sequences.status().pools]


def parent_and_fork(client, config=V4):
    runner, sequences = managed(client, config=config)
    parent = sequences.create("parent").id
    feed(runner, sequences, parent, 512)
    alone, fork = used(sequences), sequences.fork(parent, "fork").id
    feed(runner, sequences, fork, 50)
    return runner, sequences, parent, fork, alone


@pytest.mark.parametrize("config", [GLM, V4], ids=["glm", "v4"])
@pytest.mark.parametrize("pinned", [False, True], ids=["file", "host_memory"])
def test_offload_moves_only_own_pages_and_returns_sharing(client, config, pinned):
    runner, sequences, _, fork, alone = parent_and_fork(client, config)
    before, both = exported(sequences, "fork"), used(sequences)
    with (
        attnprep.HostMemory(len(before) * 3 // 4, client.address) if pinned else io.BytesIO() as to
    ):
        sequences.offload(fork, to)
        assert used(sequences) == alone and sequences.get("fork").offloaded
        for refused in (lambda: sequences.append({fork: 1}), lambda: exported(sequences, "fork")):
            with pytest.raises(attnprep.FailedPreconditionError, match="offloaded"):
                refused()
        for _ in range(2):
            assert sequences.load(to if pinned else io.BytesIO(to.getvalue())) == fork
        assert used(sequences) == both and exported(sequences, "fork") == before
        feed(runner, sequences, fork, 1)
        sequences.offload(fork, io.BytesIO())
        with pytest.raises(attnprep.FailedPreconditionError, match="as it was then"):
            sequences.load(to if pinned else io.BytesIO(to.getvalue()))


def test_an_offloaded_sequence_outlasts_its_parent_a_bad_load_and_a_restart(device, tmp_path):
    flags = {"device": device, "workspace_mib": 64, "snapshot_dir": tmp_path}
    with attnprep.LocalService(**flags) as service, attnprep.Client(service.address) as client:
        _, sequences, parent, fork, _ = parent_and_fork(client)
        before = exported(sequences, "fork")
        sequences.offload(fork, file := io.BytesIO())
        sequences.release(parent)
        with pytest.raises(attnprep.DataLossError):
            sequences.load(io.BytesIO(file.getvalue()[:-16]))
    with attnprep.LocalService(**flags) as service:
        sequences = attnprep.Sequences("kv", service.address)
        sequences.load(io.BytesIO(file.getvalue()))
        assert contents(sequences) == {b"fork": before}


def test_missing_pages_are_a_field_of_the_error(client):
    runner, sequences = managed(client, budget_bytes=4 << 20, max_sequences=16)
    for chat in range(sequences.status().pools[0].pages // 8):
        feed(runner, sequences, sequences.create(str(chat)).id, 512)
    missing = {"context": 8 - sequences.status().pools[0].pages % 8}
    with pytest.raises(attnprep.ResourceExhaustedError) as by_append:
        sequences.append({sequences.create("late").id: 512})
    with pytest.raises(attnprep.ResourceExhaustedError) as by_load:
        sequences.load(io.BytesIO(exported(sequences, "0")), "copy")
    assert by_append.value.missing_pages == by_load.value.missing_pages == missing


def test_a_load_can_name_a_transfer(client):
    runner, sequences = managed(client)
    feed(runner, sequences, sequences.create("chat").id, 10)
    with pytest.raises(attnprep.DeadlineExceededError):
        sequences.wait_layer("move", 1, timeout=0.01)
    sequences.load(io.BytesIO(exported(sequences, "chat")), "copy", transfer="move")
    sequences.wait_layer("move", 1)


def test_a_commit_does_not_wait_for_a_dead_engine(client):
    _, sequences = managed(client)
    step = sequences.append({sequences.create("chat").id: 3})
    with attnprep.Client(client.address) as engine:
        runner = attnprep.ModelRunner(engine.open_cache("kv"))
        runner.begin(step)
        engine.synchronize()
        with pytest.raises(attnprep.DeadlineExceededError, match="try again"):
            sequences.commit(step, timeout=0.3)
    with pytest.raises(attnprep.DeadlineExceededError, match="engine is gone"):
        sequences.commit(step, timeout=60)
    assert sequences.recover() == 1


@pytest.mark.parametrize(("config", "far_apart"), [(GLM, 100), (V4, 0)], ids=["glm", "v4"])
def test_ranks_recover_to_a_length_that_all_hold(client, config, far_apart):
    ranks = [managed(client, f"rank{rank}", config) for rank in range(2)]
    for ahead, (runner, sequences) in enumerate(ranks):
        for key, commits in (("near", 1 + ahead), ("far", 1 + 2 * ahead), ("level", 2)):
            chat = sequences.create(key).id
            for _ in range(commits):
                feed(runner, sequences, chat, 100)
        sequences.append({chat: 5})
    sequences.create("one rank only")
    expected = {b"near": 100, b"far": far_apart, b"level": 200}
    assert attnprep.recover_ranks([sequences for _, sequences in ranks]) == expected
    for _, sequences in ranks:
        assert {s.key: s.scheduled_length for s in sequences.all()} == expected


@only_cpu
def test_sequences_go_on_after_a_restart_of_the_service(device, tmp_path):
    address = f"unix:{tmp_path}/socket"
    command = [attnprep.local.find_binary(), "serve", f"--address={address}", "--device=cpu"]
    command += [f"--snapshot_dir={tmp_path}/kept", "--metrics_address=127.0.0.1:0"]
    command += ["--workspace_mib=64", "--until_stdin_closes", "--drain_timeout=0"]
    sequences = attnprep.Sequences("kv", address)
    for length in (0, 10):
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as service:
            service.stdout.readline()
            with attnprep.Client(address) as client:
                runner, _ = managed(client, open_existing=True)
                chat = sequences.get("chat") if length else sequences.create("chat")
                feed(runner, sequences, chat.id, 10)
                assert sequences.get("chat").length == length + 10
            service.terminate()


def test_the_example_scheduler(device):
    example = Path(__file__).parents[2] / "client/python/examples/scheduler.py"
    assert len(example.read_text().splitlines()) < 200
    output = subprocess.check_output([sys.executable, example, "--device", device], text=True)
    counts = dict(line.split(": ") for line in output.splitlines()[:-1])
    assert (counts["dropped"], counts["engines lost"]) == ("0", "2")
    assert int(counts["preemptions"]) > 0 and int(counts["tokens found"]) >= 6 * 256
    assert output.endswith("12 of 12 chats have the rows of a cold prefill\n")
