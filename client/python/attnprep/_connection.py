"""The stream that a client holds open, and the timelines that order its work."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from typing import Any

import grpc
from google.protobuf.message import Message

from attnprep import _caller, _device, _rpc, errors
from attnprep.v1 import service_pb2, sharing_pb2

# The timelines, as sharing.proto describes them.
DONE, FAILED, _FIRST_OWN, _WORDS = 0, 1, 16, 512
_END_OF_TIME = 1 << 62
_CONNECT_TIMEOUT = 10.0


class Timeline:
    """The fences of one stream. Hold the connection's lock.

    Attributes:
        head: A RunRequest with no operations, which waits for the fence of the next `signal`.
        release: A RunRequest that makes its release wait for the same.
    """

    def __init__(self, connection: Connection, stream: int, word: int) -> None:
        self._device = connection.device
        self._stream = stream
        self._word = word
        self._address = connection.words_address + 8 * word
        self._head = service_pb2.RunRequest(
            connection=connection.hello.connection, reply=connection.device.reply
        )
        self._release = service_pb2.RunRequest()
        self._fences = self._head.after.add(), self._release.release.after.add()
        self._expect(1)

    def _expect(self, value: int) -> None:
        for fence in self._fences:
            fence.timeline, fence.value = self._word, value
        # In one statement, so that KeyboardInterrupt cannot leave a fence that is reached already.
        self.head, self.release, self._next = (
            self._head.SerializeToString(),
            self._release.SerializeToString(),
            value,
        )

    def signal(self) -> sharing_pb2.Fence:
        """Marks the stream's work so far, and returns that fence."""
        value = self._next
        self._expect(value + 1)
        self._device.write(self._stream, self._address, value)
        return sharing_pb2.Fence(timeline=self._word, value=value)


class Connection:
    """Hold `lock` while using `device`, `run` or a timeline."""

    def __init__(
        self, address: _rpc.Address, request: service_pb2.ConnectRequest, timeout: float | None
    ) -> None:
        self.address = _rpc.resolve_address(address)
        self.timeout = timeout
        self.lock = threading.RLock()
        self.stubs = _rpc.open_channel(grpc, address, None)
        # KeyboardInterrupt in a call can leave grpcio holding its channel's lock. The watcher must
        # still see the stream end, so that has a channel of its own.
        self._watched = _rpc.open_channel(grpc, address, None)
        self.ended: errors.Error | None = None
        self.closed = False
        self._timelines: dict[int, Timeline] = {}  # By stream.
        with contextlib.ExitStack() as undo:
            undo.callback(self.stubs.channel.close)
            undo.callback(self._watched.channel.close)
            self._open(request)
            undo.callback(self.run.close)
            self.device = _device.open_device(self.hello.server.device)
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
            caller = _caller.ping(self.stubs.channel, _CONNECT_TIMEOUT)
            self.run = caller(self.stubs.channel, service_pb2.RunRequest, self.timeout)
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
        self.ended = errors.UnavailableError(f"the connection has ended: {reason}")
        self.words[FAILED] = 1
        self.words[DONE] = _END_OF_TIME

    def check(self) -> None:
        """Raises if the connection has failed, so that earlier results may not be there."""
        if self.ended is not None:
            raise type(self.ended)(*self.ended.args)
        if self.words[FAILED]:
            raise errors.AbortedError("the service has aborted this connection")

    def explain(self, error: errors.Error) -> errors.Error:
        """Why the connection failed says more than that it is unknown."""
        if isinstance(error, errors.NotFoundError):
            self.check()
        return error

    def call(self, request: Message) -> Any:
        """Makes a call, and fills in the request's `connection` if it has one."""
        self.check()
        if hasattr(request, "connection"):
            request.connection = self.hello.connection
        try:
            return self.stubs.call(request, self.timeout)
        except errors.Error as error:
            raise self.explain(error) from None

    def release(self, ids: list[int], after: list[sharing_pb2.Fence] | None = None) -> None:
        """Gives up ids. That fails only if they are gone anyway."""
        with contextlib.suppress(errors.Error):
            release = service_pb2.Release(ids=ids, after=after)
            self.call(service_pb2.ReleaseRequest(release=release))

    def timeline(self, stream: int) -> Timeline:
        timeline = self._timelines.get(stream)
        if timeline is None:
            word = _FIRST_OWN + len(self._timelines)
            if word == _WORDS:
                raise errors.ResourceExhaustedError(
                    f"a connection can be used with {len(self._timelines)} streams; reuse streams, "
                    "or connect again"
                )
            timeline = self._timelines[stream] = Timeline(self, stream, word)
        return timeline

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
