"""Fills the peers' compile caches on disk, on all cores."""

import dataclasses
import os
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any

from bench.peers import workers
from bench.peers.cases import CASES
from bench.peers.workers import Worker

_COSTLY_SECONDS = 20


@dataclasses.dataclass
class _Task:
    """One operation of one variant. A request is a case, the operation's number and a size."""

    rival: Worker
    key: tuple[str, str]
    requests: list[tuple[str, int, int]] = dataclasses.field(default_factory=list)


def _tasks(rivals: Sequence[Worker], rows: Sequence[tuple[str, int]]) -> list[_Task]:
    tasks: dict[object, _Task] = {}
    for name, tokens in rows:
        for number, op in enumerate(CASES[name].operations):
            for rival in rivals:
                is_own = not rival.only or op.method in rival.only
                if is_own and rival.takes_part(CASES[name]):
                    task = tasks.setdefault((rival, op.key), _Task(rival, op.key))
                    if all(request[-1] != tokens for request in task.requests):
                        task.requests.append((name, number, tokens))
    # The selections take the longest to compile.
    return sorted(tasks.values(), key=lambda task: not task.key[0].startswith("select"))


def warm(rivals: Sequence[Worker], rows: Sequence[tuple[str, int]]) -> None:
    """A failure shows again when it is measured, unless repeating it would cost much time."""
    waiting = _tasks(rivals, rows)
    busy: dict[Any, tuple[Worker, _Task, float]] = {}

    def advance(worker: Worker, task: _Task) -> None:
        """Starting a process takes seconds, so one goes on to its variant's next task."""
        if not task.requests:
            following = next((other for other in waiting if other.rival is task.rival), None)
            if following is None:
                return worker.kill()
            waiting.remove(task := following)
        worker.send("warm", *task.requests.pop(0))
        busy[worker.pipe] = (worker, task, time.monotonic())

    while waiting or busy:
        while waiting and len(busy) < len(os.sched_getaffinity(0)):
            task = waiting.pop(0)
            advance(Worker(task.rival.name, task.rival.variant), task)
        answered = wait(list(busy), 1)
        for pipe, (worker, task, start) in list(busy.items()):
            seconds = time.monotonic() - start
            if pipe not in answered and seconds < workers.TIMEOUT_SECONDS:
                continue
            del busy[pipe]
            reply = worker.receive(0)
            if reply:
                task.requests.clear()
            if "error" in reply:
                print(f"{worker.name} {worker.variant} failed {task.key[0]}: {reply}", flush=True)
                if seconds > _COSTLY_SECONDS:
                    task.rival.broken[task.key] = reply
            advance(worker, task)
