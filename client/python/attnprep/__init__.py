"""Client of the attnprep service. docs/python.md is the guide.

PyTorch is imported only with the first name that needs it, so a scheduler can do without.
"""

import importlib
from typing import TYPE_CHECKING

from attnprep import v1
from attnprep._rpc import request_id as request_id
from attnprep.errors import AbortedError as AbortedError
from attnprep.errors import AlreadyExistsError as AlreadyExistsError
from attnprep.errors import DataLossError as DataLossError
from attnprep.errors import DeadlineExceededError as DeadlineExceededError
from attnprep.errors import Error as Error
from attnprep.errors import FailedPreconditionError as FailedPreconditionError
from attnprep.errors import InvalidArgumentError as InvalidArgumentError
from attnprep.errors import NotExportableError as NotExportableError
from attnprep.errors import NotFoundError as NotFoundError
from attnprep.errors import OutOfRangeError as OutOfRangeError
from attnprep.errors import ResourceExhaustedError as ResourceExhaustedError
from attnprep.errors import UnavailableError as UnavailableError
from attnprep.host_memory import HostMemory as HostMemory
from attnprep.local import LocalService as LocalService
from attnprep.prefixes import Directory as Directory
from attnprep.prefixes import watch_directory as watch_directory
from attnprep.ranks import recover_ranks as recover_ranks
from attnprep.reporter import StepReporter as StepReporter
from attnprep.sequences import AsyncSequences as AsyncSequences
from attnprep.sequences import Sequences as Sequences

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
    __all__ = [name for name, value in globals().items() if callable(value)]

    def __getattr__(name: str) -> object:
        if name in ("ops", "reference"):
            return importlib.import_module(f"attnprep.{name}")
        if name not in _NEED_TORCH:
            raise AttributeError(f"module 'attnprep' has no attribute {name!r}")
        return getattr(importlib.import_module(f"attnprep.{_NEED_TORCH[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, *_NEED_TORCH, "ops", "reference"]
