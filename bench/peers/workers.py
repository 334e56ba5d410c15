"""Runs each side in a process of its own, so that a failing kernel costs only its own figure."""

import collections
import contextlib
import functools
import multiprocessing
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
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
TIMEOUT_SECONDS = 300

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
        return {
            "card": torch.cuda.get_device_name(),
            "read_bytes_per_microsecond": measure.read_bandwidth(),
        }

    def warm(self, name: str, number: int, tokens: int) -> Reply:
        """Fills the compilers' caches on disk."""
        stage = [CASES[name].operations[number]]
        measure.run_once(self._side, stage, inputs.Batch(tokens, 0, "cuda"))
        return {}

    def clear(self) -> Reply:
        if "_timer" in vars(self):
            self._timer.clear()
        return {}

    def prepare(self, name: str, tokens: int) -> Reply:
        self._timer.clear()
        if self._name in _RIVALS:
            self._mismatch = measure.check(self._side, self._ours, CASES[name], tokens, "cuda")
        self._timer.capture(self._side, CASES[name], tokens)
        return {}

    def time(self) -> Reply:
        times = self._timer.time()
        self._side.check_faults()
        if self._mismatch:
            return {"error": self._mismatch, "uncounted_microseconds": times}
        return {"microseconds": times}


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
    """The parent must not use CUDA itself, because it forks.

    With `only`, it takes part just in the cases that have one of those operations.
    """

    def __init__(self, name: str, variant: dict[str, bool], only: Sequence[str] = ()) -> None:
        self.name, self.variant, self.only = name, variant, only
        self.broken: dict[tuple[str, str], Reply] = {}  # By operation: it is not tried again.
        self._start()

    def takes_part(self, case: Case) -> bool:
        if self.only and not any(op.method in self.only for op in case.operations):
            return False
        is_wanted = {ROTATING: case.has_indexer, BASELINE: case.has_baseline}.get(self.name, True)
        return is_wanted and case.is_offered_by(_RIVALS.get(self.name, Attnprep))

    def known_failure(self, case: Case) -> Reply | None:
        return next((self.broken[op.key] for op in case.operations if op.key in self.broken), None)

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(self.name, self.variant, theirs), daemon=True
        )
        self._process.start()
        theirs.close()

    def send(self, *request: object) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a process that has died.
            self.pipe.send(request)

    def receive(self, seconds: float = TIMEOUT_SECONDS) -> Reply:
        """A process that hangs, dies or loses its context is replaced."""
        reply: Reply = {"error": f"no answer in {TIMEOUT_SECONDS} s", "lost": True}
        try:
            if self.pipe.poll(seconds):
                reply = self.pipe.recv()
        except (EOFError, OSError):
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


def team(sides: Sequence[str]) -> list[Worker]:
    """Returns a worker for each variant of each side."""
    workers = []
    for name in sides:
        kind = _RIVALS.get(name, Attnprep)
        workers += [Worker(name, variant) for variant in kind.variants]
        workers += [Worker(name, variant, only) for only, variant in kind.alternatives.items()]
    return workers


def compare(workers: Sequence[Worker], name: str, tokens: int) -> dict[str, list[Reply]]:
    """All prepare at once. Then each is timed while the others are idle.

    Returns:
        For each side that has the kernels, a reply from each variant.
    """
    case = CASES[name]
    asked = {w: w.known_failure(case) for w in workers if w.takes_part(case)}
    for worker in workers:
        if worker not in asked:
            worker.ask("clear")  # All share the card's memory.
    for worker, known in asked.items():
        if not known:
            worker.send("prepare", name, tokens)
    prepared = [known or worker.receive() for worker, known in asked.items()]
    replies = collections.defaultdict(list)
    for worker, failure in zip(asked, prepared, strict=True):
        if "absent" not in failure:
            replies[worker.name].append((failure or worker.ask("time")) | worker.variant)
    return replies
