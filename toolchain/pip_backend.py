"""Builds the wheel of client/python with a bundle inside: $ATTNPREP_BUNDLE, or else a new one."""

import os
import subprocess
from pathlib import Path
from typing import Any

import hatchling.build

ROOT = Path(__file__).resolve().parent.parent


def build_wheel(wheel_directory: str, *args: Any, **kwargs: Any) -> str:
    wheel_directory = os.path.abspath(wheel_directory)
    if "ATTNPREP_BUNDLE" not in os.environ:
        # These would show pip's own environment to every Python that the build runs.
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        try:
            subprocess.run([ROOT / "dev", "bundle"], check=True, env=env)
        finally:
            subprocess.run([ROOT / "dev", "bazel", "shutdown"], env=env)
        os.environ["ATTNPREP_BUNDLE"] = str(ROOT / "dist/attnprep")
    os.chdir(ROOT / "client/python")
    return hatchling.build.build_wheel(wheel_directory, *args, **kwargs)
