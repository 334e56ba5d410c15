"""The service unmaps a client's own allocation before its memory can be freed."""

import ctypes
import mmap
import os
import tempfile
import weakref

import pytest
import torch
from helpers import IMPORTED, assert_bf16, eventually, metric, normalize, only_cpu, rms, v4_cache

import attnprep
from attnprep import _device, _registrations
from attnprep.v1 import sharing_pb2

REGISTERED = "attnprep_allocations_total"
LARGE = (4096, 8, 512)  # 32 MiB, which PyTorch gives an allocation of its own.
SMALL = (3, 2, 512)


class SharedHeap:
    """Stands in for PyTorch's allocator on the CPU, with allocations that can be exported."""

    def __init__(self, request, monkeypatch):
        self._request, self._allocations = request, []
        self.on_free = lambda: None
        monkeypatch.setattr(_device.Device, "identify", self._identify)
        monkeypatch.setattr(_device.Device, "export", self._export)
        self._small, self._used = self._allocate(2 << 20), 0

    def _allocate(self, size):
        file = tempfile.NamedTemporaryFile(prefix="attnprep-", dir="/dev/shm")  # noqa: SIM115
        self._request.addfinalizer(file.close)
        file.truncate(size)
        memory = mmap.mmap(file.fileno(), size)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        handle = sharing_pb2.MemoryHandle(shm_name="/" + os.path.basename(file.name))
        self._allocations.append((start, size, handle, memory))
        return start

    def _identify(self, address):
        numbered = enumerate(self._allocations, 1)
        return next((n for n, (start, size, *_) in numbered if 0 <= address - start < size), 0)

    def _export(self, address):
        if not self._identify(address):
            raise attnprep.NotExportableError("it is ordinary memory")
        return self._allocations[self._identify(address) - 1][:3]

    def randn(self, shape):
        size = 2 * torch.Size(shape).numel()
        if size < 1 << 20:
            start, self._used = self._small + self._used, self._used + size
        else:
            start = self._allocate(size)
        block = (ctypes.c_char * size).from_address(start)
        weakref.finalize(block, lambda: self.on_free())
        tensor = torch.frombuffer(block, dtype=torch.bfloat16).view(shape)
        tensor[-3:].normal_()
        return tensor


class CudaHeap:
    def randn(self, shape):
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class Foreign:
    """Another library's tensor."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.fixture
def heap(device, request, monkeypatch):
    if device == "cpu":
        return SharedHeap(request, monkeypatch)
    torch.cuda.empty_cache()
    return CudaHeap()


@pytest.fixture
def client(heap, client):
    """Connects only once the device can export."""
    return client


def check_a_call(client, q):
    assert_bf16(client.run(normalize(q[-3:]))["q_out"], rms(q[-3:]))


def test_an_allocation_is_unmapped_with_its_last_view(client, heap, service):
    before, q = metric(service, REGISTERED), heap.randn(LARGE)
    for _ in range(3):
        check_a_call(client, q)
    view = q[-1]
    del q
    client.empty_cache()
    assert metric(service, REGISTERED) == before + 1
    assert metric(service, IMPORTED) == 32 << 20
    del view
    assert metric(service, IMPORTED) == 0


@only_cpu
@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_that_is_before_the_allocator_gets_the_memory_back(client, heap, service, shape):
    mapped = []
    heap.on_free = lambda: mapped.append(metric(service, IMPORTED))
    check_a_call(client, heap.randn(shape))
    eventually(lambda: mapped)
    assert mapped == [0]


def test_a_tensor_that_is_dropped_in_mid_call_gives_its_result(client, heap):
    q = heap.randn(LARGE)
    expected, out = rms(q[-3:]), client.run(normalize(q[-3:]))["q_out"]
    del q
    heap.randn(LARGE)
    assert_bf16(out, expected)


def test_small_tensors_that_come_and_go_share_a_registration(client, heap, service, monkeypatch):
    monkeypatch.setattr(_registrations, "_IDLE_SECONDS", 60)
    before = metric(service, REGISTERED)
    for _ in range(20):
        check_a_call(client, heap.randn(SMALL))
    assert metric(service, REGISTERED) <= before + 3  # They may fill gaps in a few allocations.
    client.empty_cache()
    assert metric(service, IMPORTED) == 0


def test_nothing_is_kept_past_the_budget(client, heap, service, monkeypatch):
    monkeypatch.setattr(_registrations, "KEPT_BYTES", 1 << 20)
    check_a_call(client, heap.randn(SMALL))
    assert metric(service, IMPORTED) == 0


def test_closing_the_client_unmaps_what_lives_on(client, heap, service):
    q = heap.randn(LARGE)
    with attnprep.Client(service.address) as other:
        check_a_call(other, q)
    assert metric(service, IMPORTED) == 0
    check_a_call(client, q)


def test_a_plan_keeps_its_buffers_mapped(client, heap, service):
    q = heap.randn(LARGE)
    expected = rms(q[-3:])
    with attnprep.Plan(v4_cache(client)) as plan:
        stage = plan.add(normalize(q[-3:]))
        del q
        plan.build()
        plan.start()
        assert_bf16(stage.run()["q_out"], expected)
    assert metric(service, IMPORTED) == 0


def test_another_librarys_tensors_stay_mapped_for_their_calls(client, heap, monkeypatch):
    monkeypatch.setattr(_registrations, "KEPT_BYTES", 0)
    q, kv = heap.randn(SMALL), heap.randn(LARGE)[-3:, 0]
    assert_bf16(client.run(normalize(Foreign(q)))["q_out"], rms(q))
    runner = attnprep.ModelRunner(v4_cache(client, managed=True))
    with attnprep.Sequences("v4", client.address) as sequences:
        runner.begin(sequences.append({sequences.create(key).id: 1 for key in "abc"}))
    positions = heap.randn(LARGE).view(-1).view(torch.int64)[:3].zero_()
    batch = runner.batch.including({"positions": Foreign(positions)})
    for _ in range(2):
        out = client.run(runner.layers.prepare(0, batch, q=Foreign(q), kv=Foreign(kv)))
        assert_bf16(out["q_out"], rms(q))
