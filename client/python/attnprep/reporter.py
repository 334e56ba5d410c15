"""Tells the service's metrics of steps that it cannot see. It needs neither PyTorch nor a GPU."""

from __future__ import annotations

import collections
import contextlib
import threading

import grpc

from attnprep import _rpc, errors
from attnprep._closing import Closing
from attnprep.v1 import admin_pb2

_PERIOD = 1.0
_TIMEOUT = 5.0
_MAX_UNSENT = 1 << 16


class StepReporter(Closing):
    """For an engine that has its own block tables and runs in-process. Thread-safe.

    A thread of its own sends the steps once a second, so `add` never waits for the service. Steps
    that cannot be sent are dropped.
    """

    def __init__(self, address: _rpc.Address = None) -> None:
        self._stubs = _rpc.open_channel(grpc, address)
        self._unsent = collections.deque[admin_pb2.ReportedStep](maxlen=_MAX_UNSENT)
        self._closed = threading.Event()
        self._sender = threading.Thread(target=self._send, name="attnprep steps", daemon=True)
        self._sender.start()

    def add(self, tokens: int, seconds: float) -> None:
        """Counts a step that has ended: its new tokens, and the time since it was scheduled."""
        if not (0 <= tokens < 1 << 32 and 0 <= seconds <= 86_400):
            raise errors.InvalidArgumentError(f"no step has {tokens} tokens and {seconds} seconds")
        self._unsent.append(admin_pb2.ReportedStep(tokens=tokens, seconds=seconds))

    def _send(self) -> None:
        last = False
        while not last:
            last = self._closed.wait(_PERIOD)
            if steps := [self._unsent.popleft() for _ in range(len(self._unsent))]:
                with contextlib.suppress(errors.Error):
                    self._stubs.call(admin_pb2.ReportStepsRequest(steps=steps), _TIMEOUT)

    def close(self) -> None:
        """Sends what is left."""
        self._closed.set()
        self._sender.join()
        self._stubs.channel.close()
