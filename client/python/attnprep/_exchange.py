"""Lets one definition be both a blocking method and a coroutine.

The definition is a generator. It yields what to send, and gets the response or its error.
"""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator
from typing import Any, BinaryIO, Concatenate, Generic, ParamSpec, TypeVar, overload

import grpc
from google.protobuf.message import Message

from attnprep import _rpc, errors
from attnprep.v1 import transfer_pb2

P = ParamSpec("P")
T = TypeVar("T")
_PIECE_BYTES = 1 << 20
# A service that has answered before gets this long to be back, since any call may be repeated.
_RETRY_FOR, _RETRY_EVERY = 2.0, 0.05


@dataclasses.dataclass
class Stream:
    """An export into a file, or an import from one."""

    request: transfer_pb2.ExportRequest | transfer_pb2.ImportRequest
    file: BinaryIO
    timeout: float | None
    failure: Exception | None = None  # Of a read. gRPC hides what an iterator raises.

    def pieces(self) -> Iterator[Message]:
        yield self.request
        try:
            while data := self.file.read(_PIECE_BYTES):
                yield transfer_pb2.ImportRequest(data=data)
        except Exception as failure:
            self.failure = failure

    async def pieces_async(self) -> AsyncIterator[Message]:
        pieces = self.pieces()
        while (piece := await asyncio.to_thread(lambda: next(pieces, None))) is not None:
            yield piece


Exchange = Generator[Message | Stream, Any, T]


class Driver:
    """The base of a class whose methods are exchanges."""

    _grpc: Any

    def __init__(
        self,
        address: _rpc.Address,
        credentials: grpc.ChannelCredentials | None,
        timeout: float | None,
    ) -> None:
        self._stubs = _rpc.open_channel(self._grpc, address, credentials, _rpc.KEEPALIVE)
        self._timeout = timeout
        self._answered = False

    def _start(self, asked: Message | Stream, pieces: Callable[[Stream], Any]) -> Any:
        if isinstance(asked, Stream):
            exports = isinstance(asked.request, transfer_pb2.ExportRequest)
            sent = asked.request if exports else pieces(asked)
            return self._stubs[type(asked.request)](sent, timeout=asked.timeout)
        own_wait = getattr(asked, "timeout_ms", 0) / 1000
        timeout = None if self._timeout is None else self._timeout + own_wait
        return self._stubs[type(asked)](asked, timeout=timeout)

    def _raise_unless_worth_repeating(
        self, asked: Message | Stream, failure: grpc.RpcError, start: float
    ) -> None:
        error = errors.from_rpc(failure)
        if isinstance(asked, Stream):
            raise asked.failure or error from None
        patient = self._answered and time.monotonic() - start < _RETRY_FOR
        if not (patient and isinstance(error, errors.UnavailableError)):
            raise error from None


class Blocking(Driver):
    _grpc = grpc

    def _send(self, asked: Message | Stream) -> Any:
        start = time.monotonic()
        while True:
            try:
                response = self._start(asked, Stream.pieces)
                if isinstance(asked, Stream) and not isinstance(response, Message):
                    for piece in response:
                        asked.file.write(piece.data)
                self._answered = True
                return response
            except grpc.RpcError as failure:
                self._raise_unless_worth_repeating(asked, failure, start)
            time.sleep(_RETRY_EVERY)

    def drive(self, exchange: Exchange[T]) -> T:
        try:
            asked = next(exchange)
            while True:
                try:
                    response = self._send(asked)
                except errors.Error as error:
                    asked = exchange.throw(error)
                else:
                    asked = exchange.send(response)
        except StopIteration as end:
            result: T = end.value
            return result


class Awaited(Driver):
    _grpc = grpc.aio

    async def _send(self, asked: Message | Stream) -> Any:
        start = time.monotonic()
        while True:
            try:
                call = self._start(asked, Stream.pieces_async)
                if isinstance(asked, Stream) and isinstance(call, grpc.aio.UnaryStreamCall):
                    async for piece in call:
                        await asyncio.to_thread(asked.file.write, piece.data)
                    return None
                response = await call
                self._answered = True
                return response
            except grpc.RpcError as failure:
                self._raise_unless_worth_repeating(asked, failure, start)
            await asyncio.sleep(_RETRY_EVERY)

    async def drive(self, exchange: Exchange[T]) -> T:
        try:
            asked = next(exchange)
            while True:
                try:
                    response = await self._send(asked)
                except errors.Error as error:
                    asked = exchange.throw(error)
                else:
                    asked = exchange.send(response)
        except StopIteration as end:
            result: T = end.value
            return result


class exchange(Generic[P, T]):
    """Makes a method of a generator."""

    def __init__(self, body: Callable[Concatenate[Any, P], Exchange[T]]) -> None:
        self._body = body
        self.__doc__ = body.__doc__

    @overload
    def __get__(self, owner: Blocking, kind: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, owner: Awaited, kind: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, owner: Any, kind: type) -> Any:
        if owner is None:
            return self._body
        return functools.wraps(self._body)(
            lambda *args, **kwargs: owner.drive(self._typed(self._body(owner, *args, **kwargs)))
        )

    def _typed(self, steps: Exchange[T]) -> Exchange[T]:
        try:
            return (yield from steps)
        except errors.Error:
            raise
        except (TypeError, ValueError) as error:  # From protobuf, about an argument.
            raise errors.InvalidArgumentError(f"{self._body.__name__}: {error}") from None
