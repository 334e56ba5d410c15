"""Which of an engine's blocks holds which prefix. docs/prefixes.md has the rules."""

from __future__ import annotations

import concurrent.futures
import contextlib
import fcntl
import mmap
import os
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import grpc

from attnprep import _rpc, errors
from attnprep._closing import Closing
from attnprep.v1 import prefixes_pb2, service_pb2

_TIMEOUT = 30.0
_REJOIN_POLL = 0.1
_READ_LOCK = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)  # A struct flock.
# The header has a record's size, and comes first.
_RECORD = struct.Struct("<IHHQ48s")
_TOKENS_AT, _LAST_USE_AT, _HASH_AT = 0, 8, 16
_ADOPTED, _REUSED = 0, 1


class Record(NamedTuple):
    """A block that holds the last rows of a prefix of `tokens` tokens, for a group of layers."""

    block: int
    group: int
    hash: bytes
    tokens: int
    last_use: int


class Directory(Closing):
    """Holds a cache's directory, on a connection of its own and with no device. Not thread-safe.

    That of a durable cache stays usable while there is no service, and joins the next by itself.

    Args:
        cache: The cache's name.
        engine: The same for all processes of one run of an engine, and new for each run.
        blocks: With `identity`, empties the directory unless it has the same. Without both, it is
            held as it is.
        address, name: As for `Client`.

    Attributes:
        info: What it held when it was opened.

    Raises:
        FailedPreconditionError: Another engine holds it.
    """

    def __init__(
        self,
        cache: str,
        *,
        engine: str,
        blocks: int = 0,
        identity: Mapping[str, str] | None = None,
        address: _rpc.Address = None,
        name: str = "python",
    ) -> None:
        self._stubs = stubs = _rpc.open_channel(grpc, address)
        self._name = name
        self._closed = threading.Event()
        self._ended = concurrent.futures.Future[None]()
        with contextlib.ExitStack() as undo:
            undo.callback(stubs.channel.close)
            opened = self._open(cache=cache, engine=engine, blocks=blocks, identity=identity)
            self.info: prefixes_pb2.DirectoryInfo = opened.info
            # Each word is set with one store, so no death can tear it.
            self._bytes = memoryview(_map(opened.shm_name, opened.durable))
            self._words, self._longs = self._bytes.cast("I"), self._bytes.cast("Q")
            undo.pop_all()
        self._follow(weakref.ref(self), self._stream, opened, engine)

    def _open(self, **fields: Any) -> Any:
        self._stream, connection = self._stubs.connect(self._name, _TIMEOUT)
        request = prefixes_pb2.OpenDirectoryRequest(connection=connection, **fields)
        opened = self._stubs.call(request, _TIMEOUT)
        self._release = service_pb2.ReleaseRequest(
            connection=connection, release={"ids": [opened.id]}
        )
        return opened

    @staticmethod
    def _follow(me: weakref.ref[Directory], stream: Any, opened: Any, engine: str) -> None:
        """When the stream ends, holds a durable directory again at the next service."""

        def rejoin() -> None:
            while (self := me()) is not None:
                if not opened.durable or self._closed.is_set():
                    return self._ended.set_result(None)
                try:
                    again = self._open(cache=opened.info.cache, engine=engine)
                    if again.shm_name == opened.shm_name or not opened.shm_name:
                        return self._follow(me, self._stream, again, engine)
                except (errors.UnavailableError, errors.DeadlineExceededError):
                    del self
                    time.sleep(_REJOIN_POLL)
                    continue
                except (errors.Error, ValueError):  # Its cache has gone, or it was closed.
                    pass
                self._stream.cancel()
                return self._ended.set_result(None)

        stream.add_done_callback(lambda _: threading.Thread(target=rejoin, daemon=True).start())

    def records(self) -> list[Record]:
        """Returns the published blocks, by number."""
        fields = enumerate(_RECORD.iter_unpack(self._bytes[_RECORD.size :]))
        return [
            Record(block, group, hash[:size], tokens, last_use)
            for block, (tokens, group, size, last_use, hash) in fields
            if tokens
        ]

    def publish(self, block: int, group: int, hash: bytes, tokens: int) -> None:
        """Call it only when every write to the block has finished on the device."""
        if not (0 < len(hash) <= _RECORD.size - _HASH_AT and 0 <= group < 1 << 16):
            raise errors.InvalidArgumentError("a hash has 1 to 48 bytes, and a group 16 bits")
        at = self._at(block)
        self._words[at // 4] = 0
        self._words[at // 4 + 1] = group | len(hash) << 16
        self._bytes[at + _HASH_AT : at + _HASH_AT + len(hash)] = hash
        self._words[at // 4] = tokens

    def withdraw(self, block: int) -> None:
        """Call it before any work that overwrites the block is queued."""
        self._words[(self._at(block) + _TOKENS_AT) // 4] = 0

    def set_last_use(self, block: int, last_use: int) -> None:
        """Any 64-bit number that grows with time. It stays when the block is published."""
        self._longs[(self._at(block) + _LAST_USE_AT) // 8] = last_use

    def count(self, *, adopted: int = 0, reused: int = 0) -> None:
        """Adds to what `attnprep status` and the metrics show."""
        self._longs[_ADOPTED] += adopted
        self._longs[_REUSED] += reused

    def on_end(self, callback: Callable[[], object]) -> None:
        """Calls back, on another thread, when the records are lost or this is closed."""
        self._ended.add_done_callback(lambda _: callback())

    def close(self) -> None:
        """Lets another engine join. The records stay."""
        self._closed.set()
        with contextlib.suppress(errors.Error, ValueError):  # It has ended already.
            self._stubs.call(self._release, _TIMEOUT)
        self._stubs.channel.close()
        for view in (self._words, self._longs, self._bytes):
            view.release()

    def _at(self, block: int) -> int:
        if block < 0 or (block + 1) * _RECORD.size >= len(self._bytes):
            raise errors.OutOfRangeError(f"block is {block}, but there are {self.info.blocks}")
        return (block + 1) * _RECORD.size


def watch_directory(
    cache: str,
    address: _rpc.Address = None,
    *,
    credentials: grpc.ChannelCredentials | None = None,
) -> Iterator[prefixes_pb2.WatchDirectoryResponse]:
    """Yields the blocks that a cache holds, and from then on those that it stores and removes."""
    stubs = _rpc.open_channel(grpc, address, credentials, _rpc.KEEPALIVE)
    request = prefixes_pb2.WatchDirectoryRequest(cache=cache)
    try:
        yield from stubs[type(request)](request)
    except grpc.RpcError as error:
        raise errors.from_rpc(error) from None
    finally:
        stubs.channel.close()


def _map(shm_name: str, durable: bool) -> mmap.mmap:
    if not shm_name:
        return mmap.mmap(-1, _RECORD.size)
    try:
        with open(os.path.join("/dev/shm", os.path.basename(shm_name)), "r+b") as file:
            if durable:  # It lasts as long as the mapping.
                fcntl.fcntl(file, fcntl.F_OFD_SETLK, _READ_LOCK)
            return mmap.mmap(file.fileno(), 0)
    except OSError as error:
        raise errors.FailedPreconditionError(
            f"cannot map the directory ({error}); both need one /dev/shm and one user"
        ) from None
