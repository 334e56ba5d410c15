"""Plans and in-process running give the bytes that calls do, in graphs and compiled code too."""

import gc
import io

import pytest
import torch
from helpers import (
    assert_bf16,
    ints,
    normalize,
    only_cpu,
    only_cuda,
    randn,
    rms,
    v4_cache,
    v4_inputs,
    window_cache,
)

import attnprep
from attnprep import _library

PADDED = {"pad_tokens": 3, "pad_sequences": 3}


def replayable(client, body):
    """On the CPU device there are no graphs."""
    if client.device.type == "cpu":
        return body
    gc.collect()  # Ending an earlier test's plan or mapping would wait for the device.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        body()
    return graph.replay


class Engine:
    """Decodes three layers from fixed input buffers."""

    def __init__(self, client, name, inputs, top_k):
        self.client, self.inputs, self.top_k = client, inputs, top_k
        self.cache = v4_cache(client, name, managed=True)
        self.layers = attnprep.Layers(self.cache)
        self.sequences = attnprep.Sequences(name, client.address)
        self.ids = [self.sequences.create(key).id for key in "ab"]

    def walk(self, step, run):
        batch = self.layers.batch_of(step)
        if self.client.device.type == "cpu":
            batch.step = 0  # What stands in for a graph there runs the first step's batch again.
        outputs = [run(self.layers.begin(batch))]
        batch = batch.including(outputs[0])
        for layer, inputs in enumerate(self.inputs):
            outputs.append(run(self.layers.prepare(layer, batch, **inputs)))
            outputs.append(run(self.layers.decode(layer, batch, top_k=self.top_k)))
        run(self.layers.end())
        return outputs

    def make_plan(self, step, in_process, timeout=0):
        plan, stages = attnprep.Plan(self.cache, timeout=timeout), []

        def add(ops):
            stages.append(plan.add(ops, in_process=in_process(len(stages))))
            return stages[-1].outputs

        outputs = self.walk(step, add)
        plan.build()
        return plan, outputs, replayable(self.client, lambda: [stage.run() for stage in stages])

    def pages(self):
        return [self.cache.pages(view.name) for view in self.cache.info.layout.views]


def assert_same_bytes(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert a.view(torch.uint8).equal(b.view(torch.uint8))


@pytest.mark.parametrize("way", ["plan", "mixed_plan", "local_plan", "in_process"])
def test_gives_the_bytes_of_calls(client, way):
    inputs = [v4_inputs(client, layer, 3) for layer in range(3)]
    top_k = ints(client, [[0, -1]] * 3)
    called, other = Engine(client, "called", inputs, top_k), Engine(client, "other", inputs, top_k)
    replay = plan = None
    for number in range(10):
        for tensor in (tensor for layer in inputs for tensor in layer.values()):
            tensor.normal_()
        live = 1 if number % 3 == 2 else 2
        steps = [
            e.sequences.append(dict.fromkeys(e.ids[:live], 1), **PADDED) for e in (called, other)
        ]
        expected = called.walk(steps[0], client.run)
        if replay is None and way == "in_process":
            executor, outputs = attnprep.InProcess(other.cache), []

            def body(step=steps[1], run=executor.run, outputs=outputs):
                outputs[:] = other.walk(step, run)

            replay = replayable(client, body)
        elif replay is None:
            rule = {"plan": lambda i: False, "mixed_plan": lambda i: i % 3 == 0}.get(
                way, lambda i: True
            )
            plan, outputs, replay = other.make_plan(steps[1], rule)
        if plan is not None:
            plan.start()
        replay()
        client.synchronize()
        if plan is not None:
            plan.check()
        for engine, step in zip((called, other), steps, strict=True):
            engine.sequences.commit(step)
        for got, wanted in zip(outputs, expected, strict=True):
            assert got.keys() == wanted.keys()
            assert_same_bytes([got[name] for name in wanted], wanted.values())
    assert called.layers.pages(1, "compressed").any()
    assert_same_bytes(other.pages(), called.pages())
    if plan is not None:
        plan.close()


@only_cpu
def test_a_failed_step_cannot_be_committed_and_leaves_no_trace(client):
    inputs = [v4_inputs(client, layer, 3) for layer in range(3)]
    top_k = ints(client, [[0, -1]] * 3)
    called, other = Engine(client, "called", inputs, top_k), Engine(client, "other", inputs, top_k)
    step = other.sequences.append(dict.fromkeys(other.ids, 1), **PADDED)
    plan, _, replay = other.make_plan(step, lambda i: i != 4, timeout=2)
    replay()  # It was not started, so the service's stage never answers.
    client.synchronize()
    with pytest.raises(attnprep.AbortedError, match="plan has failed"):
        plan.check()
    with pytest.raises(attnprep.AbortedError):
        other.sequences.commit(step)
    assert [sequence.length for sequence in other.sequences.all()] == [0, 0]

    plan.reset()
    for _ in range(4):
        for tensor in (tensor for layer in inputs for tensor in layer.values()):
            tensor.normal_()
        steps = [e.sequences.append(dict.fromkeys(e.ids, 1), **PADDED) for e in (called, other)]
        called.walk(steps[0], client.run)
        plan.start()
        replay()
        client.synchronize()
        plan.check()
        for engine, step in zip((called, other), steps, strict=True):
            engine.sequences.commit(step)
    saved = [io.BytesIO(), io.BytesIO()]
    for engine, file in zip((called, other), saved, strict=True):
        engine.sequences.save(engine.ids[0], file)
    assert saved[0].getvalue() == saved[1].getvalue()
    plan.close()


def test_a_step_that_was_not_started_fails_until_reset(client):
    q = randn(client, 2, 2, 512)
    with attnprep.Plan(window_cache(client), timeout=1) as plan:
        stage = plan.add(normalize(q))
        plan.build()
        stage.run()
        client.synchronize()
        with pytest.raises(attnprep.AbortedError, match="plan has failed"):
            plan.check()
        plan.reset()
        plan.start()
        stage.signal()
        result = stage.wait()["q_out"]
        client.synchronize()
        plan.check()
        assert_bf16(result, rms(q))


def test_a_plan_refuses_host_tensors_that_it_would_not_see_change(client):
    with pytest.raises(attnprep.InvalidArgumentError, match=r"q: .*client\.empty"):
        attnprep.Plan(window_cache(client)).add(normalize(torch.zeros(1, 2, 512).bfloat16()))


@only_cuda
def test_a_plan_takes_buffers_from_a_memory_pool(client):
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        q = torch.empty(2, 2, 512, dtype=torch.bfloat16, device="cuda")
    x = torch.randn_like(q)
    with attnprep.Plan(window_cache(client)) as plan:
        stage = plan.add(normalize(q))
        plan.build()
        replay = replayable(client, lambda: (torch.neg(x, out=q), stage.run()))
        for _ in range(3):
            x.normal_()
            plan.start()
            replay()
            assert_bf16(stage.outputs["q_out"], rms(-x))
            plan.check()


def test_torch_compile_passes_through_in_process_layers(client):
    runner = attnprep.ModelRunner(v4_cache(client, managed=True, layer_count=1), in_process=True)

    # Inductor would need a C++ compiler on the CPU; this backend transforms the graph as it does.
    @torch.compile(
        fullgraph=True, backend="inductor" if client.device.type == "cuda" else "aot_eager"
    )
    def layer(x):
        q = x[:, :2] * 2
        return -runner.prepare(0, q=q, kv=x[:, 2], q_out=torch.empty_like(q))["q_out"]

    with attnprep.Sequences("v4", client.address) as sequences:
        for tokens in (2, 3):
            ids = [sequences.create(f"{tokens}.{b}").id for b in range(tokens)]
            x = torch.randn(tokens, 3, 512, device=client.device).bfloat16()
            step = sequences.append(dict.fromkeys(ids, 1))
            slots = runner.begin(step)["window_indices"][:, 0, 0]
            assert_bf16(layer(x), -rms(x[:, :2]))
            stored = attnprep.reference.read_rows(runner.layers.pages(0, "window"), slots)
            assert_bf16(stored[:, 448:], rms(x[:, 2])[:, 448:])
            runner.end()
            sequences.commit(step)
            sequences.release(*ids)


@only_cpu
def test_a_missing_library_is_named(client, monkeypatch):
    monkeypatch.setenv("ATTNPREP_LIBRARY", "/nowhere/libattnprep.so")
    _library.load.cache_clear()
    with pytest.raises(attnprep.FailedPreconditionError, match=r"bundle's lib/libattnprep\.so"):
        attnprep.InProcess(window_cache(client))
