"""Reaches any RPC of the service by the type of its request."""

import importlib
import os
import pkgutil
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from attnprep import errors, v1

Address = str | os.PathLike[str] | None

OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # A socket of its own, so that a new client is not held up by an old one's reconnect backoff.
    ("grpc.use_local_subchannel_pool", 1),
    # These cost time on every call.
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
)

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


def path(request_type: type[Message]) -> str:
    """Returns the name under which gRPC knows the method that takes this request."""
    method = _METHODS[request_type.DESCRIPTOR.name]
    return f"/{method.containing_service.full_name}/{method.name}"


class Stubs:
    """The methods of one channel, blocking or asyncio's."""

    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self._stubs: dict[type[Message], Any] = {}

    def __getitem__(self, request_type: type[Message]) -> Any:
        if request_type not in self._stubs:
            self._stubs[request_type] = self._make(request_type)
        return self._stubs[request_type]

    def _make(self, request_type: type[Message]) -> Any:
        method = _METHODS[request_type.DESCRIPTOR.name]
        sides = (method.client_streaming, method.server_streaming)
        return getattr(self.channel, "_".join("stream" if side else "unary" for side in sides))(
            path(request_type),
            request_serializer=request_type.SerializeToString,
            response_deserializer=message_factory.GetMessageClass(method.output_type).FromString,
            _registered_method=True,
        )

    def call(self, request: Message, timeout: float | None = None) -> Any:
        """Makes a blocking call."""
        try:
            return self[type(request)](request, timeout=timeout)
        except grpc.RpcError as error:
            raise errors.from_rpc(error) from None


def open_channel(
    module: Any, address: Address, credentials: grpc.ChannelCredentials | None
) -> Stubs:
    """`module` is grpc or grpc.aio."""
    target = resolve_address(address)
    if credentials is None:
        return Stubs(module.insecure_channel(target, OPTIONS))
    return Stubs(module.secure_channel(target, credentials, OPTIONS))
