"""The allocator behind `Client.empty`."""

from __future__ import annotations

import torch

from attnprep import errors
from attnprep._regions import Regions
from attnprep.v1 import service_pb2


class _Block:
    """An attribute of a storage from `Pool`, which puts the memory back."""

    def __init__(self, memory: torch.Tensor, free: list[torch.Tensor]) -> None:
        self._memory = memory
        self._free = free

    def __del__(self) -> None:
        self._free.append(self._memory)


class Pool:
    """Caches memory of the service. As in PyTorch, only its own stream reuses a block."""

    _GRANULE = 2 << 20

    def __init__(self, regions: Regions) -> None:
        self._regions = regions
        self._free: dict[tuple[int, int], list[torch.Tensor]] = {}

    def take(self, size: int, stream: int) -> torch.UntypedStorage:
        # Powers of two for blocks that share a region; above that, four sizes to an octave.
        octave = 1 << (max(size, 512) - 1).bit_length()
        step = octave if size <= self._GRANULE else max(octave // 8, self._GRANULE)
        rounded = -(-max(size, 1) // step) * step
        if not self._free.get((rounded, stream)):
            blocks = self._allocate(max(rounded, self._GRANULE)).split(rounded)
            self._free.setdefault((rounded, stream), []).extend(blocks)
        free = self._free[rounded, stream]
        block = free.pop()
        start = int(block.storage_offset())
        storage = block.untyped_storage()[start : start + size]
        storage.block = _Block(block, free)
        return storage  # type: ignore[no-any-return]

    def _allocate(self, size: int) -> torch.Tensor:
        request = service_pb2.AllocateRegionRequest(bytes=size)
        try:
            response = self._regions.connection.call(request)
        except errors.ResourceExhaustedError:
            self.clear()
            self._regions.unmap_unused()
            response = self._regions.connection.call(request)
        return self._regions.map(response.region)

    def clear(self) -> None:
        """Lets go of the free blocks, and so of the regions that have no other."""
        for free in self._free.values():
            free.clear()
