"""Tells one set of weights from another."""

import ctypes
import hashlib
from collections.abc import Iterable

import torch

_ROW_WORDS = 16384
_BATCH_ROWS = 256


def fingerprint(named_tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Returns a digest of the tensors' names, types, shapes and bytes, the same on every device.

    Each 64 KiB is first reduced where it lies, to a sum of its 32-bit words times fixed random
    64-bit keys, so a GPU's weights need not cross the bus. A change escapes that sum with a chance
    of at most 2^-32. It is no defence against somebody who looks for a collision.
    """
    random = bytearray(hashlib.shake_128(b"attnprep").digest(8 * _ROW_WORDS))
    keys = torch.frombuffer(random, dtype=torch.int64)
    digest = hashlib.sha256()
    for name, tensor in sorted(named_tensors, key=lambda named: named[0]):
        digest.update(repr((name, str(tensor.dtype), tuple(tensor.shape))).encode())
        if tensor.numel() == 0:
            continue
        keys = keys.to(tensor.device)
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        batches = data.split(4 * _ROW_WORDS * _BATCH_ROWS)
        sums = torch.cat([(_rows(batch) * keys).sum(1) for batch in batches]).cpu()
        digest.update(ctypes.string_at(sums.data_ptr(), sums.nbytes))
    return digest.hexdigest()


def _rows(data: torch.Tensor) -> torch.Tensor:
    """Returns a copy of the bytes as rows of words, filled up with zeros."""
    padding = data.new_zeros(-len(data) % (4 * _ROW_WORDS))
    return torch.cat([data, padding]).view(torch.int32).view(-1, _ROW_WORDS)
