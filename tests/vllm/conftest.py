"""Run these with `./dev test-vllm`, which installs vLLM and the wheel."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from no_gpu.interpreter import mend_interpreter
from rig import Rig, cpu_environment

import attnprep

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


@pytest.fixture
def client(any_rig):
    """For calling vLLM's Triton kernels beside attnprep's, on a GPU or in the interpreter."""
    if not any_rig.gpu:
        mend_interpreter()
    any_rig.start_service()
    torch.manual_seed(0)
    with attnprep.Client(any_rig.services[0].address) as client, torch.device(client.device):
        yield client
