"""The kernels of DeepSeek-V3.2 and GLM-5, behind the signatures of vLLM's."""

# ruff: noqa: SLF001

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, in_piecewise_cudagraph

from attnprep import ops
from attnprep.vllm import dense_mla, kernels, seams
from attnprep.vllm.seams import Stock
from attnprep.vllm.top_k import Map

_LATENT, _ROW = 512, 576
_LEAST_HEADS = 64  # Of FlashMLA's kernel for FP8 rows.


def _rotation(layer: Any) -> str:
    return "first_adjacent" if layer._index_rope_interleave else "first_split"


def _indexer_of(layer: Any) -> Any:
    return None if layer.skip_topk else layer.indexer


class Kernels(dense_mla.Kernels):
    SEAMS = seams.DEEPSEEK_V32

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        layers = [module for module in self._modules if hasattr(module, "skip_topk")]
        self._indexed = {a.indexer.k_cache.prefix: a for a in layers if a.indexer is not None}
        self._joined = {a for a in layers if a.get_attn_backend().get_name() == "FLASHMLA_SPARSE"}
        # With few heads vLLM pads each query anew. These have their zeros already.
        tokens = 0
        if any(layer.impl.fp8_use_mixed_batch for layer in self._joined):
            tokens = max(
                self._config.compilation_config.max_cudagraph_capture_size or 0,
                self._config.scheduler_config.max_num_seqs,
            )
        self._padded = torch.zeros(
            tokens, _LEAST_HEADS, _ROW, dtype=torch.bfloat16, device=self._device
        )

    @staticmethod
    def encoding(layer: Any, format: str) -> dict[str, Any]:
        return {"round_once": True}

    def forward(self, stock: Stock, layer: Any, positions: Tensor, hidden_states: Tensor) -> Any:
        """All of it, because the query's product must be told where to write."""
        context = get_forward_context()
        if context.attn_metadata is None:  # A dummy run.
            return stock(layer, positions, hidden_states)
        metadata, indexer = context.attn_metadata[layer.layer_name], _indexer_of(layer)
        # A piecewise graph serves later batches too, which may attend either way.
        either = in_piecewise_cudagraph()
        dense = layer._use_sparse_mha(metadata)

        first = layer.fused_qkv_a_proj(hidden_states)[0]
        index_k = index_weights = index_q = None
        if indexer is not None:
            both = indexer.wk_weights_proj(hidden_states)[0]
            index_k, index_weights = both.split([indexer.head_dim, indexer.n_head], 1)
        q_c, latent, k_rope = self.store(layer, positions, first, index_k, dense or either)

        q = layer.q_b_proj(q_c)[0].unflatten(1, (layer.num_local_heads, -1))
        q_nope, q_rope = q.split([layer.qk_nope_head_dim, _ROW - _LATENT], 2)
        if dense and not either:
            query, rotated = q_nope, q_rope.new_empty(q_rope.shape)
        else:
            query, rotated = self._absorb(layer, q_nope)
        if indexer is not None:
            index_q = indexer.wq_b(q_c)[0].unflatten(1, (indexer.n_head, -1))
        index_q, index_weights = self.rotate(
            layer, positions, q_rope, rotated, index_q, index_weights
        )

        out = q.new_empty(len(q), layer.num_local_heads * layer.v_head_dim)
        layer._sparse_indexer_and_attn(
            *(positions, q_c, q_nope, q_rope, index_q, None, index_weights),
            *(latent, k_rope, query, rotated, out, layer.layer_name),
        )
        return layer.o_proj(out)[0]

    def store(
        self, layer: Any, positions: Tensor, first: Tensor, index_k: Tensor | None, dense: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns the normalized query, and for `dense` attention both parts of the new rows."""
        tokens, slots = len(positions), get_forward_context().slot_mapping
        q_c, latent, k_rope = first.split([layer.q_lora_rank, _LATENT, _ROW - _LATENT], 1)
        q_out = q_c.new_empty(q_c.shape)
        latent_out = latent.new_empty(latent.shape) if dense else None
        k_rope_out = k_rope.new_empty(k_rope.shape) if dense else None
        q_norm, kv_norm = layer.q_a_layernorm, layer.kv_a_layernorm
        stage = [
            ops.rms_norm(x=q_c, weight=q_norm.weight, eps=q_norm.variance_epsilon, out=q_out),
            ops.mla_insert(
                latent=latent,
                k_rope=k_rope,
                norm_weight=kv_norm.weight,
                eps=kv_norm.variance_epsilon,
                rope_table=self._table(layer.rotary_emb.cos_sin_cache),
                positions=positions,
                slots=slots[layer.layer_name][:tokens],
                view=self._views[layer.layer_name],
                latent_out=latent_out,
                k_rope_out=k_rope_out,
            ),
        ]
        if index_k is not None:
            norm, name = layer.indexer.k_norm, layer.indexer.k_cache.prefix
            stage.append(
                ops.index_key_insert(
                    k=index_k,
                    norm_weight=norm.weight,
                    norm_bias=norm.bias,
                    eps=norm.eps,
                    rotation=_rotation(layer),
                    rope_table=self._table(layer.indexer_rope_emb.cos_sin_cache),
                    positions=positions,
                    slots=slots[name][:tokens],
                    view=self._views[name],
                )
            )
        self._launch(*stage)
        return q_out, latent_out, k_rope_out

    def _absorb(self, layer: Any, q_nope: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the query, and the place for its rotary part. FlashMLA takes that within it."""
        (tokens, heads, _), by_head = q_nope.shape, q_nope.transpose(0, 1)
        if layer not in self._joined:
            query = torch.bmm(by_head, layer.W_UK_T).transpose(0, 1)
            return query, q_nope.new_empty(tokens, heads, _ROW - _LATENT)
        fits = tokens <= len(self._padded)
        query = self._padded[:tokens] if fits else q_nope.new_empty(tokens, heads, _ROW)
        torch.bmm(by_head, layer.W_UK_T, out=query[:, :heads, :_LATENT].transpose(0, 1))
        return query, query[:, :heads, _LATENT:]

    def rotate(
        self,
        layer: Any,
        positions: Tensor,
        q_rope: Tensor,
        q_out: Tensor,
        index_q: Tensor | None,
        index_weights: Tensor | None,
    ) -> tuple[Tensor | None, Tensor | None]:
        """Fills `q_out`, and returns the indexer's query and weights."""
        valid = self._valid(len(q_rope))
        rotate = ops.rotate_query(
            q_rope=q_rope,
            rope_table=self._table(layer.rotary_emb.cos_sin_cache),
            positions=positions,
            valid=valid,
            q_out=q_out,
        )
        if index_q is None:
            self._launch(rotate)
            return None, None
        outputs = kernels.index_query_outputs(index_q)
        index = ops.index_query(
            q=index_q,
            weights=index_weights,
            rotation=_rotation(layer),
            rope_table=self._table(layer.indexer_rope_emb.cos_sin_cache),
            positions=positions,
            view=self._views[layer.indexer.k_cache.prefix],
            valid=valid,
            **outputs,
        )
        self._launch(rotate, index)
        return outputs["values_out"], outputs["weights_out"]

    def attend(
        self, stock: Stock, layer: Any, q: tuple[Tensor, Tensor], pages: Tensor, metadata: Any
    ) -> Any:
        if layer not in self._joined:
            return stock(layer, q, pages, metadata)
        heads = layer.num_local_heads
        query = q[0] if metadata.shardq is None else q[0][:, :heads].contiguous()
        return stock(layer, query, pages, metadata)[:, :heads]

    def pack_query(self, stock: Stock, ql_nope: Tensor, q_pe: Tensor, q_out: Tensor) -> None:
        """Only for the decode tokens beside a dense prefill."""
        valid, heads = self._valid(len(q_pe)), q_out[:, : q_pe.shape[1]]
        self._launch(ops.pack_query(q_nope=ql_nope, q_rope=q_pe, valid=valid, q_out=heads))

    def index(self, stock: Stock, q_c: Tensor, name: str, *args: Any, **named: Any) -> Any:
        metadata = get_forward_context().attn_metadata
        if metadata is not None:
            layer = self._indexed[name]
            expected = self._expected(layer, metadata[layer.layer_name])
            named["skip_topk_buffer_clear"] = self.top_k.begin(metadata[name], expected)
        return stock(q_c, name, *args, **named)

    def _expected(self, layer: Any, metadata: Any) -> list[Map]:
        decodes = metadata.num_decode_tokens
        apart = layer._use_sparse_mha(metadata) or metadata.shardq is not None
        if (tokens := decodes if apart else metadata.num_actual_tokens) == 0:
            return []
        pages = layer.kv_cache
        gathered = getattr(getattr(metadata, "fp8_extra_metadata", None), "prefill", None)
        return [
            self._remap(
                layer.topk_indices_buffer[:tokens],
                metadata.req_id_per_token,
                metadata.block_table,
                metadata.block_size,
                None if pages.dtype == torch.uint8 else pages.stride(0) // _ROW,
                (gathered.request_ids, gathered.workspace_starts)
                if gathered is not None and tokens > decodes
                else None,
            )
        ]

    def _remap(
        self,
        indices: Tensor,
        requests: Tensor,
        block_table: Tensor,
        page_rows: int,
        page_stride_rows: int | None,
        prefill: tuple[Any, Any] | None = None,
    ) -> Map:
        gathered = {}
        if prefill is not None:
            gathered = {"prefill_request": prefill[0][: len(indices)], "prefill_starts": prefill[1]}
        return Map(
            ops.remap_indices(
                indices=indices,
                token_to_request=requests[: len(indices)],
                block_table=block_table,
                view=self._by_rows[page_rows],
                page_stride_rows=page_stride_rows,
                compact=True,
                **gathered,
            )
        )

    def remap(
        self,
        stock: Stock,
        req_id: Tensor,
        block_table: Tensor,
        token_indices: Tensor,
        *,
        BLOCK_SIZE: int,
        BLOCK_STRIDE_ROWS: int | None = None,
        HAS_PREFILL_WORKSPACE: bool = False,
        prefill_workspace_request_ids: Tensor | None = None,
        prefill_workspace_starts: Tensor | None = None,
        return_valid_counts: bool = False,
        **_: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        prefill = prefill_workspace_request_ids, prefill_workspace_starts
        both = self.top_k.mapped(
            self._remap(
                *(token_indices, req_id, block_table, BLOCK_SIZE, BLOCK_STRIDE_ROWS),
                prefill if HAS_PREFILL_WORKSPACE else None,
            )
        )
        return both if return_valid_counts else both[0]

    def remap_for_group(
        self,
        stock: Stock,
        impl: Any,
        indices: Tensor,
        metadata: Any,
        *,
        block_stride_rows: int | None,
        return_valid_counts: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """vLLM's would wait for a side stream."""
        batch = metadata.req_id_per_token, metadata.block_table, metadata.block_size
        both = self.top_k.mapped(self._remap(indices, *batch, block_stride_rows))
        return both if return_valid_counts else both[0]

    def gather_packed(
        self,
        stock: Stock,
        src_cache: Tensor,
        dst: Tensor,
        block_table: Tensor,
        workspace_starts: Tensor,
        batch_size: int,
        seq_starts: Tensor | None = None,
    ) -> None:
        starts = workspace_starts[:batch_size]
        lengths = starts.diff(append=starts.new_full((1,), len(dst)))
        self._gather(src_cache, dst, block_table, starts, lengths, seq_starts)
