"""A service for each device. $ATTNPREP_BINARY and $ATTNPREP_LIBRARY default to Bazel's outputs."""

import os
from pathlib import Path

import pytest
import torch

import attnprep

if "ATTNPREP_BINARY" not in os.environ:
    built = Path(__file__).resolve().parents[2] / "bazel-bin"
    os.environ["ATTNPREP_BINARY"] = str(built / "cli/attnprep")
    os.environ["ATTNPREP_KEEPER"] = str(built / "service/keeper/attnprep-keeper")
    os.environ["ATTNPREP_LIBRARY"] = str(built / "client/inprocess/libattnprep.so")
bundle = Path(os.environ["ATTNPREP_BINARY"]).resolve().parent.parent
os.environ.setdefault("ATTNPREP_LIBRARY", str(bundle / "lib/libattnprep.so"))
# The tensors are small, and threads would only compete with the service.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def service(device):
    with attnprep.LocalService(device=device, workspace_mib=64, staging_mib=8) as service:
        yield service


@pytest.fixture
def client(service):
    torch.manual_seed(0)
    with attnprep.Client(service.address, timeout=120) as client:
        yield client
        for cache in client.list_caches():
            client.delete_cache(cache.name)
