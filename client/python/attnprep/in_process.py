"""Runs operations on the engine's own stream, against its mapping of the cache."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable

import torch

from attnprep import _library, errors
from attnprep._encoding import MAX_REMEMBERED, TORCH_DTYPES, is_output, memoize
from attnprep._launcher import Launcher, Offsets
from attnprep.cache import Cache
from attnprep.ops import Op, OpList, Outputs, as_list
from attnprep.v1 import plans_pb2, service_pb2

_ALIGNMENT = 256
_ADDRESS_SPACE = 1 << 57
# What each `TorchOp` runs, by a key that can be an operator's argument.
_RUNS = weakref.WeakValueDictionary[str, Callable[..., Outputs]]()
_KEYS = itertools.count()


class _Addresses(Offsets):
    """One region holds every address."""

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache.proto.region.id + 1, _ALIGNMENT, cache.client.device)
        self._remembered: dict[object, list[bytes]] = {}

    def remember(self, key: object, encoded: list[bytes], tensors: Iterable[torch.Tensor]) -> None:
        memoize(self._remembered, key, encoded)

    def recall(self, key: object) -> list[bytes] | None:
        return self._remembered.get(key)


class InProcess:
    """Runs operations as `Client.run` does, with a launch in place of the RPC and the hand-off.

    Tensors may be any memory of the device, and a CUDA graph can capture the calls. Create it
    before any capture. It needs the bundle's library, and keeps the cache mapped.
    """

    def __init__(self, cache: Cache) -> None:
        self._connection = cache.client.connection
        self._durable = cache.info.durable
        self._device = cache.client.device
        self._session = session = _library.Session(cache)
        self._addresses = _Addresses(cache)
        regions = [(self._addresses.id, _ALIGNMENT, _ADDRESS_SPACE)]

        @functools.lru_cache(MAX_REMEMBERED)
        def program(request: bytes, scratch: int = 0, size: int = 0) -> _library.Program:
            stage = plans_pb2.Stage(ops=service_pb2.RunRequest.FromString(request).ops)
            return _library.Program(session, stage, regions, scratch, size)

        self._program = program
        self._launcher = Launcher(session, self._device, self._connection.device.current_stream)
        # A compiler cannot see the cache, so this stands for it: every `TorchOp` writes it.
        with torch.inference_mode(False):
            self._order = torch.zeros(1, device=self._device)

    def run(self, *ops: Op | OpList) -> Outputs:
        """As `Client.run`. Outputs that were not given come from PyTorch's allocator."""
        ops_list = as_list(ops)
        request = ops_list.encode(self._addresses)
        if not request:
            return {}
        if not self._durable:
            self._connection.check()
        program = self._program(request)
        made = []
        if program.scratch_bytes or program.outputs:
            size = program.scratch_bytes
            scratch = torch.empty(size + _ALIGNMENT, dtype=torch.uint8, device=self._device)
            start = -scratch.data_ptr() % _ALIGNMENT
            program = self._program(request, scratch.data_ptr() + start, size)
            for output in program.outputs:
                dtype = TORCH_DTYPES[output.tensor.dtype]
                first = (start + output.workspace_offset) // dtype.itemsize
                blank = scratch.new_empty(0, dtype=dtype)
                made.append(
                    blank.set_(scratch.untyped_storage(), first, output.tensor.shape[:], ())
                )
        stream = self._connection.device.current_stream()
        self._session.library.attnprep_program_launch(program.handle, stream)
        return ops_list.collect(program.outputs, made)

    def launch(self, *ops: Op) -> None:
        """As `run`, for operations whose outputs all have tensors, and several times as quick.

        It needs only the mapping, so it also goes on when the service has gone.
        """
        self._launcher.launch(ops)

    def bind(self, *ops: Op) -> Callable[[], None]:
        """Checks the operations once, and returns a call that launches them on the current stream.

        It holds the tensors' addresses, not the tensors: keep their memory while you use it.
        """
        return self._launcher.bind(ops)

    def as_op(self, make: Callable[..., Op | OpList], outputs: Collection[str] = ()) -> TorchOp:
        """Wraps `make(*numbers, **tensors)` so that `torch.compile` passes through it.

        Every output needs a tensor. Those are the keywords in `outputs`, and those ending in "out".
        """
        return TorchOp(
            lambda *numbers, **tensors: self.run(make(*numbers, **tensors)), self._order, outputs
        )


class TorchOp:
    """Calls `torch.ops.attnprep.run`. Keep it for as long as code that was compiled with it."""

    def __init__(
        self, run: Callable[..., Outputs], order: torch.Tensor, outputs: Collection[str]
    ) -> None:
        self._order = order
        self._outputs = tuple(outputs)
        self._key = str(next(_KEYS))
        self._run = _RUNS[self._key] = run

    def __call__(self, *numbers: int, **tensors: torch.Tensor) -> Outputs:
        """Runs the operations, and returns the outputs among `tensors`."""
        outputs = {n: t for n, t in tensors.items() if n in self._outputs or is_output(n)}
        inputs = {n: t for n, t in tensors.items() if n not in outputs}
        names = " ".join([self._key, *inputs, *outputs])
        torch.ops.attnprep.run(
            self._order, list(inputs.values()), list(outputs.values()), names, list(numbers)
        )
        return outputs


@torch.library.custom_op("attnprep::run", mutates_args=("order", "outputs"))
def _run(
    order: torch.Tensor,
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor],
    names: str,
    numbers: list[int],
) -> None:
    key, *fields = names.split()
    made = _RUNS[key](*numbers, **dict(zip(fields, inputs + outputs, strict=True)))
    if len(made) > len(outputs):
        raise errors.InvalidArgumentError(
            f"under torch.compile each of the outputs {', '.join(made)} needs a tensor"
        )
