"""One model's two servers, with and without attnprep, and what is measured on them."""

import contextlib
import functools
import itertools
import json
import statistics
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attnprep
from bench.engine import kernel_times, models
from bench.engine.server import Server, cached_tokens, text, through

FAMILIES = ("v4", "v32", "glm")  # Those that take the options below, at any depth.
REQUESTS, PROFILED_REQUESTS = (1, 32, 256), 32
SHARED_TOKENS, OWN_TOKENS, NEW_TOKENS, LONG_TOKENS = 4096, 16, 128, 32000
LONG_PROMPTS = 5
OPTIONS = (
    "--load-format=dummy",
    "--kv-cache-dtype=fp8_ds_mla",
    "--max-model-len=32768",
    "--max-num-seqs=256",
    "--max-num-batched-tokens=4096",
    "--gpu-memory-utilization=0.1",
    kernel_times.EXTENSION,
    "--cudagraph-capture-sizes",
    *map(str, REQUESTS),
)
# Of a server, in GiB: the cache at full depth, the most that a layer weighs, and all the rest.
_CACHE, _LAYER, _REST = 12, 0.4, 5
_seeds = itertools.count(1)


def depth_that_fits(names: list[str], card_bytes: int) -> float:
    """Returns the share of their layers with which all these models' servers fit on the card."""
    full = sum(_CACHE + _LAYER * int(models.real(name)["num_hidden_layers"]) for name in names)
    return min((0.92 * card_bytes / 2**30 / 2 - _REST * len(names)) / full, 1)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def decode_seconds(server: Server, requests: int, tokens: int = NEW_TOKENS) -> float:
    prompts = [text(SHARED_TOKENS, 0) + text(OWN_TOKENS, next(_seeds)) for _ in range(requests)]
    return seconds(lambda: server.complete(prompts, tokens))


def first_token(server: Server, seed: int, hit: bool) -> float:
    prompt, replies = text(LONG_TOKENS, -seed), []
    taken = seconds(lambda: replies.append(server.complete(prompt, 1)))
    if (cached_tokens(replies[0]) > LONG_TOKENS - 512) != hit:
        raise RuntimeError(f"{cached_tokens(replies[0])} tokens were cached")
    return taken


def first_tokens(server: Server, hit: bool) -> float:
    """The median, in milliseconds, so the first request's compilation does not count."""
    return 1e3 * statistics.median(first_token(server, 1 + n, hit) for n in range(LONG_PROMPTS))


def warm_up(server: Server, start_seconds: float) -> None:
    """The first requests of each size compile kernels."""
    server.ready(start_seconds)
    for requests in REQUESTS:
        decode_seconds(server, requests, NEW_TOKENS // 4)


class Family:
    """Its results are printed, and written to NAME.json in the folder, as they come."""

    def __init__(
        self, name: str, depth: float, folder: Path, extra: list[str], stack: contextlib.ExitStack
    ) -> None:
        self.name, self._stack, self._file = name, stack, folder / f"{name}.json"
        config = models.real(name)
        layers = round(depth * config["num_hidden_layers"])
        self._results: dict[str, Any] = {}
        self.record("layers", layers, f"{layers} of {config['num_hidden_layers']} layers")
        config = config | {"num_hidden_layers": layers}
        if "compress_ratios" in config:
            config["compress_ratios"] = [*config["compress_ratios"][:layers], 0]
        self._model = models.write(folder / name, config, seed=None)
        self._options = [
            *OPTIONS,
            f"--kv-cache-memory-bytes={round(depth * _CACHE * 1024)}M",
            *extra,
        ]
        self._times = self._model / "times"
        self._times.write_bytes(bytes(16))
        self._service = stack.enter_context(attnprep.LocalService(workspace_mib=16))
        self.other, self.ours = self._serve("stock"), self._serve_ours()

    def record(self, key: str, value: object, line: str) -> None:
        self._results[key] = value
        self._file.write_text(json.dumps(self._results, indent=1) + "\n")
        print(f"{self.name}, {line}", flush=True)

    def _serve(self, label: str, *options: str) -> Server:
        log, env = self._model / f"{label}.log", {"DIRECTORY_TIMES": str(self._times)}
        server = Server(self._model, *self._options, *options, log=log, env=env)
        return self._stack.enter_context(server)

    def _serve_ours(self) -> Server:
        timed = "--scheduler-cls=bench.engine.timed.Scheduler"
        return self._serve("attnprep", through(self._service.address), timed)

    def compare_decoding(self, rounds: int) -> None:
        for requests in REQUESTS:
            pairs = [
                (decode_seconds(self.other, requests), decode_seconds(self.ours, requests))
                for _ in range(rounds)
            ]
            stock, ours = (
                requests * NEW_TOKENS / statistics.median(t) for t in zip(*pairs, strict=True)
            )
            ratios = [a / b for a, b in pairs]
            self.record(
                f"tokens a second at {requests}",
                {"stock": stock, "attnprep": ours, "seconds": pairs},
                f"{requests} requests: stock {stock:.1f} tokens/s, attnprep {ours:.1f} "
                f"({ours / stock:.3f}, rounds from {min(ratios):.3f} to {max(ratios):.3f})",
            )

    def time_directory(self) -> None:
        """It comes after the throughput, because the timers slow the scheduler from then on."""
        with self._times.open("r+b") as file:
            file.write(struct.pack("qq", 0, 1))
        for requests in REQUESTS:
            before = struct.unpack("qq", self._times.read_bytes())[0]
            taken = decode_seconds(self.ours, requests)
            share = 1e-9 * (struct.unpack("qq", self._times.read_bytes())[0] - before) / taken
            line = f"{requests} requests: directory {share:.2%}"
            self.record(f"directory at {requests}", share, line)

    def compare_kernels(self) -> None:
        """It comes after the throughput, because a profiler slows its process from then on."""
        stock, ours = (
            kernel_times.profile(
                server,
                PROFILED_REQUESTS,
                functools.partial(decode_seconds, server, PROFILED_REQUESTS),
            )
            for server in (self.other, self.ours)
        )
        compared = kernel_times.compare(stock, ours)
        self.record("kernels", compared, f"replaced kernels, {kernel_times.summary(compared)}")

    def prefill_cold(self) -> None:
        stock, ours = first_tokens(self.other, False), first_tokens(self.ours, False)
        line = f"first token: stock {stock:.0f} ms, attnprep {ours:.0f}"
        self.record("first token", {"stock": stock, "attnprep": ours}, line)

    def stop(self) -> None:
        self.other.kill()
        self.ours.kill()

    def restart(self) -> None:
        self.stop()
        self.other = self._serve("offload", "--kv-offloading-size=12")
        self.ours = self._serve_ours()

    def prefill_warm(self) -> None:
        taken = first_tokens(self.ours, True)
        self.record("after a restart", taken, f"after a restart: {taken:.0f} ms")
        first_tokens(self.other, False)
        self.other.complete(text(OWN_TOKENS, 0), NEW_TOKENS)  # Meanwhile the copies end.
        self.other.post("/reset_prefix_cache")
        taken = first_tokens(self.other, True)
        self.record("from host memory", taken, f"from host memory: {taken:.0f} ms")
