"""Reaches any RPC of the service by the type of its request."""

import contextlib
import contextvars
import functools
import importlib
import os
import pkgutil
import re
from collections.abc import Iterator, Sequence
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from attnprep import errors, v1
from attnprep.v1 import service_pb2

Address = str | os.PathLike[str] | None

OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # A socket of its own, so that a new client is not held up by an old one's reconnect backoff.
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC's own wait between attempts grows to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # These cost time on every call.
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
)
# Fails the calls to a service that has been silent for 20 s. Not for a channel that holds a
# connection, which must outlast a pause of either side.
KEEPALIVE = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)

_METADATA = contextvars.ContextVar[tuple[tuple[str, str], ...]]("attnprep", default=())

_METHODS: dict[str, MethodDescriptor] = {
    method.input_type.name: method
    for module in pkgutil.iter_modules(v1.__path__, "attnprep.v1.")
    if module.name.endswith("_pb2")
    for service in importlib.import_module(module.name).DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def resolve_address(address: Address) -> str:
    """Applies the defaults of `attnprep serve`."""
    if isinstance(address, os.PathLike):
        address = os.path.abspath(address)
    address = address or os.environ.get("ATTNPREP_ADDRESS") or f"/tmp/attnprep-{os.getuid()}.sock"
    return f"unix:{address}" if address.startswith("/") else address


@contextlib.contextmanager
def request_id(id: str) -> Iterator[None]:
    """Within it, this thread's or task's calls carry an id, which the service's log shows."""
    if not re.fullmatch("[!-~]{1,128}", id):
        raise errors.InvalidArgumentError(
            f"a request id has 1 to 128 visible ASCII characters, unlike {id!r}"
        )
    token = _METADATA.set((("x-request-id", id),))
    try:
        yield
    finally:
        _METADATA.reset(token)


def _release(version: str) -> list[int]:
    return [int(number) for number in version.split(".")[:2]]


def _serialize(request: Message | bytes) -> bytes:
    return request if isinstance(request, bytes) else request.SerializeToString()


class Stubs:
    """The methods of one channel, blocking or asyncio's."""

    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self._stubs: dict[type[Message], Any] = {}

    def __getitem__(self, request_type: type[Message]) -> Any:
        if request_type not in self._stubs:
            self._stubs[request_type] = self._make(request_type)
        return functools.partial(self._stubs[request_type], metadata=_METADATA.get())

    def _make(self, request_type: type[Message]) -> Any:
        method = _METHODS[request_type.DESCRIPTOR.name]
        sides = (method.client_streaming, method.server_streaming)
        return getattr(self.channel, "_".join("stream" if side else "unary" for side in sides))(
            f"/{method.containing_service.full_name}/{method.name}",
            request_serializer=_serialize,
            response_deserializer=message_factory.GetMessageClass(method.output_type).FromString,
        )

    def call(self, request: Message, timeout: float | None = None, encoded: bytes = b"") -> Any:
        """Makes a blocking call. `encoded` holds more fields of the request, already as bytes."""
        try:
            return self[type(request)](encoded + request.SerializeToString(), timeout=timeout)
        except grpc.RpcError as error:
            raise errors.from_rpc(error) from None

    def greet(self, timeout: float) -> None:
        """Raises unless the service answers, and knows every field that this release sends."""
        version = self.call(service_pb2.GetServerInfoRequest(), timeout).info.version
        if _release(version) < _release(v1.RELEASE):
            raise errors.FailedPreconditionError(
                f"the service is {version} and this client {v1.RELEASE}; upgrade the service"
            )

    def connect(self, name: str, timeout: float) -> tuple[Any, int]:
        """Returns a connection's stream, with which it ends, and its id."""
        self.greet(timeout)  # A stream has no deadline.
        stream = self[service_pb2.ConnectRequest](service_pb2.ConnectRequest(client_name=name))
        try:
            return stream, next(stream).connection
        except grpc.RpcError as error:
            raise errors.from_rpc(error) from None


def open_channel(
    module: Any,
    address: Address,
    credentials: grpc.ChannelCredentials | None = None,
    options: Sequence[tuple[str, int]] = (),
) -> Stubs:
    """`module` is grpc or grpc.aio."""
    target, options = resolve_address(address), (*OPTIONS, *options)
    if credentials is None:
        return Stubs(module.insecure_channel(target, options))
    return Stubs(module.secure_channel(target, credentials, options))
