"""An extension of vLLM's worker, which profiles decode steps of a full batch on request."""

import collections
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from triton.compiler import ASTSource  # type: ignore[import-untyped,import-not-found,unused-ignore]

_SKIPPED_STEPS = 8


def _name_kernels_by_class() -> None:
    """Many of vLLM's Triton kernels are methods called `kernel`, which a profile would merge."""
    start, digest = ASTSource.__init__, ASTSource.hash

    def named(source: Any, fn: Any, *args: Any, **kwargs: Any) -> None:
        if fn.__name__ == "kernel":
            name = "_".join(fn.fn.__qualname__.split(".")[-2:]).replace("<locals>", "")
            fn.repr = lambda _: name
        start(source, fn, *args, **kwargs)

    def cache_key(source: Any) -> str:
        return str(digest(source)) + ("named" if source.fn.__name__ == "kernel" else "")

    ASTSource.__init__, ASTSource.hash = named, cache_key


_name_kernels_by_class()


def _totals(events: list[Any], steps: int) -> dict[str, dict[str, float]]:
    """A dependent launch begins before the kernel ahead ends. `added` leaves that part out."""
    totals: dict[str, dict[str, float]] = collections.defaultdict(
        lambda: {"calls": 0, "microseconds": 0, "added": 0}
    )
    busy_until: dict[int, int] = collections.defaultdict(int)  # By stream.
    for event in sorted(events, key=lambda event: event.start_ns()):
        start, stream, total = event.start_ns(), event.device_resource_id(), totals[event.name()]
        end = start + event.duration_ns()
        total["calls"] += 1
        total["microseconds"] += (end - start) / 1000
        total["added"] += max(end - max(start, busy_until[stream]), 0) / 1000
        busy_until[stream] = max(end, busy_until[stream])
    return {name: {k: v / steps for k, v in total.items()} for name, total in totals.items()}


class Extension:
    """Its methods are called through /collective_rpc, whose arguments are strings."""

    def begin_step_profile(self, requests: str, steps: str) -> None:
        worker: Any = self
        execute, seen, last = worker.execute_model, 0, _SKIPPED_STEPS + int(steps)
        self._step_profile = profiler = profile(activities=[ProfilerActivity.CUDA])
        self._step_profile_error: str | None = "too few steps of a full batch"

        def counted(step: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal seen
            is_full = (
                step.total_num_scheduled_tokens == len(step.num_scheduled_tokens) == int(requests)
            )
            is_running = seen > _SKIPPED_STEPS
            if is_running and (seen == last or not is_full):
                torch.cuda.synchronize()
                profiler.stop()
                del worker.execute_model
                if seen == last:
                    self._step_profile_error = None
            elif is_full and seen == _SKIPPED_STEPS:
                torch.cuda.synchronize()
                profiler.start()
            seen += is_full
            return execute(step, *args, **kwargs)

        worker.execute_model = counted

    def read_step_profile(self, steps: str) -> dict[str, Any]:
        """Returns each kernel's calls and microseconds in a step."""
        if self._step_profile_error:
            return {"error": self._step_profile_error}
        inner: Any = self._step_profile.profiler
        events = [
            event
            for event in inner.kineto_results.events()
            if event.device_type().name == "CUDA" and not event.is_user_annotation()
        ]
        return {"kernels": _totals(events, int(steps))}
