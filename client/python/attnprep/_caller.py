"""Blocking RPCs in two halves, so that the client's own work overlaps the round trip."""

import functools
import time
from typing import Any

import grpc
from google.protobuf.message import Message

from attnprep import _rpc, errors
from attnprep.v1 import service_pb2


class Caller:
    """Calls one unary method with bytes. Not thread-safe.

    This kind uses a stub, and so sends only in `finish`.
    """

    def __init__(self, channel: Any, request_type: type[Message], timeout: float | None) -> None:
        self._stub = channel.unary_unary(_rpc.path(request_type), _registered_method=True)
        self._timeout = timeout

    def start(self, request: bytes) -> Any:
        """Returns a call, to be finished before the next one starts."""
        return request

    def finish(self, call: Any) -> bytes:
        """Waits for the response, or raises the error."""
        try:
            return self._stub(call, self._timeout)  # type: ignore[no-any-return]
        except grpc.RpcError as error:
            raise errors.from_rpc(error) from None

    def close(self) -> None:
        """Call it before the channel is closed."""


class _Call:
    """A call in three batches of gRPC's operations. Nothing leaves the process before `send`.

    Drop it if a method raises: grpcio frees the call when a wait is interrupted.
    """

    __slots__ = ("_call", "_core", "_due", "_first", "_last", "_message", "_status")

    def __init__(self, channel: Any, path: bytes, handle: int, timeout: float | None) -> None:
        self._core = core = grpc._cython.cygrpc  # type: ignore[attr-defined]
        self._first = core.SendInitialMetadataOperation(None, 0)
        self._last = core.SendCloseFromClientOperation(0)
        self._message = core.ReceiveMessageOperation(0)
        self._status = core.ReceiveStatusOnClientOperation(0)
        batches = [
            ([core.ReceiveInitialMetadataOperation(0), self._message], self._message),
            ([self._status], None),
        ]
        deadline = None if timeout is None else time.time() + timeout
        # No flags, host, metadata, credentials or tracing context.
        self._call = channel._channel.segregated_call(
            0, path, None, deadline, None, None, batches, None, handle
        )
        self._due = len(batches)

    def send(self, request: bytes) -> None:
        batch = (self._first, self._core.SendMessageOperation(request, 0), self._last)
        self._due += self._call.operate(batch, None)

    def receive(self) -> bytes:
        """Returns as soon as there is a response, which leaves `end` to do."""
        self._due -= 1
        while self._call.next_event().tag is None:
            self._due -= 1
        response: bytes | None = self._message.message()
        if response is None:
            self.end()
            raise errors.from_status(self._status.code(), self._status.details())
        return response

    def end(self, cancel: bool = False) -> None:
        """Waits for the remaining batches. The last one frees the call."""
        if cancel:
            self._call.cancel(self._core.StatusCode.cancelled, "closed")
        for _ in range(self._due):
            self._call.next_event()


class DirectCaller(Caller):
    """Sends in `start`, through the layer of grpcio that lies beneath its stubs.

    While a request travels, it ends the call before and opens the one after. A stub's `future` also
    returns early, but starts a thread that costs more than the overlap saves.
    """

    def __init__(self, channel: Any, request_type: type[Message], timeout: float | None) -> None:
        path = _rpc.path(request_type)
        handle = channel._get_registered_call_handle(path)
        self._open = functools.partial(_Call, channel, path.encode(), handle, timeout)
        self._timeout = timeout
        # At most one each.
        self._before: list[_Call] = []
        self._after: list[_Call] = []

    def start(self, request: bytes) -> Any:
        call = self._after.pop() if self._after else self._open()
        call.send(request)
        return call

    def finish(self, call: Any) -> bytes:
        if self._before:
            self._before.pop().end()
        if self._timeout is None:  # A deadline runs from the opening.
            self._after.append(self._open())
        response: bytes = call.receive()
        self._before.append(call)
        return response

    def close(self) -> None:
        for calls in (self._before, self._after):
            if calls:
                calls.pop().end(cancel=True)


def ping(channel: Any, timeout: float) -> type[Caller]:
    """Raises unless the service answers, and returns the fastest kind of caller that works.

    grpcio does not promise to keep what `DirectCaller` uses.
    """

    def attempt(kind: type[Caller]) -> type[Caller]:
        caller = kind(channel, service_pb2.GetServerInfoRequest, timeout)
        service_pb2.GetServerInfoResponse.FromString(caller.finish(caller.start(b"")))
        caller.close()
        return kind

    try:
        return attempt(DirectCaller)
    except (AttributeError, TypeError, ValueError):
        return attempt(Caller)
