"""The replacements of vLLM's fused kernels and their planning give what those give."""

import itertools
from types import SimpleNamespace as Fake
from unittest import mock

import pytest
import torch
from same_bytes import MOST_DIFFERING
from vllm.models.deepseek_v4.common.ops.fused_inv_rope_fp8_quant import fused_inv_rope_fp8_quant
from vllm.models.deepseek_v32.common.kernels import fused_norm_rope, fused_q
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWAMetadata

import attnprep
from attnprep.vllm import deepseek_v4, deepseek_v32
from attnprep.vllm.pages import format_of

TOKENS, NAMES = 62, ("attn", "keys")
CONFIG = Fake(
    kernel_config=Fake(sparse_indexer_topk_backend="auto"),
    model_config=Fake(hf_text_config=Fake(index_topk=128)),
    scheduler_config=Fake(max_num_batched_tokens=TOKENS),
)


def differing(ours, stock):
    ours, stock = (x.contiguous().view(torch.uint8) for x in (ours, stock))
    return float((ours != stock).float().mean())


def normal(*shape):
    return torch.randn(shape).bfloat16()


def rope():
    angles = 7 * torch.rand(100, 32)
    return torch.randint(100, (TOKENS,)), torch.cat([angles.cos(), angles.sin()], 1)


def kernels_of(family, client, monkeypatch, slots):
    """With one page of rows and one of index keys."""
    formats = [format_of(torch.empty(width, dtype=torch.uint8)) for width in (656, 132)]
    views = [
        {"name": name, "format": format, "page_rows": 64, "pages": 1, "offset": n << 16}
        | family.Kernels.encoding(None, format)
        for n, (name, format) in enumerate(zip(NAMES, formats, strict=True))
    ]
    cache = client.create_cache("kv", layout={"views": views})
    pages = Fake(cache=cache, tensors={name: cache.pages(name).squeeze(2) for name in NAMES})
    context = Fake(slot_mapping=dict.fromkeys(NAMES, slots))
    monkeypatch.setattr("vllm.forward_context._forward_context", context)
    in_process = attnprep.InProcess(cache)
    return family.Kernels(CONFIG, pages, [], in_process.launch, in_process.bind), pages.tensors


@pytest.mark.parametrize(("interleave", "sm100"), [(False, False), (True, False), (True, True)])
def test_pages_and_outputs(client, monkeypatch, interleave, sm100):
    for module in ("vllm.utils.deep_gemm", "vllm.models.deepseek_v32.common.kernels"):
        monkeypatch.setattr(f"{module}.mqa_logits_use_mx_scales", lambda: sm100)
    (positions, table), slots = rope(), torch.randperm(TOKENS)
    kernels, pages = kernels_of(deepseek_v32, client, monkeypatch, slots)
    table, first, index_k = table.bfloat16(), normal(TOKENS, 2112), normal(TOKENS, 128)
    q_rope, index_q, weights = normal(TOKENS, 2, 64), normal(TOKENS, 4, 128), normal(TOKENS, 4)
    q_norm, kv_norm = (Fake(weight=normal(n), variance_epsilon=1e-6) for n in (1536, 512))
    k_norm = Fake(weight=torch.randn(128), bias=torch.randn(128), eps=1e-6)

    q_c, latent, k_rope = first.split([1536, 512, 64], 1)
    kv, keys = map(torch.zeros_like, pages.values())
    flags = {"has_indexer": True, "index_rope_interleave": interleave}
    outputs = {"kv_c_out": normal(TOKENS, 512), "k_pe_out": normal(TOKENS, 64)}
    q_c = fused_norm_rope(
        *(positions, q_c, q_norm.weight, 1e-6, latent, kv_norm.weight, 1e-6, k_rope, table),
        *(index_k, k_norm.weight, k_norm.bias, 1e-6, table, torch.zeros(TOKENS, 128).int()),
        mla_kv_cache=kv,
        indexer_k_cache=keys,
        mla_kv_cache_dtype="fp8_ds_mla",
        **{"slot_mapping": slots, "indexer_slot_mapping": slots} | flags | outputs,
    )
    queries = fused_q(
        *(positions, q_rope, table, index_q, table, normal(TOKENS, 2, 512), torch.ones(1)),
        *(weights, 128**-0.5, 4**-0.5),
        **flags,
        quantize_mqa=False,
    )
    want = [q_c, *outputs.values(), *queries, kv, keys]

    layer = Fake(layer_name=NAMES[0], q_lora_rank=1536, _index_rope_interleave=interleave)
    layer.q_a_layernorm, layer.kv_a_layernorm = q_norm, kv_norm
    layer.rotary_emb = layer.indexer_rope_emb = Fake(cos_sin_cache=table)
    layer.indexer = Fake(k_norm=k_norm, k_cache=Fake(prefix=NAMES[1]))
    rotated = normal(TOKENS, 2, 576)[..., 512:]
    got = [*kernels.store(layer, positions, first, index_k, True)]
    got += [*kernels.rotate(layer, positions, q_rope, rotated, index_q, weights), rotated]
    shares = [differing(a, b) for a, b in zip([*got, *pages.values()], want, strict=True)]
    print("bytes that differ:", shares)
    assert max(shares) < MOST_DIFFERING


@pytest.mark.parametrize(
    ("group", "packed", "quantize"),
    [(128, False, True), (128, True, True), (32, True, True), (128, False, False)],
)
def test_the_input_of_v4s_output_projection(client, monkeypatch, group, packed, quantize):
    kernels, _ = kernels_of(deepseek_v4, client, monkeypatch, torch.arange(TOKENS))
    positions, table = rope()
    inputs = normal(TOKENS, 64, 512)[:7, :16], positions[:7], table
    options = {"n_groups": 2, "heads_per_group": 8, "nope_dim": 448, "rope_dim": 64}
    options |= {"quant_group_size": group, "tma_aligned_scales": packed, "quantize": quantize}
    got = kernels.unrotate(None, *inputs, **options)
    want = fused_inv_rope_fp8_quant(*inputs, **options)
    for ours, stock in list(zip(got, want, strict=True))[: 1 + quantize]:
        assert (ours.dtype, ours.shape, ours.stride()) == (stock.dtype, stock.shape, stock.stride())
        assert differing(ours, stock) < MOST_DIFFERING


def test_a_pass_plans_each_batchs_chunks_once_for_each_kind_of_layer(client, monkeypatch):
    kernels, _ = kernels_of(deepseek_v4, client, monkeypatch, torch.arange(TOKENS))
    stock = mock.Mock(wraps=DeepseekSparseSWAMetadata.get_prefill_chunk_plan)

    def batch(prompts):
        return Fake(
            num_prefills=prompts,
            prefill_seq_lens_cpu=torch.randint(16, 512, [prompts], device="cpu"),
            prefill_query_lens_cpu=torch.full([prompts], 16, device="cpu"),
            prefill_window_size=16,
            prefill_max_model_len=512,
            prefill_max_num_batched_tokens=TOKENS,
        )

    kinds = [(4, 2), (4, 2, True), (128, 2), (1, 2), (1, 2, False), (1, 2, True)]  # 4 differ.
    for passes in (1, 2):
        monkeypatch.setattr("vllm.forward_context._forward_context", Fake())
        for window, kind in itertools.product([batch(9), batch(20)], 2 * kinds):
            want = DeepseekSparseSWAMetadata.get_prefill_chunk_plan(window, *kind)
            assert kernels.chunk_plan(stock, window, *kind) == want
        assert stock.call_count == passes * 2 * 4
