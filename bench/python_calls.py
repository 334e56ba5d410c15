"""What Python adds to a decode step of DeepSeek-V4-Flash: python bench/python_calls.py"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import grpc
import torch

import attnprep
from attnprep import _rpc
from attnprep.v1 import model_pb2, service_pb2, service_pb2_grpc


def microseconds(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter_ns()
    call(*arguments)
    return (time.perf_counter_ns() - start) / 1000


class Step:
    """One token for each sequence, scheduled once and then run again and again."""

    def __init__(self, client: attnprep.Client, sequences: int) -> None:
        self.client = client
        self.cache = client.create_cache(
            "bench",
            preset="deepseek-v4-flash",
            managed=True,
            max_sequences=sequences,
            max_context=256,
            max_step_tokens=sequences,
        )
        self.runner = attnprep.ModelRunner(self.cache)
        for name in self.cache.proto.tensors:
            if name.startswith("layers."):
                self.cache.tensor(name).fill_(1)
        with attnprep.Sequences("bench", client.address) as scheduler:
            ids = [scheduler.create(str(b)).id for b in range(sequences)]
            self.runner.begin(scheduler.append(dict.fromkeys(ids, 1)))

        def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
            return client.share(torch.randn(sequences, *shape, dtype=dtype, device=client.device))

        window = {"q": randn(64, 512), "kv": randn(512)}
        by_type = {
            model_pb2.LAYER_TYPE_WINDOW: window,
            model_pb2.LAYER_TYPE_RATIO128: window | {"kv_score": randn(1024, dtype=torch.float32)},
            model_pb2.LAYER_TYPE_RATIO4: {
                **window,
                "kv_score": randn(2048, dtype=torch.float32),
                "index_kv_score": randn(512, dtype=torch.float32),
                "index_q": randn(64, 128),
                "index_weights": randn(64),
            },
        }
        self.inputs = [by_type[layer.type] for layer in self.runner.layers.model.layers]

    def with_outputs(self) -> list[dict[str, torch.Tensor]]:
        """Each layer's inputs, and tensors of the engine's for its outputs."""
        outputs: dict[str, torch.Tensor] = {}
        given = []
        for layer, inputs in enumerate(self.inputs):
            leased = self.runner.prepare(layer, **inputs)
            outputs = {n: self.client.share(t.clone()) for n, t in leased.items()} | outputs
            given.append(inputs | {name: outputs[name] for name in leased})
        return given


def compare_calls(step: Step, given: list[dict[str, torch.Tensor]], steps: int) -> dict[str, float]:
    """The bare stub sends ready-made requests with no fences, and only gives its leases back."""
    client, runner = step.client, step.runner
    stub = service_pb2_grpc.AttnPrepServiceStub(  # type: ignore[no-untyped-call]
        grpc.insecure_channel(client.address, _rpc.OPTIONS)
    )
    requests = []
    for layer, tensors in enumerate(given):
        encoded = runner.layers.prepare(layer, runner.batch, **tensors).encode(client.regions)
        requests.append(service_pb2.RunRequest.FromString(encoded))
        requests[-1].connection = client.connection.hello.connection
        requests[-1].reply = client.connection.device.reply
    leases: list[int] = []

    def bare(layer: int) -> None:
        requests[layer].ClearField("release")
        if leases:
            requests[layer].release.ids.extend(leases)
        leases[:] = [output.lease for output in stub.Run(requests[layer]).outputs]

    def full(layer: int) -> None:
        runner.prepare(layer, **given[layer])

    measures = (bare, full)
    times: list[list[list[float]]] = [[] for _ in measures]
    for _ in range(steps):
        for measure, samples in zip(measures, times, strict=True):
            samples.append([microseconds(measure, layer) for layer in range(len(given))])
            # It comes after the bare calls, so that waiting for it waits for them.
            full(0)
            client.synchronize()
    client.connection.release(leases)
    bare_us, full_us = (
        statistics.mean(map(statistics.median, zip(*samples, strict=True))) for samples in times
    )
    return {
        "bare_stub_us": bare_us,
        "client_us": full_us,
        "added_us": full_us - bare_us,
    }


def replay_plan(
    step: Step, given: list[dict[str, torch.Tensor]], in_process: bool, steps: int
) -> dict[str, float]:
    layers, batch = step.runner.layers, step.runner.batch
    with attnprep.Plan(step.cache, in_process=in_process) as plan:
        stages = [plan.add(layers.prepare(i, batch, **tensors)) for i, tensors in enumerate(given)]
        plan.build()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for stage in stages:
                stage.run()

        def whole_step() -> None:
            plan.start()
            graph.replay()
            torch.cuda.synchronize()

        step_us = statistics.median(microseconds(whole_step) for _ in range(steps))
        events = []
        plan.start()
        sys.setprofile(lambda frame, event, _: events.append(event))
        graph.replay()
        sys.setprofile(None)
        step.client.synchronize()
        plan.check()
    return {"stages": len(stages), "step_us": step_us, "python_calls": events.count("call")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--out", type=Path, help="a JSON file to write")
    arguments = parser.parse_args()
    with attnprep.LocalService() as service, attnprep.Client(service.address) as client:
        step = Step(client, arguments.sequences)
        given = step.with_outputs()
        rows = {
            "call, own outputs": compare_calls(step, given, arguments.steps),
            "call, leased outputs": compare_calls(step, step.inputs, arguments.steps),
        }
        if client.device.type == "cuda":
            rows["plan"] = replay_plan(step, given, False, arguments.steps)
            rows["plan, in-process"] = replay_plan(step, given, True, arguments.steps)
        device = client.server.device
    print(f"{device.name}, {'with' if device.mps else 'no'} MPS, {arguments.sequences} sequences")
    for name, row in rows.items():
        print(f"{name:22}", "  ".join(f"{key} {value:.1f}" for key, value in row.items()))
    if arguments.out:
        arguments.out.write_text(json.dumps({"device": device.name, "mps": device.mps, **rows}))


if __name__ == "__main__":
    main()
