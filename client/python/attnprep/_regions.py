"""Which region holds a tensor, and how long regions live."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import threading
import time
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from attnprep import _descriptors, _device, errors
from attnprep._connection import Connection
from attnprep._encoding import Locator, memoize
from attnprep._leases import Leases
from attnprep.v1 import service_pb2, sharing_pb2

_SWEEP_SECONDS = 0.25
_WORKSPACE = 0  # It has no id.


@dataclasses.dataclass(slots=True, eq=False)
class _Region:
    start: int
    end: int
    id: int
    allocation: int  # Device.identify's answer for the client's own memory, else 0.
    unmap: _device.Unmap | None = None
    finalizer: weakref.finalize[Any, Any] | None = None  # Notes when the last view has gone.
    reopen: service_pb2.OpenCacheRequest | None = None  # For a durable cache.


class Regions(Locator):
    """A connection's regions. The connection is closed when this is collected.

    Hold the connection's lock around every method. Finalizers run at any moment, so they only leave
    a note, which the next call acts on.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._identify = connection.device.identify
        self._starts: list[int] = []
        self._regions: list[_Region] = []  # In the order of _starts.
        self._unused: collections.deque[_Region] = collections.deque()
        self._sweeping = False
        # With the client's own allocations that each depends on.
        self._remembered: dict[object, tuple[list[bytes], dict[int, int]]] = {}
        weakref.finalize(self, _close, connection, self._unused)
        self.leases = Leases(connection, self.map(connection.hello.workspace).untyped_storage())

    def map(self, region: sharing_pb2.Region, cache: str = "") -> torch.Tensor:
        """Returns the service's memory as bytes. The id is released after the last view of it."""
        self.sweep()
        device, durable, reopen = self.connection.device, region.handle.durable, None
        try:
            if durable.name:
                reopen = service_pb2.OpenCacheRequest(name=cache, earlier=region)
                with _descriptors.fetch(self.connection.address, durable.name) as descriptor:
                    address, unmap = device.map_durable(descriptor, durable.bytes)
            else:
                address, unmap = device.map(region)
        except errors.Error:
            self.connection.release([region.id])
            raise
        entry = _Region(address, address + region.bytes, region.id, 0, unmap, reopen=reopen)
        with torch.inference_mode(False):
            owner, tensor = device.wrap(address, region.bytes)
        self._own(entry, owner)
        return tensor

    def _own(self, region: _Region, owner: object) -> None:
        self._insert(region)
        region.finalizer = weakref.finalize(
            owner, _note_unused, self.connection, self._unused, region
        )
        region.finalizer.atexit = False

    def inherit(self, earlier: Regions) -> list[service_pb2.OpenCacheRequest]:
        """Takes over the durable caches of a closed connection, and returns what opens them."""
        requests = []
        for region in earlier._regions:
            if region.reopen and region.finalizer and (alive := region.finalizer.detach()):
                self._own(region, alive[0])
                requests.append(region.reopen)
        return requests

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
        return self.leases.locate(offset) if region.id == _WORKSPACE else (region.id, offset)

    def remember(self, key: object, encoded: list[bytes], tensors: Iterable[torch.Tensor]) -> None:
        allocations = {}
        for address in (tensor.data_ptr() for tensor in tensors):
            region = self._regions[bisect.bisect(self._starts, address) - 1]
            if not region.start <= address < region.end or region.id == _WORKSPACE:
                return
            if region.allocation:
                allocations[region.start] = region.allocation
        memoize(self._remembered, key, (encoded, allocations))

    def recall(self, key: object) -> list[bytes] | None:
        found = self._remembered.get(key)
        if found is None:
            return None
        for start, allocation in found[1].items():
            if self._identify(start) != allocation:
                return None
        return found[0]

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

    def spans(self) -> list[tuple[int, int, int]]:
        """Returns the id, address and size of every region and lease."""
        own = [(r.id, r.start, r.end - r.start) for r in self._regions if r.id]
        return [*self.leases.spans(), *own]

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
        self._remove([self._unused.popleft() for _ in range(len(self._unused))])

    def close(self) -> None:
        """Ends the connection. Memory stays mapped for as long as a tensor views it."""
        self.leases.close()
        _close(self.connection, self._unused)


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


def _keep_sweeping(reference: weakref.ref[Regions]) -> None:
    while (regions := reference()) is not None and regions.connection.ended is None:
        with regions.connection.lock:
            regions.sweep()
        del regions
        time.sleep(_SWEEP_SECONDS)
