"""Leases, registered allocations and the service's own memory live as long as their tensors."""

import gc
import os
import subprocess
import sys

import pytest
import torch
from helpers import (
    IMPORTED,
    assert_bf16,
    eventually,
    metric,
    normalize,
    only_cuda,
    randn,
    rms,
    v4_cache,
    window_cache,
)

import attnprep
from attnprep import ops


def big_output(client):
    """24 MiB, so that the workspace holds two."""
    return client.run(normalize(randn(client, 24, 1, 512), padded_heads=1024))["q_out"]


def test_a_view_keeps_its_lease(client):
    first, second = big_output(client)[3, 0], big_output(client)[:, 0].view(torch.int16)
    kept = first.clone()
    with pytest.raises(attnprep.ResourceExhaustedError):
        big_output(client)
    del second
    for _ in range(3):
        big_output(client)
    assert first.equal(kept)


def test_a_lease_outlives_the_client_object(service):
    client = attnprep.Client(service.address)
    connection = client.connection
    q = torch.randn(3, 2, 512).bfloat16()
    result = client.run(normalize(q))["q_out"]
    del client
    gc.collect()
    assert not connection.closed
    assert_bf16(result, rms(q))
    del result
    assert connection.closed


def test_flush_gives_leases_back(client, service):
    def used():
        return metric(service, "attnprep_workspace_used_bytes")

    result = big_output(client)
    assert used() >= result.nbytes
    del result
    client.flush()
    eventually(lambda: used() < 1 << 20)


def test_empty_reuses_only_what_has_no_view(client):
    tensors = [client.empty(n, dtype=torch.uint8).fill_(n % 251) for n in (1, 512, 513, 3 << 20)]
    address, view = tensors[3].data_ptr(), tensors.pop()[-1:]
    other = client.empty((3 << 20,), dtype=torch.uint8).zero_()
    assert [t.unique().tolist() for t in [*tensors, view]] == [[1], [10], [11], [(3 << 20) % 251]]
    del view
    assert client.empty(3 << 20, dtype=torch.uint8).data_ptr() == address != other.data_ptr()


def test_memory_is_freed_after_its_last_tensor(client, service):
    def held():
        uses = ("cache", "region")
        return [metric(service, f'attnprep_memory_bytes{{use="{use}"}}') > 0 for use in uses]

    eventually(lambda: held() == [False, False])
    pages, scratch = window_cache(client).pages("kv"), client.empty(10)
    client.delete_cache("window")
    client.empty_cache()
    assert held() == [True, True]
    assert not pages.any()
    del pages, scratch
    client.empty_cache()
    eventually(lambda: held() == [False, False])


def test_a_cache_can_be_open_twice(client):
    first, second = window_cache(client), client.open_cache("window")
    q, positions = randn(client, 1, 2, 512), torch.zeros(1, dtype=torch.int64)
    second.close()
    client.flush()
    out = client.run(normalize(q, positions=positions, rope_table=first.tensor("rope")))
    assert_bf16(out["q_out"], rms(q))


def test_host_memory_gets_the_cure(client):
    large = torch.randn(100, 2, 512).bfloat16()
    with pytest.raises(attnprep.NotExportableError, match=r"q: .*client\.empty"):
        client.run(normalize(large))
    with pytest.raises(attnprep.NotExportableError, match="table_out: "):
        spec = {"max_positions": 1, "base": 10}
        client.run(ops.build_rope_table(spec=spec, table_out=torch.empty(1, 64)))
    assert_bf16(client.run(normalize(client.share(large)))["q_out"], rms(large))


@only_cuda
def test_follows_pytorch_when_it_frees_and_reuses_an_address(client, service):
    runner = attnprep.ModelRunner(v4_cache(client, managed=True))
    with attnprep.Sequences("v4", client.address) as sequences:
        runner.begin(sequences.append({sequences.create(key).id: 1 for key in "abc"}))
    addresses = []
    torch.cuda.empty_cache()
    for _ in range(4):
        q = torch.randn(4096, 8, 512, dtype=torch.bfloat16, device="cuda")
        addresses.append(q.data_ptr())
        kv = q[-3:, 0]
        assert_bf16(client.run(normalize(q[-3:]))["q_out"], rms(q[-3:]))
        # Layer calls remember their tensors' encodings.
        for _ in range(2):
            assert_bf16(runner.prepare(0, q=q[-3:, :2], kv=kv)["q_out"], rms(q[-3:, :2]))
        assert metric(service, IMPORTED) >= q.nbytes
        del q, kv
        torch.cuda.empty_cache()
    assert len(set(addresses)) < len(addresses)
    eventually(lambda: metric(service, IMPORTED) == 0)


@only_cuda
def test_a_lease_waits_for_its_other_reader(client):
    result, reader = big_output(client), torch.cuda.Stream()
    expected, seen = result.clone(), torch.empty_like(result)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    client.record_stream(result, reader)
    with torch.cuda.stream(reader):
        torch.cuda._sleep(400_000_000)
        seen.copy_(result)
    del result
    big_output(client)
    client.synchronize()
    assert seen.equal(expected)


@only_cuda
def test_expandable_segments_get_the_cure(service):
    script = """
import sys, pytest, torch, attnprep
client = attnprep.Client(sys.argv[1])
q = torch.ones(3, 2, 512, dtype=torch.bfloat16, device="cuda")
with pytest.raises(attnprep.NotExportableError, match="expandable_segments.*client.empty"):
    client.run(attnprep.ops.qnorm_rope_kv_insert(q=q, eps=1e-6))
out = client.run(attnprep.ops.qnorm_rope_kv_insert(q=client.share(q), eps=1e-6))
assert out["q_out"].equal(q)
"""
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    subprocess.run([sys.executable, "-c", script, service.address], env=environment, check=True)
