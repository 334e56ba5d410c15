"""An engine's connection to the service: memory, caches and calls, all as PyTorch tensors."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from google.protobuf.message import Message

from attnprep import _rpc, errors
from attnprep._closing import Closing
from attnprep._connection import DONE, FAILED, Connection
from attnprep._encoding import as_tensor, assign
from attnprep._pool import Pool
from attnprep._regions import Regions
from attnprep.cache import Cache
from attnprep.ops import Op, OpList, Outputs, as_list
from attnprep.v1 import cache_pb2, prefixes_pb2, service_pb2

_RECONNECT_POLL = 0.02


def _without_quantization(config_json: bytes) -> bytes:
    """A quantizer's table of every matrix can outgrow a message, and does not change attention."""

    def kept(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if "quantization" not in key}

    try:
        return json.dumps(json.loads(config_json, object_hook=kept)).encode()
    except ValueError:
        return config_json  # For the service to judge.


def _stream(connection: Connection) -> int:
    if connection.ended is not None:
        connection.check()
    stream = connection.device.current_stream()
    if stream and connection.device.capturing(stream):
        raise errors.FailedPreconditionError(
            "a CUDA graph cannot capture an RPC or an allocation of the service; use a Plan or "
            "InProcess, with buffers that were allocated before"
        )
    return stream


class Client(Closing):
    """A connection to a service on this machine. Thread-safe: calls take turns.

    Args:
        address: The socket. Default: $ATTNPREP_ADDRESS, or else that of `attnprep serve`.
        name: For the service's logs.
        timeout: Seconds that any one RPC may take, or None for no limit.
        stall_timeout: Seconds that the service waits for this client's stream before it ends the
            connection. Default: the service's --stall_timeout.
        reconnect_timeout: Seconds that a call waits for the successor of a service with --keeper.
            Its caches stay valid. Its plans, its leases and the memory of `empty` do not.

    Attributes:
        server: The service's description.
        device: Where its tensors are.
        connection, regions: For `Cache`, `Plan` and `InProcess`. They may change in any release.
    """

    def __init__(
        self,
        address: _rpc.Address = None,
        *,
        name: str = "python",
        timeout: float | None = 300,
        stall_timeout: float = 0,
        reconnect_timeout: float = 30,
    ) -> None:
        request = service_pb2.ConnectRequest(client_name=name)
        assign(request, "stall_timeout_ms", math.ceil(stall_timeout * 1000))
        self.address = address = _rpc.resolve_address(address)
        self._connect = functools.partial(Connection, address, request, timeout)
        self._reconnect_timeout = reconnect_timeout
        self._reconnecting = threading.RLock()
        self._thread = threading.local()  # Its `connection` is the last that this thread used.
        self._closed = False
        self._caches: weakref.WeakSet[Cache] = weakref.WeakSet()
        self._use(Regions(self._connect()))

    def _use(self, regions: Regions) -> None:
        self._pool = Pool(regions)
        self.connection = connection = regions.connection
        self.server = connection.hello.server
        self.workspace_bytes = connection.hello.workspace.bytes
        self.device = connection.device.torch_device
        self.regions = regions

    def live(self) -> Regions:
        """For `Cache` and `Plan`: the regions, of the next service if a durable one has gone."""
        regions = self.regions
        last = getattr(self._thread, "connection", regions.connection)
        if last is not None and last.ended is not None:
            self._thread.connection = None  # Each thread is told once.
            last.report_lost_calls()
        if regions.connection.ended is not None:
            regions = self._follow()
        self._thread.connection = regions.connection
        return regions

    def _follow(self) -> Regions:
        deadline = time.monotonic() + self._reconnect_timeout
        with self._reconnecting:
            while self.server.keeper and not self._closed:
                if not isinstance(self.connection.ended, errors.UnavailableError):
                    break
                try:
                    self._reconnect()
                except errors.UnavailableError:
                    if time.monotonic() >= deadline:
                        raise
                    time.sleep(_RECONNECT_POLL)
            return self.regions

    def _reconnect(self) -> None:
        with self.connection.lock:
            self._pool.clear()
        self.regions.close()  # The next service may need its memory.
        regions = Regions(self._connect())
        try:
            for request in regions.inherit(self.regions):
                # The service then refuses that cache's id, as one from before its restart.
                with contextlib.suppress(errors.NotFoundError, errors.FailedPreconditionError):
                    regions.connection.call(request)
        except errors.Error:
            regions.close()
            raise
        finally:
            self._use(regions)

    def _call(self, request: Message) -> Any:
        return self.live().connection.call(request)

    def create_cache(
        self,
        name: str,
        *,
        layout: cache_pb2.CacheLayout | Mapping[str, Any] | None = None,
        config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        open_existing: bool = False,
        **model: Any,
    ) -> Cache:
        """Creates a cache, which lives until it is deleted, and opens it.

        Args:
            layout: Its views, tables and weights. Otherwise it is made from a model.
            config: A Hugging Face model's folder, or the path or the contents of its config.json.
            open_existing: Opens the cache of that name, if there is one with the same layout.
            **model: Fields of ModelSpec, such as `preset`, `managed` and `budget_bytes`.
        """
        if isinstance(config, Mapping):
            model["config_json"] = json.dumps(config).encode()
        elif config is not None:
            file = Path(config, "config.json") if os.path.isdir(config) else Path(config)
            model["config_json"] = file.read_bytes()
        if len(model.get("config_json", b"")) > self.server.max_message_bytes // 2:
            model["config_json"] = _without_quantization(model["config_json"])
        if ("preset" in model) + (config is not None) > 1 or (layout is None) == (not model):
            raise errors.InvalidArgumentError("give one of layout, config and preset")
        request = service_pb2.CreateCacheRequest(name=name, open_existing=open_existing)
        assign(request, "layout", layout)
        assign(request, "model", model or None)
        self.flush()
        return self._open(request)

    def open_cache(self, name: str) -> Cache:
        """Opens a cache by name."""
        return self._open(service_pb2.OpenCacheRequest(name=name))

    def _open(self, request: Message) -> Cache:
        regions = self.live()
        response = regions.connection.call(request)
        with regions.connection.lock:
            slab = regions.map(response.cache.region, response.cache.info.name)
            cache = Cache(self, response.cache, slab, getattr(response, "created", False))
            self._caches.add(cache)
        return cache

    def list_caches(self) -> list[cache_pb2.CacheInfo]:
        """Lists the service's caches by name."""
        return list(self._call(service_pb2.ListCachesRequest()).caches)

    def delete_cache(self, name: str) -> None:
        """Frees a cache's name at once, and its memory when nobody has it open any more."""
        self._call(service_pb2.DeleteCacheRequest(name=name))
        self.flush()

    def list_directories(self) -> list[prefixes_pb2.DirectoryInfo]:
        """Lists the directories of prefixes by their caches' names."""
        return list(self._call(prefixes_pb2.ListDirectoriesRequest()).directories)

    def clear_directory(self, cache: str) -> None:
        """Withdraws all prefixes of a cache, so that an engine's next start finds none."""
        self._call(prefixes_pb2.ClearDirectoryRequest(cache=cache))

    def empty(self, *shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """As `torch.empty`, in memory that the service owns and so can always reach."""
        sizes = torch.empty(*shape, device="meta").shape  # type: ignore[arg-type]
        blank = torch.empty(0, dtype=dtype, device=self.device)
        connection = self.live().connection
        with connection.lock:
            storage = self._pool.take(sizes.numel() * blank.itemsize, _stream(connection))
        return blank.set_(storage, 0, sizes, ())

    def share(self, source: object) -> torch.Tensor:
        """Returns any DLPack producer as a tensor that the service can reach, a copy if need be."""
        tensor = as_tensor(source)
        if not isinstance(tensor, torch.Tensor):
            raise errors.InvalidArgumentError(f"a {type(source).__name__} is no tensor")
        regions = self.live()
        try:
            with regions.connection.lock:
                regions.locate(tensor)
        except errors.NotExportableError:
            return self.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
        return tensor

    def run(self, *ops: Op | OpList) -> Outputs:
        """Runs operations in the service, ordered on the current stream like a kernel.

        Returns their outputs by field name, or with several operations as "0.slots_out" and so on.
        One that was not given is leased from the workspace for as long as any view of it lives.
        """
        regions = self.live()
        connection, leases, ops_list = regions.connection, regions.leases, as_list(ops)
        with connection.lock:
            stream = _stream(connection)
            encoded = ops_list.encode(regions)
            if not encoded:
                return {}
            regions.unmap_unused()
            fence = connection.signal(stream)
            request = service_pb2.RunRequest(reply=connection.device.reply, after=[fence])
            ids, others = leases.take_dropped(stream)
            if ids:
                request.release.ids.extend(ids)
                request.release.after.extend([fence, *others])
            try:
                response = connection.call(request, encoded)
            except errors.Error:
                if ids:  # The request may not have been read. If it was, this does no harm.
                    connection.release(ids, [fence, *others])
                raise

            connection.submitted = done = response.done.value
            if connection.words[DONE] < done:
                connection.device.wait(stream, connection.words_address + 8 * DONE, done)
            if connection.words[FAILED]:
                connection.check()
            outputs = response.outputs[:]
            tensors = [leases.wrap(output, stream, regions) for output in outputs]
            return ops_list.collect(outputs, tensors)

    def record_stream(self, tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
        """As `Tensor.record_stream`, for an output that another stream reads."""
        with self.connection.lock:
            self.regions.leases.add_reader(tensor, stream.cuda_stream)

    def flush(self) -> None:
        """Gives back the leases and regions that have no tensor left. Every `run` does so too."""
        regions = self.live()
        connection = regions.connection
        with connection.lock:
            stream = _stream(connection)
            regions.unmap_unused()
            ids, fences = regions.leases.take_dropped(stream)
            if ids:
                fences.append(connection.signal(stream))
                connection.release(ids, fences)

    def empty_cache(self) -> None:
        """Gives back the memory that the client keeps for reuse, the service's and PyTorch's."""
        with self.connection.lock:
            self._pool.clear()
            self.regions.registrations.drop_kept()
        self.flush()

    def synchronize(self) -> None:
        """Waits for the device, and raises if the results of earlier calls cannot be trusted."""
        self.connection.device.synchronize()
        self.flush()
        self.connection.check()

    def close(self) -> None:
        """Waits for the device and disconnects. Leased tensors stay mapped, but may be reused."""
        self._closed = True
        try:
            if not self.connection.closed:
                self.connection.device.synchronize()
        finally:
            for cache in list(self._caches):
                cache.close()
            self._pool.clear()
            self.regions.close()
