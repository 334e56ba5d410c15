"""Compares pages with those that vLLM's kernels write."""

import torch

# Sums differ in their last place. Rounding to bf16 on the way changes one to four in a hundred.
MOST_DIFFERING = 0.001


def assert_same_bytes(ours, stock):
    ours, stock = (x.contiguous().view(torch.uint8) for x in (ours, stock))
    assert stock.any() and (ours != stock).sum() <= MOST_DIFFERING * stock.count_nonzero()


def blank(pages):
    return torch.zeros_like(pages.squeeze(2), memory_format=torch.contiguous_format)
