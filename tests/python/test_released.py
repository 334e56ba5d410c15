"""What earlier releases stored and documented keeps working. tests/released has the checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("script", ["check.py", "programs.py"])
def test_a_release_keeps_its_promises(script: str) -> None:
    path = os.pathsep.join([str(Path(os.environ["ATTNPREP_BINARY"]).parent), os.environ["PATH"]])
    command = [sys.executable, Path(__file__).parents[1] / "released" / script]
    done = subprocess.run(command, env={**os.environ, "PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
