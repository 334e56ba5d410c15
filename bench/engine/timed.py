"""A scheduler to lie beneath the plugin's, which times all that the plugin adds to it.

It keeps the nanoseconds and the steps so far in the file $DIRECTORY_TIMES, as two 64-bit words.
"""

import mmap
import os
import time
from collections.abc import Callable
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from attnprep.vllm import seams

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


class Scheduler(AsyncScheduler):  # type: ignore[misc]
    _schedule = _timed(AsyncScheduler.schedule, -1)
    update_from_output = _timed(AsyncScheduler.update_from_output, -1)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        below = {name: _timed(getattr(BlockPool, name), -1) for name in _POOL_METHODS}
        self.kv_cache_manager.block_pool.__class__ = type("TimedPool", (BlockPool,), below)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if "schedule" not in vars(self):  # By now the plugin is in place.
            pool = self.kv_cache_manager.block_pool
            for owner, names in ((self, ("schedule", "update_from_output")), (pool, _POOL_METHODS)):
                for name in names:
                    setattr(owner, name, _timed(getattr(owner, name), 1))
        _totals[1] += 1
        return self._schedule(*args, **kwargs)
