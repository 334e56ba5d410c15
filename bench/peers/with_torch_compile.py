"""The baseline where no peer has a kernel: the operation's formula under torch.compile."""

import torch
from torch import Tensor

from bench.peers import inputs, side
from bench.peers.inputs import PAGE_ROWS
from bench.peers.side import Work

# A page holds the first part of all its rows, then the second. Sizes are in 32-bit words.
_PARTS = {"KV656": (164, 0), "INDEX_FP8": (32, 1)}


def _words(slots: Tensor, layout: str) -> Tensor:
    """Returns where each word of these rows lies in its view."""
    first, second = _PARTS[layout]
    page, row = slots[:, None] // PAGE_ROWS, slots[:, None] % PAGE_ROWS
    word = torch.arange(first + second, device=slots.device)
    within = torch.where(word < first, row * first, (PAGE_ROWS - 1) * first + row * second) + word
    return page * PAGE_ROWS * (first + second) + within


def _move_rows(views: list[tuple[str, Tensor]], sources: Tensor, destinations: Tensor) -> None:
    rows = [words[_words(sources, layout)] for layout, words in views]
    for (layout, words), moved in zip(views, rows, strict=True):
        words[_words(destinations, layout)] = moved


class TorchCompile(side.Side):
    def __init__(self) -> None:
        self._move_rows = torch.compile(
            _move_rows, fullgraph=True, dynamic=False, options={"compile_threads": 1}
        )

    def move_rows(self, given: inputs.Moves) -> Work:
        views = [(view.layout, view.data.view(torch.int32).flatten()) for view in given.views]
        return side.changes(
            lambda: self._move_rows(views, given.sources, given.destinations),
            *(view.data for view in given.views),
        )
