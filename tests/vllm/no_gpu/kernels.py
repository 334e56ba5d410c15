"""PyTorch stand-ins for what vLLM compiles: FlashMLA, DeepGEMM, TileLang and its own CUDA."""

import itertools
import os

import torch
import torch.nn.functional as F

from no_gpu.interpreter import mend_interpreter

FP8 = torch.float8_e4m3fn


def cells(pages, slots, start, pitch, width):
    """Indexes the `width` bytes at `start + row * pitch` of each slot's page."""
    page, row = slots.long() // pages.shape[1], slots.long() % pages.shape[1]
    flat = pages.as_strided((pages.shape[0], pages[0].numel()), (pages.stride(0), 1))
    return flat, (page[:, None], start + row[:, None] * pitch + torch.arange(width))


def read(pages, slots, start, pitch, width):
    flat, at = cells(pages, slots, start, pitch, width)
    return flat[at]


def kv_rows(pages, slots):
    if pages.shape[-1] == 584:
        data, scales = (
            read(pages, slots, 0, 576, 576),
            read(pages, slots, pages.shape[1] * 576, 8, 7),
        )
        values, scales, rope = data[:, :448], torch.exp2(scales.float() - 127), data[:, 448:]
    else:
        data = read(pages, slots, 0, 656, 656)
        values, scales, rope = (
            data[:, :512],
            data[:, 512:528].contiguous().view(torch.float32),
            data[:, 528:],
        )
    values = values.view(FP8).float().unflatten(1, (scales.shape[1], -1)) * scales[:, :, None]
    return torch.cat([values.flatten(1).bfloat16(), rope.contiguous().view(torch.bfloat16)], 1)


def slots_of(table, rows, page_rows):
    at = torch.arange(int(rows))
    return table[at // page_rows].long() * page_rows + at % page_rows


def chosen(indices, lengths, n):
    row = indices.flatten(0, -2)[n][: None if lengths is None else int(lengths.flatten()[n])]
    return row[row >= 0].long()


def attend(q, keys, scale, sink, out):
    """One token. Sums in fp64, so that the order of the keys does not show."""
    heads = int(q.any(-1).nonzero().max()) + 1 if q.any() else 0  # The rest is padding.
    scores = q[:heads].double() @ keys.double().T * scale
    sink = scores.new_full((heads,), -torch.inf) if sink is None else sink[:heads].double()
    out[:heads] = (
        torch.cat([scores, sink[:, None]], 1).softmax(1)[:, :-1].nan_to_num()
        @ keys[:, :512].double()
    )
    out[heads:] = 0


def flash_mla_with_kvcache(
    q, k_cache, indices, softmax_scale, topk_length=None, attn_sink=None, out=None, **extra
):
    out = q.new_empty(*q.shape[:-1], 512) if out is None else out
    for n, query in enumerate(q.flatten(0, 1)):
        keys = [kv_rows(k_cache, chosen(indices, topk_length, n))]
        if extra.get("extra_k_cache") is not None:
            keys.append(
                kv_rows(
                    extra["extra_k_cache"],
                    chosen(extra["extra_indices_in_kvcache"], extra["extra_topk_length"], n),
                )
            )
        attend(query, torch.cat(keys), softmax_scale, attn_sink, out[divmod(n, q.shape[1])])
    return out, torch.zeros(q.shape[0], q.shape[2], q.shape[1])


def flash_mla_sparse_fwd(q, kv, indices, sm_scale, attn_sink=None, topk_length=None, out=None):
    out = q.new_empty(*q.shape[:-1], 512) if out is None else out
    for n, query in enumerate(q):
        attend(query, kv[chosen(indices, topk_length, n), 0], sm_scale, attn_sink, out[n])
    return out, None, torch.zeros(q.shape[:2])


def rotate(x, cos_sin):
    cos, sin = cos_sin.float().chunk(2, -1)
    even, odd = x[..., -64::2], x[..., -63::2]
    return torch.cat(
        [
            x[..., :-64],
            torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2),
        ],
        -1,
    ).bfloat16()


def store_window(kv, pages, slots, positions, cos_sin):
    page_rows, live = pages.shape[1], (slots >= 0).nonzero()[:, 0]
    rows = rotate(kv[live].float(), cos_sin[positions[live]])
    groups = rows[:, :448].float().unflatten(1, (7, 64))
    exponents = (groups.abs().amax(2).clamp(min=1e-4) / 448).log2().ceil()
    values = (groups / exponents.exp2()[:, :, None]).to(FP8).flatten(1).view(torch.uint8)
    flat, at = cells(pages, slots[live], 0, 576, 576)
    flat[at] = torch.cat([values, rows[:, 448:].contiguous().view(torch.uint8)], 1)
    flat, at = cells(pages, slots[live], page_rows * 576, 8, 8)
    flat[at] = F.pad(exponents + 127, (0, 1)).to(torch.uint8)


def v4_insert(q, kv, cache, slots, positions, cos_sin, padded_heads, eps, page_rows, norm=True, *_):
    store_window(kv, cache.unflatten(1, (page_rows, 584)), slots, positions, cos_sin)
    q = F.rms_norm(q.float(), (512,), eps=eps) if norm else q.float()
    q = rotate(q, cos_sin[positions][:, None])
    return F.pad(q, (0, 0, 0, padded_heads - q.shape[1]))


def index_keys(pages, slots):
    return read(pages, slots, 0, 128, 128), read(pages, slots, pages.shape[1] * 128, 4, 4)


def gather_index_keys(pages, keys, scales, table, starts):
    for r, (a, b) in enumerate(itertools.pairwise(starts.tolist())):
        keys.view(torch.uint8)[a:b], scales.view(torch.uint8)[a:b] = index_keys(
            pages, slots_of(table[r], b - a, pages.shape[1])
        )


def gather_rows(src_cache, dst, block_table, workspace_starts, batch_size):
    starts = [*workspace_starts[:batch_size].tolist(), len(dst)]
    for r, (a, b) in enumerate(itertools.pairwise(starts)):
        dst[a:b] = kv_rows(src_cache, slots_of(block_table[r], b - a, src_cache.shape[1]))


def index_scores(q, keys, scales, weights):
    # With few heads, ReLU would tie many scores at zero. The small term parts them.
    products = q.double() @ keys.double().T * scales.double()
    return weights.double() @ F.leaky_relu(products, 1e-3)


def mqa_logits(q, kv, weights, starts, ends, width, logits_dtype=None):
    logits = torch.full((len(starts), width), -torch.inf)
    for n, (a, b) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        logits[n, : b - a] = index_scores(q[0][n], kv[0][a:b], kv[1][a:b], weights[n])
    return logits


def paged_mqa_logits(q, pages, weights, lengths, table, schedule, max_model_len, **_):
    logits = torch.full((len(weights), max_model_len), -torch.inf)
    for n, (query, length) in enumerate(
        zip(q[0].flatten(0, 1), lengths.flatten().tolist(), strict=False)
    ):
        keys, scales = index_keys(
            pages, slots_of(table[n // q[0].shape[1]], length, pages.shape[1])
        )
        logits[n, :length] = index_scores(
            query, keys.view(FP8), scales.view(torch.float32)[:, 0], weights[n]
        )
    return logits


def top_k(logits, out):
    values, indices = (x[:, : out.shape[1]] for x in logits.sort(descending=True, stable=True))
    out.fill_(-1)[:, : indices.shape[1]] = indices.masked_fill(values == -torch.inf, -1)


def v4_experts(moe, x, input_ids=None):
    from vllm.distributed import tensor_model_parallel_all_reduce

    scores = F.softplus(x.float() @ moe.gate.weight.float().T).sqrt()
    ids = (scores + moe.gate.e_score_correction_bias).topk(moe.n_activated_experts).indices
    weights = (
        torch.zeros_like(scores).scatter(1, ids, F.normalize(scores.gather(1, ids), 1, 1))
        * moe.routed_scaling_factor
    )
    matrices = {name.split(".")[-1]: value for name, value in moe.experts.named_parameters()}
    out = moe.shared_experts(x).float()
    for e in ids.unique():
        gate, up = F.linear(x, matrices["w13_weight"][e]).chunk(2, 1)
        inner = F.silu(gate.clamp(max=moe.swiglu_limit)) * up.clamp(
            -moe.swiglu_limit, moe.swiglu_limit
        )
        out += weights[:, e, None] * F.linear(inner, matrices["w2_weight"][e])
    return tensor_model_parallel_all_reduce(out.to(x.dtype))


def replace_tilelang(model):
    """V4's hyper-connections, from vLLM's PyTorch references."""
    from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_torch

    def pre(residual, *args, norm_weight, norm_eps, **_):
        post, mix, x = mhc_pre_torch(residual, *args)
        return (
            post,
            mix,
            F.rms_norm(x.float(), x.shape[-1:], norm_weight.float(), norm_eps).to(x.dtype),
        )

    def first(x, fn, *args, **kwargs):
        residual = x[:, None].repeat(1, fn.shape[1] // x.shape[1], 1)
        return residual, *pre(residual, fn, *args, **kwargs)

    def post_pre(x, residual, post, mix, *args, **kwargs):
        residual = mhc_post_torch(x, residual, post, mix)
        return residual, *pre(residual, *args, **kwargs)

    def head(x, fn, scale, base, rms_eps, eps):
        flat = x.flatten(1).float()
        shares = (
            torch.sigmoid(F.rms_norm(flat, flat.shape[-1:], eps=rms_eps) @ fn.T * scale + base)
            + eps
        )
        return (shares[:, :, None] * x.float()).sum(1).to(x.dtype)

    model.mhc_pre_tilelang, model.mhc_pre_broadcast_tilelang, model.mhc_post_tilelang = (
        pre,
        first,
        mhc_post_torch,
    )
    model.mhc_fused_post_pre_tilelang = model.mhc_fused_post_pre_tilelang_reuse_residual = post_pre
    model.hc_head_fused_kernel_tilelang = head


def install():
    from vllm import ModelRegistry, _custom_ops

    mend_interpreter()
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert = v4_insert
    _custom_ops.cp_gather_indexer_k_quant_cache = gather_index_keys
    _custom_ops.cp_gather_and_upconvert_fp8_kv_cache = gather_rows
    _custom_ops.concat_mla_q = lambda nope, rope, out: out[:, : nope.shape[1]].copy_(
        torch.cat([nope, rope], -1)
    )

    from vllm.model_executor.layers import indexer_topk, sparse_attn_indexer
    from vllm.models.deepseek_v4 import compressor
    from vllm.models.deepseek_v4.common.ops import cache_utils, fused_indexer_q
    from vllm.models.deepseek_v4.nvidia import dspark, flashmla, model, mtp
    from vllm.v1.attention.backends.mla import flashmla_sparse, sparse_swa

    cache_utils.has_cutedsl = fused_indexer_q.has_cutedsl = lambda: False
    for module in (flashmla, flashmla_sparse):
        module.flash_mla_with_kvcache, module.flash_mla_sparse_fwd = (
            flash_mla_with_kvcache,
            flash_mla_sparse_fwd,
        )
    flashmla_sparse.get_mla_metadata = sparse_swa.get_mla_metadata = lambda: (object(), None)
    sparse_attn_indexer.fp8_fp4_mqa_logits, sparse_attn_indexer.fp8_fp4_paged_mqa_logits = (
        mqa_logits,
        paged_mqa_logits,
    )
    sparse_attn_indexer.SparseAttnIndexer.forward_native = (
        sparse_attn_indexer.SparseAttnIndexer.forward_cuda
    )
    indexer_topk.SparseIndexerTopk.forward = lambda self, logits, lengths, n, out, *_: top_k(
        logits, out
    )
    indexer_topk.SparseIndexerTopk.forward_prefill = lambda self, logits, starts, ends, out, k: (
        top_k(logits, out)
    )
    compressor.DeepseekV4CompressorKVScoreLinear.forward = lambda self, x: (
        x.float() @ self.weight.float().T
    )
    model.DeepseekV4MoE._forward_fused_moe = v4_experts
    for module in (model, mtp, dspark):
        replace_tilelang(module)
    if os.environ.get("NO_GPU_GATHERS"):  # The path of prefills with 32 heads or more.
        flashmla_sparse.MIN_HEADS_FOR_BF16_PREFILL = 1
    for name in ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"):
        ModelRegistry.register_model(
            name, "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM"
        )
    ModelRegistry.register_model(
        "DeepseekV32MTPModel", "vllm.models.deepseek_v32.nvidia.mtp:DeepseekV32MTP"
    )
