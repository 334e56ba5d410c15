"""Generates attnprep/v1 from the repository's proto/. Both `pip` and `./dev python` run it.

With $ATTNPREP_BUNDLE, the folder of a bundle, a wheel also holds its programs and notices.
"""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from grpc_tools import protoc  # type: ignore[import-untyped]
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent
PROTO = HERE.parent.parent / "proto"
CHART = HERE.parent.parent / "deploy/helm/attnprep/Chart.yaml"
STUBS = HERE / "attnprep" / "v1"


def release() -> str:
    return str(re.findall(r"&release (\S+)", CHART.read_text())[0])


def generate() -> None:
    """Does nothing if the stubs are up to date, as they are in a source distribution."""
    sources = sorted(PROTO.glob("attnprep/v1/*.proto"))
    stamp = STUBS / "__init__.py"
    inputs = [*sources, CHART, Path(__file__), Path(protoc.__file__)] if sources else []
    if stamp.exists() and all(s.stat().st_mtime <= stamp.stat().st_mtime for s in inputs):
        return
    shutil.rmtree(STUBS, ignore_errors=True)
    outputs = [f"--{kind}_out={HERE}" for kind in ("python", "pyi", "grpc_python")]
    if protoc.main(["protoc", f"-I{PROTO}", *outputs, *map(str, sources)]) != 0:
        raise SystemExit(f"cannot generate the stubs from {PROTO}")
    about = "Messages and stubs, generated from proto/attnprep/v1."
    stamp.write_text(f'"""{about}"""\n\nRELEASE = "{release()}"\n')


class StubsHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        generate()
        if bundle := os.environ.get("ATTNPREP_BUNDLE"):
            for part in ("bin", "lib", "notices"):
                build_data["force_include"][str(Path(bundle, part))] = f"attnprep/_bundle/{part}"
            build_data["shared_scripts"]["launcher.py"] = "attnprep"
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-manylinux_2_28_x86_64"


if __name__ == "__main__":
    generate()
