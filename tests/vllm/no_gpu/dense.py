"""Dense MLA: vLLM's common backend, with PyTorch's attention and copies."""

import itertools

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend, MLACommonImpl
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from no_gpu import kernels


def rows_of(pages, table, start, stop):
    at = torch.arange(start, stop)
    return pages[table[at // pages.shape[1]].long(), at % pages.shape[1]]


class Impl(MLACommonImpl):
    def forward_mqa(self, q, pages, metadata, layer):
        q, decode = torch.cat(q, -1), metadata.decode
        out = q.new_empty(*q.shape[:2], 512)
        for n, length in enumerate(decode.seq_lens.tolist()):
            keys = rows_of(pages, decode.block_table[n], 0, length)
            kernels.attend(q[n], keys, self.scale, None, out[n])
        return out, None


class Backend(MLACommonBackend):
    get_impl_cls = staticmethod(lambda: Impl)


class Prefill(MLAPrefillBackend):
    get_name = staticmethod(lambda: "PYTORCH")

    def _attend(self, q, k, v, query_starts, key_starts, causal):
        out = v.new_zeros(*q.shape[:2], v.shape[2])
        lse = torch.full((q.shape[1], len(q)), -torch.inf)
        spans = (itertools.pairwise(starts.tolist()) for starts in (query_starts, key_starts))
        for (a, b), (c, d) in zip(*spans, strict=True):
            scores = torch.einsum("qhd,khd->hqk", q[a:b].double(), k[c:d].double()) * self.scale
            if causal:
                scores += torch.full(scores.shape[1:], -torch.inf).triu(1)
            out[a:b] = torch.einsum("hqk,khd->qhd", scores.softmax(2), v[c:d].double())
            lse[:, a:b] = scores.logsumexp(2)
        return out, lse

    def run_prefill_new_tokens(self, q, k, v, return_softmax_lse, **_):
        starts = self._prefill_metadata.query_start_loc
        both = self._attend(q, k, v, starts, starts, True)
        return both if return_softmax_lse else both[0]

    def run_prefill_context_chunk(self, chunk, q, k, v):
        return self._attend(q, k, v, chunk.query_start_loc, chunk.cu_seq_lens, False)


def insert(latent, k_rope, pages, slots, **_):
    live = (slots >= 0).nonzero()[:, 0]
    page_rows, rows = pages.shape[1], torch.cat([latent, k_rope], 1)
    pages[slots[live] // page_rows, slots[live] % page_rows] = rows[live]


def gather(src_cache, dst, block_table, cu_seq_lens, seq_starts, **_):
    spans = itertools.pairwise(cu_seq_lens.tolist())
    for table, first, (a, b) in zip(block_table, seq_starts.tolist(), spans, strict=True):
        dst[a:b] = rows_of(src_cache, table, first, first + b - a)


def install():
    from vllm import _custom_ops
    from vllm.model_executor.layers.attention import mla_attention
    from vllm.v1.attention.ops import merge_attn_states

    _custom_ops.concat_and_cache_mla, _custom_ops.gather_and_maybe_dequant_cache = insert, gather
    mla_attention.merge_attn_states = lambda **named: merge_attn_states._merge_attn_states_torch(
        **named
    )
