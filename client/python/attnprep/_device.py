"""The service's device as this process sees it: mapping its memory, and ordering its streams."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from typing import Any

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


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class _CudaArray:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


# From cuda.h.
_BUFFER_ID = 7
_LAZY_PEER_ACCESS = 1
_PORTABLE_AND_MAPPED = 3
_U64 = ctypes.c_uint64


class CudaDevice(Device):
    """A GPU, through the driver that PyTorch has loaded."""

    reply = service_pb2.REPLY_QUEUED

    def __init__(self, uuid: str) -> None:
        uuids = [
            f"GPU-{torch.cuda.get_device_properties(i).uuid}"
            for i in range(torch.cuda.device_count())
        ]
        if uuid not in uuids:
            raise errors.FailedPreconditionError(
                f"the service runs on {uuid}, but PyTorch sees {', '.join(uuids) or 'no GPU'}; "
                "check CUDA_VISIBLE_DEVICES, and that PyTorch is built for CUDA"
            )
        self._uuid = uuid
        self._index = uuids.index(uuid)
        self.torch_device = torch.device("cuda", self._index)
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._context = ctypes.c_void_p()
        self._check(self._driver.cuDevicePrimaryCtxRetain(ctypes.byref(self._context), self._index))
        # Arguments of the calls on the hot path, which ctypes would otherwise convert each time.
        self._first, self._second, self._third = _U64(), _U64(), _U64()
        self._result = _U64()
        self._result_ref = ctypes.byref(self._result)

    def _check(self, result: int) -> None:
        if result != 0:
            text = ctypes.c_char_p()
            self._driver.cuGetErrorString(result, ctypes.byref(text))
            raise errors.Error(f"CUDA error {result}: {(text.value or b'').decode()}")

    @contextlib.contextmanager
    def _current(self) -> Iterator[Any]:
        self._check(self._driver.cuCtxPushCurrent_v2(self._context))
        try:
            yield self._driver
        finally:
            self._driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def _undo(self, function: str, address: int) -> Unmap:
        def undo() -> None:
            with self._current() as driver:
                driver.cuCtxSynchronize()
                getattr(driver, function)(_U64(address))

        return undo

    def map(self, region: sharing_pb2.Region) -> tuple[int, Unmap]:
        address = _U64()
        handle = _IpcHandle.from_buffer_copy(region.handle.cuda_ipc)
        with self._current() as driver:
            result = driver.cuIpcOpenMemHandle_v2(ctypes.byref(address), handle, _LAZY_PEER_ACCESS)
        if result != 0:
            raise errors.FailedPreconditionError(
                f"cannot map the service's memory (CUDA error {result}); run `attnprep doctor` here"
            )
        return address.value, self._undo("cuIpcCloseMemHandle", address.value)

    def wrap(self, address: int, size: int) -> tuple[object, torch.Tensor]:
        owner = _CudaArray(address, size)
        return owner, torch.as_tensor(owner, device=self.torch_device)

    def export(self, address: int) -> tuple[int, int, sharing_pb2.MemoryHandle]:
        start, size, ipc = _U64(), _U64(), _IpcHandle()
        with self._current() as driver:
            result = driver.cuMemGetAddressRange_v2(
                ctypes.byref(start), ctypes.byref(size), _U64(address)
            ) or driver.cuIpcGetMemHandle(ctypes.byref(ipc), start)
        if result != 0:
            raise errors.NotExportableError(
                "only cudaMalloc's memory can be shared, and not that of expandable_segments or "
                f"cudaMallocAsync; take them out of PYTORCH_CUDA_ALLOC_CONF, or {CURE}"
            )
        handle = sharing_pb2.MemoryHandle(cuda_ipc=bytes(ipc), gpu_uuid=self._uuid)
        return start.value, size.value, handle

    def identify(self, address: int) -> int:
        self._first.value = address
        failed = self._driver.cuPointerGetAttribute(self._result_ref, _BUFFER_ID, self._first)
        return 0 if failed else self._result.value

    def pin(self, address: int, size: int) -> tuple[int, Unmap]:
        seen = _U64()
        with self._current() as driver:
            self._check(
                driver.cuMemHostRegister_v2(_U64(address), _U64(size), _PORTABLE_AND_MAPPED)
            )
            self._check(driver.cuMemHostGetDevicePointer_v2(ctypes.byref(seen), _U64(address), 0))
        return seen.value, self._undo("cuMemHostUnregister", address)

    def current_stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._index)

    def capturing(self, stream: int) -> bool:
        if stream == 0:
            return False
        self._first.value, self._result.value = stream, 0
        self._driver.cuStreamIsCapturing(self._first, self._result_ref)
        return self._result.value != 0

    def write(self, stream: int, word: int, value: int) -> None:
        self._enqueue(self._driver.cuStreamWriteValue64_v2, stream, word, value)

    def wait(self, stream: int, word: int, value: int) -> None:
        self._enqueue(self._driver.cuStreamWaitValue64_v2, stream, word, value)

    def _enqueue(self, function: Any, stream: int, word: int, value: int) -> None:
        self._first.value, self._second.value, self._third.value = stream, word, value
        self._driver.cuCtxGetCurrent(self._result_ref)
        if self._result.value == self._context.value:
            self._check(function(self._first, self._second, self._third, 0))
            return
        with self._current():  # The thread is new to CUDA, or another GPU is current.
            self._check(function(self._first, self._second, self._third, 0))

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)


def open_device(info: sharing_pb2.DeviceInfo) -> Device:
    """Returns the device that a service described."""
    return CudaDevice(info.gpu_uuid) if info.kind == sharing_pb2.DEVICE_KIND_CUDA else Device()
