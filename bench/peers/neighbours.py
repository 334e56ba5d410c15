"""The kernels that an engine runs before a stage of decoding."""

import functools
import itertools
from collections.abc import Callable

import torch

NONE = "none"  # A prefill's launches follow each other.
_ROWS, _INNER = 32, 1024

Neighbour = Callable[[], object]


def _add() -> Neighbour:
    return functools.partial(torch.zeros(_ROWS, 4096, device="cuda", dtype=torch.bfloat16).add_, 1)


def _product(columns: int, copies: int) -> Neighbour:
    """It goes round several copies of its weights, which therefore come from memory."""
    x = torch.randn(_ROWS, _INNER, device="cuda", dtype=torch.bfloat16)
    weights = itertools.cycle(x.new_empty(copies, columns, _INNER).normal_())
    out = x.new_empty(_ROWS, columns)
    return lambda: torch.mm(x, next(weights).T, out=out)


# The projection is that of V4-Flash's queries, in bf16.
NEIGHBOURS: dict[str, Callable[[], Neighbour]] = {
    "add": _add,
    "small": functools.partial(_product, 2048, 32),
    "projection": functools.partial(_product, 32768, 4),
}
