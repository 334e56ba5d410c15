"""Client of the attnprep service. docs/python.md is the guide.

PyTorch is imported only with the first name that needs it, so a scheduler can do without.
"""

import importlib
from typing import TYPE_CHECKING

from attnprep import v1
from attnprep._rpc import request_id
from attnprep.errors import (
    AbortedError,
    AlreadyExistsError,
    DataLossError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotExportableError,
    NotFoundError,
    OutOfRangeError,
    ResourceExhaustedError,
    UnavailableError,
)
from attnprep.local import LocalService
from attnprep.prefixes import Directory
from attnprep.reporter import StepReporter
from attnprep.sequences import AsyncSequences, Sequences

__version__ = v1.RELEASE

_NEED_TORCH = {
    "Batch": "layers",
    "BlockTable": "_encoding",
    "Cache": "cache",
    "Chunk": "layers",
    "Client": "client",
    "InProcess": "in_process",
    "Layers": "layers",
    "ModelRunner": "runner",
    "Plan": "plan",
    "SlowPlanWarning": "plan",
    "fingerprint": "_fingerprint",
}

if TYPE_CHECKING:
    from attnprep import ops as ops
    from attnprep import reference as reference
    from attnprep._encoding import BlockTable as BlockTable
    from attnprep._fingerprint import fingerprint as fingerprint
    from attnprep.cache import Cache as Cache
    from attnprep.client import Client as Client
    from attnprep.in_process import InProcess as InProcess
    from attnprep.layers import Batch as Batch
    from attnprep.layers import Chunk as Chunk
    from attnprep.layers import Layers as Layers
    from attnprep.plan import Plan as Plan
    from attnprep.plan import SlowPlanWarning as SlowPlanWarning
    from attnprep.runner import ModelRunner as ModelRunner
else:

    def __getattr__(name: str) -> object:
        if name in ("ops", "reference"):
            return importlib.import_module(f"attnprep.{name}")
        if name not in _NEED_TORCH:
            raise AttributeError(f"module 'attnprep' has no attribute {name!r}")
        return getattr(importlib.import_module(f"attnprep.{_NEED_TORCH[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, *_NEED_TORCH, "ops", "reference"]


__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "AsyncSequences",
    "DataLossError",
    "DeadlineExceededError",
    "Directory",
    "Error",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "LocalService",
    "NotExportableError",
    "NotFoundError",
    "OutOfRangeError",
    "ResourceExhaustedError",
    "Sequences",
    "StepReporter",
    "UnavailableError",
    "request_id",
]
