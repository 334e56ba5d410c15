"""Runs a model's preprocessing with one call for each part of a layer."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnprep import errors
from attnprep.cache import Cache
from attnprep.in_process import InProcess
from attnprep.layers import Batch, Chunk, Layers
from attnprep.ops import OpList, Outputs
from attnprep.v1 import sequences_pb2

_TRACEABLE = ("prepare", "decode", "finish")


class ModelRunner:
    """Runs the lists of `Layers` on the current stream, for the batch of the last `begin`.

    With `in_process` they run in this process, and `torch.compile` passes through `prepare`,
    `decode` and `finish` where these are given only tensors, one for each output among them. Not
    thread-safe.
    """

    def __init__(self, cache: Cache, *, in_process: bool = False) -> None:
        self.cache = cache
        self.layers = Layers(cache)
        self._batch: Batch | None = None
        self._in_process = in_process
        if not in_process:
            self._run: Callable[[OpList], Outputs] = cache.client.run
            return
        executor = InProcess(cache)
        self._run = executor.run
        outputs = {
            hole.name
            for layer in self.layers.model.layers
            for part in _TRACEABLE
            for hole in getattr(layer, part).holes
            if hole.output
        }
        # No cycle, so that the mapping ends with the runner and not in some later collection.
        me = weakref.proxy(self)
        self._traceable = {
            part: executor.as_op(functools.partial(ModelRunner._list, me, part), outputs)
            for part in _TRACEABLE
        }

    @property
    def batch(self) -> Batch:
        """The step's batch, with the outputs of `begin` among its values."""
        if self._batch is None:
            raise errors.FailedPreconditionError("no step has begun; call begin() first")
        return self._batch

    def share(self, tensor: torch.Tensor) -> torch.Tensor:
        """As `Client.share`. In-process, any memory will do."""
        return tensor if self._in_process else self.cache.client.share(tensor)

    def begin(self, batch: Batch | sequences_pb2.Step, /, **given: Any) -> Outputs:
        """As `Layers.begin`. It takes a managed cache's step as it is."""
        self._batch = None
        if not isinstance(batch, Batch):
            batch = self.layers.batch_of(batch)
        shared = self._run(self.layers.begin(batch, **given))
        self._batch = batch.including(shared)
        return shared

    def prepare(self, layer: int, /, **given: Any) -> Outputs:
        """As `Layers.prepare`."""
        return self._run_part("prepare", layer, given)

    def prepare_pieces(
        self, layer: int, pieces: Sequence[str], tokens: slice | None = None, /, **given: Any
    ) -> Outputs:
        """As `Layers.prepare_pieces`."""
        return self._run(self.layers.prepare_pieces(layer, self.batch, pieces, tokens, **given))

    def decode(self, layer: int, /, **given: Any) -> Outputs:
        """As `Layers.decode`."""
        return self._run_part("decode", layer, given)

    def chunks(self, layer: int, max_bytes: int | None = None) -> list[Chunk]:
        """As `Layers.chunks`. By default a chunk takes up to a quarter of the workspace."""
        client = self.cache.client
        device = client.device if self._in_process else "cpu"
        return self.layers.chunks(
            layer, self.batch, max_bytes or client.workspace_bytes // 4, device
        )

    def prefill_keys(self, layer: int, chunk: Chunk, /, **given: Any) -> Outputs:
        """As `Layers.prefill_keys`."""
        return self._run(self.layers.prefill_keys(layer, chunk, **given))

    def prefill(self, layer: int, chunk: Chunk, /, **given: Any) -> Outputs:
        """As `Layers.prefill`."""
        return self._run(self.layers.prefill(layer, chunk, **given))

    def concat_keys(self, layer: int, /, **given: Any) -> Outputs:
        """As `Layers.concat_keys`."""
        return self._run(self.layers.concat_keys(layer, **given))

    def finish(self, layer: int, /, **given: Any) -> Outputs:
        """As `Layers.finish`."""
        return self._run_part("finish", layer, given)

    def end(self, *, own_kernels: bool = False, accepted: torch.Tensor | None = None) -> None:
        """As `Layers.end`."""
        self._batch = None
        self._run(self.layers.end(own_kernels=own_kernels, accepted=accepted))

    def _list(self, part: str, layer: int, /, **given: Any) -> OpList:
        return getattr(self.layers, part)(layer, self.batch, **given)  # type: ignore[no-any-return]

    def _run_part(self, part: str, layer: int, given: dict[str, Any]) -> Outputs:
        if self._in_process and torch.compiler.is_compiling():
            return self._traceable[part](layer, **given)
        return self._run(self._list(part, layer, **given))
