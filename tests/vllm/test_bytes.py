"""The replacements of V3.2's and GLM-5's fused kernels write the bytes that those write."""

import types

import pytest
import torch
from no_gpu.interpreter import mend_interpreter
from vllm.models.deepseek_v32.common.kernels import fused_norm_rope, fused_q

import attnprep
from attnprep.vllm.deepseek_v32 import Kernels
from attnprep.vllm.pages import format_of

TOKENS, NAMES = 64, ("attn", "a.indexer.k")
# Sums differ in their last place. Rounding to bf16 on the way changes one to four in a hundred.
MOST_DIFFERING = 0.001


def differing(ours, stock):
    return (ours.view(torch.uint8) != stock.view(torch.uint8)).float().mean()


@pytest.mark.parametrize(("interleave", "sm100"), [(False, False), (True, False), (True, True)])
def test_pages_and_outputs(any_rig, monkeypatch, interleave, sm100):
    for module in ("vllm.utils.deep_gemm", "vllm.models.deepseek_v32.common.kernels"):
        monkeypatch.setattr(f"{module}.mqa_logits_use_mx_scales", lambda: sm100)
    formats = [format_of(torch.empty(width, dtype=torch.uint8)) for width in (656, 132)]
    if not any_rig.gpu:
        mend_interpreter()
    any_rig.start_service()
    client = any_rig.enter_context(attnprep.Client(any_rig.services[0].address))
    views = [
        {"name": name, "format": format, "page_rows": 64, "pages": 1, "offset": n << 16}
        | Kernels.encoding(None, format)
        for n, (name, format) in enumerate(zip(NAMES, formats, strict=True))
    ]
    cache = client.create_cache("kv", layout={"views": views})
    tensors = {name: cache.pages(name).squeeze(2) for name in NAMES}
    pages = types.SimpleNamespace(cache=cache, tensors=tensors)
    ours = Kernels(None, pages, [], attnprep.InProcess(cache).launch)
    no_batch = types.SimpleNamespace(slot_mapping=None)
    monkeypatch.setattr("attnprep.vllm.kernels.get_forward_context", lambda: no_batch)

    torch.manual_seed(0)
    with torch.device(client.device):

        def normal(*shape):
            return torch.randn(shape).bfloat16()

        angles, positions = 7 * torch.rand(100, 32), torch.randint(100, (TOKENS,))
        table, slots = torch.cat([angles.cos(), angles.sin()], 1).bfloat16(), torch.randperm(TOKENS)
        first = [positions, normal(TOKENS, 1536), normal(1536), 1e-6, normal(TOKENS, 512)]
        first += [normal(512), 1e-6, normal(TOKENS, 64), table, normal(TOKENS, 128)]
        first += [torch.randn(128), torch.randn(128), 1e-6, table]
        second = [positions, normal(TOKENS, 2, 64), table, normal(TOKENS, 4, 128), table]
        second += [normal(TOKENS, 2, 512), torch.ones(1), normal(TOKENS, 4), 128**-0.5, 0.5]
        flags = {"has_indexer": True, "index_rope_interleave": interleave}

        def run(norm_rope, queries, kv, keys):
            top_k = torch.zeros(TOKENS, 128, dtype=torch.int32)
            outputs = {"kv_c_out": normal(TOKENS, 512), "k_pe_out": normal(TOKENS, 64)}
            caches = {
                "mla_kv_cache": kv,
                "indexer_k_cache": keys,
                "mla_kv_cache_dtype": "fp8_ds_mla",
            }
            caches |= {"slot_mapping": slots, "indexer_slot_mapping": slots}
            q = norm_rope(*first, top_k, **flags, **outputs, **caches)
            return (
                kv,
                keys,
                top_k,
                q,
                *outputs.values(),
                *queries(*second, **flags, quantize_mqa=False),
            )

        want = run(fused_norm_rope, fused_q, *map(torch.zeros_like, tensors.values()))
        got = run(
            lambda *args, **named: ours.norm_rope(None, *args, **named),
            lambda *args, **named: ours.queries(None, *args, **named),
            *tensors.values(),
        )
    shares = [float(differing(a, b)) for a, b in zip(got, want, strict=True)]
    print("bytes that differ:", shares)
    assert max(shares) < MOST_DIFFERING
