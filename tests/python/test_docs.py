"""The docs' Python examples and commands that stand alone, as they are printed."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from attnprep.local import find_binary

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.skipif(not (ROOT / "docs").exists(), reason="needs the repository")


def blocks(page: str, language: str) -> list[str]:
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_the_clients_first_example(capsys: pytest.CaptureFixture[str]) -> None:
    exec(blocks("python.md", "python")[0], {})
    assert re.fullmatch(r".*\[100, 64, 512\]\)\n.*, 64, 1, 584\]\)\n", capsys.readouterr().out)


def test_a_saved_call_is_replayed(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    table, requests = torch.tensor([[7]]).int(), torch.tensor([0]).int()
    given = {"positions": torch.tensor([1]), "requests": requests, "table": table}
    exec(blocks("replay.md", "python")[0], {"save_file": save_file, **given})
    subprocess.run([find_binary(), *shlex.split(blocks("replay.md", "sh")[0])[1:]], check=True)
    assert load_file("result.safetensors")["slots_out"][0, 0, :3].tolist() == [448, 449, -1]


@pytest.mark.parametrize(
    ("page", "script", "printed"),
    [("python.md", "python_calls.py", "leased outputs"), ("transformers.md", "generate.py", "%")],
)
def test_a_script_runs(page: str, script: str, printed: str) -> None:
    (line,) = re.findall(rf"^\./dev python (\S*{script}.*)", "".join(blocks(page, "sh")), re.M)
    command = [sys.executable, *shlex.split(line, comments=True)]
    assert printed in subprocess.check_output(command, cwd=ROOT, text=True, timeout=600)
