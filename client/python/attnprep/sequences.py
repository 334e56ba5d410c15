"""A scheduler's side of a managed cache. It needs neither PyTorch nor a GPU."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable, Iterator
from typing import Any, BinaryIO, Concatenate, Generic, ParamSpec, TypeVar, overload

import grpc
from google.protobuf.message import Message

from attnprep import _rpc, errors
from attnprep.v1 import sequences_pb2 as pb
from attnprep.v1 import transfer_pb2

P = ParamSpec("P")
T = TypeVar("T")
# Yields requests, is sent their responses, and returns the result.
_Exchange = Generator[Message, Any, T]
_PIECE_BYTES = 1 << 20


class _exchange(Generic[P, T]):
    """Makes one definition a blocking method of `Sequences` and a coroutine of `AsyncSequences`."""

    def __init__(self, body: Callable[Concatenate[Any, P], _Exchange[T]]) -> None:
        self._body = body
        self.__doc__ = body.__doc__

    @overload
    def __get__(self, owner: Sequences, kind: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, owner: AsyncSequences, kind: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, owner: Any, kind: type) -> Any:
        if owner is None:
            return self._body
        drive = owner._drive  # noqa: SLF001 - It makes a method of that very class.
        return functools.wraps(self._body)(
            lambda *args, **kwargs: drive(self._typed(self._body(owner, *args, **kwargs)))
        )

    def _typed(self, exchange: _Exchange[T]) -> _Exchange[T]:
        try:
            return (yield from exchange)
        except (TypeError, ValueError) as error:  # From protobuf, about an argument.
            raise errors.InvalidArgumentError(f"{self._body.__name__}: {error}") from None


def _key(key: str | bytes) -> bytes:
    return key.encode() if isinstance(key, str) else key


def _milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))


class _Sequences:
    _grpc: Any

    def __init__(
        self,
        cache: str,
        address: _rpc.Address = None,
        *,
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float | None = None,
    ) -> None:
        """`cache` is the name of a managed cache; `address` defaults as in `attnprep serve`.

        `timeout` is the seconds that a call may take beyond its own wait, except `save` and `load`.
        With or without it, a call fails once the service has been silent for 20 seconds.
        """
        self.cache = cache
        self._stubs = _rpc.open_channel(self._grpc, address, credentials, _rpc.KEEPALIVE)
        self._timeout = timeout
        self._next_step = 0

    def _timeout_of(self, request: Message) -> float | None:
        own_wait = getattr(request, "timeout_ms", 0) / 1000
        return None if self._timeout is None else self._timeout + own_wait

    @_exchange
    def call(self, request: Message) -> _Exchange[Any]:
        """Sends any request that has a single response, such as a `CopyPagesRequest`."""
        return (yield request)

    @_exchange
    def create(self, key: str | bytes) -> _Exchange[pb.Sequence]:
        """Starts an empty sequence."""
        response: pb.CreateSequenceResponse = yield pb.CreateSequenceRequest(
            cache=self.cache, key=_key(key)
        )
        return response.sequence

    @_exchange
    def get(self, key: str | bytes) -> _Exchange[pb.Sequence]:
        """Finds a sequence by its key, or raises `NotFoundError`."""
        response: pb.GetSequenceResponse = yield pb.GetSequenceRequest(
            cache=self.cache, key=_key(key)
        )
        return response.sequence

    @_exchange
    def all(self) -> _Exchange[list[pb.Sequence]]:
        """Lists the sequences by key."""
        found: list[pb.Sequence] = []
        while True:
            after = found[-1].key if found else b""
            page = yield pb.ListSequencesRequest(cache=self.cache, after_key=after)
            found += page.sequences
            if not page.more:
                return found

    @_exchange
    def release(self, *sequences: int) -> _Exchange[None]:
        """Ends sequences, given by id."""
        yield pb.ReleaseSequencesRequest(cache=self.cache, sequences=sequences)

    @_exchange
    def append(
        self,
        tokens: dict[int, int],
        *,
        checkpoints: Iterable[int] = (),
        pad_tokens: int = 0,
        pad_sequences: int = 0,
        decode_sequences: int | None = None,
    ) -> _Exchange[pb.Step]:
        """Schedules the next step, and takes its pages.

        `tokens` maps each sequence's id to its number of new tokens, those that decode first. The
        result goes to the engine's `ModelRunner.begin`. After a lost reply, repeat the same call.
        Appends must not overlap.
        """
        if not self._next_step:
            self._next_step = (yield from self._status()).next_step
        response: pb.AppendResponse = yield pb.AppendRequest(
            cache=self.cache,
            step=self._next_step,
            sequences=tokens.keys(),
            tokens=tokens.values(),
            checkpoints=checkpoints,
            pad_tokens=pad_tokens,
            pad_sequences=pad_sequences,
            decode_sequences=decode_sequences,
        )
        self._next_step = response.step.step + 1
        return response.step

    @_exchange
    def cancel(self, step: pb.Step) -> _Exchange[None]:
        """Undoes the last `append`, whose step the engine must not have been given."""
        response: pb.CancelResponse = yield pb.CancelRequest(cache=self.cache, ticket=step.ticket)
        self._next_step = response.next_step

    @_exchange
    def commit(
        self, step: pb.Step, accepted: Iterable[int] = (), *, timeout: float = 10
    ) -> _Exchange[pb.CommitResponse]:
        """Waits until the engine has ended a step, and makes it count, by default all of it."""
        response: pb.CommitResponse = yield pb.CommitRequest(
            cache=self.cache, step=step.step, accepted=accepted, timeout_ms=_milliseconds(timeout)
        )
        return response

    @_exchange
    def recover(self) -> _Exchange[int]:
        """Drops the uncommitted steps of an engine that is gone, and returns how many."""
        response: pb.RecoverResponse = yield pb.RecoverRequest(cache=self.cache)
        self._next_step = response.next_step
        return response.dropped_steps

    @_exchange
    def fork(
        self, sequence: int, key: str | bytes, length: int | None = None
    ) -> _Exchange[pb.Sequence]:
        """Starts a sequence that shares the first `length` tokens of another, by default all."""
        response: pb.ForkResponse = yield pb.ForkRequest(
            cache=self.cache, sequence=sequence, key=_key(key), length=length
        )
        return response.sequence

    @_exchange
    def truncate(self, sequence: int, length: int) -> _Exchange[pb.Sequence]:
        """Takes a sequence back to its previous length, a checkpoint or 0."""
        response: pb.TruncateResponse = yield pb.TruncateRequest(
            cache=self.cache, sequence=sequence, length=length
        )
        return response.sequence

    @_exchange
    def pin(self, sequence: int, length: int, *, unpin: bool = False) -> _Exchange[pb.Sequence]:
        """Keeps what a later fork or truncation at `length` needs, or lets it go."""
        response: pb.PinResponse = yield pb.PinRequest(
            cache=self.cache, sequence=sequence, length=length, unpin=unpin
        )
        return response.sequence

    @_exchange
    def record_tokens(self, sequence: int, start: int, token_ids: Iterable[int]) -> _Exchange[None]:
        """Notes the ids of tokens that are committed or scheduled, from position `start` on."""
        yield pb.RecordTokensRequest(
            cache=self.cache, sequence=sequence, start=start, token_ids=token_ids
        )

    @_exchange
    def token_ids(self, key: str | bytes) -> _Exchange[list[int]]:
        """Returns the ids of a sequence's committed tokens, as far as they were recorded."""
        response: pb.GetSequenceResponse = yield pb.GetSequenceRequest(
            cache=self.cache, key=_key(key), with_token_ids=True
        )
        return list(response.token_ids)

    @_exchange
    def declare_weights(self, weights_id: str, *, keep_sequences: bool = False) -> _Exchange[None]:
        """Names the engine's weights, such as by `attnprep.fingerprint`.

        Raises `FailedPreconditionError` if others made the cache's sequences. With
        `keep_sequences` those go on under this id, and under the weights that are set next.
        """
        yield pb.DeclareWeightsRequest(
            cache=self.cache, id=weights_id, keep_sequences=keep_sequences
        )

    @_exchange
    def status(self) -> _Exchange[pb.CacheStatus]:
        """Reports the use of the cache and of its pools."""
        return (yield from self._status())

    def _status(self) -> _Exchange[pb.CacheStatus]:
        response: pb.GetStatusResponse = yield pb.GetStatusRequest()
        for cache in response.caches:
            if cache.name == self.cache:
                return cache
        raise errors.NotFoundError(f"there is no cache named {self.cache!r}")

    def _export(self, sequence: int) -> Any:
        source = transfer_pb2.ExportSource(cache=self.cache, sequence=sequence)
        return self._stubs[transfer_pb2.ExportRequest](transfer_pb2.ExportRequest(source=source))

    def _pieces(
        self, file: BinaryIO, key: str | bytes, other_weights: bool, failures: list[Exception]
    ) -> Iterator[transfer_pb2.ImportRequest]:
        """gRPC hides what an iterator raises, so a failed read goes into `failures`."""
        target = transfer_pb2.ImportTarget(
            cache=self.cache, key=_key(key), accept_other_weights=other_weights
        )
        yield transfer_pb2.ImportRequest(target=target)
        try:
            while data := file.read(_PIECE_BYTES):
                yield transfer_pb2.ImportRequest(data=data)
        except Exception as failure:
            failures.append(failure)


class Sequences(_Sequences):
    """Creates, steps, forks and moves the sequences of one managed cache."""

    _grpc = grpc

    def _drive(self, exchange: _Exchange[T]) -> T:
        response = None
        try:
            while True:
                request = exchange.send(response)
                response = self._stubs.call(request, self._timeout_of(request))
        except StopIteration as end:
            result: T = end.value
            return result

    def save(self, sequence: int, file: BinaryIO) -> None:
        """Exports a sequence as of its last commit."""
        try:
            for piece in self._export(sequence):
                file.write(piece.data)
        except grpc.RpcError as error:
            raise errors.from_rpc(error) from None

    def load(
        self, file: BinaryIO, key: str | bytes = b"", *, accept_other_weights: bool = False
    ) -> int:
        """Imports what `save` wrote, by default under its old key, and returns the new id."""
        failures: list[Exception] = []
        try:
            stub = self._stubs[transfer_pb2.ImportRequest]
            return int(stub(self._pieces(file, key, accept_other_weights, failures)).sequence)
        except grpc.RpcError as error:
            raise (failures[0] if failures else errors.from_rpc(error)) from None

    def close(self) -> None:
        """Closes the channel. The sequences stay."""
        self._stubs.channel.close()

    def __enter__(self) -> Sequences:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSequences(_Sequences):
    """`Sequences` for asyncio: every method is awaited. Create it within the event loop."""

    _grpc = grpc.aio

    async def _drive(self, exchange: _Exchange[T]) -> T:
        response = None
        try:
            while True:
                request = exchange.send(response)
                response = await self._stubs[type(request)](
                    request, timeout=self._timeout_of(request)
                )
        except StopIteration as end:
            result: T = end.value
            return result
        except grpc.RpcError as error:
            raise errors.from_rpc(error) from None

    async def save(self, sequence: int, file: BinaryIO) -> None:
        """As `Sequences.save`."""
        try:
            async for piece in self._export(sequence):
                await asyncio.to_thread(file.write, piece.data)
        except grpc.RpcError as error:
            raise errors.from_rpc(error) from None

    async def load(
        self, file: BinaryIO, key: str | bytes = b"", *, accept_other_weights: bool = False
    ) -> int:
        """As `Sequences.load`."""
        failures: list[Exception] = []
        pieces = self._pieces(file, key, accept_other_weights, failures)

        async def read() -> AsyncIterator[transfer_pb2.ImportRequest]:
            while (piece := await asyncio.to_thread(lambda: next(pieces, None))) is not None:
                yield piece

        try:
            return int((await self._stubs[transfer_pb2.ImportRequest](read())).sequence)
        except grpc.RpcError as error:
            raise (failures[0] if failures else errors.from_rpc(error)) from None

    async def close(self) -> None:
        """As `Sequences.close`."""
        await self._stubs.channel.close()

    async def __aenter__(self) -> AsyncSequences:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
