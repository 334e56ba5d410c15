"""What attnprep and each peer provide to be timed, and how their results are compared."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bench.peers import inputs

Results = dict[str, Tensor]

# A row's relative error. fp32 holds decoded FP8, where two scale rules differ by about 0.04.
# fp16 holds rows that a peer rounds to four bits before it stores them.
_TOLERANCES = {torch.float32: 0.08, torch.bfloat16: 0.01, torch.float16: 0.16}


@dataclasses.dataclass
class Work:
    """One operation on one set of inputs.

    Attributes:
        branches: Each launches kernels on the current stream. They do not depend on each other.
        results: Takes what the branches returned, and gives the operation's results by name.
    """

    branches: Sequence[Callable[[], Any]]
    results: Callable[..., Results]


def writes(pages: inputs.Pages, launch: Callable[[], Any]) -> Work:
    return Work([launch], lambda _: {"pages": pages.decoded()})


def maps(launch: Callable[[], Any]) -> Work:
    """`launch` returns indices, or indices and lengths."""

    def results(made: Any) -> Results:
        if isinstance(made, Tensor):
            return {"indices": made}
        return {"indices": made[0], "lengths": made[1]}

    return Work([launch], results)


def changes(launch: Callable[[], Any], *tensors: Tensor) -> Work:
    """`launch` works in place, and the bytes of `tensors` must then match exactly."""
    return Work(
        [launch], lambda _: {"bytes": torch.cat([t.view(torch.uint8).flatten() for t in tensors])}
    )


def packs(launch: Callable[[], Any], out: Tensor) -> Work:
    """A bf16 query is a copy, and an FP8 one is compared by its values."""
    if out.dtype == torch.bfloat16:
        return gathers(launch, out)
    return Work([launch], lambda _: {"query": out.float()})


def gathers(launch: Callable[[], Any], *outputs: Tensor) -> Work:
    """The bytes of `outputs`, or else of what `launch` returns, must match exactly."""
    return Work(
        [launch],
        lambda made: {f"out {i}": o.view(torch.uint8) for i, o in enumerate(outputs or [made])},
    )


def selects(select: Callable[[], Any], remap: Work, results: Callable[[Tensor], Results]) -> Work:
    """A selection, and then a map of its indices in a launch of its own."""

    def launch() -> Any:
        select()
        return remap.branches[0]()

    return Work([launch], lambda made: results(remap.results(made)["indices"]))


def weighted_query(made: tuple[Tensor, Tensor]) -> Results:
    """Engines split a head's scale differently between its FP8 values and its weight."""
    values, weights = made
    return {"query": values.float() * weights.view(*values.shape[:2], 1)}


def both_queries(values: Tensor, weights: Tensor, rotated: Tensor) -> Results:
    return weighted_query((values, weights)) | {"rotated": rotated}


def mxfp4_query(made: tuple[tuple[Tensor, Tensor], Tensor]) -> Results:
    """A row is all of a token's heads, since a tie in e2m1 is large and engines round it apart."""
    (values, scales), weights = made
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=values.device)
    pairs = values.view(torch.uint8).int()
    decoded = torch.cat([magnitudes, -magnitudes])[torch.stack([pairs & 15, pairs >> 4], dim=-1)]
    factors = torch.exp2(scales.view(torch.uint8).float() - 127).view(len(values), -1, 1)
    query = decoded.view(len(values), -1, 32) * factors
    return {"query": query.flatten(1), "weights": weights.bfloat16()}


class Side:
    """attnprep or a peer. It has a method for each operation that it has kernels for.

    The method has the operation's name, takes its `inputs`, and returns Work. What it does itself
    is not timed, so that is where it rearranges inputs and makes the metadata that layers share.
    """

    hadamard = False  # V4's index queries and keys are rotated.

    # A peer that offers a choice of kernels or launch settings is timed with each of these.
    variants: Sequence[dict[str, bool]] = ({},)
    # Further variants, each timed only in the cases that have one of these operations.
    alternatives: Mapping[tuple[str, ...], dict[str, bool]] = {}

    def stage(self, works: Sequence[Work]) -> Sequence[Callable[[], Any]]:
        """Returns the branches that do all of these independent operations."""
        return [branch for work in works for branch in work.branches]

    def check_faults(self) -> None:
        """Raises if a kernel dropped input, and so did less work."""


def mismatch(expected: Results, actual: Results) -> str | None:
    """Returns None if integers are equal and each row of floats is close."""
    for name, want in expected.items():
        got = actual[name].reshape(want.shape)
        if not want.any():
            return f"attnprep's {name} is all zeros"
        if not want.is_floating_point():
            if wrong := int((got != want).sum()):
                return f"{wrong} of {want.numel()} values of {name} are not attnprep's"
            continue
        error = (got - want).norm(dim=-1, dtype=torch.float32)
        worst = float((error / want.norm(dim=-1, dtype=torch.float32).clamp(min=1e-30)).max())
        if not worst <= _TOLERANCES[got.dtype if got.dtype == torch.float16 else want.dtype]:
            return f"a row of {name} differs from attnprep's by {worst:.3g} of its norm"
    return None
