"""Run these with `./dev test-vllm`, which installs vLLM and the wheel."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from rig import Rig, cpu_environment

GPU = torch.cuda.is_available()
if not GPU:  # For the tests that import vLLM themselves.
    _folder = tempfile.TemporaryDirectory()
    os.environ |= cpu_environment(Path(_folder.name))
    sys.path.append(_folder.name)


@pytest.fixture
def rig(tmp_path):
    """Serves on the CPU, with the platform in no_gpu/."""
    with Rig(tmp_path, gpu=False) as rig:
        yield rig


@pytest.fixture
def gpu_rig(tmp_path):
    if not GPU:
        pytest.skip("needs a GPU")
    with Rig(tmp_path, gpu=True) as rig:
        yield rig


@pytest.fixture
def any_rig(tmp_path):
    with Rig(tmp_path, gpu=GPU) as rig:
        yield rig
