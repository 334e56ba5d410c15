"""The package installs with pip alone, and works away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import attnprep

ROOT = Path(__file__).resolve().parents[2]
PIP = [sys.executable, "-m", "pip", "-q"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
PROBE = """
import pathlib, sys, attnprep
from attnprep.v1 import service_pb2_grpc
assert "torch" not in sys.modules
print(pathlib.Path(attnprep.__file__).parent)
"""


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


@pytest.fixture
def clone(tmp_path):
    """A repository with what pip reads."""
    if not (ROOT / "proto").exists():
        pytest.skip("needs the repository")
    clone = tmp_path / "clone"
    for folder in ("proto", "client/python", "deploy/helm", "toolchain"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, clone / folder, ignore=ignore)
    shutil.rmtree(clone / "client/python/attnprep/v1")
    for file in (".gitignore", "pyproject.toml"):
        shutil.copy(ROOT / file, clone)
    return clone


def git_url(clone):
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        run("git", "-c", "user.name=t", "-c", "user.email=t@localhost", *command, cwd=clone)
    return f"git+{clone.as_uri()}"


def test_the_repository_installs_a_command_that_needs_nothing_on_the_path(clone, tmp_path):
    # A cold build takes a quarter of an hour, so the clone's ./dev bundles the program under test.
    (clone / "dev").write_text(
        f"""#!/bin/sh
        [ "$1" = bundle ] || exit 0
        mkdir -p dist/attnprep/lib dist/attnprep/notices
        echo "A notice." >dist/attnprep/notices/README
        install -D {os.environ["ATTNPREP_BINARY"]} dist/attnprep/bin/attnprep
        """
    )
    (clone / "dev").chmod(0o755)
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", venv)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run(venv / "bin/python", *PIP[1:], "install", *OFFLINE, "--no-compile", git_url(clone), env=env)
    shutil.rmtree(clone)

    # An unpacked bundle's program would find its libraries beside it.
    libraries = Path(os.environ["ATTNPREP_BINARY"]).resolve().parents[1] / "lib"
    bare = {"cwd": "/", "env": {"PATH": "", "LD_LIBRARY_PATH": str(libraries)}}
    assert "correct" in run(venv / "bin/attnprep", "demo", "--device=cpu", **bare)
    assert list(venv.glob("lib/*/site-packages/attnprep/_bundle/notices/README"))


def test_the_two_ways_to_install_have_one_generator():
    if not (ROOT / "proto").exists():
        pytest.skip("needs the repository")
    files = ("pyproject.toml", "client/python/pyproject.toml")
    whole, client = (re.findall("^requires = .*", (ROOT / f).read_text(), re.M) for f in files)
    assert whole == client != []


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_client_alone_installs_from(source, clone, tmp_path):
    site = tmp_path / "site"
    if source == "wheel":
        run(*PIP, "wheel", *OFFLINE, "-w", tmp_path, clone / "client/python")
        (what,) = tmp_path.glob(f"attnprep-{attnprep.__version__}-py3-none-any.whl")
    else:
        what = f"{git_url(clone)}#subdirectory=client/python"
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, what)
    shutil.rmtree(clone)

    found = run(sys.executable, "-c", PROBE, cwd="/", env={**os.environ, "PYTHONPATH": str(site)})
    assert Path(found.strip()) == site / "attnprep"
    assert (site / "attnprep/py.typed").exists()
