"""Runs the kernels of vLLM's full CUDA graphs in the service, with a plan for each graph."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch

import attnprep
from attnprep import errors, ops
from attnprep.vllm.recording import Buffers, Recording
from attnprep.vllm.seams import Stock


class Graphs:
    """Everything outside those graphs is launched in-process."""

    def __init__(
        self, cache: attnprep.Cache, in_process: Stock, models: Iterable[torch.nn.Module]
    ) -> None:
        self._cache = cache
        self._in_process = in_process
        self._buffers = Buffers(cache.client)
        self._recordings: dict[tuple[Any, Any], Recording] = {}  # By manager and graph.
        self._capturing: Recording | None = None
        self._built = False
        self._started: set[attnprep.Plan] = set()
        # The service runs stages in one order, which side streams would not keep.
        for module in (module for model in models for module in model.modules()):
            for name in ("aux_stream_list", "aux_stream"):
                if getattr(module, name, None) is not None:
                    setattr(module, name, None)

    def launch(self, *launch: ops.Op) -> None:
        if self._capturing is None:
            self._in_process(*launch)
        elif self._built:
            self._capturing.run(launch)
        else:
            self._capturing.note(launch)

    def capture(
        self, stock: Stock, manager: Any, create_forward: Stock, *args: Any, **kw: Any
    ) -> None:
        """Captures twice, since a plan cannot be made during a capture."""

        def create(graph: Any) -> Stock:
            forward = create_forward(graph)

            def recorded(mode: Any) -> None:
                if mode.name == "FULL":
                    self._capturing = recordings[graph]
                try:
                    forward(mode)
                finally:
                    self._capturing = None

            if graph.cg_mode.name == "FULL" and graph not in recordings:
                recordings[graph] = Recording(self._cache)
            return recorded

        recordings: dict[Any, Recording] = {}
        self._built = False
        stock(manager, create, *args, **kw)
        first, manager.graphs = manager.graphs, {}  # They keep their memory pool alive meanwhile.
        for graph, recording in recordings.items():
            if len(recording) > 0:
                recording.build(self._buffers)
                self._recordings[manager, graph] = recording
        self._built = True
        stock(manager, create, *args, **kw)
        first.clear()

    def run_fullgraph(self, stock: Stock, manager: Any, graph: Any) -> Any:
        self._check()
        if (recording := self._recordings.get((manager, graph))) is not None:
            self._started.add(recording.plan)
            recording.plan.start()
        return stock(manager, graph)

    def get_output(self, stock: Stock, output: Any) -> Any:
        result = stock(output)
        self._check()
        return result

    def _check(self) -> None:
        """A failed plan has left rows unwritten, so it ends the engine and its prefixes."""
        try:
            for plan in tuple(self._started):
                plan.check()
        except errors.AbortedError:
            with contextlib.suppress(errors.Error):
                self._cache.client.clear_directory(self._cache.name)
            raise
