"""Compares vLLM with and without attnprep on one GPU. docs/performance.md has the method.

All servers of a phase start together, and are then measured one at a time. Options that are not
known here go to vLLM.
"""

import argparse
import contextlib
import itertools
import statistics
import struct
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import attnprep
from bench.engine import models
from bench.engine.server import Server, cached_tokens, text, through

REQUESTS = (1, 32, 256)
SHARED_TOKENS, OWN_TOKENS, NEW_TOKENS, LONG_TOKENS = 4096, 16, 128, 32000
ROUNDS, LONG_PROMPTS = 3, 5
OPTIONS = (
    "--load-format=dummy",
    "--kv-cache-dtype=fp8_ds_mla",
    "--max-model-len=32768",
    "--max-num-seqs=256",
    "--max-num-batched-tokens=4096",
    "--gpu-memory-utilization=0.1",
    "--cudagraph-capture-sizes",
    *map(str, REQUESTS),
)
_seeds = itertools.count(1)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def decode_seconds(server: Server, requests: int) -> float:
    prompts = [text(SHARED_TOKENS, 0) + text(OWN_TOKENS, next(_seeds)) for _ in range(requests)]
    return seconds(lambda: server.complete(prompts, NEW_TOKENS))


def first_token(server: Server, seed: int, hit: bool) -> float:
    prompt, replies = text(LONG_TOKENS, -seed), []
    taken = seconds(lambda: replies.append(server.complete(prompt, 1)))
    if (cached_tokens(replies[0]) > LONG_TOKENS - 512) != hit:
        raise RuntimeError(f"{cached_tokens(replies[0])} tokens were cached")
    return taken


def first_tokens(server: Server, hit: bool) -> float:
    """The median, in milliseconds, so the first request's compilation does not count."""
    return 1e3 * statistics.median(first_token(server, 1 + n, hit) for n in range(LONG_PROMPTS))


class Family:
    def __init__(self, name: str, folder: Path, extra: list[str], stack: contextlib.ExitStack):
        self.name, self._stack = name, stack
        self._model = models.write(folder / name, models.real(name), seed=None)
        self._options = [*OPTIONS, "--kv-cache-memory-bytes=12G", *extra]
        self._times = self._model / "times"
        self._times.write_bytes(bytes(16))
        self._service = stack.enter_context(attnprep.LocalService(workspace_mib=16))
        self.other, self.ours = self._serve("stock"), self._serve_ours()

    def _serve(self, label: str, *options: str) -> Server:
        log, env = self._model / f"{label}.log", {"DIRECTORY_TIMES": str(self._times)}
        server = Server(self._model, *self._options, *options, log=log, env=env)
        return self._stack.enter_context(server)

    def _serve_ours(self) -> Server:
        timed = "--scheduler-cls=bench.engine.timed.Scheduler"
        return self._serve("attnprep", through(self._service.address), timed)

    def compare_decoding(self) -> None:
        for requests in REQUESTS:
            for server in (self.other, self.ours):
                decode_seconds(server, requests)
            before = struct.unpack("qq", self._times.read_bytes())[0]
            pairs = [
                (decode_seconds(self.other, requests), decode_seconds(self.ours, requests))
                for _ in range(ROUNDS)
            ]
            directory = 1e-9 * (struct.unpack("qq", self._times.read_bytes())[0] - before)
            stock, ours = (
                requests * NEW_TOKENS / statistics.median(t) for t in zip(*pairs, strict=True)
            )
            print(
                f"{self.name}, {requests} requests: stock {stock:.1f} tokens/s, "
                f"attnprep {ours:.1f} ({ours / stock:.3f}); "
                f"directory {directory / sum(t for _, t in pairs):.2%}",
                flush=True,
            )

    def prefill_cold(self) -> None:
        stock, ours = first_tokens(self.other, False), first_tokens(self.ours, False)
        print(f"{self.name}, first token: stock {stock:.0f} ms, attnprep {ours:.0f}", flush=True)

    def restart(self) -> None:
        self.other.kill()
        self.ours.kill()
        self.other = self._serve("offload", "--kv-offloading-size=12")
        self.ours = self._serve_ours()

    def prefill_warm(self) -> None:
        print(f"{self.name}, after a restart: {first_tokens(self.ours, True):.0f} ms", flush=True)
        first_tokens(self.other.ready(), False)
        self.other.complete(text(OWN_TOKENS, 0), NEW_TOKENS)  # Meanwhile the copies end.
        self.other.post("/reset_prefix_cache")
        print(f"{self.name}, from host memory: {first_tokens(self.other, True):.0f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("families", nargs="+", choices=models.FAMILIES)
    parser.add_argument("--folder", type=Path, help="for the models and the logs")
    args, extra = parser.parse_known_args()
    with contextlib.ExitStack() as stack:
        folder = args.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        families = [Family(name, folder, extra, stack) for name in args.families]

        def await_servers() -> None:
            for family in families:
                family.other.ready()
                family.ours.ready()

        await_servers()
        for family in families:
            family.compare_decoding()
            family.prefill_cold()
        for family in families:
            family.restart()
        await_servers()
        for family in families:
            family.prefill_warm()


if __name__ == "__main__":
    main()
