"""Turns Python values into the bytes of operations.

Protobuf merges a message's repeated fields, so an operation is its fields' encodings end to end.
Those that stay the same from call to call are made only once.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from torch.utils.dlpack import from_dlpack

from attnprep import errors
from attnprep.v1 import operations_pb2, service_pb2, tensor_pb2

DTYPES: dict[torch.dtype, tensor_pb2.DataType] = {
    torch.uint8: tensor_pb2.DATA_TYPE_UINT8,
    torch.bool: tensor_pb2.DATA_TYPE_BOOL,
    torch.int32: tensor_pb2.DATA_TYPE_INT32,
    torch.int64: tensor_pb2.DATA_TYPE_INT64,
    torch.float16: tensor_pb2.DATA_TYPE_FLOAT16,
    torch.bfloat16: tensor_pb2.DATA_TYPE_BFLOAT16,
    torch.float32: tensor_pb2.DATA_TYPE_FLOAT32,
    torch.float8_e4m3fn: tensor_pb2.DATA_TYPE_FLOAT8_E4M3,
}
TORCH_DTYPES = {number: dtype for dtype, number in DTYPES.items()}
MAX_INLINE_BYTES = 64 << 10
MAX_REMEMBERED = 4096


def memoize(table: dict[Any, Any], key: object, value: object) -> None:
    """Adds to a table that starts again when it is full."""
    if len(table) >= MAX_REMEMBERED:
        table.clear()
    table[key] = value


class Locator:
    """Says where tensors are, and may remember what was made of that."""

    def locate(self, tensor: torch.Tensor) -> tuple[int, int]:
        """Returns a tensor's region and offset, or raises NotExportableError."""
        raise NotImplementedError

    def remember(self, key: object, encoded: list[bytes], tensors: Iterable[torch.Tensor]) -> None:
        """Keeps `encoded` for as long as the tensors' addresses mean what they do now."""

    def recall(self, key: object) -> list[bytes] | None:
        return None


class Keeper(Locator):
    """Keeps the tensors that it has located, and so their regions.

    Nothing else holds the view that is made of another library's tensor.
    """

    def __init__(self, locator: Locator) -> None:
        self._locator = locator
        self.tensors: list[torch.Tensor] = []

    def locate(self, tensor: torch.Tensor) -> tuple[int, int]:
        place = self._locator.locate(tensor)
        self.tensors.append(tensor)
        return place


@dataclasses.dataclass(frozen=True)
class BlockTable:
    """A block table with options. A bare tensor is a table of the view's own pages.

    Attributes:
        table: int32 [requests, width].
        page_rows: Rows that an entry covers, if not the view's; in a `Batch`, tokens. A table of
            slots has 1.
        wraps: The table is a ring.
        slot_map: int64 [n]. The table's slots index it, and it holds the view's slots.
    """

    table: torch.Tensor
    page_rows: int = 0
    wraps: bool = False
    slot_map: torch.Tensor | None = None


def as_tensor(value: Any) -> Any:
    """Returns a view of any other library's tensor, and everything else as it is."""
    if isinstance(value, torch.Tensor) or not hasattr(value, "__dlpack__"):
        return value
    return from_dlpack(value)


def is_output(name: str) -> bool:
    return name.endswith("out")


def assign(message: Message, name: str, value: Any, locator: Locator | None = None) -> None:
    """Sets a field. Messages may be mappings, and enums names without their prefix, in any case."""
    field: Any = message.DESCRIPTOR.fields_by_name.get(name)
    try:
        if field is None:
            known = ", ".join(message.DESCRIPTOR.fields_by_name)
            raise ValueError(f"there is no such field, but {known}")
        if value is None:
            return
        if field.message_type is None:
            _assign_plain(message, field, value)
        elif field.is_repeated:
            for element in value:
                _fill(getattr(message, name).add(), name, element, locator)
        else:
            _fill(getattr(message, name), name, value, locator)
    except errors.Error as error:
        raise type(error)(f"{name}: {error}") from None
    except (TypeError, ValueError) as error:
        raise errors.InvalidArgumentError(f"{name}: {error}") from None


def _assign_plain(message: Message, field: FieldDescriptor, value: Any) -> None:
    if field.enum_type is not None and isinstance(value, str):
        prefix = field.enum_type.values[0].name.removesuffix("UNSPECIFIED")
        names = {v.name.removeprefix(prefix).lower(): v.number for v in field.enum_type.values}
        if value.lower() not in names:
            raise ValueError(f"{value!r} is none of {', '.join(list(names)[1:])}")
        value = names[value.lower()]
    elif isinstance(value, torch.dtype):
        value = _dtype(value)
    if field.is_repeated:
        getattr(message, field.name).extend(value)
    else:
        setattr(message, field.name, value)


def _fill(target: Message, name: str, value: Any, locator: Locator | None) -> None:
    target.SetInParent()
    if isinstance(value, BlockTable):
        value = vars(value)
    elif target.DESCRIPTOR.name == "BlockTable" and hasattr(value, "__dlpack__"):
        value = {"table": value}
    if isinstance(value, Message):
        target.MergeFrom(value)
    elif isinstance(value, Mapping):
        for key, element in value.items():
            assign(target, key, element, locator)
    elif isinstance(target, tensor_pb2.Tensor) and hasattr(value, "__dlpack__") and locator:
        describe(target, as_tensor(value), locator, may_copy=not is_output(name))
    else:
        raise TypeError(f"a {type(value).__name__} is no {target.DESCRIPTOR.name}")


def _dtype(dtype: torch.dtype) -> tensor_pb2.DataType:
    if dtype not in DTYPES:
        raise errors.InvalidArgumentError(f"{dtype} is none of {', '.join(map(str, DTYPES))}")
    return DTYPES[dtype]


def describe(
    target: tensor_pb2.Tensor, tensor: torch.Tensor, locator: Locator, may_copy: bool = False
) -> None:
    """With `may_copy`, a small host tensor that the service cannot reach goes into the message."""
    target.dtype = _dtype(tensor.dtype)
    target.shape.extend(tensor.shape)
    try:
        region, target.offset = locator.locate(tensor)
    except errors.NotExportableError:
        if not (may_copy and tensor.is_cpu and tensor.nbytes <= MAX_INLINE_BYTES):
            raise
        dense = tensor.contiguous()
        target.data = ctypes.string_at(dense.data_ptr(), dense.nbytes)
        return
    if region:
        target.region = region
    if not tensor.is_contiguous():
        target.strides.extend(tensor.stride())


class Field:
    """A field within an operation. `field_at` makes them, so that all layers share one."""

    def __init__(self, path: tuple[str, ...]) -> None:
        self._path = path
        self._known: dict[object, bytes] = {}

    def encode(self, value: Any, locator: Locator) -> bytes:
        """Returns an Operation that has only this field."""
        if not isinstance(value, torch.Tensor):
            return self._encode(value, locator)
        try:
            key = (locator.locate(value), value.dtype, value.shape, value.stride())
        except errors.Error:
            return self._encode(value, locator)
        encoded = self._known.get(key)
        if encoded is None:
            memoize(self._known, key, encoded := self._encode(value, locator))
        return encoded

    def _encode(self, value: Any, locator: Locator) -> bytes:
        # Protobuf would leave a false out, and so keep the true of a layer's template.
        if value is False and (true := self._encode(True, locator)).endswith(b"\1"):
            return true[:-1] + b"\0"
        for name in reversed(self._path[1:]):
            value = {name: value}
        operation = operations_pb2.Operation()
        assign(operation, self._path[0], value, locator)
        return operation.SerializeToString()


field_at = functools.cache(Field)


@functools.lru_cache(maxsize=4096)
def op_header(size: int, field: int = service_pb2.RunRequest.OPS_FIELD_NUMBER) -> bytes:
    """Returns what comes before an operation of `size` bytes, by default in a RunRequest."""
    header = [field << 3 | 2]
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])
