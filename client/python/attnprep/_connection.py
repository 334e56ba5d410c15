"""The stream that a client holds open, and the timelines that order its work."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import grpc
from google.protobuf.message import Message

from attnprep import _device, _rpc, errors
from attnprep.v1 import service_pb2, sharing_pb2

# The timelines, as sharing.proto describes them.
DONE, FAILED, _FIRST_OWN, _WORDS = 0, 1, 16, 512
_END_OF_TIME = 1 << 62
_CONNECT_TIMEOUT = 10.0


def _open_device(info: sharing_pb2.DeviceInfo) -> _device.Device:
    if info.kind != sharing_pb2.DEVICE_KIND_CUDA:
        return _device.Device()
    from attnprep._cuda import CudaDevice

    return CudaDevice(info.gpu_uuid)


class Connection:
    """Hold `lock` while using `device` or `signal`."""

    def __init__(
        self, address: _rpc.Address, request: service_pb2.ConnectRequest, timeout: float | None
    ) -> None:
        self.address = _rpc.resolve_address(address)
        self.timeout = timeout
        self.lock = threading.RLock()
        self.stubs = _rpc.open_channel(grpc, address)
        # KeyboardInterrupt in a call can leave grpcio holding its channel's lock. The watcher must
        # still see the stream end, so that has a channel of its own.
        self._watched = _rpc.open_channel(grpc, address)
        self.ended: errors.Error | None = None
        self.closed = False
        self.submitted = 0  # The last call that was queued.
        self._finished = 0  # The last that was done when the connection ended.
        self._timelines: dict[int, tuple[int, Iterator[int]]] = {}  # A stream's word and values.
        with contextlib.ExitStack() as undo:
            undo.callback(self.stubs.channel.close)
            undo.callback(self._watched.channel.close)
            self._open(request)
            self.device = _open_device(self.hello.server.device)
            shared = self.hello.timelines
            host, unmap = _device.map_shared(shared.shm_name, 8 * _WORDS, shared.offset)
            undo.callback(unmap)
            self.words = (ctypes.c_uint64 * _WORDS).from_address(host)
            self.words_address, unpin = self.device.pin(host, 8 * _WORDS)
            undo.callback(unpin)
            self._undo = undo.pop_all()
        self._watcher = threading.Thread(target=self._watch, name="attnprep", daemon=True)
        self._watcher.start()

    def _open(self, request: service_pb2.ConnectRequest) -> None:
        try:
            # The stream can have no deadline, so a call that can goes first.
            self.stubs.greet(_CONNECT_TIMEOUT)
            self._stream = self._watched[type(request)](request)
            self.hello: service_pb2.ConnectResponse = next(self._stream)
        except (grpc.RpcError, errors.Error) as failure:
            error = failure if isinstance(failure, errors.Error) else errors.from_rpc(failure)
            raise type(error)(f"cannot connect to {self.address!r}: {error}") from None

    def _watch(self) -> None:
        with contextlib.suppress(grpc.RpcError):
            for _ in self._stream:
                pass
        reason = "it was closed" if self.closed else self._stream.details()
        if self._stream.code() == grpc.StatusCode.ABORTED:
            # The service has let the waits through already.
            self.ended = errors.AbortedError(f"the connection has ended: {reason}")
            return
        self._finished = self.words[DONE]
        self.ended = errors.UnavailableError(f"the connection has ended: {reason}")
        self.words[FAILED] = 1
        self.words[DONE] = _END_OF_TIME

    def check(self) -> None:
        """Raises if the connection has failed, so that earlier results may not be there."""
        if self.ended is not None:
            raise type(self.ended)(*self.ended.args)
        if self.words[FAILED]:
            raise errors.AbortedError("the service has aborted this connection")

    def report_lost_calls(self) -> None:
        """After its end: raises if calls have returned whose results never came."""
        with self.lock:
            if self._finished < self.submitted:
                self.check()

    def call(self, request: Message, encoded: bytes = b"") -> Any:
        """As `Stubs.call`. It fills in the request's `connection`, if it has one."""
        self.check()
        if hasattr(request, "connection"):
            request.connection = self.hello.connection
        try:
            return self.stubs.call(request, self.timeout, encoded)
        except errors.NotFoundError:
            self.check()  # Why the connection failed says more than that it is unknown.
            raise

    def release(self, ids: list[int], after: list[sharing_pb2.Fence] | None = None) -> None:
        """Gives up ids. That fails only if they are gone anyway."""
        with contextlib.suppress(errors.Error):
            release = service_pb2.Release(ids=ids, after=after)
            self.call(service_pb2.ReleaseRequest(release=release))

    def signal(self, stream: int) -> sharing_pb2.Fence:
        """Marks a stream's work so far, and returns that fence."""
        if stream not in self._timelines:
            if _FIRST_OWN + len(self._timelines) == _WORDS:
                raise errors.ResourceExhaustedError(
                    f"a connection can be used with {len(self._timelines)} streams; reuse streams, "
                    "or connect again"
                )
            self._timelines[stream] = _FIRST_OWN + len(self._timelines), itertools.count(1)
        word, values = self._timelines[stream]
        fence = sharing_pb2.Fence(timeline=word, value=next(values))
        self.device.write(stream, self.words_address + 8 * word, fence.value)
        return fence

    def close(self) -> None:
        """Ends the connection, which lets every stream that waits for it go on."""
        if self.closed:
            return
        self.closed = True
        self._stream.cancel()
        if threading.current_thread() is not self._watcher:
            self._watcher.join()
            with self.lock:
                self._undo.close()
