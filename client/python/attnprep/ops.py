"""One function for each operation of operations.proto, with its fields as keywords.

    client.run(ops.global_topk(indices=i, token_to_request=r, block_table=t, view=cache.view("kv")))

They are derived from the contract, so a new operation needs no change here. A Tensor field takes
any DLPack producer or `earlier_op["name_out"]`, a BlockTable field a tensor or a `BlockTable`, any
other message a dict, and an enum a name such as "last_adjacent".
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from attnprep import errors
from attnprep._encoding import Keeper, Locator, as_tensor, field_at, is_output, op_header
from attnprep.v1 import operations_pb2, tensor_pb2

Outputs = dict[str, torch.Tensor]
_KINDS: Any = operations_pb2.Operation.DESCRIPTOR.fields_by_name


class OpList:
    """Operations with their tensors, ready to be run as a call, in-process or as a plan's stage."""

    __slots__ = ()

    def encode(self, locator: Locator) -> bytes:
        """Returns a serialized RunRequest that has only `ops`. It holds while the list lives."""
        raise NotImplementedError

    def collect(self, outputs: Sequence[tensor_pb2.Output], made: list[torch.Tensor]) -> Outputs:
        """Names the outputs: the caller's own, and the tensors `made` for the others."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """An operation. `op["slots_out"]` stands for that output in a later one of the same list."""

    kind: str
    fields: Mapping[str, Any]

    def __getitem__(self, output: str) -> _Ref:
        return _Ref(self, output)


@dataclasses.dataclass(frozen=True)
class _Ref:
    op: Op
    name: str


class _Spelled(OpList):
    def __init__(self, ops: Sequence[Op]) -> None:
        self._ops = ops

    def encode(self, locator: Locator) -> bytes:
        self._keeper = locator = Keeper(locator)
        parts = []
        for index, op in enumerate(self._ops):
            body = field_at((op.kind,)).encode({}, locator) + b"".join(
                field_at((op.kind, name)).encode(self._resolve(value, index), locator)
                for name, value in op.fields.items()
            )
            parts += [op_header(len(body)), body]
        return b"".join(parts)

    def _resolve(self, value: Any, index: int) -> Any:
        if isinstance(value, dict):
            return {name: self._resolve(element, index) for name, element in value.items()}
        if not isinstance(value, _Ref):
            return value
        if value.op not in self._ops[:index]:
            raise errors.InvalidArgumentError(
                f"ops[{index}] takes {value.name} of a {value.op.kind} that is not before it"
            )
        return {"output": {"op": self._ops.index(value.op), "name": value.name}}

    def collect(self, outputs: Sequence[tensor_pb2.Output], made: list[torch.Tensor]) -> Outputs:
        found = {
            (index, name): as_tensor(value)
            for index, op in enumerate(self._ops)
            for name, value in op.fields.items()
            if is_output(name) and hasattr(value, "__dlpack__")
        }
        found.update({(o.ref.op, o.ref.name): t for o, t in zip(outputs, made, strict=True)})
        several = len(self._ops) > 1
        return {f"{i}.{name}" if several else name: t for (i, name), t in found.items()}


def as_list(ops: Sequence[Op | OpList]) -> OpList:
    """Takes any number of operations, or one list from `Layers`."""
    if len(ops) == 1 and isinstance(ops[0], OpList):
        return ops[0]
    plain = [op for op in ops if isinstance(op, Op)]
    if len(plain) != len(ops):
        raise errors.InvalidArgumentError("give operations from attnprep.ops, or a single OpList")
    return _Spelled(plain)


def __getattr__(kind: str) -> Callable[..., Op]:
    if kind not in _KINDS:
        raise AttributeError(f"there is no operation {kind!r}, but {', '.join(_KINDS)}")
    message = _KINDS[kind].message_type

    def make(**fields: Any) -> Op:
        return Op(kind, fields)

    make.__name__ = make.__qualname__ = kind
    make.__doc__ = f"Makes the operation that {message.full_name} describes."
    make.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in message.fields_by_name
        ]
    )
    globals()[kind] = make
    return make


def __dir__() -> list[str]:
    return ["Op", "OpList", *_KINDS]
