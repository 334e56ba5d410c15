"""The inputs of V4's first and last stages, of V4.1's compressor, and of DSpark's window."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bench.peers import inputs
from bench.peers.inputs import HEADS, PAGE_ROWS, WINDOW

GROUP_HEADS = 8


class LowRank:
    """What the layer's first product gives. If `kv_later`, a side may leave kv to its insert."""

    def __init__(self, batch: inputs.Batch, kv_later: bool = False) -> None:
        self.kv_later = kv_later
        self.q, self.kv = batch.activation(1024 + 512).split([1024, 512], dim=1)
        self.q_weight, self.kv_weight = batch.normal(1024), batch.normal(512)
        self.q_out, self.kv_out = self.q.new_empty(self.q.shape), self.kv.new_empty(self.kv.shape)

    def norms(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Returns the input, weight and output of each norm that cannot wait."""
        both = [(self.q, self.q_weight, self.q_out), (self.kv, self.kv_weight, self.kv_out)]
        return both[:1] if self.kv_later else both

    def results(self, q: Tensor, kv: Tensor) -> dict[str, Tensor]:
        return {"q": q} if self.kv_later else {"q": q, "kv": kv}


class Output:
    """Attention's result, to be turned back and quantized."""

    GROUPS = HEADS // GROUP_HEADS

    def __init__(self, batch: inputs.Batch) -> None:
        self.batch = batch
        self.attention = batch.activation(HEADS, 512)

    def results(self, made: Sequence[Tensor]) -> dict[str, Tensor]:
        """Takes values [T, G, D] and their scales [T, G, ...], in fp32 or packed."""
        values, scales = made
        if scales.dtype == torch.int32:
            scales = torch.exp2(scales.flatten().contiguous().view(torch.uint8).float() - 127)
        decoded = values.float().reshape(-1, 128).mul_(scales.reshape(-1, 1))
        return {"output": decoded.view(-1, 512)}


class LatentCompressor:
    """`ring` holds earlier inputs by position. Engines reserve slot 0, so page 0 stays empty."""

    RING_ROWS = 8

    def __init__(self, batch: inputs.Batch, ratio: int) -> None:
        self.batch, self.ratio = batch, ratio
        self.kv_score = batch.produced(batch.normal(batch.tokens, 512 * ratio).float())
        self.weight = batch.normal(512).tanh_().add_(2)
        self.ring = batch.normal(batch.sequences, self.RING_ROWS, 1024, dtype=torch.float32)
        self.ring_slots = batch.ring_slots(self.RING_ROWS)
        self.latent = self.weight.new_empty(batch.tokens, 512)
        self.out = inputs.Destination(batch, "KV584", ratio)
        self.out.data = torch.nn.functional.pad(self.out.data, (0, 0, 1, 0))
        self.out.slots[self.out.slots >= 0] += PAGE_ROWS

    def results(self, _: object, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        latent = self.latent.masked_fill(self.out.slots[:, None] < 0, 0)
        return {"latent": latent, "pages": self.out.decoded().to(dtype)}


class DraftBlocks:
    """A block of draft tokens for each token of the batch, which is the block's last."""

    BLOCK = 5

    def __init__(self, batch: inputs.Batch) -> None:
        self.batch, self.table = batch, batch.table(1)
        back = torch.arange(1 - self.BLOCK, 1, device=batch.device)
        self.positions = (batch.positions[:, None] + back).flatten()
        self.requests = batch.requests.repeat_interleave(self.BLOCK)
        self.valid = batch.valid.repeat_interleave(self.BLOCK)
        self.query_starts = batch.query_starts * self.BLOCK
        self.width = -(-(WINDOW + self.BLOCK) // 64) * 64
        self.slots = self.requests.new_empty(len(self.requests), 1, self.width)
        self.lengths = torch.empty_like(self.requests)

    def results(self, _: object) -> dict[str, Tensor]:
        return {"indices": self.slots, "lengths": self.lengths}
