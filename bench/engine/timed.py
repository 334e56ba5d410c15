"""A scheduler to lie beneath the plugin's, which times all that the plugin adds to it.

The file $DIRECTORY_TIMES has two 64-bit words. Timing costs as much as what it times, so it begins
only when the second is set. The first then sums the nanoseconds.
"""

import mmap
import os
import time
from collections.abc import Callable
from typing import Any

from vllm.v1.core import kv_cache_coordinator
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from attnprep.vllm import seams

_METHODS = ("schedule", "update_from_output")
_POOL_METHODS = seams.OVERRIDES["vllm.v1.core.block_pool:BlockPool"][1]
with open(os.environ["DIRECTORY_TIMES"], "r+b") as _file:
    _totals = memoryview(mmap.mmap(_file.fileno(), 16)).cast("q")


def _timed(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
    """A call counts from above the plugin's method, and its part below is taken off again."""

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter_ns()
        result = function(*args, **kwargs)
        _totals[0] += sign * (time.perf_counter_ns() - start)
        return result

    return timed


class _Pool(BlockPool):  # type: ignore[misc]
    """Lies beneath the plugin's pool."""


kv_cache_coordinator.BlockPool = _Pool


class Scheduler(AsyncScheduler):  # type: ignore[misc]
    _is_timed = False

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if _totals[1] and not self._is_timed:
            self._is_timed, pool = True, self.kv_cache_manager.block_pool
            for above, below, names in ((self, Scheduler, _METHODS), (pool, _Pool, _POOL_METHODS)):
                for name in names:
                    setattr(below, name, _timed(getattr(below, name), -1))
                    setattr(above, name, _timed(getattr(above, name), 1))
        return super().schedule(*args, **kwargs)
