"""A scheduler's calls, blocking and from asyncio."""

import asyncio
import io
import subprocess
import sys

import pytest
import torch
from helpers import assert_fp8, only_cpu, rms, rotated, v4_cache, v4_inputs

import attnprep
from attnprep import reference


def run_step(runner, step):
    """Returns layer 0's KV input, and the window that the first request's token then sees."""
    window = runner.begin(step).get("window_indices")
    inputs = [v4_inputs(runner.cache.client, layer, sum(step.tokens)) for layer in range(3)]
    for layer in range(len(runner.layers.model.layers)):
        runner.prepare(layer, **inputs[layer])
    if window is not None:
        window = reference.read_rows(runner.layers.pages(0, "window"), window[0, 0])
    runner.end()
    return inputs[0]["kv"], window


@pytest.mark.parametrize("layers", [3, 1], ids=["every_type", "window_only"])
def test_forks_and_imports_go_on_from_their_source(client, layers):
    cache = v4_cache(client, managed=True, max_draft_tokens=4, layer_count=layers)
    runner = attnprep.ModelRunner(cache)
    with attnprep.Sequences("v4", client.address) as sequences:
        parent = sequences.create("parent").id
        stored = []
        for tokens, accepted in ((70, 70), (4, 2)):
            step = sequences.append({parent: tokens})
            stored.append(run_step(runner, step)[0][:accepted])
            sequences.commit(step, [accepted])
        file = io.BytesIO()
        sequences.save(parent, file)
        copies = [
            sequences.fork(parent, "fork").id,
            sequences.load(io.BytesIO(file.getvalue()), "in"),
        ]
        with pytest.raises(attnprep.DataLossError):
            sequences.load(io.BytesIO(file.getvalue()[:-1]), "cut")
        with pytest.raises(attnprep.InvalidArgumentError, match=r"append: .*-1"):
            sequences.append({parent: -1})
        sequences.release(parent)
        assert [(s.key, s.length) for s in sequences.all()] == [(b"fork", 72), (b"in", 72)]
        for copy in copies:
            step = sequences.append({copy: 1})
            kv, window = run_step(runner, step)
            assert sequences.commit(step).lengths == [73]
            assert_fp8(window[:73], rotated(rms(torch.cat([*stored, kv])), range(73)))


@only_cpu
def test_asyncio_commit_waits_for_the_engine(client):
    runner = attnprep.ModelRunner(v4_cache(client, managed=True))

    async def schedule():
        async with attnprep.AsyncSequences("v4", client.address) as sequences:
            sequence = (await sequences.create("a")).id
            step = await sequences.append({sequence: 5})
            with pytest.raises(attnprep.DeadlineExceededError):
                await sequences.commit(step, timeout=0.01)
            committed, _ = await asyncio.gather(
                sequences.commit(step, timeout=60), asyncio.to_thread(run_step, runner, step)
            )
            assert committed.lengths == [5]
            file = io.BytesIO()
            await sequences.save(sequence, file)
            file.seek(0)
            await sequences.load(file, "b")
            assert (await sequences.get("b")).length == 5
            await sequences.append({sequence: 1})
            assert await sequences.recover() == 1
            with pytest.raises(attnprep.NotFoundError):
                await sequences.get("c")

    asyncio.run(schedule())


@only_cpu
def test_a_scheduler_needs_no_torch(client):
    v4_cache(client, managed=True)
    script = """
import sys, attnprep
sequences = attnprep.Sequences("v4", sys.argv[1])
assert sequences.append({sequences.create("a").id: 3}).tokens == [3]
assert not {"torch", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, client.address], check=True)


@only_cpu
def test_layer_calls_name_what_is_wrong(client):
    runner = attnprep.ModelRunner(v4_cache(client, managed=True))
    inputs = v4_inputs(client, 0, 2)
    with pytest.raises(attnprep.FailedPreconditionError, match="begin"):
        runner.prepare(0, **inputs)
    with attnprep.Sequences("v4", client.address) as sequences:
        runner.begin(sequences.append({sequences.create("a").id: 2}))
    with pytest.raises(attnprep.InvalidArgumentError, match="layer 1: 'kv_score' is missing"):
        runner.prepare(1, **inputs)
    with pytest.raises(attnprep.InvalidArgumentError, match="layer 0: 'qout' is none of"):
        runner.prepare(0, **inputs, qout=inputs["q"])
    with pytest.raises(attnprep.OutOfRangeError, match="no layer 3"):
        runner.prepare(3, **inputs)
    with pytest.raises(attnprep.InvalidArgumentError, match=r"must have \[4, 1024\]"):
        runner.layers.set_weights(1, ape=torch.zeros(1024))
