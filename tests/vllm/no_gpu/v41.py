"""Stand-ins for DeepSeek-V4.1, with the attention layer that vLLM picks on Hopper."""

import torch
import torch.nn.functional as F
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_delayed_torch

from no_gpu import kernels


def sparse_mla(q, window, slots, lengths, pages, selected, counts, sink, scale, *args, **_):
    out = args[2]
    for n, query in enumerate(q):
        keys = [kernels.kv_rows(window, kernels.chosen(slots, lengths, n))]
        if pages is not None:
            keys.append(kernels.kv_rows(pages, kernels.chosen(selected, counts, n)))
        kernels.attend(query, torch.cat(keys), scale, sink, out[n])


def candidate_blocks(scores, lengths, size, out):
    out.fill_(-1)
    for row, length, blocks in zip(scores, lengths.tolist(), out, strict=True):
        if length:
            best = F.pad(row[:length], (0, -length % size), value=-torch.inf).view(-1, size).amax(1)
            best[-1] = torch.inf
            blocks[: len(best)] = best.topk(min(len(best), len(blocks))).indices


def mask_others(scores, starts, ends, candidates, size, *_):
    blocks = torch.arange(scores.shape[1]) // size
    scores.masked_fill_((blocks[None, :, None] != candidates[:, None]).all(2), -torch.inf)


def pre(residual, *args, norm_weight, norm_eps, **named):
    post, mix, x, next_pre = mhc_pre_delayed_torch(residual, *args, **named)
    x = F.rms_norm(x.float(), x.shape[-1:], norm_weight.float(), norm_eps).to(x.dtype)
    return post, mix, x, next_pre


def post_pre(x, residual, post, mix, *args, pre_mix, norm_weight, norm_eps, **_):
    residual = mhc_post_torch(x, residual, post, mix)
    mixes = pre(residual, *args, pre_mix=pre_mix, norm_weight=norm_weight, norm_eps=norm_eps)
    return residual, *mixes, residual.mean(1)


def collapse(x, shares):
    return (shares[:, :, None] * x.float()).sum(1).to(x.dtype)


def insert_kv(kv, pages, slots, positions, cos_sin, *_):
    kernels.store_window(kv, pages, slots, positions, cos_sin)


def install():
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.models.deepseek_v41.common.ops import cache_utils
    from vllm.models.deepseek_v41.nvidia import dspark, flashmla, model, model_state
    from vllm.models.deepseek_v41.nvidia.specialized_decode.hopper import attention, indexer

    torch.ops._C.fused_deepseek_v4_kv_rope_insert = insert_kv
    cache_utils.has_cutedsl = lambda: False
    flashmla.flash_mla_sparse_fwd = kernels.flash_mla_sparse_fwd
    model._select_dsv4_attn_cls = lambda config: attention.DeepseekV41HopperAttention
    attention.sparse_mla = sparse_mla
    indexer.HopperSparseAttnIndexer.forward_native = indexer.HopperSparseAttnIndexer.forward_cuda
    indexer.fp8_fp4_paged_mqa_logits = kernels.paged_mqa_logits
    indexer.select_candidate_blocks_cooperative = candidate_blocks
    indexer.supports_cooperative_candidates = lambda *_: True
    indexer._compact_consumer = lambda *_: False
    sparse_attn_indexer._apply_candidate_mask = mask_others
    sparse_attn_indexer._select_candidate_blocks = (
        lambda scores, starts, ends, count, size, out, *_, **__: candidate_blocks(
            scores, ends, size, out
        )
    )
    model.mhc_pre_delayed_tilelang, model.mhc_shifted_post_pre = pre, post_pre
    model.hc_expand = lambda x, copies: x[:, None].repeat(1, copies, 1)
    for module in (model, dspark):
        module.mhc_post_tilelang, module.hc_collapse_triton = mhc_post_torch, collapse
    model_state.DeepseekV41ModelState._warm_up_replay_kernels = lambda *_: None
