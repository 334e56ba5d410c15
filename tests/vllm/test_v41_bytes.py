"""V4.1's layer calls write the bytes of vLLM's own kernels, in the formats of both cards."""

from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from same_bytes import assert_same_bytes, blank
from vllm.models.deepseek_v41.common.ops import cache_utils, indexer_k_store
from vllm.models.deepseek_v41.common.ops import fused_compress_quant_cache as compressor
from vllm.models.deepseek_v41.compressor import CompressorMetadataBuilder

import attnprep
from attnprep.vllm.deepseek_v41 import Kernels

LENGTH, EPS = 40, 1e-20
CONFIG = {
    "model_type": "deepseek_v41",
    "num_hidden_layers": 1,
    "kv_source_layer_ids": [0],
    "index_source_layer_ids": [0],
    "num_attention_heads": 1,
    "head_dim": 512,
    "index_n_heads": 1,
    "index_head_dim": 128,
    "index_topk": 8,
    "sliding_window": 16,
    "rms_norm_eps": EPS,
    "max_position_embeddings": 64,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
}
CARDS = {
    "hopper": {},
    "blackwell": {"kv_format": "kv528", "index_format": "index_fp8_packed"},
    "4-bit": {"kv_format": "kv528", "compressed_format": "kv288", "index_format": "index_mxfp4"},
    "bf16": {"kv_format": "bf16"},
    "fp8": {"kv_format": "fp8"},
}


@triton.jit
def to_e2m1(x):
    """By the format's definition: ties go to the even code."""
    a = tl.abs(x)
    code = (a > 0.25).to(tl.int32) + (a >= 0.75) + (a > 1.25) + (a >= 1.75)
    code = code + (a > 2.5) + (a >= 3.5) + (a > 5)
    return code | (x.to(tl.int32, bitcast=True) >> 28 & 8)


@triton.jit
def to_e2m1_pair(low, high):
    return (to_e2m1(low) | to_e2m1(high) << 4).to(tl.uint8)


@pytest.fixture(autouse=True)
def without_blackwells_instruction(monkeypatch):
    for module in (compressor, indexer_k_store):
        monkeypatch.setattr(module, "_fp32x2_to_fp4x2", to_e2m1_pair)


def begin(runner, start, stop, **options):
    """All pools keep the request's position p in slot p."""
    positions = torch.arange(start, stop)
    values = {"positions": positions, "token_to_request": torch.zeros_like(positions).int()}
    for pool in ("context", "window", "state2"):
        values |= {f"{pool}.slots": positions, f"{pool}.table": torch.arange(LENGTH).int()[None]}
    runner.begin(attnprep.Batch(values, [start], [stop - start], 0, **options))
    return positions


def open_runner(client, ratio, **spec):
    config = CONFIG | {"compress_ratios": [ratio]}
    cache = client.create_cache("kv", config=config, max_sequences=32, max_step_tokens=64, **spec)
    runner = attnprep.ModelRunner(cache, in_process=True)
    sizes = {"kv_norm": 512, "compress_norm": 512, "index_norm": 128}
    weights = {name: torch.randn(size).bfloat16() for name, size in sizes.items()}
    runner.layers.set_weights(0, **{name: weight.float() for name, weight in weights.items()})
    return runner, weights


@pytest.mark.parametrize("ratio", [1, 2])
@pytest.mark.parametrize("card", CARDS)
def test_compressed_rows_and_index_keys(client, monkeypatch, card, ratio):
    monkeypatch.setattr(indexer_k_store, "mqa_logits_use_mx_scales", lambda: card == "blackwell")
    runner, weights = open_runner(client, ratio, **CARDS[card])
    table, pages = runner.cache.tensor("compress_rope"), runner.layers.pages
    rows, keys = blank(pages(0, "compressed")[:1]), blank(pages(0, "index")[:1])
    ring = torch.zeros(1, 8, 1024) if ratio == 2 else None
    for start, stop in [(0, 7), (7, 8), (8, 21), (21, LENGTH)]:
        positions, count = begin(runner, start, stop), stop - start
        kv_score, index_k = torch.randn(count, 512 * ratio), torch.randn(count, 128).bfloat16()
        shapes = {"q": (1, 512), "kv": (512,), "index_q": (1, 128), "index_weights": (1,)}
        others = {name: torch.randn(count, *shape).bfloat16() for name, shape in shapes.items()}
        ours = runner.prepare(0, kv_score=kv_score, **others)["latent_out"]
        runner.prepare(0, index_k=index_k)

        latent, slots = torch.zeros_like(ours), positions // ratio
        batch = (positions % 8, torch.tensor([0, count]).int(), torch.zeros(count).int())
        compressor.fused_save_compress_norm(
            kv_score, positions, ring, *batch, weights["compress_norm"], EPS, ratio, latent
        )
        assert_same_bytes(ours, latent)
        compressor.rope_quant_insert(latent, positions, table, rows, slots, ratio, torch.ones(1))
        indexer_k_store.indexer_k_norm_rope_store(
            index_k,
            positions,
            table,
            weights["index_norm"],
            EPS,
            keys,
            slots,
            ratio,
            card == "4-bit",
        )
    assert_same_bytes(pages(0, "compressed")[:1].squeeze(2), rows)
    assert_same_bytes(pages(0, "index")[:1].squeeze(2), keys)


@pytest.mark.parametrize("format", ["kv528", "kv288"])
def test_a_gather_decodes_as_vllms_does(client, format):
    view = {"name": "kv", "format": format, "page_rows": 64, "pages": 1}
    cache = client.create_cache("kv", layout={"views": [view]})
    pages, positions = cache.pages("kv").squeeze(2), torch.arange(LENGTH)
    latent = (torch.randn(LENGTH, 512) * torch.logspace(-4, 3, LENGTH)[:, None]).bfloat16()
    compressor.rope_quant_insert(latent, positions, torch.rand(LENGTH, 64), pages, positions, 1)
    lengths, table = torch.tensor([LENGTH]).int(), torch.zeros(1, 1).int()
    stock = torch.zeros(1, LENGTH, 512).bfloat16()
    cache_utils.dequantize_and_gather_k_cache_triton(stock, pages, lengths, None, table, 64, 0)
    gather = attnprep.ops.gather_padded(
        view=cache.view("kv"), block_table=table, seq_lens=lengths, out_rows=LENGTH
    )
    assert torch.equal(attnprep.InProcess(cache).run(gather)["out"], stock)


def test_the_528_byte_window(client):
    view = {"name": "kv", "format": "kv528", "page_rows": 64, "pages": 1}
    cache = client.create_cache("kv", layout={"views": [view]})
    kv, slots = torch.randn(LENGTH, 512).bfloat16(), torch.arange(LENGTH)
    stock = blank(cache.pages("kv"))
    cache_utils.quantize_and_insert_k_cache(kv, stock.flatten(1), slots, bytes_per_token=528)
    insert = attnprep.ops.qnorm_rope_kv_insert(kv=kv, slots=slots, view=cache.view("kv"))
    attnprep.InProcess(cache).run(insert)
    assert torch.equal(cache.pages("kv").squeeze(2), stock)


def test_the_indices_of_a_bounded_replay(client):
    runner, _ = open_runner(client, 2)
    begin(runner, 26, LENGTH, replay_starts=[24])
    top_k = torch.rand(LENGTH - 26, 13).argsort()[:, :8].int()
    ours = runner.prefill(0, runner.chunks(0)[0], top_k=top_k)
    batch = [torch.tensor(x).int() for x in ([0, len(top_k)], [LENGTH], [LENGTH - 24])]
    rows = ours["gathered_kv"].shape[1]
    indices, lengths = cache_utils.combine_topk_swa_indices(top_k, *batch, 16, 2, 8, rows, 20)
    assert torch.equal(ours["indices"], indices) and torch.equal(ours["lengths"], lengths)


def test_a_graphs_padding_has_no_slot_in_a_requests_ring(client):
    """Two requests of two tokens, in a graph for three, as vLLM's runner describes them."""
    builder = SimpleNamespace(
        capacity=8,
        pcp_size=1,
        token_to_req_indices=torch.zeros(8).int(),
        slot_mapping_buffer=torch.full([8], 99),
    )
    batch = SimpleNamespace(
        slot_mapping=torch.zeros(6),
        num_actual_tokens=6,
        max_query_len=2,
        positions=torch.tensor([7, 8, 2, 3, 14, 15]),
        query_start_loc=torch.tensor([0, 2, 4, 4]).int(),
        token_to_req_indices=lambda _: torch.tensor([0, 0, 1, 1, 0, 0]).int(),
        block_table_tensor=torch.tensor([[5], [3], [0]]).int(),
    )
    stock = CompressorMetadataBuilder.build
    assert stock(builder, 0, batch).slot_mapping.tolist() == [47, 40, 26, 27, 46, 47]
    ours = Kernels.build_ring(SimpleNamespace(_places=torch.arange(8)), stock, builder, 0, batch)
    assert ours.slot_mapping.tolist() == [47, 40, 26, 27, -1, -1]
    assert builder.slot_mapping_buffer[6:].tolist() == [-1, -1]
