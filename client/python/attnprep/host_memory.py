"""Host memory that the service copies sequences to and from. It needs neither PyTorch nor a GPU."""

from __future__ import annotations

import contextlib
import os
import tempfile

import grpc

from attnprep import _rpc, errors
from attnprep._closing import Closing
from attnprep.v1 import service_pb2, tensor_pb2

_TIMEOUT = 60.0


class HostMemory(Closing):
    """Holds one export at a time, in place of a file and at the speed of a copy.

    A GPU's service pins it once, so reuse it. It serves only as long as that service runs.

    Args:
        size: Its bytes, which come out of the /dev/shm that both sides share.
        address: As for `Client`.
    """

    def __init__(self, size: int, address: _rpc.Address = None) -> None:
        self._stubs = stubs = _rpc.open_channel(grpc, address)
        with (
            contextlib.ExitStack() as undo,
            tempfile.NamedTemporaryFile(prefix="attnprep-", dir="/dev/shm") as file,
        ):
            undo.callback(stubs.channel.close)
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                raise errors.ResourceExhaustedError(
                    f"no {size} bytes in /dev/shm: {error}"
                ) from None
            self._stream, self.connection = stubs.connect("host memory", _TIMEOUT)
            request = service_pb2.RegisterRegionRequest(
                connection=self.connection, handle={"shm_name": "/" + os.path.basename(file.name)}
            )
            region = stubs.call(request, _TIMEOUT).region.id
            self.tensor = tensor_pb2.Tensor(
                region=region, dtype=tensor_pb2.DATA_TYPE_UINT8, shape=[size]
            )
            undo.pop_all()

    def close(self) -> None:
        """Frees the memory."""
        self._stubs.channel.close()
