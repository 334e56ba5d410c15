"""The inputs of a top-k selection, and what of its result all engines must agree on."""

import functools

import torch
from torch import Tensor

from bench.peers import inputs
from bench.peers.inputs import PAGE_ROWS

MAX_TOKENS = 1 << 20  # A decode graph's buffer is as wide as the longest context.
PREFILL_SCORES = 32768
WORKSPACE_BYTES = 1 << 20


@functools.lru_cache(maxsize=1)
def _buffer(rows: int, width: int, filled: int, crowded: bool, device: str) -> Tensor:
    """All layers share it, as in an engine."""
    scores = torch.zeros(rows, width, device=device)
    generator = torch.Generator(device).manual_seed(0)
    if crowded:
        scores[:, :filled].uniform_(0.98, 1.02, generator=generator)
    else:
        scores[:, :filled].normal_(generator=generator)
    return scores


@functools.cache
def _table(rows: int, width: int, device: str) -> Tensor:
    """No page is in it twice, so a slot tells its score."""
    generator = torch.Generator(device).manual_seed(0)
    pages = torch.randperm(rows * width // PAGE_ROWS, generator=generator, device=device)
    return pages.int().view(rows, -1)


@functools.cache
def workspace(device: str) -> Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _chosen(scores: Tensor, lengths: Tensor, columns: Tensor) -> dict[str, Tensor]:
    """Engines order a row and break its ties as they like, so this gives its sorted scores."""
    columns = columns.long().sort().values
    is_own = (columns >= 0) & (columns < lengths[:, None])
    values = scores.gather(1, columns * is_own).masked_fill(~is_own, -torch.inf) + 0.0
    return {
        "scores": values.sort().values.view(torch.int32),
        "distinct entries": (columns.diff() != 0).sum(dim=1) + 1,
    }


class DecodeScores(inputs.TopK):
    """Scores to be selected into `indices` and then mapped to slots.

    Mixed lengths are from half of `longest` to all, which the first row has.
    """

    def __init__(
        self,
        batch: inputs.Batch,
        top_k: int,
        longest: int,
        ratio: int = 1,
        mixed: bool = True,
        crowded: bool = False,
    ) -> None:
        self.batch, self.top_k, self.counted = batch, top_k, False
        self.width = MAX_TOKENS // ratio
        self.scores = _buffer(batch.tokens, self.width, longest, crowded, batch.device)
        batch.bytes += batch.produced(self.scores[:, :longest]).nbytes
        self.lengths = batch.integers(longest // 2 if mixed else longest, longest + 1, batch.tokens)
        self.lengths[0] = longest
        self.table = _table(batch.tokens, self.width, batch.device)
        self.pages = self.table.numel()
        self.indices = self.lengths.new_empty(batch.tokens, top_k)

    @property
    def is_v4(self) -> bool:
        """Engines map V4's selection with `global_topk`, and the others' with `remap_indices`."""
        return self.top_k == 512

    def results(self, slots: Tensor) -> dict[str, Tensor]:
        slots = slots.long().view_as(self.indices)
        place = self.table.flatten().argsort()[(slots // PAGE_ROWS) % self.pages]
        first = torch.arange(len(slots), device=slots.device)[:, None] * self.width
        columns = place * PAGE_ROWS + slots % PAGE_ROWS - first
        return _chosen(self.scores, self.lengths, torch.where(slots < 0, slots, columns))


class PrefillScores:
    """Full rows. The selection stays in `indices`, since prefill reads gathered rows."""

    def __init__(self, batch: inputs.Batch, top_k: int) -> None:
        self.batch, self.top_k = batch, top_k
        self.scores = _buffer(batch.tokens, PREFILL_SCORES, PREFILL_SCORES, False, batch.device)
        batch.bytes += self.scores.nbytes
        self.starts = torch.zeros_like(batch.requests)
        self.lengths = self.starts + PREFILL_SCORES
        self.indices = self.starts.new_empty(batch.tokens, top_k)

    def results(self, _: object) -> dict[str, Tensor]:
        return _chosen(self.scores, self.lengths, self.indices)
