"""One exception type for each way in which a call can fail."""

from collections.abc import Mapping
from typing import Any

import grpc

from attnprep.v1 import sequences_pb2


class Error(Exception):
    """The base of attnprep's exceptions. The message names the cause and the cure."""

    code = grpc.StatusCode.UNKNOWN


class InvalidArgumentError(Error, ValueError):
    """A field is wrong. Nothing has changed."""

    code = grpc.StatusCode.INVALID_ARGUMENT


class NotExportableError(InvalidArgumentError):
    """The service cannot reach a tensor's memory. `Client.empty` gives memory that it can."""


class NotFoundError(Error, LookupError):
    """There is no such cache, view, sequence or id."""

    code = grpc.StatusCode.NOT_FOUND


class AlreadyExistsError(Error):
    """A name or key is taken."""

    code = grpc.StatusCode.ALREADY_EXISTS


class ResourceExhaustedError(Error):
    """Pages, workspace or memory have run out, or a limit is reached.

    Attributes:
        missing_pages: By pool, if pages are the cause.
    """

    code = grpc.StatusCode.RESOURCE_EXHAUSTED
    missing_pages: Mapping[str, int] = {}


class FailedPreconditionError(Error):
    """The call does not fit the state of the cache, the sequence or the client."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class OutOfRangeError(Error, IndexError):
    """A length or a layer is out of range."""

    code = grpc.StatusCode.OUT_OF_RANGE


class AbortedError(Error):
    """A step or a connection was abandoned. Its results do not count."""

    code = grpc.StatusCode.ABORTED


class DeadlineExceededError(Error, TimeoutError):
    """The time ran out."""

    code = grpc.StatusCode.DEADLINE_EXCEEDED


class UnavailableError(Error, ConnectionError):
    """The service is not there, or the connection has ended. Connect again."""

    code = grpc.StatusCode.UNAVAILABLE


class DataLossError(Error):
    """An export is truncated or damaged."""

    code = grpc.StatusCode.DATA_LOSS


_BY_NUMBER = {kind.code.value[0]: kind for kind in Error.__subclasses__()}
_CODES = {code.value[0]: code for code in grpc.StatusCode}


def from_status(number: int, message: str) -> Error:
    """Returns the exception for a gRPC status, given by its number."""
    code = _CODES[number]
    if code == grpc.StatusCode.UNIMPLEMENTED and not message:  # gRPC's own, for an unknown RPC.
        message = "the service is of an older release that lacks this call; upgrade the service"
    error = _BY_NUMBER.get(number, Error)(message or code.name)
    error.code = code
    return error


def from_rpc(error: grpc.RpcError) -> Error:
    """Returns the exception for a failed RPC."""
    if error.code() == grpc.StatusCode.CANCELLED:  # The client cancels no call that it waits for.
        return UnavailableError(
            "the service cut the call off: it is stopping, or the call's stream stood still for "
            "--stall_timeout"
        )
    result = from_status(error.code().value[0], error.details() or "")
    if isinstance(result, ResourceExhaustedError):
        trailers: Any = error.trailing_metadata() or ()
        missing = dict(tuple(trailers)).get("attnprep-missing-pages-bin", b"")
        result.missing_pages = dict(sequences_pb2.MissingPages.FromString(missing).pages)
    return result
