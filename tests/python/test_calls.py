"""Calls with tensors: results, views, errors, and the end of a connection."""

import concurrent.futures
import inspect
import pathlib

import pytest
import torch
from helpers import (
    assert_bf16,
    assert_fp8,
    eventually,
    ints,
    normalize,
    only_cpu,
    only_cuda,
    randn,
    rms,
    rotated,
    window_cache,
)

import attnprep
from attnprep import ops, reference
from attnprep.v1 import operations_pb2


def test_inserts_slices_of_one_projection(client):
    cache = window_cache(client)
    fused = randn(client, 9, 4, 512)
    q, kv = fused[2:7, 1:3], fused[2:7, 3]
    positions, slots = torch.tensor([0, 1, 2, 90, 200]), torch.tensor([5, 64, -1, 130, 255])
    out = client.run(
        normalize(
            q,
            kv=kv,
            positions=positions,
            slots=slots,
            rope_table=cache.tensor("rope"),
            view=cache.view("kv"),
            padded_heads=8,
        )
    )
    assert out["q_out"].device == client.device
    assert_bf16(out["q_out"][:, :2], rotated(rms(q), positions))
    assert not out["q_out"][:, 2:].any()
    pages = cache.pages("kv")
    assert (pages.shape, pages.stride()) == ((4, 64, 1, 584), (37440, 584, 584, 1))
    expected = rotated(kv, positions) * (slots >= 0)[:, None]
    assert_fp8(reference.read_rows(pages, slots.to(client.device)), expected)


def test_takes_any_dlpack_producer(client):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    q, target = randn(client, 3, 2, 512), client.empty(3, 2, 512, dtype=torch.bfloat16)
    out = client.run(normalize(Foreign(q), q_out=Foreign(target)))
    assert out["q_out"].data_ptr() == target.data_ptr()
    assert_bf16(target, rms(q))

    large = torch.randn(100, 2, 512).half()
    assert_bf16(client.run(normalize(client.share(large.numpy())))["q_out"], rms(large))
    with pytest.raises(attnprep.InvalidArgumentError, match="a list is no tensor"):
        client.share([1])


def test_an_address_can_be_a_path(service):
    with attnprep.Client(pathlib.Path(service.address.removeprefix("unix:"))) as client:
        assert client.server.pid == service.process.pid


def test_passes_outputs_within_a_call_and_between_calls(client):
    cache = window_cache(client)

    def translate(indices, table):
        table = attnprep.BlockTable(ints(client, [table]), page_rows=4)
        request = ints(client, [0])
        return ops.global_topk(
            indices=indices, token_to_request=request, block_table=table, view=cache.view("kv")
        )

    first = translate(ints(client, [[5, 0, -1]]), [1, 2])
    out = client.run(first, translate(first["slots_out"], [9, 8, 7]))
    assert out["0.slots_out"].tolist() == [[9, 4, -1]]
    assert out["1.slots_out"].tolist() == [[29, 32, -1]]
    again = client.run(translate(out["0.slots_out"][:, 1:], [0, 3]))
    assert (again["slots_out"].tolist(), again["lengths_out"].tolist()) == ([[12, -1]], [1])


def test_works_in_and_out_of_inference_mode(service):
    with torch.inference_mode():
        client = attnprep.Client(service.address)
        q = randn(client, 3, 2, 512)
        inside = client.run(normalize(q))["q_out"]
    with client:
        assert_bf16(inside, rms(q))
        assert_bf16(client.run(normalize(randn(client, 3, 2, 512).copy_(q)))["q_out"], rms(q))


def test_an_empty_batch_succeeds(client):
    assert client.run(normalize(randn(client, 0, 2, 512)))["q_out"].shape == (0, 2, 512)


def test_every_operation_of_the_contract_has_a_function():
    for kind in operations_pb2.Operation.DESCRIPTOR.fields:
        parameters = inspect.signature(getattr(ops, kind.name)).parameters
        assert list(parameters) == [field.name for field in kind.message_type.fields]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"qq": 1}, "qq: there is no such field, but q, kv"),
        ({"positions": [1, 2]}, "positions: a list is no Tensor"),
        ({"positions": torch.zeros(3, dtype=torch.float64)}, "positions: torch.float64 is none"),
        ({"padded_heads": -1}, "padded_heads: "),
        ({"padded_heads": 1}, r"ops\[0\]\.padded_heads"),
    ],
)
def test_bad_input_names_its_field(client, fields, words):
    q = randn(client, 3, 2, 512)
    with pytest.raises(attnprep.InvalidArgumentError, match=words):
        client.run(normalize(q, **fields))
    assert_bf16(client.run(normalize(q))["q_out"], rms(q))


def test_cache_errors_are_typed(client):
    cache = window_cache(client)
    with pytest.raises(attnprep.AlreadyExistsError):
        window_cache(client)
    with pytest.raises(attnprep.NotFoundError, match="other"):
        client.open_cache("other")
    with pytest.raises(attnprep.NotFoundError, match="no view named 'k'"):
        cache.pages("k")
    with pytest.raises(attnprep.InvalidArgumentError, match="'int4' is none of kv584"):
        client.create_cache("other", preset="glm-5", kv_format="int4")


def test_threads_share_a_client(client):
    def work(q):
        return client.run(normalize(q))["q_out"].clone()

    inputs = [randn(client, 4, 2, 512) for _ in range(40)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for q, result in zip(inputs, pool.map(work, inputs), strict=True):
            assert_bf16(result, rms(q))


@only_cuda
def test_a_call_is_ordered_on_the_current_stream(client):
    q, late = randn(client, 64, 2, 512), randn(client, 64, 2, 512)
    client.run(normalize(q))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        q.copy_(late)
        result = client.run(normalize(q))["q_out"].clone()
    client.synchronize()
    assert_bf16(result, rms(late))


@only_cuda
def test_a_call_under_capture_is_refused(client):
    q = randn(client, 1, 2, 512)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        q.neg_()
        with pytest.raises(attnprep.FailedPreconditionError, match="use a Plan"):
            client.run(normalize(q))


def test_a_dead_service_gives_errors_and_leaves_tensors_readable(device):
    with (
        attnprep.LocalService(device=device, workspace_mib=4, staging_mib=1) as service,
        attnprep.Client(service.address) as client,
    ):
        q = randn(client, 3, 2, 512)
        result = client.run(normalize(q))["q_out"]
        client.synchronize()
        service.process.kill()
        eventually(lambda: client.connection.ended)
        with pytest.raises(attnprep.UnavailableError, match="connection has ended"):
            client.run(normalize(q))
    assert_bf16(result, rms(q))
    with pytest.raises(attnprep.UnavailableError, match="cannot connect"):
        attnprep.Client(service.address)


@only_cpu
def test_a_service_that_cannot_start_says_why(device):
    with pytest.raises(attnprep.UnavailableError, match="no_such_flag"):
        attnprep.LocalService(device=device, no_such_flag=1)
    with pytest.raises(attnprep.UnavailableError, match="'/nowhere' is not a program"):
        attnprep.LocalService("/nowhere")
