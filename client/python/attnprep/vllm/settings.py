"""The plugin's option: `attnprep` within vLLM's --additional-config."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from attnprep import errors


@dataclasses.dataclass(frozen=True)
class Settings:
    """docs/engines.md describes the fields."""

    address: str = ""
    cache: str = "vllm"
    durable: bool = True
    kernels: str = "in_process"
    wait_seconds: float = 60.0
    untested_vllm: bool = False

    @staticmethod
    def of(additional_config: object) -> Settings | None:
        """Returns None if the plugin is not asked for."""
        if not isinstance(additional_config, Mapping):
            return None
        given = additional_config.get("attnprep", False)
        if isinstance(given, bool):
            return Settings() if given else None
        if not isinstance(given, Mapping):
            raise errors.InvalidArgumentError(
                f"attnprep is {given!r}, but must be true, false or an object of settings"
            )
        for name, value in given.items():
            _check(name, value)
        return Settings(**given)

    def service(self, rank: int, ranks: int) -> tuple[str, bool]:
        """Returns the address of a rank's service, and whether the plugin may start one there."""
        if given := self.address or os.environ.get("ATTNPREP_ADDRESS"):
            if ranks > 1 and "{rank}" not in given:
                raise errors.InvalidArgumentError(
                    f"each of the {ranks} ranks needs a service of its own, so attnprep.address "
                    f"must have {{rank}} in it, but is {given!r}"
                )
            return given.replace("{rank}", str(rank)), False
        return default_address(rank), True


def default_address(rank: int) -> str:
    """By GPU, so that engines on different GPUs of one machine do not meet."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpu = visible[rank].strip() if rank < len(visible) and visible[rank] else str(rank)
    return f"unix:/tmp/attnprep-{os.getuid()}{'' if gpu == '0' else '-' + gpu}.sock"


def _check(name: str, value: Any) -> None:
    defaults = dataclasses.asdict(Settings())
    if name not in defaults:
        raise errors.InvalidArgumentError(f"attnprep.{name} is none of {', '.join(defaults)}")
    kind = type(defaults[name])
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise errors.InvalidArgumentError(
            f"attnprep.{name} is {value!r}, but must be a {kind.__name__}"
        )
    if name == "kernels" and value not in ("in_process", "plan"):
        raise errors.InvalidArgumentError(
            f"attnprep.kernels is {value!r}, but must be in_process or plan"
        )
