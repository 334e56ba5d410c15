"""The service's device as this process sees it: mapping its memory, and ordering its streams."""

import ctypes
import mmap
import os
from collections.abc import Callable

import torch

from attnprep import errors
from attnprep.v1 import service_pb2, sharing_pb2

Unmap = Callable[[], None]
CURE = "put it in memory from client.empty(), or pass client.share(tensor)"


def map_shared(name: str, size: int, offset: int = 0) -> tuple[int, Unmap]:
    """Maps POSIX shared memory, and returns its address."""
    try:
        with open(os.path.join("/dev/shm", os.path.basename(name)), "r+b") as file:
            memory = mmap.mmap(file.fileno(), size, offset=offset)
    except OSError as error:
        raise errors.FailedPreconditionError(
            f"cannot map the service's memory ({error}); both need one /dev/shm and one user"
        ) from None
    return ctypes.addressof(ctypes.c_char.from_buffer(memory)), memory.close


class Device:
    """The CPU device, which has one stream: the caller's thread. Not thread-safe."""

    torch_device = torch.device("cpu")
    reply = service_pb2.REPLY_UNSPECIFIED

    def map(self, region: sharing_pb2.Region) -> tuple[int, Unmap]:
        """Maps memory of the service, and returns its address."""
        return map_shared(region.handle.shm_name, region.bytes)

    def map_durable(self, descriptor: int, size: int) -> tuple[int, Unmap]:
        """Likewise for a whole allocation that outlives the service."""
        memory = mmap.mmap(descriptor, size)
        return ctypes.addressof(ctypes.c_char.from_buffer(memory)), memory.close

    def wrap(self, address: int, size: int) -> tuple[object, torch.Tensor]:
        """Returns a byte tensor, after an object that lives exactly as long as its storage."""
        owner = (ctypes.c_ubyte * size).from_address(address)
        return owner, torch.frombuffer(owner, dtype=torch.uint8)

    def export(self, address: int) -> tuple[int, int, sharing_pb2.MemoryHandle]:
        """Returns the start, size and handle of the allocation that holds an address."""
        raise errors.NotExportableError(f"the CPU device cannot share ordinary memory; {CURE}")

    def identify(self, address: int) -> int:
        """Returns a number that no other allocation ever has, or 0 if there is none there."""
        return 0

    def pin(self, address: int, size: int) -> tuple[int, Unmap]:
        """Returns the address at which streams reach host memory."""
        return address, lambda: None

    def current_stream(self) -> int:
        """Returns PyTorch's current stream. Thread-safe."""
        return 0

    def capturing(self, stream: int) -> bool:
        return False

    def write(self, stream: int, word: int, value: int) -> None:
        """Sets a 64-bit word once the stream's work so far is done."""
        ctypes.c_uint64.from_address(word).value = value

    def wait(self, stream: int, word: int, value: int) -> None:
        """Holds the stream until a word is at least `value`. The CPU has no need to."""

    def synchronize(self) -> None:
        """Waits for all of this process's streams."""
