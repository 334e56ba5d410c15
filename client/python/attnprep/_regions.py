"""Which region holds a tensor, and how long regions live."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from attnprep import _descriptors, _device, errors
from attnprep._connection import Connection
from attnprep._encoding import Locator, memoize
from attnprep._leases import Leases
from attnprep._registrations import Registrations
from attnprep.v1 import service_pb2, sharing_pb2

_WORKSPACE = 0  # It has no id.


@dataclasses.dataclass(slots=True, eq=False)
class _Region:
    start: int
    end: int
    id: int
    unmap: _device.Unmap
    finalizer: weakref.finalize[Any, Any] | None = None  # Notes when the last view has gone.
    reopen: service_pb2.OpenCacheRequest | None = None  # For a durable cache.


class Regions(Locator):
    """A connection's regions. The connection is closed when this is collected.

    Hold the connection's lock around every method. Finalizers run at any moment, so they only leave
    a note, which the next call acts on.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.registrations = Registrations(connection)
        self._starts: list[int] = []
        self._regions: list[_Region] = []  # In the order of _starts.
        self._unused: collections.deque[_Region] = collections.deque()
        self._remembered: dict[object, list[bytes]] = {}
        weakref.finalize(self, _close, connection, self.registrations, self._unused)
        self.leases = Leases(connection, self.map(connection.hello.workspace).untyped_storage())

    def map(self, region: sharing_pb2.Region, cache: str = "") -> torch.Tensor:
        """Returns the service's memory as bytes. The id is released after the last view of it."""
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
        entry = _Region(address, address + region.bytes, region.id, unmap, reopen=reopen)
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

    def _at(self, address: int) -> _Region | None:
        region = self._regions[bisect.bisect(self._starts, address) - 1]
        return region if region.start <= address < region.end else None

    def locate(self, tensor: torch.Tensor) -> tuple[int, int]:
        """Returns a tensor's region and offset, which hold for as long as its storage lives."""
        address = tensor.data_ptr()
        if (region := self._at(address)) is None:
            return self.registrations.locate(tensor) if tensor.numel() else (0, 0)
        offset = address - region.start
        return self.leases.locate(offset) if region.id == _WORKSPACE else (region.id, offset)

    def remember(self, key: object, encoded: list[bytes], tensors: Iterable[torch.Tensor]) -> None:
        regions = (self._at(tensor.data_ptr()) for tensor in tensors)
        if all(region and region.id != _WORKSPACE for region in regions):
            memoize(self._remembered, key, encoded)

    def recall(self, key: object) -> list[bytes] | None:
        return self._remembered.get(key)

    def spans(self) -> list[tuple[int, int, int]]:
        """Returns the id, address and size of every region and lease."""
        mapped = [(r.id, r.start, r.end - r.start) for r in self._regions if r.id]
        return [*self.leases.spans(), *mapped, *self.registrations.spans()]

    def _insert(self, region: _Region) -> None:
        place = bisect.bisect(self._starts, region.start)
        self._starts.insert(place, region.start)
        self._regions.insert(place, region)

    def unmap_unused(self) -> None:
        """Unmaps and releases the regions that no tensor views. It waits for the device."""
        regions = [self._unused.popleft() for _ in range(len(self._unused))]
        for region in regions:
            place = self._regions.index(region)  # A cache that is open twice has one address.
            del self._starts[place], self._regions[place]
            region.unmap()
        if regions:
            self._remembered.clear()
            self.connection.release([region.id for region in regions])

    def close(self) -> None:
        """Ends the connection. Memory stays mapped for as long as a tensor views it."""
        self.leases.close()
        _close(self.connection, self.registrations, self._unused)


def _close(
    connection: Connection, registrations: Registrations, unused: collections.deque[_Region]
) -> None:
    registrations.close()
    connection.close()
    while unused:
        _note_unused(connection, unused, unused.pop())


def _note_unused(
    connection: Connection, unused: collections.deque[_Region], region: _Region
) -> None:
    if connection.closed:
        region.unmap()
    else:
        unused.append(region)
