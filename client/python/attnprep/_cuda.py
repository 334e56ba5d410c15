"""The CUDA device. Only a client of a service on a GPU imports it."""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from cuda.bindings import driver

from attnprep import errors
from attnprep._device import CURE, Device, Unmap
from attnprep.v1 import service_pb2, sharing_pb2

_ALREADY_MAPPED = driver.CUresult.CUDA_ERROR_ALREADY_MAPPED
_BUFFER_ID = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
_NOT_CAPTURING = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


def _check(returned: tuple[Any, ...]) -> Any:
    """Takes a driver call's status and result, if it has one, and returns that result."""
    if returned[0]:
        raise errors.Error(f"the CUDA driver failed with {returned[0].name}")
    return returned[-1]


class _CudaArray:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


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
        self._context = _check(
            driver.cuDevicePrimaryCtxRetain(_check(driver.cuDeviceGet(self._index)))
        )

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """The thread may be new to CUDA, or have another GPU current."""
        _check(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def _undo(self, function: Callable[[int], object], address: int) -> Unmap:
        def undo() -> None:
            with self._current():
                driver.cuCtxSynchronize()
                function(address)

        return undo

    def map(self, region: sharing_pb2.Region) -> tuple[int, Unmap]:
        handle = driver.CUipcMemHandle()
        _bytes_of(handle).raw = region.handle.cuda_ipc
        flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        deadline = time.monotonic() + 2
        with self._current():
            failed, address = driver.cuIpcOpenMemHandle(handle, flags)
            # It says so while another thread is opening or closing the same memory.
            while failed == _ALREADY_MAPPED and time.monotonic() < deadline:
                time.sleep(0.002)
                failed, address = driver.cuIpcOpenMemHandle(handle, flags)
        if failed:
            raise errors.FailedPreconditionError(
                f"cannot map the service's memory ({failed.name}); run `attnprep doctor` here"
            )
        return int(address), self._undo(driver.cuIpcCloseMemHandle, int(address))

    def map_durable(self, descriptor: int, size: int) -> tuple[int, Unmap]:
        kind = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        access = driver.CUmemAccessDesc()
        access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = self._index
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        with self._current(), contextlib.ExitStack() as undo:
            allocation = _check(driver.cuMemImportFromShareableHandle(descriptor, kind))
            try:
                address = _check(driver.cuMemAddressReserve(size, 0, 0, 0))
                undo.callback(driver.cuMemAddressFree, address, size)
                _check(driver.cuMemMap(address, size, 0, allocation, 0))
                undo.callback(driver.cuMemUnmap, address, size)
            finally:
                driver.cuMemRelease(allocation)  # The mapping holds it.
            _check(driver.cuMemSetAccess(address, size, [access], 1))
            mapped = undo.pop_all()
        return int(address), self._undo(lambda _: mapped.close(), int(address))

    def wrap(self, address: int, size: int) -> tuple[object, torch.Tensor]:
        owner = _CudaArray(address, size)
        return owner, torch.as_tensor(owner, device=self.torch_device)

    def export(self, address: int) -> tuple[int, int, sharing_pb2.MemoryHandle]:
        with self._current():
            failed, start, size = driver.cuMemGetAddressRange(address)
            if not failed:
                failed, ipc = driver.cuIpcGetMemHandle(start)
        if failed:
            raise errors.NotExportableError(
                "only cudaMalloc's memory can be shared, and not that of expandable_segments or "
                f"cudaMallocAsync; take them out of PYTORCH_CUDA_ALLOC_CONF, or {CURE}"
            )
        handle = sharing_pb2.MemoryHandle(cuda_ipc=_bytes_of(ipc).raw, gpu_uuid=self._uuid)
        return int(start), size, handle

    def identify(self, address: int) -> int:
        failed, buffer = driver.cuPointerGetAttribute(_BUFFER_ID, address)
        return 0 if failed else int(buffer)

    def pin(self, address: int, size: int) -> tuple[int, Unmap]:
        flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
        with self._current():
            _check(driver.cuMemHostRegister(address, size, flags))
            seen = _check(driver.cuMemHostGetDevicePointer(address, 0))
        return int(seen), self._undo(driver.cuMemHostUnregister, address)

    def current_stream(self) -> int:
        # Unlike torch.cuda.current_stream, this builds no object in Python.
        stream: Any = torch.accelerator.current_stream(self._index)
        return stream.native_handle  # type: ignore[no-any-return]

    def capturing(self, stream: int) -> bool:
        if stream == 0:
            return False
        failed, status = driver.cuStreamIsCapturing(stream)
        return not failed and status != _NOT_CAPTURING

    def write(self, stream: int, word: int, value: int) -> None:
        with self._current():
            _check(driver.cuStreamWriteValue64(stream, word, value, 0))

    def wait(self, stream: int, word: int, value: int) -> None:
        with self._current():
            _check(driver.cuStreamWaitValue64(stream, word, value, 0))

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)


def _bytes_of(handle: Any) -> ctypes.Array[ctypes.c_char]:
    """The bindings give an IPC handle's bytes only by their address."""
    return (ctypes.c_char * int(driver.CU_IPC_HANDLE_SIZE)).from_address(handle.getPtr())
