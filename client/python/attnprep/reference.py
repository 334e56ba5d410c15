"""The engine's half of sparse attention in plain PyTorch: slow, but it runs anywhere.

It reads pages as FlashMLA and DeepGEMM do, so it also serves to check their wiring.
"""

import torch

from attnprep import errors
from attnprep.v1 import view_pb2

_FP8 = torch.float8_e4m3fn


def _split_rows(
    pages: torch.Tensor, slots: torch.Tensor, value_bytes: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the values and scales of rows, from pages that keep the two apart."""
    rows = pages.shape[1]
    flat = pages.view(pages.shape[0], -1)
    parts = flat[:, : rows * value_bytes], flat[:, rows * value_bytes :]
    values, scales = (part.unflatten(1, (rows, -1))[slots // rows, slots % rows] for part in parts)
    return values, scales


def _whole_rows(pages: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    return pages.view(torch.uint8)[slots // pages.shape[1], slots % pages.shape[1], 0]


def _scaled(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    groups: torch.Tensor = values.float().unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales.float()[..., None]).flatten(-2)


def _ue8m0(scales: torch.Tensor) -> torch.Tensor:
    return torch.exp2(scales.float() - 127)


def _e2m1(pairs: torch.Tensor) -> torch.Tensor:
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=pairs.device)
    return torch.cat([sizes, -sizes])[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).long()]


def read_rows(pages: torch.Tensor, slots: torch.Tensor, page_format: int = 0) -> torch.Tensor:
    """Decodes rows of `Cache.pages` to fp32 [*slots.shape, width]. A slot of -1 gives zeros.

    Plain FP8 rows are not multiplied by their layer's scale. A copy of the pages needs the
    `page_format` that the original has.
    """
    at = slots.long().clamp(min=0)
    page_format = page_format or getattr(pages, "page_format", 0)
    if page_format == view_pb2.PAGE_FORMAT_KV584:
        values, scales = _split_rows(pages, at, 576)
        nope = _scaled(values[..., :448].view(_FP8), _ue8m0(scales[..., :7]))
        rows = torch.cat([nope, values[..., 448:].view(torch.bfloat16).float()], -1)
    elif page_format in (view_pb2.PAGE_FORMAT_INDEX_FP8, view_pb2.PAGE_FORMAT_INDEX_FP8_PACKED):
        packed = page_format == view_pb2.PAGE_FORMAT_INDEX_FP8_PACKED
        rows = decode_index_keys(*_split_rows(pages, at, 128), packed=packed)
    elif page_format == view_pb2.PAGE_FORMAT_KV528:
        row = _whole_rows(pages, at)
        rows = _scaled(row[..., :512].view(_FP8), _ue8m0(row[..., 512:]))
    elif page_format == view_pb2.PAGE_FORMAT_KV288:
        row = _whole_rows(pages, at)
        rows = _scaled(_e2m1(row[..., :256]), row[..., 256:].view(_FP8))
    elif page_format == view_pb2.PAGE_FORMAT_KV656:
        row = _whole_rows(pages, at)
        nope = _scaled(row[..., :512].view(_FP8), row[..., 512:528].view(torch.float32))
        rows = torch.cat([nope, row[..., 528:].view(torch.bfloat16).float()], -1)
    elif page_format and pages.dtype != torch.uint8:
        rows = _whole_rows(pages, at).view(pages.dtype).float()
    else:
        raise errors.InvalidArgumentError(
            f"the reference does not read {view_pb2.PageFormat.Name(page_format)}"
            if page_format
            else "these pages are not from Cache.pages, so give their page_format"
        )
    return rows.masked_fill(slots[..., None] < 0, 0)


def decode_index_keys(
    values: torch.Tensor, scales: torch.Tensor, *, packed: bool = False
) -> torch.Tensor:
    """Decodes FP8 [..., 128] and the four bytes of each one's scale, fp32 unless `packed`."""
    factors = _ue8m0(scales[..., :1]) if packed else scales.view(torch.float32)
    return _scaled(values.view(_FP8), factors)


def select(
    q: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, visible: torch.Tensor, k: int
) -> torch.Tensor:
    """Scores one request's index keys, and returns the best as int32 [T, k], padded with -1.

    Args:
        q: [T, H, 128].
        weights: [T, H].
        keys: [rows, 128].
        visible: [T], how many of the first rows each token may select.
        k: The most to select.
    """
    scores = torch.einsum("th,thr->tr", weights, (q.float() @ keys.T).relu())
    hidden = torch.arange(len(keys), device=keys.device) >= visible[:, None]
    best = scores.masked_fill(hidden, -torch.inf).topk(min(k, len(keys))).indices
    best = best.masked_fill(best >= visible[:, None], -1)
    return torch.nn.functional.pad(best, (0, k - best.shape[1]), value=-1).int()


def attend(
    q: torch.Tensor,
    kv: torch.Tensor,
    visible: torch.Tensor,
    scale: float,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns fp32 [T, H, 512]: attention whose values are the first 512 elements of its keys.

    Args:
        q: [T, H, width].
        kv: [rows, width], or [T, rows, width] for each token's own.
        visible: bool [T, rows].
        scale: The softmax's.
        sinks: [H], a logit that takes part in each head's softmax and has no value.
    """
    logits = (q.float() @ kv.float().mT * scale).masked_fill(~visible[:, None], -torch.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.float().expand(len(q), -1)[..., None]], -1)
    return logits.softmax(-1)[..., : kv.shape[-2]] @ kv[..., :512].float()


def listed(indices: torch.Tensor, rows: int) -> torch.Tensor:
    """Returns bool [T, rows], true for the rows that a token's indices name."""
    mask = indices.new_zeros(len(indices), rows + 1, dtype=torch.bool)
    return mask.scatter_(1, indices.long() + 1, True)[:, 1:]
