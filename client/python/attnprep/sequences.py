"""A scheduler's side of a managed cache. It needs neither PyTorch nor a GPU."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, BinaryIO

import grpc
from google.protobuf.message import Message

from attnprep import _rpc, errors
from attnprep._closing import Closing
from attnprep._exchange import Awaited, Blocking, Driver, Exchange, Stream, exchange
from attnprep.host_memory import HostMemory
from attnprep.v1 import sequences_pb2 as pb
from attnprep.v1 import transfer_pb2

_TRANSFER_TIMEOUT = 3600.0


def _key(key: str | bytes) -> bytes:
    return key.encode() if isinstance(key, str) else key


def _milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))


class _Sequences(Driver):
    def __init__(
        self,
        cache: str,
        address: _rpc.Address = None,
        *,
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float | None = 30,
    ) -> None:
        """`cache` is the name of a managed cache; `address` defaults as in `attnprep serve`.

        `timeout` is the seconds that a call may take beyond its own wait. Transfers have their own.
        In any case, a call fails once the service has been silent for 20 seconds.
        """
        super().__init__(address, credentials, timeout)
        self.cache = cache
        self._next_step = 0

    @exchange
    def call(self, request: Message) -> Exchange[Any]:
        """Sends any request that has a single response, such as a `CopyPagesRequest`."""
        return (yield request)

    @exchange
    def create(
        self,
        key: str | bytes,
        token_ids: Iterable[int] = (),
        *,
        block_hashes: Iterable[bytes] = (),
        salt: str | bytes = b"",
        max_length: int | None = None,
    ) -> Exchange[pb.Sequence]:
        """Starts a sequence. Given its prompt, it has the longest cached prefix as its `length`."""
        response: pb.CreateSequenceResponse = yield pb.CreateSequenceRequest(
            cache=self.cache,
            key=_key(key),
            token_ids=token_ids,
            block_hashes=block_hashes,
            salt=_key(salt),
            max_length=max_length,
        )
        return response.sequence

    @exchange
    def get(self, key: str | bytes) -> Exchange[pb.Sequence]:
        """Finds a sequence by its key, or raises `NotFoundError`."""
        response: pb.GetSequenceResponse = yield pb.GetSequenceRequest(
            cache=self.cache, key=_key(key)
        )
        return response.sequence

    @exchange
    def all(self) -> Exchange[list[pb.Sequence]]:
        """Lists the sequences by key."""
        found: list[pb.Sequence] = []
        while True:
            after = found[-1].key if found else b""
            page = yield pb.ListSequencesRequest(cache=self.cache, after_key=after)
            found += page.sequences
            if not page.more:
                return found

    @exchange
    def release(self, *sequences: int) -> Exchange[None]:
        """Ends sequences, given by id."""
        yield pb.ReleaseSequencesRequest(cache=self.cache, sequences=sequences)

    @exchange
    def append(
        self,
        tokens: dict[int, int],
        *,
        checkpoints: Iterable[int] = (),
        pad_tokens: int = 0,
        pad_sequences: int = 0,
        decode_sequences: int | None = None,
    ) -> Exchange[pb.Step]:
        """Schedules the next step, and takes its pages.

        `tokens` maps each sequence's id to its number of new tokens, those that decode first. The
        result goes to the engine's `ModelRunner.begin`. After a lost reply, repeat the same call.
        Appends must not overlap.
        """
        if not self._next_step:
            self._next_step = (yield from self._status()).next_step
        request = pb.AppendRequest(
            cache=self.cache,
            step=self._next_step,
            sequences=tokens.keys(),
            tokens=tokens.values(),
            checkpoints=checkpoints,
            pad_tokens=pad_tokens,
            pad_sequences=pad_sequences,
            decode_sequences=decode_sequences,
        )
        try:
            response: pb.AppendResponse = yield request
        except errors.FailedPreconditionError:
            status = yield from self._status()
            if status.uncommitted_steps or status.next_step == request.step:
                raise
            request.step = self._next_step = status.next_step  # The service has restarted.
            response = yield request
        self._next_step = response.step.step + 1
        return response.step

    @exchange
    def cancel(self, step: pb.Step) -> Exchange[None]:
        """Undoes the last `append`, whose step the engine must not have been given."""
        response: pb.CancelResponse = yield pb.CancelRequest(cache=self.cache, ticket=step.ticket)
        self._next_step = response.next_step

    @exchange
    def commit(
        self,
        step: pb.Step,
        accepted: Iterable[int] = (),
        *,
        token_ids: Iterable[int] = (),
        timeout: float = 10,
    ) -> Exchange[pb.CommitResponse]:
        """Waits until the engine has ended a step, and makes it count.

        `accepted` defaults to what the engine gave `end`, or else to all. `token_ids` are those of
        the accepted tokens, sequence after sequence.
        """
        response: pb.CommitResponse = yield pb.CommitRequest(
            cache=self.cache,
            step=step.step,
            accepted=accepted,
            token_ids=token_ids,
            timeout_ms=_milliseconds(timeout),
        )
        return response

    @exchange
    def recover(self) -> Exchange[int]:
        """Drops the uncommitted steps of an engine that is gone, and returns how many."""
        response: pb.RecoverResponse = yield pb.RecoverRequest(cache=self.cache)
        self._next_step = response.next_step
        return response.dropped_steps

    @exchange
    def fork(
        self, sequence: int, key: str | bytes, length: int | None = None
    ) -> Exchange[pb.Sequence]:
        """Starts a sequence that shares the first `length` tokens of another, by default all."""
        response: pb.ForkResponse = yield pb.ForkRequest(
            cache=self.cache, sequence=sequence, key=_key(key), length=length
        )
        return response.sequence

    @exchange
    def truncate(self, sequence: int, length: int) -> Exchange[pb.Sequence]:
        """Takes a sequence back to its previous length, a checkpoint or 0."""
        response: pb.TruncateResponse = yield pb.TruncateRequest(
            cache=self.cache, sequence=sequence, length=length
        )
        return response.sequence

    @exchange
    def pin(self, sequence: int, length: int, *, unpin: bool = False) -> Exchange[pb.Sequence]:
        """Keeps what a later fork or truncation at `length` needs, or lets it go."""
        response: pb.PinResponse = yield pb.PinRequest(
            cache=self.cache, sequence=sequence, length=length, unpin=unpin
        )
        return response.sequence

    @exchange
    def record_tokens(
        self,
        sequence: int,
        start: int,
        token_ids: Iterable[int] = (),
        *,
        block_hashes: Iterable[bytes] = (),
    ) -> Exchange[None]:
        """Notes the ids of tokens that are committed or scheduled, from position `start` on."""
        yield pb.RecordTokensRequest(
            cache=self.cache,
            sequence=sequence,
            start=start,
            token_ids=token_ids,
            block_hashes=block_hashes,
        )

    @exchange
    def token_ids(self, key: str | bytes) -> Exchange[list[int]]:
        """Returns the ids of a sequence's committed tokens, as far as they were recorded."""
        response: pb.GetSequenceResponse = yield pb.GetSequenceRequest(
            cache=self.cache, key=_key(key), with_token_ids=True
        )
        return list(response.token_ids)

    @exchange
    def block_hashes(self, key: str | bytes) -> Exchange[list[bytes]]:
        """The same for a sequence that was given hashes."""
        request = pb.GetSequenceRequest(cache=self.cache, key=_key(key), with_token_ids=True)
        return list((yield request).block_hashes)

    @exchange
    def declare_weights(self, weights_id: str, *, keep_sequences: bool = False) -> Exchange[None]:
        """Names the engine's weights, such as by `attnprep.fingerprint`.

        Raises `FailedPreconditionError` if others made the cache's sequences. With
        `keep_sequences` those go on under this id, and under the weights that are set next.
        """
        yield pb.DeclareWeightsRequest(
            cache=self.cache, id=weights_id, keep_sequences=keep_sequences
        )

    @exchange
    def status(self) -> Exchange[pb.CacheStatus]:
        """Reports the use of the cache and of its pools."""
        return (yield from self._status())

    def _status(self) -> Exchange[pb.CacheStatus]:
        response: pb.GetStatusResponse = yield pb.GetStatusRequest()
        for cache in response.caches:
            if cache.name == self.cache:
                return cache
        raise errors.NotFoundError(f"there is no cache named {self.cache!r}")

    @exchange
    def save(
        self, sequence: int, file: BinaryIO | HostMemory, *, timeout: float = _TRANSFER_TIMEOUT
    ) -> Exchange[None]:
        """Exports a sequence as of its last commit."""
        yield self._export(sequence, file, timeout, own_pages=False)

    @exchange
    def offload(
        self, sequence: int, file: BinaryIO | HostMemory, *, timeout: float = _TRANSFER_TIMEOUT
    ) -> Exchange[None]:
        """Moves out the pages that a sequence shares with no other. `load` brings them back."""
        yield self._export(sequence, file, timeout, own_pages=True)
        if not isinstance(file, HostMemory):
            file.flush()
        yield pb.OffloadRequest(cache=self.cache, sequence=sequence)

    @exchange
    def load(
        self,
        file: BinaryIO | HostMemory,
        key: str | bytes = b"",
        *,
        transfer: str = "",
        accept_other_weights: bool = False,
        timeout: float = _TRANSFER_TIMEOUT,
    ) -> Exchange[int]:
        """Imports a sequence, by default under its old key, and returns its id.

        With a `transfer` name, `wait_layer` tells when each layer is in place.
        """
        target = transfer_pb2.ImportTarget(
            cache=self.cache,
            key=_key(key),
            transfer=transfer,
            accept_other_weights=accept_other_weights,
        )
        response = yield (
            transfer_pb2.ImportFromRequest(
                target=target, connection=file.connection, source=file.tensor
            )
            if isinstance(file, HostMemory)
            else Stream(transfer_pb2.ImportRequest(target=target), file, timeout)
        )
        return int(response.sequence)

    @exchange
    def wait_layer(self, transfer: str, layer: int, *, timeout: float = 10) -> Exchange[None]:
        """Returns once a transfer has brought a layer."""
        yield transfer_pb2.WaitLayerRequest(
            cache=self.cache, transfer=transfer, layer=layer, timeout_ms=_milliseconds(timeout)
        )

    def _export(
        self, sequence: int, file: BinaryIO | HostMemory, timeout: float, *, own_pages: bool
    ) -> Message | Stream:
        source = transfer_pb2.ExportSource(cache=self.cache, sequence=sequence, own_pages=own_pages)
        if isinstance(file, HostMemory):
            return transfer_pb2.ExportToRequest(
                source=source, connection=file.connection, target=file.tensor
            )
        return Stream(transfer_pb2.ExportRequest(source=source), file, timeout)


class Sequences(_Sequences, Blocking, Closing):
    """Creates, steps, forks and moves the sequences of one managed cache."""

    def close(self) -> None:
        """Closes the channel. The sequences stay."""
        self._stubs.channel.close()


class AsyncSequences(_Sequences, Awaited):
    """`Sequences` for asyncio: every method is awaited. Create it within the event loop."""

    async def close(self) -> None:
        """As `Sequences.close`."""
        await self._stubs.channel.close()

    async def __aenter__(self) -> AsyncSequences:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
