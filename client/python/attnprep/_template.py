"""Fills the holes of a model's operation templates, by the rules in model.proto."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from attnprep import errors
from attnprep._encoding import Field, Keeper, Locator, as_tensor, field_at, op_header
from attnprep.ops import OpList, Outputs
from attnprep.v1 import cache_pb2, model_pb2, tensor_pb2


class _Holes:
    """The holes of an operation that a batch fills. Layers with the same ones share this."""

    def __init__(self, holes: tuple[tuple[str, Field, bool], ...]) -> None:
        self.holes = holes  # The name, the field, and whether it is optional.


_holes = functools.cache(_Holes)


class Scope:
    """Values that many layers share, and so are encoded once."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self.encoded: dict[tuple[_Holes, Locator], bytes] = {}
        self._keepers: list[Keeper] = []

    def encode(self, holes: _Holes, locator: Locator) -> bytes:
        self._keepers.append(keeper := Keeper(locator))
        parts = []
        for name, field, optional in holes.holes:
            if name in self.values:
                parts.append(field.encode(self.values[name], keeper))
            elif not optional:
                raise errors.InvalidArgumentError(f"{name!r} is missing")
        encoded = self.encoded[holes, locator] = b"".join(parts)
        return encoded


# An operation's holes that the caller fills. Layers with the same ones share a key for them.
_Own = tuple[tuple[str, Field], ...]
_key_of = functools.cache(lambda own: object())


class _Binding:
    """A part's operations, for a caller that gives values of certain names."""

    def __init__(self, part: Part, given: tuple[str, ...]) -> None:
        # A misspelt output or scale would otherwise be ignored.
        names = {hole.name for template in part.templates for hole in template.holes}
        if names and not names.issuperset(given):
            raise errors.InvalidArgumentError(
                f"{part.label}: {min(set(given) - names)!r} is none of {', '.join(sorted(names))}"
            )
        # Of each operation: its place, its template's, its bytes so far, and the scope's holes.
        self.ops: list[tuple[int, int, bytes, _Holes]] = []
        self.own: list[_Own] = []
        self.outputs: dict[tuple[int, str], str] = {}
        self._constants = {"cache": part.cache.region.id, **part.cache.tensors}
        for place, template in enumerate(part.templates):
            for index, op in enumerate(template.ops):
                holes = [hole for hole in template.holes if hole.op == index]
                self._add(place, op.SerializeToString(), holes, given)
        self.own_outputs = [name for name in given if name in self.outputs.values()]
        self.key = _key_of((given, *self.own))

    def _add(
        self, place: int, body: bytes, holes: list[model_pb2.Hole], given: tuple[str, ...]
    ) -> None:
        index, shared, own = len(self.ops), [], []
        earlier = {name: ref for ref, name in self.outputs.items()}
        for hole in holes:
            field = field_at(tuple(hole.path))
            if hole.name in earlier:
                op, name = earlier[hole.name]
                body += field.encode({"output": {"op": op, "name": name}}, Locator())
                continue
            if hole.output:
                self.outputs[index, hole.path[-1]] = hole.name
            if hole.name in given:
                own.append((hole.name, field))
            elif hole.name in self._constants:
                body += field.encode(self._constants[hole.name], Locator())
            elif not hole.output:
                shared.append((hole.name, field, hole.optional))
        self.ops.append((index, place, body, _holes(tuple(shared))))
        self.own.append(tuple(own))

    def encode_plain(self, given: Mapping[str, Any], locator: Locator) -> list[bytes] | None:
        """As `encode_own`, for only tensors and numbers. A warm call costs a look at each."""
        key = [self.key]
        for value in given.values():
            if isinstance(value, torch.Tensor):
                key += value.data_ptr(), value.dtype, value.shape, value.stride()
            elif value is None or isinstance(value, (float, int)):
                key.append(value)
            else:
                return None
        encoded = locator.recall(whole := tuple(key))
        if encoded is None:
            encoded = self.encode_own(given, locator)
            tensors = (value for value in given.values() if isinstance(value, torch.Tensor))
            locator.remember(whole, encoded, tensors)
        return encoded

    def encode_own(self, given: Mapping[str, Any], locator: Locator) -> list[bytes]:
        return [b"".join(f.encode(given[name], locator) for name, f in own) for own in self.own]


class Part:
    """Templates of an open cache that run as one list."""

    def __init__(
        self, label: str, templates: Sequence[model_pb2.OpTemplate], cache: cache_pb2.Cache
    ) -> None:
        self.label = label
        self.templates = templates
        self.cache = cache
        self.bindings: dict[tuple[str, ...], _Binding] = {}


class Filled(OpList):
    """A part with a scope for each of its templates, and the caller's own values."""

    __slots__ = ("_binding", "_given", "_keeper", "_label", "_scopes")

    def __init__(self, part: Part, scopes: Sequence[Scope], given: Mapping[str, Any]) -> None:
        names = tuple(given)
        if names not in part.bindings:
            part.bindings[names] = _Binding(part, names)
        self._binding = part.bindings[names]
        self._label = part.label
        self._scopes = scopes
        self._given = given

    def encode(self, locator: Locator) -> bytes:
        parts: list[bytes] = []
        try:
            own = self._binding.encode_plain(self._given, locator)
            if own is None:
                self._keeper = Keeper(locator)
                own = self._binding.encode_own(self._given, self._keeper)
            for index, place, body, holes in self._binding.ops:
                scope = self._scopes[place]
                body += scope.encoded.get((holes, locator)) or scope.encode(holes, locator)
                body += own[index]
                parts += op_header(len(body)), body
        except errors.InvalidArgumentError as error:
            raise type(error)(f"{self._label}: {error}") from None
        return b"".join(parts)

    def collect(self, outputs: Sequence[tensor_pb2.Output], made: list[torch.Tensor]) -> Outputs:
        named = {name: as_tensor(self._given[name]) for name in self._binding.own_outputs}
        for index, tensor in enumerate(made):
            ref = outputs[index].ref
            named[self._binding.outputs[ref.op, ref.name]] = tensor
        return named
