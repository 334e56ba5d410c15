"""Which region holds a tensor, and how long regions and leases live."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import math
import threading
import time
import weakref
from collections.abc import Iterable

import torch

from attnprep import _device, errors
from attnprep._connection import Connection
from attnprep._encoding import DTYPES, MAX_REMEMBERED, Locator
from attnprep.v1 import service_pb2, sharing_pb2, tensor_pb2

_SWEEP_SECONDS = 0.25
_WORKSPACE = 0  # It has no id.
_MAX_SPARES = 1024

# An output's offset in the workspace, its type, and then its shape.
_Place = tuple[int, ...]
# A tensor there, its storage, and its end in the workspace.
_View = tuple[torch.Tensor, torch.UntypedStorage, int]


@dataclasses.dataclass(slots=True, eq=False)
class _Region:
    start: int
    end: int
    id: int
    allocation: int  # Device.identify's answer for the client's own memory, else 0.
    unmap: _device.Unmap | None = None


class _Lease:
    """An attribute of a leased tensor's storage, so that it lives as long as any view of it."""

    __slots__ = ("memory", "offset")

    def __init__(self, memory: Memory, offset: int) -> None:
        self.memory = memory
        self.offset = offset

    def __del__(self) -> None:
        self.memory.dropped.append(self.offset)


class Memory(Locator):
    """A connection's regions and leases. The connection is closed when this is collected.

    Hold the connection's lock around every method. Finalizers run at any moment, so they only leave
    a note, which the next call acts on.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._identify = connection.device.identify
        self._starts: list[int] = []
        self._regions: list[_Region] = []  # In the order of _starts.
        # By offset in the workspace: the id, the end, and the streams that read it.
        self._leases: dict[int, tuple[int, int, list[int]]] = {}
        self.dropped: collections.deque[int] = collections.deque()
        self.unused: collections.deque[_Region] = collections.deque()
        # Tensors that nobody has seen yet, for the places that outputs have had.
        self._spares: dict[_Place, _View] = {}
        self._to_restock: list[_Place] = []
        self._sweeping = False
        # With the client's own allocations that each depends on.
        self._remembered: dict[object, tuple[list[bytes], dict[int, int]]] = {}
        with torch.inference_mode(False):
            self._blanks: dict[int, torch.Tensor] = {
                number: torch.empty(0, dtype=dtype, device=connection.device.torch_device)
                for dtype, number in DTYPES.items()
            }
        weakref.finalize(self, _close, connection, self.unused)
        self.workspace = self.map(connection.hello.workspace).untyped_storage()

    def map(self, region: sharing_pb2.Region) -> torch.Tensor:
        """Returns the service's memory as bytes. The id is released after the last view of it."""
        self.sweep()
        try:
            address, unmap = self.connection.device.map(region)
        except errors.Error:
            self.connection.release([region.id])
            raise
        entry = _Region(address, address + region.bytes, region.id, 0, unmap)
        self._insert(entry)
        with torch.inference_mode(False):
            owner, tensor = self.connection.device.wrap(address, region.bytes)
        weakref.finalize(owner, _note_unused, self.connection, self.unused, entry).atexit = False
        return tensor

    def locate(self, tensor: torch.Tensor) -> tuple[int, int]:
        """Returns a tensor's region and offset. Registers its allocation if that is new."""
        address = tensor.data_ptr()
        region = self._regions[bisect.bisect(self._starts, address) - 1]
        if not region.start <= address < region.end or (
            region.allocation and region.allocation != self._identify(address)
        ):
            if tensor.numel() == 0:
                return 0, 0
            region = self._register(tensor)
        offset = address - region.start
        if region.id != _WORKSPACE:
            return region.id, offset
        start = offset if offset in self._leases else self._lease_at(offset)
        return self._leases[start][0], offset - start

    def remember(self, key: object, encoded: list[bytes], tensors: Iterable[torch.Tensor]) -> None:
        allocations = {}
        for address in (tensor.data_ptr() for tensor in tensors):
            region = self._regions[bisect.bisect(self._starts, address) - 1]
            if not region.start <= address < region.end or region.id == _WORKSPACE:
                return
            if region.allocation:
                allocations[region.start] = region.allocation
        if len(self._remembered) >= MAX_REMEMBERED:
            self._remembered.clear()
        self._remembered[key] = encoded, allocations

    def recall(self, key: object) -> list[bytes] | None:
        found = self._remembered.get(key)
        if found is None:
            return None
        for start, allocation in found[1].items():
            if self._identify(start) != allocation:
                return None
        return found[0]

    def _lease_at(self, offset: int) -> int:
        for start, (_, end, _) in self._leases.items():
            if start <= offset < end:
                return start
        raise errors.InvalidArgumentError("it is in the workspace, but its lease has ended")

    def _register(self, tensor: torch.Tensor) -> _Region:
        device = self.connection.device
        if tensor.device != device.torch_device:
            raise errors.NotExportableError(
                f"it is on {tensor.device}, but the service runs on {device.torch_device}; "
                f"{_device.CURE}"
            )
        start, size, handle = device.export(tensor.data_ptr())
        self.sweep()
        response = self.connection.call(service_pb2.RegisterRegionRequest(handle=handle))
        region = _Region(start, start + size, response.region.id, self._identify(start))
        self._insert(region)
        if not self._sweeping:
            self._sweeping = True
            threading.Thread(target=_keep_sweeping, args=[weakref.ref(self)], daemon=True).start()
        return region

    def regions(self) -> list[tuple[int, int, int]]:
        """Returns the id, address and size of every region and lease."""
        start = self.workspace.data_ptr()
        leases = [(id, start + at, end - at) for at, (id, end, _) in self._leases.items()]
        return leases + [(r.id, r.start, r.end - r.start) for r in self._regions if r.id]

    def _insert(self, region: _Region) -> None:
        place = bisect.bisect(self._starts, region.start)
        self._starts.insert(place, region.start)
        self._regions.insert(place, region)

    def _remove(self, regions: list[_Region]) -> None:
        for region in regions:
            place = self._regions.index(region)  # A cache that is open twice has one address.
            del self._starts[place], self._regions[place]
            if region.unmap is not None:
                region.unmap()
        if regions:
            self._remembered.clear()
            self.connection.release([region.id for region in regions])

    def sweep(self) -> None:
        """Releases the allocations that PyTorch has freed, which the service would keep alive."""
        self._remove(
            [r for r in self._regions if r.allocation and r.allocation != self._identify(r.start)]
        )

    def unmap_unused(self) -> None:
        """Unmaps and releases the regions that no tensor views. It waits for the device."""
        self._remove([self.unused.popleft() for _ in range(len(self.unused))])

    def lease(self, outputs: Iterable[tensor_pb2.Output], stream: int) -> list[torch.Tensor]:
        """Returns tensors that keep their leases."""
        tensors = []
        for output in outputs:
            described, start = output.tensor, output.workspace_offset
            place = (start, described.dtype, *described.shape[:])
            spare = self._spares.pop(place, None)
            tensor, storage, end = spare or self._view(place)
            storage.lease = _Lease(self, start)  # type: ignore[attr-defined]
            self._leases[start] = (output.lease, end, [stream])
            self._to_restock.append(place)
            tensors.append(tensor)
        return tensors

    def restock(self) -> None:
        """Makes tensors ahead, in a call's idle time: outputs come back to the same few places."""
        if len(self._spares) >= _MAX_SPARES:
            self._spares.clear()
        while self._to_restock:
            place = self._to_restock.pop()
            self._spares[place] = self._view(place)

    def _view(self, place: _Place) -> _View:
        start, dtype, *shape = place
        blank = self._blanks[dtype]
        end = start + blank.itemsize * math.prod(shape)
        storage = _slice(self.workspace, slice(start, end))
        return blank.detach().set_(storage, 0, shape, ()), storage, end

    def add_reader(self, tensor: torch.Tensor, stream: int) -> None:
        """Makes the release of a tensor's lease wait for one more stream."""
        offset = tensor.data_ptr() - self.workspace.data_ptr()
        if 0 <= offset < self.workspace.nbytes():
            readers = self._leases[self._lease_at(offset)][2]
            if stream not in readers:
                readers.append(stream)

    def take_dropped(self, stream: int) -> tuple[list[int], list[sharing_pb2.Fence]]:
        """Returns the leases that no tensor views, and a fence for each reader but `stream`."""
        ids, others, alone = [], set(), [stream]
        for _ in range(len(self.dropped)):
            offset = self.dropped.popleft()
            lease, _, readers = self._leases[offset]
            if readers != alone:
                if any(map(self.connection.device.capturing, readers)):
                    self.dropped.append(offset)
                    continue
                others.update(readers)
            ids.append(lease)
            del self._leases[offset]
        others.discard(stream)
        return ids, [self.connection.timeline(other).signal() for other in others]

    def close(self) -> None:
        """Ends the connection. Memory stays mapped for as long as a tensor views it."""
        self.workspace = torch.UntypedStorage()
        self._spares.clear()
        _close(self.connection, self.unused)


# UntypedStorage.__getitem__ is this behind a check for the meta device that takes twice as long.
_slice = vars(torch._C.StorageBase)["__getitem__"]


def _close(connection: Connection, unused: collections.deque[_Region]) -> None:
    connection.close()
    while unused:
        _note_unused(connection, unused, unused.pop())


def _note_unused(
    connection: Connection, unused: collections.deque[_Region], region: _Region
) -> None:
    if not connection.closed:
        unused.append(region)
    elif region.unmap is not None:
        region.unmap()


def _keep_sweeping(reference: weakref.ref[Memory]) -> None:
    while (memory := reference()) is not None and memory.connection.ended is None:
        with memory.connection.lock:
            memory.sweep()
        del memory
        time.sleep(_SWEEP_SECONDS)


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

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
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
        storage = _slice(block.untyped_storage(), slice(start, start + size))
        storage.block = _Block(block, free)
        return storage  # type: ignore[no-any-return]

    def _allocate(self, size: int) -> torch.Tensor:
        request = service_pb2.AllocateRegionRequest(bytes=size)
        try:
            response = self._memory.connection.call(request)
        except errors.ResourceExhaustedError:
            self.clear()
            self._memory.unmap_unused()
            response = self._memory.connection.call(request)
        return self._memory.map(response.region)

    def clear(self) -> None:
        """Lets go of the free blocks, and so of the regions that have no other."""
        for free in self._free.values():
            free.clear()
