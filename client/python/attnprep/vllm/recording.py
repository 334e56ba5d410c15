"""Makes a plan of the launches in a piece of engine code, by running that code twice."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

import attnprep
from attnprep import errors, ops

# The fields whose tensors PyTorch allocates anew in each pass. A plan's addresses are fixed before
# the second, so these go through buffers of its own. All other tensors must stay where they are.
_INPUTS = frozenset(
    {"q", "kv", "x", "latent", "k_rope", "k", "q_nope", "q_rope", "weights", "kv_score"}
    | {"scores", "lengths", "attention"}
)
_OUTPUTS = frozenset(
    {"out", "q_out", "latent_out", "k_rope_out", "values_out", "scales_out", "weights_out"}
    | {"slots_out", "lengths_out"}
)


class Buffers:
    """Memory for those fields. Stages run one after another, so all layers and plans share it."""

    def __init__(self, client: attnprep.Client) -> None:
        self._client = client
        self._largest: dict[tuple[int, str], torch.Tensor] = {}

    def like(self, place: int, field: str, tensor: torch.Tensor) -> torch.Tensor:
        """For the operation at that place within its stage."""
        key = place, field
        if key not in self._largest or len(self._largest[key]) < tensor.nbytes:
            self._largest[key] = self._client.empty(tensor.nbytes, dtype=torch.uint8)
        return self._largest[key][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)


class Recording:
    """`note` each launch of a first pass, `build`, and then `run` each launch of a second."""

    def __init__(self, cache: attnprep.Cache) -> None:
        self.plan = attnprep.Plan(cache)
        self._noted: list[list[ops.Op]] = []
        self._stages: list[tuple[list[ops.Op], Any]] = []
        self._next = 0

    def __len__(self) -> int:
        return len(self._noted)

    def note(self, launch: Sequence[ops.Op]) -> None:
        self._noted.append(
            [_replaced(op, lambda _, t: torch.empty_like(t, device="meta")) for op in launch]
        )

    def build(self, buffers: Buffers) -> None:
        for noted in self._noted:
            fixed = [
                _replaced(op, functools.partial(buffers.like, n)) for n, op in enumerate(noted)
            ]
            self._stages.append((fixed, self.plan.add(*fixed)))
        self.plan.build()

    def run(self, launch: Sequence[ops.Op]) -> None:
        fixed, stage = self._stages[self._next % len(self._stages)]
        self._next += 1
        if [_outline(op) for op in launch] != [_outline(op) for op in fixed]:
            raise errors.FailedPreconditionError(
                f"a {launch[0].kind} differs from the one that the plan was made of"
            )
        pairs = [
            (name, op.fields[name], planned.fields[name])
            for op, planned in zip(launch, fixed, strict=True)
            for name in _moving(op)
        ]
        for name, given, buffer in pairs:
            if name in _INPUTS:
                buffer.copy_(given)
        stage.run()
        for name, given, buffer in pairs:
            if name in _OUTPUTS:
                given.copy_(buffer)


def _moving(op: ops.Op) -> list[str]:
    return [n for n, value in op.fields.items() if n in _INPUTS | _OUTPUTS and value is not None]


def _replaced(op: ops.Op, make: Any) -> ops.Op:
    moved = {name: make(name, op.fields[name]) for name in _moving(op)}
    return ops.Op(op.kind, {**op.fields, **moved})


def _outline(value: Any, moves: bool = False) -> object:
    """All that must be the same in both passes."""
    if isinstance(value, ops.Op):
        return value.kind, {
            n: _outline(v, n in _INPUTS | _OUTPUTS) for n, v in value.fields.items()
        }
    if isinstance(value, dict):
        return {name: _outline(field) for name, field in value.items()}
    if isinstance(value, torch.Tensor):
        return value.shape, None if moves else (value.data_ptr(), value.stride())
    return value
