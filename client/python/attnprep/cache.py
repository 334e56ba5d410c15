"""An open cache, as tensors."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING

import torch

from attnprep import errors
from attnprep._encoding import TORCH_DTYPES
from attnprep.v1 import cache_pb2, service_pb2, tensor_pb2, view_pb2

if TYPE_CHECKING:
    from attnprep.client import Client


class Cache:
    """A cache that is mapped into this process. It stays open while it or a tensor of it lives.

    Attributes:
        client: The client that opened it.
        proto: All that the service says of it.
        info: Its layout, and its model if it has one.
        created: The call that opened it also created it.
    """

    def __init__(
        self, client: Client, proto: cache_pb2.Cache, slab: torch.Tensor, created: bool
    ) -> None:
        self.client = client
        self.proto = proto
        self.info = proto.info
        self.created = created
        self._slab: torch.Tensor | None = slab
        self._views = {view.name: view for view in proto.info.layout.views}

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def slab(self) -> torch.Tensor:
        """All of its bytes."""
        if self._slab is None:
            raise errors.FailedPreconditionError(f"cache {self.name!r} is closed")
        return self._slab

    def view(self, name: str) -> view_pb2.ViewRef:
        """Names a view, for an operation's `view`."""
        return view_pb2.ViewRef(cache=self.proto.region.id, name=self._find(name).name)

    def pages(self, name: str) -> torch.Tensor:
        """Returns a view as [pages, page_rows, 1, row], which FlashMLA and DeepGEMM take.

        A packed row is bytes; other rows have the type of their values. The tensor's
        `page_format` is the view's.
        """
        view = self._find(name)
        pages = self.tensor(self.proto.pages[view.name])
        pages.page_format = view.format  # type: ignore[attr-defined]
        return pages

    def tensor(self, which: str | tensor_pb2.Tensor) -> torch.Tensor:
        """Returns a RoPE table or a weight by name, or one of a step's tensors."""
        if isinstance(which, str):
            if which not in self.proto.tensors:
                raise errors.NotFoundError(f"cache {self.name!r} has no table or weight {which!r}")
            which = self.proto.tensors[which]
        dtype = TORCH_DTYPES[which.dtype]
        blank, first = self.slab.new_empty(0, dtype=dtype), which.offset // dtype.itemsize
        return blank.set_(self.slab.untyped_storage(), first, which.shape[:], which.strides[:])

    def close(self) -> None:
        """Lets go of the mapping, which ends with the last of its tensors. The cache stays."""
        self._slab = None

    def write_weight(self, name: str, values: torch.Tensor) -> None:
        """Through the service, which refuses other values than those that made its sequences."""
        values = values.detach().to("cpu", torch.float32).contiguous()
        data = ctypes.string_at(values.data_ptr(), values.nbytes)
        if self.client.device.type == "cuda":  # Queued work may still read the old ones.
            torch.cuda.current_stream(self.client.device).synchronize()
        request = service_pb2.WriteTensorRequest(tensor=self.proto.tensors[name], data=data)
        self.client.live().connection.call(request)

    def _find(self, name: str) -> view_pb2.View:
        if name not in self._views:
            raise errors.NotFoundError(f"cache {self.name!r} has no view named {name!r}")
        return self._views[name]
