"""Checks and times one side's kernels. Every side goes through the same code."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bench.peers import cases, inputs, neighbours, side
from bench.peers.with_attnprep import Attnprep

# A graph holds one launch for each set of inputs: as many as fit these, and a power of two.
_MIN_SETS, _MAX_SETS, _SETS_BYTES = 4, 128, 1 << 30
_SWEEP_BYTES = 256 << 20  # Four times the L2 of an H200.
_RESERVED_BYTES = 6 << 30  # What a process may hold between cases, since all share the card.
_REPLAYS = 9


@dataclasses.dataclass
class Stage:
    branches: Sequence[Callable[[], Any]]
    activations: list[torch.Tensor]


def run_once(runner: side.Side, stage: list[cases.Operation], batch: inputs.Batch) -> side.Results:
    """Returns the results of all of a stage's operations."""
    works = cases.prepare(runner, stage, batch)
    if isinstance(runner, Attnprep):
        runner.stage(works)[0]()
    results = {}
    for number, work in enumerate(works):
        made = work.results(*[branch() for branch in work.branches])
        results.update({f"{stage[number].method}[{number}].{k}": v for k, v in made.items()})
    runner.check_faults()
    return results


def check(
    peer: side.Side, ours: Attnprep, case: cases.Case, tokens: int, device: str
) -> str | None:
    """Runs each different stage, and says how the peer's results differ from attnprep's, if so."""
    ours.hadamard = peer.hadamard
    for stage in {tuple(s): s for s in case.stages}.values():
        actual = run_once(peer, stage, inputs.Batch(tokens, 0, device))
        expected = run_once(ours, stage, inputs.Batch(tokens, 0, device))
        if found := side.mismatch(expected, actual):
            return found
    return None


def read_bandwidth() -> float:
    """Returns the bytes that a large sum or copy moves in a microsecond, whichever is more."""
    source, target = torch.zeros(2, _SETS_BYTES // 4, device="cuda")

    def microseconds(work: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        work()  # This hides the host's time to launch the next.
        start.record()
        work()
        end.record()
        end.synchronize()
        return 1000 * float(start.elapsed_time(end))

    ways: Any = ((1, source.sum), (2, lambda: target.copy_(source)))
    least = min(microseconds(work) / passes for passes, work in ways for _ in range(_REPLAYS))
    return float(source.nbytes / least)


class Timer:
    """Holds the graphs of one case at a time."""

    def __init__(self) -> None:
        self._sweep = torch.zeros(_SWEEP_BYTES // 4, device="cuda")
        self._main, *self._side_streams = (torch.cuda.Stream() for _ in range(5))
        self._neighbours = {name: make() for name, make in neighbours.NEIGHBOURS.items()}
        torch.cuda.synchronize()
        with torch.cuda.stream(self._main):
            for neighbour in self._neighbours.values():
                neighbour()  # cuBLAS sets a stream up on its first use.
        # By neighbour: the stages on one stream and perhaps on several, and the chain without them.
        self._graphs: dict[str, list[torch.cuda.CUDAGraph]] = {}
        self._alone: dict[str, torch.cuda.CUDAGraph] = {}
        self._kept: list[object] = []
        self._sets = 0

    def clear(self) -> None:
        torch.cuda.synchronize()
        for held in (self._graphs, self._alone, self._kept):
            held.clear()
        if torch.cuda.memory_reserved() > _RESERVED_BYTES:
            torch.cuda.empty_cache()

    def capture(self, runner: side.Side, case: cases.Case, tokens: int) -> None:
        """Where there are independent branches, it captures them with and without side streams."""
        stages = self._prepare(runner, case, tokens)
        forks = any(len(stage.branches) > 1 for stage in stages)
        choices = [[], self._side_streams] if forks else [[]]
        if tokens > inputs.MAX_DECODE:
            self._graphs[neighbours.NONE] = [self._record(stages, None, each) for each in choices]
        else:
            empty = [Stage([], stage.activations) for stage in stages]
            for name, neighbour in self._neighbours.items():
                self._graphs[name] = [self._record(stages, neighbour, each) for each in choices]
                self._alone[name] = self._record(empty, neighbour, [])
        torch.cuda.synchronize()

    def _prepare(self, runner: side.Side, case: cases.Case, tokens: int) -> list[Stage]:
        stages: list[Stage] = []
        self._sets, wanted = 0, _MIN_SETS
        while self._sets < wanted:
            batch = inputs.Batch(tokens, self._sets, "cuda")
            for operations in case.stages:
                batch.activations = []
                self._kept.append(works := cases.prepare(runner, operations, batch))
                stages.append(Stage(runner.stage(works), batch.activations))
            if self._sets == 0:
                # 128 single tokens are needed to end one group of 128.
                limit = _MAX_SETS if tokens == 1 else _MAX_SETS // 4
                while wanted < limit and 2 * wanted * batch.bytes <= _SETS_BYTES:
                    wanted *= 2
            self._sets += 1
        self._kept.append(stages)
        return stages

    def _record(
        self,
        stages: list[Stage],
        neighbour: neighbours.Neighbour | None,
        streams: list[torch.cuda.Stream],
    ) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._main):
            graph.capture_begin()
            try:
                for stage in stages:
                    if neighbour:
                        for tensor in stage.activations:
                            tensor.mul_(1)  # As their producer would, this leaves them in L2.
                        neighbour()
                    self._launch(stage.branches, streams)
                if neighbour:
                    neighbour()
            finally:
                graph.capture_end()
        return graph

    def _launch(
        self, branches: Sequence[Callable[[], Any]], streams: list[torch.cuda.Stream]
    ) -> None:
        forked = list(zip(branches[1:], streams, strict=False))
        # Outputs are kept, or the next launch would get the same memory, still in L2.
        for branch, stream in forked:
            stream.wait_stream(self._main)
            with torch.cuda.stream(stream):
                self._kept.append(branch())
        self._kept += [branch() for branch in (*branches[:1], *branches[1 + len(forked) :])]
        for _, stream in forked:
            self._main.wait_stream(stream)

    def time(self) -> dict[str, float]:
        """Returns the microseconds that a set adds behind each neighbour, at its best."""
        times = {}
        for name, graphs in self._graphs.items():
            least = min(self._added(graph, self._alone.get(name)) for graph in graphs)
            times[name] = max(least / self._sets, 0.01)
        return times

    def _added(self, graph: torch.cuda.CUDAGraph, alone: torch.cuda.CUDAGraph | None) -> float:
        """The two take turns, because the gap between a graph's kernels drifts."""
        return statistics.median(
            self._replay(graph) - (self._replay(alone) if alone else 0) for _ in range(_REPLAYS)
        )

    def _replay(self, graph: torch.cuda.CUDAGraph) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Reading leaves no dirty lines, and repeats hide the host's time to launch the graph.
        for _ in range(12):
            self._sweep.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return 1000 * float(start.elapsed_time(end))
