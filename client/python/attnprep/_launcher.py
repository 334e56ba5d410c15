"""Launches operations at a cost that does not depend on having seen their addresses before.

Each tensor is a region of its own, so a field's bytes hold no address and serve every layer.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from google.protobuf.message import Message

from attnprep import _library, errors
from attnprep._encoding import BlockTable, Locator, field_at, memoize, op_header
from attnprep.ops import Op
from attnprep.v1 import plans_pb2

_ANY_SIZE = 1 << 57
_OPS = plans_pb2.Stage.OPS_FIELD_NUMBER


class Offsets(Locator):
    """Locates tensors in one region, which starts at the address `start`."""

    def __init__(self, id: int, start: int, device: torch.device) -> None:
        self.id, self._start, self._device = id, start, device

    def locate(self, tensor: torch.Tensor) -> tuple[int, int]:
        if tensor.numel() == 0:
            return 0, 0
        if tensor.device != self._device:
            raise errors.InvalidArgumentError(
                f"it is on {tensor.device}, but in-process operations take only {self._device}"
            )
        return self.id, tensor.data_ptr() - self._start


class Launcher:
    def __init__(
        self, session: _library.Session, device: torch.device, current_stream: Callable[[], int]
    ) -> None:
        self._session, self._device, self._current_stream = session, device, current_stream
        self._fields: dict[tuple[object, ...], bytes] = {}

    def launch(self, ops: Sequence[Op]) -> None:
        library, program = self._session.library, self._create(ops)
        try:
            library.attnprep_program_launch(program, self._current_stream())
        finally:
            library.attnprep_program_destroy(program)

    def bind(self, ops: Sequence[Op]) -> Callable[[], None]:
        library, program = self._session.library, self._create(ops)

        def launch() -> None:
            library.attnprep_program_launch(program, self._current_stream())

        self._session.destroy_with(launch, program)
        return launch

    def _create(self, ops: Sequence[Op]) -> ctypes.c_void_p:
        parts: list[bytes] = []
        regions: list[int] = []  # As an array of attnprep_region.
        for op in ops:
            body = self._encode((op.kind,), op.fields, regions)
            parts += op_header(len(body), _OPS), body
        program = ctypes.c_void_p()
        self._session.library.attnprep_program_create(
            self._session.handle,
            *_library.sized(b"".join(parts)),
            struct.pack(f"{len(regions)}Q", *regions),
            len(regions) // 3,
            None,
            0,
            ctypes.byref(program),
        )
        return program

    def _encode(
        self, path: tuple[str, ...], fields: Mapping[str, Any], regions: list[int]
    ) -> bytes:
        parts = []
        for name, value in fields.items():
            id = len(regions) // 3 + 1
            key: tuple[object, ...]
            if isinstance(value, torch.Tensor):
                regions += id, value.data_ptr(), _ANY_SIZE
                key = path, name, id, value.device, value.dtype, value.shape, value.stride()
            elif value is None or isinstance(value, (int, float, str)):
                key = path, name, value
            elif isinstance(value, Message):
                key = path, name, value.SerializeToString()
            elif isinstance(value, (dict, BlockTable)):
                nested = value if isinstance(value, dict) else vars(value)
                parts.append(self._encode((*path, name), nested, regions))
                continue
            else:
                raise errors.InvalidArgumentError(
                    f"launch takes no {type(value).__name__}; use run"
                )
            encoded = self._fields.get(key)
            if encoded is None:
                region = Offsets(id, regions[-2] if regions else 0, self._device)
                encoded = field_at((*path, name)).encode(value, region)
                memoize(self._fields, key, encoded)
            parts.append(encoded)
        return b"".join(parts)
