"""The wheel holds all that it needs."""

import subprocess
import sys
from pathlib import Path


def test_its_command_runs_the_demo_with_nothing_else_in_reach(tmp_path):
    command = [Path(sys.executable).with_name("attnprep"), "demo"]
    assert subprocess.run(command, cwd=tmp_path, env={"PATH": ""}, timeout=300).returncode == 0
