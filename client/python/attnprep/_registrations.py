"""Which of this process's allocations the service maps, and until when.

CUDA leaves it undefined to free memory that another process maps, and gives none of it back.
PyTorch may free an allocation, unannounced, as soon as no storage lives in it. So a registration
ends with the last storage that was located in it, whose finalizer waits for the service to unmap.
"""

from __future__ import annotations

import dataclasses
import threading
import time
import weakref
from typing import Any

import torch

from attnprep import _device, errors
from attnprep._connection import Connection
from attnprep.v1 import service_pb2

# Tensors that come and go with each call would have their allocation registered each time. So where
# one leaves room for the next, its storage is kept while calls use the allocation, up to a budget.
KEPT_BYTES = 256 << 20
_IDLE_SECONDS = 0.25


class _Users:
    """Shared by an allocation's storages, so that it lives as long as the last of them."""


@dataclasses.dataclass(slots=True, eq=False)
class _Registration:
    id: int
    start: int
    size: int
    users: weakref.ref[_Users]
    end: weakref.finalize[Any, Any]
    used: bool = True  # Since the last sweep.


class Registrations:
    """A connection's registrations. Hold its lock around every method but `close`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._identify = connection.device.identify
        self._by_allocation: dict[int, _Registration] = {}
        self._users = weakref.WeakKeyDictionary[torch.UntypedStorage, _Users]()
        self._kept: dict[_Registration, torch.UntypedStorage] = {}  # The oldest first.
        self._sweeping = False

    def locate(self, tensor: torch.Tensor) -> tuple[int, int]:
        """Returns a tensor's region and offset. Registers its allocation if that is new."""
        address = tensor.data_ptr()
        found = self._by_allocation.get(self._identify(address))
        if found is None or (users := found.users()) is None:
            found = self._register(tensor, users := _Users())
        self._users[tensor.untyped_storage()] = users
        found.used = True
        return found.id, address - found.start

    def _register(self, tensor: torch.Tensor, users: _Users) -> _Registration:
        connection, device = self._connection, self._connection.device
        if tensor.device != device.torch_device:
            raise errors.NotExportableError(
                f"it is on {tensor.device}, but the service runs on {device.torch_device}; "
                f"{_device.CURE}"
            )
        start, size, handle = device.export(tensor.data_ptr())
        id = connection.call(service_pb2.RegisterRegionRequest(handle=handle)).region.id
        end = weakref.finalize(users, _unregister, connection, [id])
        end.atexit = False
        made = _Registration(id, start, size, weakref.ref(users), end)
        self._by_allocation[self._identify(start)] = made
        storage = tensor.untyped_storage()
        if 2 * storage.nbytes() <= size <= KEPT_BYTES:
            self._kept[made] = storage
            while sum(kept.size for kept in self._kept) > KEPT_BYTES:
                del self._kept[next(iter(self._kept))]
        if not self._sweeping:
            self._sweeping = True
            arguments = [connection, weakref.ref(self)]
            threading.Thread(target=_keep_sweeping, args=arguments, daemon=True).start()
        return made

    def spans(self) -> list[tuple[int, int, int]]:
        """Returns the id, address and size of each."""
        return [(it.id, it.start, it.size) for it in self._by_allocation.values() if it.end.alive]

    def drop_kept(self) -> None:
        """Lets go of the storages that only save a registration."""
        self._kept.clear()

    def sweep(self) -> list[torch.UntypedStorage]:
        """Returns the kept storages that are idle. Dropping them waits, so do it with no lock."""
        for allocation, it in list(self._by_allocation.items()):
            # `resize_` frees a storage's memory and leaves the storage alive.
            if self._identify(it.start) != allocation:
                it.end()
            if not it.end.alive:
                del self._by_allocation[allocation]
        idle = [self._kept.pop(it) for it in list(self._kept) if not it.used]
        for it in self._kept:
            it.used = False
        return idle

    def close(self) -> None:
        """Ends them all."""
        ids = [it.id for it in list(self._by_allocation.values()) if it.end.detach()]
        if ids:
            _unregister(self._connection, ids)
        with self._connection.lock:
            self.drop_kept()


def _unregister(connection: Connection, ids: list[int]) -> None:
    try:
        connection.call(service_pb2.UnregisterRegionsRequest(regions=ids))
    except errors.Error:
        connection.release(ids)  # A busy or stopping service still takes this.


def _keep_sweeping(connection: Connection, reference: weakref.ref[Registrations]) -> None:
    while (registrations := reference()) is not None:
        with connection.lock:
            if connection.ended is not None:
                return registrations.drop_kept()
            idle = registrations.sweep()
        del idle, registrations
        time.sleep(_IDLE_SECONDS)
