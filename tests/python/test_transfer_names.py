"""A wait means its own rows, also where a name is shared, sent again or used again."""

import queue
from collections.abc import Iterator
from typing import Any

import grpc
import pytest
from helpers import eventually, only_cpu
from stored import exported, feed, managed

import attnprep
from attnprep.v1 import sequences_pb2_grpc, transfer_pb2

pytestmark = only_cpu


class Transfer:
    """The name "t" in a cache of two layers, and an export for it."""

    def __init__(self, client: attnprep.Client, channel: grpc.Channel, own_pages: bool) -> None:
        runner, self.sequences = managed(client, managed=not own_pages)
        self._stub = sequences_pb2_grpc.SequenceServiceStub(channel)
        if own_pages:
            request = transfer_pb2.ExportRequest(source={"cache": "kv", **pages(1)})
            self.data = b"".join(piece.data for piece in self._stub.Export(request))
        else:
            feed(runner, self.sequences, self.sequences.create("source").id, 100)
            self.data = exported(self.sequences, "source")

    def _request(self, data: bytes, target: Any) -> transfer_pb2.ImportRequest:
        return transfer_pb2.ImportRequest(
            target={"cache": "kv", "transfer": "t", **target}, data=data
        )

    def send(self, cut: int | None = None, **target: Any) -> str:
        return self._stub.Import.future(iter([self._request(self.data[:cut], target)])).code().name

    def pause(self, **target: Any) -> None:
        """Starts an import, and stops it within the last layer."""
        self._pieces: queue.Queue[Any] = queue.Queue()
        self._pieces.put(self._request(self.data[:-64], target))
        self._call = self._stub.Import.future(iter(self._pieces.get, None))
        eventually(lambda: self.arrived(0))

    def finish(self) -> str:
        self._pieces.put(transfer_pb2.ImportRequest(data=self.data[-64:]))
        self._pieces.put(None)
        return self._call.code().name

    def signal(self, layer: int) -> None:
        self.sequences.call(transfer_pb2.SignalLayerRequest(cache="kv", transfer="t", layer=layer))

    def arrived(self, layer: int) -> bool:
        request = transfer_pb2.WaitLayerRequest(
            cache="kv", transfer="t", layer=layer, timeout_ms=20
        )
        try:
            self.sequences.call(request)
        except attnprep.DeadlineExceededError:
            return False
        return True


def pages(page: int) -> dict[str, Any]:
    return {"pages": [{"pool": "context", "pages": [page]}]}


@pytest.fixture
def channel(client: attnprep.Client) -> Iterator[grpc.Channel]:
    with grpc.insecure_channel(client.address) as channel:
        yield channel


def test_a_name_ends_with_its_sequence(client: attnprep.Client, channel: grpc.Channel) -> None:
    t = Transfer(client, channel, own_pages=False)
    for _ in range(2):
        assert not t.arrived(0)
        assert t.send(key=b"chat") == "OK"
        assert t.send(cut=-64, key=b"chat") == "DATA_LOSS"  # Sent again, and cut short.
        assert t.arrived(1) and t.arrived(0)
        t.sequences.release(t.sequences.get("chat").id)


def test_other_imports_neither_end_nor_fail_one(
    client: attnprep.Client, channel: grpc.Channel
) -> None:
    t = Transfer(client, channel, own_pages=False)
    t.pause(key=b"chat")
    assert t.send(key=b"chat") == "ALREADY_EXISTS"
    assert t.send(cut=-64, key=b"cut") == "DATA_LOSS"
    assert t.send(key=b"other") == "OK"
    assert t.arrived(0) and not t.arrived(1)
    assert t.finish() == "OK" and t.arrived(1)


def test_a_failure_does_not_reach_the_next_attempt(
    client: attnprep.Client, channel: grpc.Channel
) -> None:
    t = Transfer(client, channel, own_pages=False)
    assert t.send(cut=-64, key=b"chat") == "DATA_LOSS"
    with pytest.raises(attnprep.AbortedError, match="truncated"):
        t.arrived(0)
    assert not t.arrived(0)
    assert t.send(key=b"chat") == "OK" and t.arrived(1)


def test_pages_arrive_once_for_each_transfer(
    client: attnprep.Client, channel: grpc.Channel
) -> None:
    t = Transfer(client, channel, own_pages=True)
    for _ in range(2):
        t.pause(**pages(2))
        assert t.send(cut=-64, **pages(2)) == "ALREADY_EXISTS"
        assert t.send(**pages(3)) == "OK"
        assert not t.arrived(1)
        assert t.finish() == "OK" and t.arrived(1)
        assert not t.arrived(0)
    for _ in range(2):
        t.signal(0)
        assert t.arrived(0) and not t.arrived(1)
        t.signal(1)
        assert t.arrived(1) and not t.arrived(1)
