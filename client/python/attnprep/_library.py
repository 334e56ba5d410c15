"""libattnprep.so, as client/inprocess/attnprep.h declares it."""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from attnprep import errors, local
from attnprep.cache import Cache
from attnprep.v1 import plans_pb2

_ABI_VERSION = 1
_BYTES = (c_char_p, c_size_t)
_ARRAY = (c_void_p, c_size_t)
# The result, then the arguments. A result of c_int is a status.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "last_error": (c_char_p,),
    "open": (c_int, *_BYTES, c_void_p),
    "close": (None, c_void_p),
    "attach": (c_int, c_void_p, *_BYTES, c_void_p),
    "program_create": (c_int, c_void_p, *_BYTES, *_ARRAY, c_void_p, c_uint64, c_void_p),
    "program_scratch_bytes": (c_uint64, c_void_p),
    "program_outputs": (c_void_p, c_void_p, c_void_p),
    "program_launch": (c_int, c_void_p, c_void_p),
    "program_destroy": (None, c_void_p),
    "plan_create": (c_int, c_void_p, *_BYTES, *_BYTES, c_void_p, *_ARRAY, c_void_p),
    "plan_signal": (c_int, c_void_p, c_uint32, c_void_p),
    "plan_wait": (c_int, c_void_p, c_uint32, c_void_p),
    "plan_run": (c_int, c_void_p, c_uint32, c_void_p),
    "plan_status": (c_int, c_void_p),
    "plan_reset": (None, c_void_p),
    "plan_destroy": (None, c_void_p),
}

# An id, an address and a size.
Region = tuple[int, int, int]


def _find() -> str:
    if given := os.environ.get("ATTNPREP_LIBRARY"):
        return given
    binary = local.find_binary()
    return (
        str(binary.resolve().parent.parent / "lib/libattnprep.so") if binary else "libattnprep.so"
    )


@functools.cache
def load() -> ctypes.CDLL:
    """Its functions raise their errors."""
    try:
        library = ctypes.CDLL(_find())
    except OSError as error:
        raise errors.FailedPreconditionError(
            f"plans and in-process running need the bundle's lib/libattnprep.so ({error}); name it "
            "in $ATTNPREP_LIBRARY, or put the bundle's bin/ on PATH"
        ) from None
    if (version := library.attnprep_abi_version()) != _ABI_VERSION:
        raise errors.FailedPreconditionError(
            f"{_find()} has interface version {version}, but this package needs {_ABI_VERSION}; "
            "take both from one release"
        )

    def check(status: Any, *_: object) -> Any:
        if status != 0:
            raise errors.from_status(status, library.attnprep_last_error().decode(errors="replace"))

    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, f"attnprep_{name}")
        function.restype, function.argtypes = result, arguments
        if result is c_int:
            function.errcheck = check
    return library


def sized(data: bytes) -> tuple[bytes, int]:
    return data, len(data)


def table(regions: Sequence[Region]) -> tuple[ctypes.Array[c_uint64], int]:
    """Returns an array of attnprep_region, and its length."""
    return (c_uint64 * (3 * len(regions)))(*(n for r in regions for n in r)), len(regions)


class Session:
    """The library, attached to a cache that it keeps mapped."""

    def __init__(self, cache: Cache) -> None:
        self.library = load()
        self.slab = cache.slab
        self.handle = c_void_p()
        device = cache.client.server.device.SerializeToString()
        self.library.attnprep_open(*sized(device), ctypes.byref(self.handle))
        weakref.finalize(self, self.library.attnprep_close, self.handle).atexit = False
        described = cache.proto.SerializeToString()
        self.library.attnprep_attach(self.handle, *sized(described), self.slab.data_ptr())

    def destroy_with(self, owner: object, program: c_void_p) -> None:
        """The session stays open until then."""
        weakref.finalize(owner, self._destroy, program).atexit = False

    def _destroy(self, program: c_void_p) -> None:
        self.library.attnprep_program_destroy(program)


class Program:
    """Checked operations. Without enough scratch they can be described, but not launched."""

    def __init__(
        self,
        session: Session,
        stage: plans_pb2.Stage,
        regions: Sequence[Region],
        scratch: int = 0,
        scratch_bytes: int = 0,
    ) -> None:
        library = session.library
        self.handle = c_void_p()
        library.attnprep_program_create(
            session.handle,
            *sized(stage.SerializeToString()),
            *table(regions),
            scratch,
            scratch_bytes,
            ctypes.byref(self.handle),
        )
        session.destroy_with(self, self.handle)
        self.scratch_bytes: int = library.attnprep_program_scratch_bytes(self.handle)
        size = c_size_t()
        data = library.attnprep_program_outputs(self.handle, ctypes.byref(size))
        self.outputs = plans_pb2.PlannedStage.FromString(ctypes.string_at(data, size.value)).outputs
