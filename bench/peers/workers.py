"""Runs each side in a process of its own, so that a failing kernel costs only its own figure."""

import collections
import functools
import multiprocessing
import os
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from bench.peers import inputs, measure
from bench.peers.cases import CASES, Case
from bench.peers.report import BASELINE
from bench.peers.side import Side
from bench.peers.with_attnprep import Attnprep
from bench.peers.with_sglang import Sglang
from bench.peers.with_tokenspeed import TokenSpeed
from bench.peers.with_torch_compile import TorchCompile
from bench.peers.with_vllm import Vllm

PLAIN, ROTATING = "attnprep", "attnprep with Hadamard"
# Each peer's class and its distribution on PyPI.
PEERS: dict[str, tuple[type[Side], str]] = {
    "SGLang": (Sglang, "sglang"),
    "vLLM": (Vllm, "vllm"),
    "TokenSpeed": (TokenSpeed, "tokenspeed-kernel"),
}
_RIVALS = {name: kind for name, (kind, _) in PEERS.items()} | {BASELINE: TorchCompile}
_TIMEOUT_SECONDS = 300

# {"error": text}, {"absent": True} if the side has no such kernel, or a request's own answer.
Reply = dict[str, Any]


class _Requests:
    """What a worker can be asked."""

    def __init__(self, name: str, variant: dict[str, bool]) -> None:
        self._name, self._variant = name, variant
        self._mismatch: str | None = None

    @functools.cached_property
    def _ours(self) -> Attnprep:
        ours = Attnprep("cuda")
        ours.hadamard = self._name == ROTATING
        return ours

    @functools.cached_property
    def _side(self) -> Side:
        return _RIVALS[self._name](**self._variant) if self._name in _RIVALS else self._ours

    @functools.cached_property
    def _timer(self) -> measure.Timer:
        return measure.Timer()

    def card(self) -> Reply:
        """Also shows at once whether the library loads."""
        self._ours.check_faults()
        return {"card": torch.cuda.get_device_name()}

    def warm(self, name: str, tokens: int) -> Reply:
        """Fills the compilers' caches on disk."""
        (stage,) = CASES[name].stages
        measure.run_once(self._side, stage, inputs.Batch(tokens, 0, "cuda"))
        return {}

    def prepare(self, name: str, tokens: int) -> Reply:
        self._timer.clear()
        if not CASES[name].is_offered_by(self._side):
            raise NotImplementedError
        if self._name in _RIVALS:
            self._mismatch = measure.check(self._side, self._ours, CASES[name], tokens, "cuda")
        self._timer.capture(self._side, CASES[name], tokens)
        return {}

    def time(self) -> Reply:
        times = self._timer.time()
        self._side.check_faults()
        return {"error": self._mismatch} if self._mismatch else {"microseconds": times}


def _is_lost() -> bool:
    """Whether a kernel's fault has made this process's CUDA context unusable."""
    try:
        torch.cuda.synchronize()
    except (RuntimeError, AssertionError):
        return True
    return False


def _serve(name: str, variant: dict[str, bool], pipe: Connection) -> None:
    torch.set_num_threads(1)
    requests = _Requests(name, variant)
    while request := pipe.recv():
        method: Callable[..., Reply] = getattr(requests, request[0])
        try:
            pipe.send(method(*request[1:]))
        except NotImplementedError:
            pipe.send({"absent": True})
        except Exception as error:
            traceback.print_exc(limit=-4)
            pipe.send({"error": f"{type(error).__name__}: {error}"[:400], "lost": _is_lost()})


class Worker:
    """The parent must not use CUDA itself, because it forks."""

    def __init__(self, name: str, variant: dict[str, bool]) -> None:
        self.name, self.variant = name, variant
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(self.name, self.variant, theirs), daemon=True
        )
        self._process.start()
        theirs.close()

    def send(self, *request: object) -> None:
        self.pipe.send(request)

    def receive(self) -> Reply:
        """A process that hangs, dies or loses its context is replaced."""
        reply: Reply = {"error": f"no answer in {_TIMEOUT_SECONDS} s", "lost": True}
        try:
            if self.pipe.poll(_TIMEOUT_SECONDS):
                reply = self.pipe.recv()
        except EOFError:
            reply = {"error": "its process died", "lost": True}
        if reply.pop("lost", False):
            self.close()
            self._start()
        return reply

    def ask(self, *request: object) -> Reply:
        self.send(*request)
        return self.receive()

    def kill(self) -> None:
        """Does not wait. Giving up a CUDA context can take seconds."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.join()
        self.pipe.close()


def variants(side: str) -> Sequence[dict[str, bool]]:
    return _RIVALS.get(side, Attnprep).variants


def _takes_part(side: str, case: Case) -> bool:
    return {ROTATING: case.has_indexer, BASELINE: case.has_baseline}.get(side, True)


def warm(rivals: Sequence[str], rows: Sequence[tuple[str, int]]) -> None:
    """Compiles these sides' kernels on all cores. Failures show again when they are measured."""
    waiting = [
        (rival, variant, name)
        for rival in rivals
        for variant in variants(rival)
        for name in dict(rows)
        if CASES[name].is_single
        and _takes_part(rival, CASES[name])
        and hasattr(_RIVALS[rival], CASES[name].stages[0][0].method)
    ]
    busy: dict[Any, tuple[Worker, list[tuple[str, int]]]] = {}

    def advance(worker: Worker, left: list[tuple[str, int]]) -> None:
        if not left:
            return worker.close()
        worker.send("warm", *left[0])
        busy[worker.pipe] = (worker, left[1:])

    while waiting or busy:
        while waiting and len(busy) < len(os.sched_getaffinity(0)):
            rival, variant, name = waiting.pop(0)
            advance(Worker(rival, variant), [row for row in rows if row[0] == name])
        for pipe in wait(list(busy), _TIMEOUT_SECONDS) or list(busy):
            worker, left = busy.pop(pipe)
            advance(worker, [] if worker.receive() else left)


def compare(workers: Sequence[Worker], name: str, tokens: int) -> dict[str, list[Reply]]:
    """All prepare at once. Then each is timed while the others are idle.

    Returns:
        For each side that has the kernels, a reply from each variant.
    """
    asked = [w for w in workers if _takes_part(w.name, CASES[name])]
    for worker in asked:
        worker.send("prepare", name, tokens)
    prepared = [worker.receive() for worker in asked]
    replies = collections.defaultdict(list)
    for worker, failure in zip(asked, prepared, strict=True):
        if "absent" not in failure:
            replies[worker.name].append((failure or worker.ask("time")) | worker.variant)
    return replies
