"""A decode step's stages, checked once and then ordered on the GPU. docs/plans.md is the guide."""

from __future__ import annotations

import ctypes
import functools
import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from attnprep import _library, errors
from attnprep._closing import Closing
from attnprep._connection import Connection
from attnprep._encoding import TORCH_DTYPES, Keeper, describe
from attnprep.cache import Cache
from attnprep.ops import Op, OpList, Outputs, as_list
from attnprep.v1 import plans_pb2, service_pb2


class SlowPlanWarning(UserWarning):
    """The plan works, but will be slow as it is set up."""


class _Buffers(Keeper):
    def locate(self, tensor: torch.Tensor) -> tuple[int, int]:
        try:
            return super().locate(tensor)
        except errors.NotExportableError as error:
            # A call would send a small one along, but a plan would never see it change.
            raise errors.InvalidArgumentError(str(error)) from None


class Stage:
    """Operations of a plan. Its methods enqueue on the current stream, and can be captured.

    Attributes:
        outputs: Named as by `Client.run`. Every step writes them anew.
    """

    def __init__(self, call: Callable[[str], None], outputs: Outputs) -> None:
        self._call = call
        self.outputs = outputs

    def signal(self) -> None:
        """Lets the stage start."""
        self._enqueue("attnprep_plan_signal")

    def wait(self) -> Outputs:
        """Holds the stream until the stage is done, or the plan has failed."""
        return self._enqueue("attnprep_plan_wait")

    def run(self) -> Outputs:
        """Both, and faster than the two in a row."""
        return self._enqueue("attnprep_plan_run")

    def _enqueue(self, function: str) -> Outputs:
        self._call(function)
        return self.outputs


class Plan(Closing):
    """`add` the stages and `build` it. A step is then a `start`, and each stage's `run`.

    It keeps its tensors alive. Keep it, in turn, for as long as a graph that captured it.

    Args:
        cache: The cache that the stages use.
        in_process: All stages run on the engine's stream, and a step needs no RPC.
        timeout: Seconds that one side waits for the other before the plan fails. Default: the
            client's stall timeout.
    """

    def __init__(self, cache: Cache, *, in_process: bool = False, timeout: float = 0) -> None:
        self._client = cache.client
        self._regions = cache.client.live()
        self._connection = self._regions.connection
        self._session = _library.Session(cache)
        self._request = plans_pb2.CreatePlanRequest(
            in_process=in_process, timeout_ms=math.ceil(timeout * 1000)
        )
        self._buffers = _Buffers(self._regions)
        self._handle: ctypes.c_void_p | None = None
        self._planned = plans_pb2.Plan()
        self._finalizer: Any = None

    def add(self, *ops: Op | OpList, in_process: bool = False) -> Stage:
        """Appends a stage. Outputs that were not given come from `Client.empty`.

        The tensors' addresses are fixed, so a step copies its inputs into them.
        """
        if self._planned.id:
            raise errors.FailedPreconditionError("the plan is built, and takes no more stages")
        ops_list = as_list(ops)
        with self._connection.lock:
            request = service_pb2.RunRequest.FromString(ops_list.encode(self._buffers))
            if not request.ops:
                return Stage(lambda _: None, {})
            stage = plans_pb2.Stage(ops=request.ops, in_process=in_process)
            outputs = _library.Program(self._session, stage, self._regions.spans()).outputs
            made = []
            for output in outputs:
                dtype = TORCH_DTYPES[output.tensor.dtype]
                made.append(self._client.empty(output.tensor.shape[:], dtype=dtype))
                op = stage.ops[output.ref.op]
                fields = getattr(op, str(op.WhichOneof("kind")))
                describe(getattr(fields, output.ref.name), made[-1], self._buffers)
        self._request.stages.append(stage)
        call = functools.partial(self._enqueue, len(self._request.stages) - 1)
        return Stage(call, ops_list.collect(outputs, made))

    def build(self) -> None:
        """Has the service check the stages. Call it before any capture."""
        if self._planned.id:
            raise errors.FailedPreconditionError("the plan is built already")
        self._planned = planned = self._connection.call(self._request).plan
        handle = ctypes.c_void_p()
        workspace = self._regions.leases.workspace
        held = (workspace, self._buffers.tensors)
        self._finalizer = weakref.finalize(
            self, _destroy, self._connection, self._session, handle, planned.id, held
        )
        self._finalizer.atexit = False
        with self._connection.lock:
            self._session.library.attnprep_plan_create(
                self._session.handle,
                *_library.sized(self._request.SerializeToString()),
                *_library.sized(planned.SerializeToString()),
                _library.table([(0, workspace.data_ptr(), workspace.nbytes())])[0],
                *_library.table(self._regions.spans()),
                ctypes.byref(handle),
            )
        self._handle = handle
        if planned.advice:
            warnings.warn(planned.advice, SlowPlanWarning, stacklevel=2)

    def start(self, steps: int = 1) -> None:
        """Lets the service run so many more steps. It is one RPC, and not for a capture."""
        self._built()
        if steps != 0 and not all(stage.in_process for stage in self._planned.stages):
            self._connection.call(plans_pb2.StartStepsRequest(plan=self._planned.id, steps=steps))

    def check(self) -> None:
        """Raises `AbortedError` unless all results so far are good. Call it once a step is done."""
        self._session.library.attnprep_plan_status(self._built())

    def reset(self) -> None:
        """Waits for the device, drops the steps that were started, and clears a failure."""
        handle = self._built()
        self._connection.device.synchronize()
        self._connection.call(plans_pb2.ResetPlanRequest(plan=self._planned.id))
        self._session.library.attnprep_plan_reset(handle)

    def close(self) -> None:
        """Waits for the device and ends the plan. Its graphs must not be replayed again."""
        self._handle = None
        if self._finalizer is not None:
            self._finalizer()
        self._buffers.tensors.clear()

    def _enqueue(self, stage: int, function: str) -> None:
        stream = self._connection.device.current_stream()
        getattr(self._session.library, function)(self._built(), stage, stream)

    def _built(self) -> ctypes.c_void_p:
        if self._handle is None:
            raise errors.FailedPreconditionError("the plan is not built, or is closed")
        return self._handle


def _destroy(
    connection: Connection, session: _library.Session, plan: ctypes.c_void_p, id: int, held: object
) -> None:
    connection.device.synchronize()
    session.library.attnprep_plan_destroy(plan)
    connection.release([id])
