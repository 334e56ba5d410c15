"""Outputs that the service lends from its workspace, and when each goes back."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterable

import torch

from attnprep import errors
from attnprep._connection import Connection
from attnprep._encoding import DTYPES
from attnprep.v1 import sharing_pb2, tensor_pb2


@dataclasses.dataclass(slots=True)
class _Lease:
    id: int
    start: int  # In the workspace.
    end: int
    readers: list[int]  # Streams.


class _Keeper:
    """An attribute of a leased tensor's storage, so that it lives as long as any view of it."""

    __slots__ = ("_dropped", "_lease", "_owner")

    def __init__(self, lease: _Lease, dropped: collections.deque[_Lease], owner: object) -> None:
        self._lease, self._dropped, self._owner = lease, dropped, owner

    def __del__(self) -> None:
        self._dropped.append(self._lease)


class Leases:
    """A connection's leases. Hold its lock around every method.

    Finalizers run at any moment, so they only leave a note, which `take_dropped` acts on.
    """

    def __init__(self, connection: Connection, workspace: torch.UntypedStorage) -> None:
        self.workspace = workspace
        self._connection = connection
        self._by_start: dict[int, _Lease] = {}
        self._dropped: collections.deque[_Lease] = collections.deque()
        with torch.inference_mode(False):
            self._blanks: dict[int, torch.Tensor] = {
                number: torch.empty(0, dtype=dtype, device=connection.device.torch_device)
                for dtype, number in DTYPES.items()
            }

    def wrap(self, output: tensor_pb2.Output, stream: int, owner: object) -> torch.Tensor:
        """Returns a tensor that keeps the output's lease, and `owner`, alive."""
        blank, shape = self._blanks[output.tensor.dtype], output.tensor.shape[:]
        start = output.workspace_offset
        end = start + blank.itemsize * math.prod(shape)
        lease = self._by_start[start] = _Lease(output.lease, start, end, [stream])
        storage = self.workspace[start:end]
        storage.lease = _Keeper(lease, self._dropped, owner)
        return blank.detach().set_(storage, 0, shape, ())

    def locate(self, offset: int) -> tuple[int, int]:
        """Returns the lease that holds a place in the workspace, and the offset within it."""
        lease = self._at(offset)
        return lease.id, offset - lease.start

    def spans(self) -> Iterable[tuple[int, int, int]]:
        """Returns the id, address and size of each lease."""
        base = self.workspace.data_ptr()
        return [(it.id, base + it.start, it.end - it.start) for it in self._by_start.values()]

    def add_reader(self, tensor: torch.Tensor, stream: int) -> None:
        """Makes the release of a tensor's lease wait for one more stream."""
        offset = tensor.data_ptr() - self.workspace.data_ptr()
        if 0 <= offset < self.workspace.nbytes():
            readers = self._at(offset).readers
            if stream not in readers:
                readers.append(stream)

    def take_dropped(self, stream: int) -> tuple[list[int], list[sharing_pb2.Fence]]:
        """Returns the leases that no tensor views, and a fence for each reader but `stream`."""
        ids, others, alone = [], set(), [stream]
        for _ in range(len(self._dropped)):
            lease = self._dropped.popleft()
            if lease.readers != alone:
                if any(map(self._connection.device.capturing, lease.readers)):
                    self._dropped.append(lease)
                    continue
                others.update(lease.readers)
            ids.append(lease.id)
            del self._by_start[lease.start]
        others.discard(stream)
        return ids, [self._connection.signal(other) for other in others]

    def close(self) -> None:
        """Lets go of the workspace, which stays mapped for as long as a tensor views it."""
        self.workspace = torch.UntypedStorage()

    def _at(self, offset: int) -> _Lease:
        if offset in self._by_start:
            return self._by_start[offset]
        for lease in self._by_start.values():
            if lease.start <= offset < lease.end:
                return lease
        raise errors.InvalidArgumentError("it is in the workspace, but its lease has ended")
