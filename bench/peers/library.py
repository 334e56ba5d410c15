"""Runs lists of operations through libattnprep.so, on the caller's stream."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnprep.v1 import cache_pb2, plans_pb2, sharing_pb2
from bench.peers import inputs, side
from bench.peers.inputs import PAGE_ROWS
from bench.peers.side import Work

_LAYOUT_VERSION = 2
# Peers need tensors of their own, so the one cache that is attached spans all addresses.
_CACHE, _BASE, _BYTES = 1, 256, 1 << 47
_DTYPE_NAMES = {torch.float8_e4m3fn: "float8_e4m3"}


def view_of(pages: inputs.Pages, **more: bool) -> dict[str, Any]:
    return geometry(pages.layout, len(pages.data), pages.rows, pages.data, **more)


def geometry(
    layout: str, pages: int, rows: int = PAGE_ROWS, data: Tensor | None = None, **more: Any
) -> dict[str, Any]:
    """Returns a View. Without `data` it must not be read or written."""
    return dict(format=f"PAGE_FORMAT_{layout}", pages=pages, page_rows=rows, data=data, **more)


def _encode(value: Any, views: list[dict[str, Any]]) -> Any:
    """Replaces tensors and views by references, and adds the views to the list."""
    if isinstance(value, Tensor):
        dtype = _DTYPE_NAMES.get(value.dtype, str(value.dtype).removeprefix("torch."))
        return {
            "region": _CACHE,
            "offset": value.data_ptr() - _BASE,
            "dtype": f"DATA_TYPE_{dtype.upper()}",
            "shape": value.shape,
            "strides": value.stride(),
        }
    if isinstance(value, list):
        return [_encode(each, views) for each in value]
    if not isinstance(value, dict):
        return value
    if "format" not in value:
        return {name: _encode(field, views) for name, field in value.items()}
    view: dict[str, Any] = dict(value, name=str(len(views)))
    data = view.pop("data")
    views.append(dict(view, offset=0 if data is None else data.data_ptr() - _BASE))
    return {"cache": _CACHE, "name": view["name"]}


class Pending:
    """An operation. It runs once a stage has compiled it, and keeps its tensors alive."""

    def __init__(self, kind: str, **fields: Any) -> None:
        self.operation = {kind: fields}

    def __call__(self) -> Any:
        """Returns the outputs, as a peer's launch would."""
        (fields,) = self.operation.values()
        outputs = [value for name, value in fields.items() if name.endswith("out")]
        return outputs[0] if len(outputs) == 1 else outputs


class Library(side.Side):
    """A side whose branches are Pending operations."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._library = ctypes.CDLL(os.environ["ATTNPREP_LIBRARY"])
        self._library.attnprep_last_error.restype = ctypes.c_char_p
        self._header = torch.zeros(64, dtype=torch.int64, device=device)
        self._header[0] = _LAYOUT_VERSION
        self._header.cpu()  # The library reads it on a stream of its own.
        info = sharing_pb2.DeviceInfo(kind=f"DEVICE_KIND_{device.upper()}")
        if device == "cuda":
            info.gpu_uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
        self._session = ctypes.c_void_p()
        self._call("open", info.SerializeToString(), ctypes.byref(self._session))

    def _call(self, name: str, *arguments: Any) -> None:
        """Bytes are passed with their size, and integers as 64 bits."""
        passed = []
        for argument in arguments:
            passed += [argument, len(argument)] if isinstance(argument, bytes) else [argument]
        wide = [ctypes.c_uint64(a) if isinstance(a, int) else a for a in passed]
        if getattr(self._library, f"attnprep_{name}")(*wide) != 0:
            raise RuntimeError(self._library.attnprep_last_error().decode())

    def stage(self, works: Sequence[Work]) -> Sequence[Callable[[], Any]]:
        """The operations become one list, which the library fuses."""
        pending: Any = super().stage(works)
        views: list[dict[str, Any]] = []
        stage = plans_pb2.Stage(ops=[_encode(each.operation, views) for each in pending])
        info: Any = {
            "bytes": _BYTES,
            "layout": {"views": views},
            "layout_version": _LAYOUT_VERSION,
            "header_offset": self._header.data_ptr() - _BASE,
        }
        cache = cache_pb2.Cache(region=sharing_pb2.Region(id=_CACHE), info=info)
        self._call("attach", self._session, cache.SerializeToString(), _BASE)
        program = ctypes.c_void_p()
        ops = stage.SerializeToString()
        self._call("program_create", self._session, ops, None, 0, None, 0, ctypes.byref(program))

        def launch() -> None:
            stream = torch.cuda.current_stream().cuda_stream if self._device == "cuda" else 0
            self._call("program_launch", program, stream)

        weakref.finalize(launch, self._library.attnprep_program_destroy, program)
        return [launch]

    def check_faults(self) -> None:
        if self._header[1:].any():
            raise ValueError("a kernel counted a bad value in its input")
