"""The inputs of each operation, in no engine's terms.

A batch gives the same values in every process. Shapes are DeepSeek-V4-Flash's, with 64 heads.
"""

import functools
import random

import torch
from torch import Tensor

CONTEXT = 131072
MAX_DECODE = 256
PAGE_ROWS = 64
HEADS = 64
WINDOW = 128
POOL = 4  # Tokens in a pooled index key.
EPS = 1e-6
ROW_BYTES = {"KV584": 584, "KV656": 656, "INDEX_FP8": 132}


@functools.cache
def rope_table(device: str) -> Tensor:
    """Returns 32 cosines, then 32 sines, for each position."""
    frequencies = 160000.0 ** (torch.arange(32, device=device) / -32)
    angles = torch.outer(torch.arange(CONTEXT, device=device), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@functools.cache
def _context_table(sequences: int, width: int, device: str) -> Tensor:
    generator = torch.Generator(device).manual_seed(0)
    return torch.randint(1 << 16, (sequences, width), generator=generator, device=device).int()


class Batch:
    """A step's tokens: one of each sequence up to MAX_DECODE, or else one prefill chunk.

    Over consecutive `number`s, decode tokens take each place in a group of 128 in turn, so they end
    groups exactly as often as in service. The first token of batch 0 ends one.
    """

    def __init__(self, tokens: int, number: int, device: str) -> None:
        self.tokens, self.device = tokens, device
        self.is_decode = tokens <= MAX_DECODE
        self.sequences = tokens if self.is_decode else 1
        self.each = tokens // self.sequences
        self._generator = torch.Generator(device).manual_seed(number)
        self.bytes = 0  # Of the inputs made so far.
        self.activations: list[Tensor] = []  # Those of them that an earlier kernel writes.
        token = torch.arange(tokens, device=device)
        if self.is_decode:
            group = self.integers(64, CONTEXT // 128, tokens, dtype=torch.int64)
            self.positions = group * 128 + 127 - (token + number * tokens) % 128
        else:
            self.first = random.Random(number).randrange(1, max(CONTEXT // tokens, 2)) * tokens
            self.positions = token + self.first
        self._request = token // self.each
        self.requests = self._request.int()

    @functools.cached_property
    def seq_lens(self) -> Tensor:
        return (self.positions[self.each - 1 :: self.each] + 1).int()

    @functools.cached_property
    def query_starts(self) -> Tensor:
        return torch.arange(0, self.tokens + 1, self.each, dtype=torch.int32, device=self.device)

    @functools.cached_property
    def valid(self) -> Tensor:
        return torch.ones(self.tokens, dtype=torch.bool, device=self.device)

    @property
    def rope(self) -> Tensor:
        return rope_table(self.device)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        values = torch.randn(shape, dtype=dtype, generator=self._generator, device=self.device)
        self.bytes += values.nbytes
        return values

    def integers(self, low: int, end: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        values = torch.randint(
            low, end, shape, dtype=dtype, generator=self._generator, device=self.device
        )
        self.bytes += values.nbytes
        return values

    def produced(self, tensor: Tensor) -> Tensor:
        self.activations.append(tensor)
        return tensor

    def activation(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """Returns normal values of this shape for each token."""
        return self.produced(self.normal(self.tokens, *shape, dtype=dtype))

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device=self.device)

    def table(self, ratio: int) -> Tensor:
        """Returns a block table over the whole context. All layers share it, as in an engine."""
        return _context_table(self.sequences, CONTEXT // ratio // PAGE_ROWS, self.device)

    def ring_slots(self, rows: int, ratio: int = 1) -> Tensor:
        """Returns each token's slot if every sequence has a ring of so many rows."""
        return self._request * rows + self.positions // ratio % rows


class Pages:
    """A paged cache as bytes, [pages, page stride]."""

    def __init__(self, batch: Batch, layout: str, count: int, rows: int = PAGE_ROWS) -> None:
        self.layout, self.rows = layout, rows
        unit = 576 if layout == "KV584" else 16
        stride = -(-rows * ROW_BYTES[layout] // unit) * unit
        self.data = torch.zeros(count, stride, dtype=torch.uint8, device=batch.device)
        batch.bytes += self.data.nbytes

    def by_row(self) -> Tensor:
        """Returns the shape that consumers declare: [pages, rows, row bytes]."""
        width = ROW_BYTES[self.layout]
        return torch.unflatten(self.data[:, : self.rows * width], 1, (self.rows, width))

    def decoded(self) -> Tensor:
        """Returns every row in fp32."""
        if self.layout == "KV656":
            rows = self.data.view(-1, 656)
            values, scales, tail = rows[:, :512], rows[:, 512:528], rows[:, 528:]
            scales = scales.view(torch.float32)
        else:
            width, scale_width = (576, 8) if self.layout == "KV584" else (128, 4)
            split = self.rows * width
            rows = self.data[:, :split].reshape(-1, width)
            scales = self.data[:, split : split + self.rows * scale_width].reshape(-1, scale_width)
            if self.layout == "INDEX_FP8":
                return rows.view(torch.float8_e4m3fn).float() * scales.view(torch.float32)
            values, tail = rows[:, :448], rows[:, 448:]
            scales = torch.exp2(scales[:, :7].float() - 127)
        groups = values.view(torch.float8_e4m3fn).float().unflatten(1, (scales.shape[1], -1))
        return torch.cat([(groups * scales[..., None]).flatten(1), tail.view(torch.bfloat16)], 1)


class Destination(Pages):
    """Empty pages, with a slot for each token that ends a group and -1 for the others."""

    def __init__(self, batch: Batch, layout: str, ratio: int = 1) -> None:
        rows = min(PAGE_ROWS, 256 // ratio)
        pages_each = max(batch.each // ratio // rows, 1)
        super().__init__(batch, layout, batch.sequences * pages_each, rows)
        self.slots = batch.ring_slots(pages_each * rows, ratio)
        if ratio > 1:
            self.slots.masked_fill_(batch.positions % ratio != ratio - 1, -1)


class QueryAndWindow:
    """V4.1's query has no norm. With `norm_kv`, no earlier stage need have normalized kv."""

    def __init__(self, batch: Batch, norm_q: bool = True, norm_kv: bool = False) -> None:
        self.batch, self.norm_q, self.norm_kv = batch, norm_q, norm_kv
        self.q = batch.activation(HEADS, 512)
        # Already normalized, so a kernel that includes this norm stores the same row.
        self.kv = batch.produced(
            torch.nn.functional.rms_norm(batch.normal(batch.tokens, 512), [512])
        )
        self.out = Destination(batch, "KV584")


class Compressor:
    """`history` is [sequences, members, input]: earlier inputs, by position modulo members."""

    def __init__(self, batch: Batch, ratio: int, width: int) -> None:
        self.batch, self.ratio, self.width = batch, ratio, width
        self.members, self.projected = (8, 2 * width) if ratio == 4 else (128, width)
        self.kv_score = batch.activation(2 * self.projected, dtype=torch.float32)
        self.ape = batch.normal(ratio, self.projected, dtype=torch.float32)
        self.weight = batch.normal(width).tanh_().add_(2)
        self.history = batch.normal(
            batch.sequences, self.members, 2 * self.projected, dtype=torch.float32
        )
        self.out = Destination(batch, "KV584" if width == 512 else "INDEX_FP8", ratio)
        # A ring with room for this step's tokens beside the history.
        self.ring_rows = 1 << (batch.each + self.members - 2).bit_length()

    def ring(self) -> Tensor:
        """Returns the history as [sequences, ring_rows, input]. It may be the same memory."""
        repeats = self.ring_rows // self.members
        return self.history if repeats == 1 else self.history.repeat(1, repeats, 1)

    def ape_by_member(self) -> Tensor:
        """Returns [members, width]."""
        return torch.cat(self.ape.split(self.width, dim=1))

    def paged_state(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns pages whose scores include the APE, their table by position, and the slots."""
        page_rows = 4 if self.ratio == 4 else 8
        state = self.ring()
        state.unflatten(1, (-1, self.ratio))[..., self.projected :] += self.ape
        batch = self.batch
        table = ring_table(
            batch.sequences, self.ring_rows // page_rows, CONTEXT // page_rows, batch.device
        )
        return state.view(-1, page_rows, state.shape[-1]), table, batch.ring_slots(self.ring_rows)


@functools.cache
def ring_table(sequences: int, pages_each: int, width: int, device: str) -> Tensor:
    """Returns a block table whose rows go round each sequence's own pages."""
    first = torch.arange(sequences, device=device)[:, None] * pages_each
    return (first + torch.arange(width, device=device) % pages_each).int()


class IndexQuery:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.q = batch.activation(HEADS, 128)
        self.weights = batch.activation(HEADS)


class IndexKeys:
    """GLM-5's keys, to be normalized, rotated and stored."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.k = batch.activation(128)
        self.weight, self.bias = batch.normal(2, 128, dtype=torch.float32)
        self.out = Destination(batch, "INDEX_FP8")


class Latents:
    """V3.2's KV, already normalized and rotated."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.latent = batch.activation(512)
        self.k_rope = batch.activation(64)
        self.out = Destination(batch, "KV656")


class QueryParts:
    """V3.2's query, already rotated. `nope` is a batched product's, so it lies head by head."""

    def __init__(self, batch: Batch, dtype: torch.dtype, heads: int = HEADS) -> None:
        self.nope = batch.produced(batch.normal(heads, batch.tokens, 512)).transpose(0, 1)
        self.rope = batch.activation(heads, 64)
        self.is_fp8 = dtype == torch.float8_e4m3fn

    def empty(self) -> Tensor:
        dtype = torch.float8_e4m3fn if self.is_fp8 else torch.bfloat16
        return self.rope.new_empty(*self.rope.shape[:2], 576, dtype=dtype)


class PooledKeys:
    """GLM-5.3-Flash's keys, already normalized. A prefill chunk holds whole pools.

    `history` is [keys or gates, owners, POOL, 128], by position modulo POOL. Engines reserve
    number 0, so sequence i is owner i + 1, and in a decode batch it writes page i + 1.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.k, self.gate = batch.produced(batch.normal(2, batch.tokens, 128))
        self.ape = batch.normal(POOL, 128, dtype=torch.float32)
        self.history = batch.normal(2, batch.sequences + 1, POOL, 128)
        self.owners, self.history_slots = batch.requests + 1, batch.ring_slots(POOL) + POOL
        self.out = Destination(batch, "INDEX_FP8", POOL)
        self.out.data = torch.nn.functional.pad(self.out.data, (0, 0, 1, 0))
        self.out.slots[self.out.slots >= 0] += PAGE_ROWS

    def table(self, pages_each: int, width: int) -> Tensor:
        """Returns a row for each sequence, which goes round its owner's pages."""
        return ring_table(self.batch.sequences + 1, pages_each, width, self.batch.device)[1:]

    def by_pool(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns a prefill chunk's keys and gates as [pools, POOL, 128], and each pool's slot."""
        slots = self.out.slots[POOL - 1 :: POOL].contiguous()
        return self.k.view(-1, POOL, 128), self.gate.view(-1, POOL, 128), slots


class CompressedRows:
    """Where a compressor's rows lie, in pages that each cover PAGE_TOKENS tokens."""

    PAGE_TOKENS = 256

    def __init__(self, batch: Batch, ratio: int) -> None:
        self.batch, self.ratio = batch, ratio
        self.page_rows, self.width = self.PAGE_TOKENS // ratio, CONTEXT // ratio
        self.table = batch.table(self.PAGE_TOKENS // PAGE_ROWS)
        pages = self.table[batch.requests, batch.positions // self.PAGE_TOKENS]
        self.token_slots = pages * self.PAGE_TOKENS + batch.positions % self.PAGE_TOKENS

    def empty(self) -> tuple[Tensor, Tensor]:
        """Returns room for every row's slot, and for the lengths."""
        requests = self.batch.requests
        return requests.new_empty(len(requests), self.width), torch.empty_like(requests)


class SelectedPools:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.pools = batch.produced(batch.integers(0, 2048, batch.tokens, 512))


class Attended:
    """Attention's results. One token in 16 had no index."""

    def __init__(self, batch: Batch) -> None:
        self.lengths = ((batch.positions + 1) % 16).int()
        self.lse = batch.activation(HEADS, dtype=torch.float32)
        self.out = batch.activation(HEADS, 512)


class Moves:
    """Rows of six layers to be moved. Half of the destinations are sources too."""

    def __init__(self, batch: Batch, layouts: tuple[str, ...]) -> None:
        rows = batch.tokens
        count = -(-2 * rows // PAGE_ROWS)
        self.views = [Pages(batch, layout, count) for layout in layouts * 6]
        for view in self.views:
            view.data = batch.integers(0, 256, *view.data.shape, dtype=torch.uint8)
        slots = batch.shuffled(count * PAGE_ROWS)
        self.sources, self.destinations = slots[:rows], slots[(rows + 1) // 2 :][:rows].clone()


class TopK:
    """Selected rows, all valid. `counted` asks for compaction and lengths."""

    def __init__(self, batch: Batch, top_k: int, ratio: int, counted: bool = True) -> None:
        self.batch, self.top_k, self.counted = batch, top_k, counted
        self.indices = batch.produced(batch.integers(0, CONTEXT // ratio, batch.tokens, top_k))
        self.table, self.pages = batch.table(ratio), 1 << 16


class PrefillIndices:
    """Top-k rows of a ratio-4 layer, to be joined with the window."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.indices = batch.produced(batch.integers(0, 2048, batch.tokens, 512))
        gathered = batch.each + WINDOW - 1
        self.gather_lens = torch.full_like(batch.seq_lens, gathered)
        self.window_offset = CONTEXT // 4
        self.request_rows = self.window_offset + gathered


class Gather:
    """Full pages, which four requests share equally. A row counts as a token."""

    REQUESTS = 4

    def __init__(self, batch: Batch, layout: str) -> None:
        self.batch, self.rows = batch, batch.tokens
        self.each = self.rows // self.REQUESTS
        count = self.rows // PAGE_ROWS
        self.pages = Pages(batch, layout, count)
        # These bytes are finite as part of any number.
        self.pages.data = batch.integers(56, 68, *self.pages.data.shape, dtype=torch.uint8)
        self.table = batch.shuffled(count).int().view(self.REQUESTS, -1)
        self.starts = self.table.new_empty(self.REQUESTS + 1)
        torch.arange(0, self.rows + 1, self.each, out=self.starts)
        self.seq_lens = self.starts.diff()

    def empty(self, width: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return self.table.new_empty(self.rows, width, dtype=dtype)


def slots_of(table: Tensor) -> Tensor:
    """Turns a table of pages into one of slots."""
    row = torch.arange(PAGE_ROWS, dtype=torch.int32, device=table.device)
    return (table[..., None] * PAGE_ROWS + row).flatten(1)
