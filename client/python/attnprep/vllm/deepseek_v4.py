"""The kernels of DeepSeek-V4, behind the signatures of vLLM's."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from attnprep import ops
from attnprep.vllm import kernels, seams
from attnprep.vllm.batch_maps import BatchMaps
from attnprep.vllm.seams import Stock
from attnprep.vllm.top_k import Map, of_this_pass

_UNSELECTED_RATIO = 128  # Its layers see all rows.


def _global_topk(
    indices: Tensor, requests: Tensor, block_table: Tensor, view: Any, valid: Tensor
) -> Map:
    return Map(
        ops.global_topk(
            indices=indices,
            token_to_request=requests[: len(indices)],
            block_table=block_table,
            view=view,
            valid=valid,
        )
    )


class Kernels(kernels.Kernels):
    SEAMS = seams.DEEPSEEK_V4
    BOUNDED = False  # A window may begin where a replay did.

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.maps = BatchMaps(self._config, self._views, self._device, self._bind)
        self._held: list[ops.Op] = []  # A layer's operations, until its projections have joined.
        layers = [module for module in self._modules if hasattr(module, "swa_cache_layer")]
        self._indexed = {a.indexer.indexer_op: a for a in layers if a.indexer is not None}

    @staticmethod
    def encoding(layer: Any, format: str) -> dict[str, Any]:
        ratio_4 = format == "kv584" and getattr(layer, "compress_ratio", 1) == 4
        return {"scale_rule": "pow2_scale"} if ratio_4 else {}  # As vLLM's CuTe compressor.

    def _submit(self, op: ops.Op) -> None:
        self._held.append(op)

    def _norms(self, layer: Any) -> dict[str, Any]:
        return {"kv_norm_weight": layer.kv_norm.weight}

    def _pages_name(self, layer: Any) -> str:
        """Of the compressed rows that a layer reads."""
        return str(layer.prefix)

    def _state_is_stale(self) -> bool:
        """Warm-up has one block for all its state, which would be counted as a fault."""
        return self._pages.warming_up and not torch.cuda.is_current_stream_capturing()

    def norm(self, stock: Stock, layer: Any, first: Tensor) -> tuple[Tensor, None, Tensor]:
        """The KV's norm is left to its insert."""
        q_c, kv = first.split([layer.q_lora_rank, layer.head_dim], 1)
        out = q_c.new_empty(q_c.shape)
        self._launch(ops.rms_norm(x=q_c, weight=layer.q_norm.weight, eps=layer.eps, out=out))
        return out, None, kv

    def insert(
        self, stock: Stock, layer: Any, q: Tensor, kv: Tensor, positions: Tensor, metadata: Any
    ) -> Any:
        if not isinstance(metadata, dict):  # A dummy run.
            return stock(layer, q, kv, positions, metadata)
        name, heads = layer.swa_cache_layer.prefix, layer.padded_heads
        q_out = q if q.shape[1] == heads else q.new_empty(len(q), heads, q.shape[2])
        self._submit(
            ops.qnorm_rope_kv_insert(
                q=q,
                kv=kv,
                positions=positions,
                slots=metadata[name].slot_mapping[: len(q)],
                rope_table=self._table(layer.rotary_emb.cos_sin_cache),
                eps=layer.eps,
                view=self._views[name],
                padded_heads=heads,
                q_out=q_out,
                **self._norms(layer),
            )
        )
        return q_out

    def insert_context(
        self, stock: Stock, layer: Any, kv: Tensor, positions: Tensor, slots: Tensor
    ) -> None:
        """Stores the target's tokens in the window of one of DSpark's layers."""
        self._launch(
            ops.qnorm_rope_kv_insert(
                kv=kv,
                positions=positions,
                slots=slots,
                rope_table=self._table(layer.rotary_emb.cos_sin_cache),
                view=self._views[layer.swa_cache_layer.prefix],
            )
        )

    def attend(self, stock: Stock, *args: Any) -> None:
        """By now vLLM's side streams have joined, so all that was held can share a launch."""
        if self._held:
            self._launch(*self._held)
            self._held.clear()
        stock(*args)

    def unrotate(
        self,
        stock: Stock,
        attention: Tensor,
        positions: Tensor,
        table: Tensor,
        *,
        n_groups: int,
        heads_per_group: int,
        quant_group_size: int,
        tma_aligned_scales: bool,
        quantize: bool,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None]:
        tokens, width = len(attention), heads_per_group * attention.shape[2]
        dtype = torch.float8_e4m3fn if quantize else attention.dtype
        values, scales = attention.new_empty(n_groups, tokens, width, dtype=dtype), None
        if quantize:
            each, dtype = (4, torch.int32) if tma_aligned_scales else (1, torch.float32)
            words = width // quant_group_size // each
            scales = attention.new_empty(n_groups, words, tokens + -tokens % 4, dtype=dtype)
        self._launch(
            ops.unrotate_output(
                attention=attention,
                positions=positions,
                rope_table=self._table(table),
                group_heads=heads_per_group,
                scale_group=quant_group_size if quantize else None,
                packed_scales=quantize and tma_aligned_scales,
                bf16=not quantize,
                valid=self._valid(tokens),
                values_out=values,
                scales_out=scales,
            )
        )
        return values.transpose(0, 1), None if scales is None else scales.permute(2, 0, 1)[:tokens]

    def index_query(
        self, stock: Stock, indexer: Any, positions: Tensor, q: Tensor, rotary: Any, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        outputs = kernels.index_query_outputs(q)
        self._submit(
            ops.index_query(
                q=q,
                weights=weights,
                positions=positions,
                rope_table=self._table(rotary.cos_sin_cache),
                rotation="last_adjacent",
                view=self._views[indexer.k_cache.prefix],
                valid=self._valid(len(q)),
                **outputs,
            )
        )
        return outputs["values_out"], outputs["weights_out"]

    def compress(
        self, stock: Stock, compressor: Any, kv_score: Tensor, positions: Tensor, rotary: Any
    ) -> None:
        metadata = get_forward_context().attn_metadata
        if self._state_is_stale() or not isinstance(metadata, dict):
            return
        state = metadata[compressor.state_cache.prefix]
        tokens = len(state.token_to_req_indices)
        self._submit(
            ops.compress(
                kv_score=kv_score[:tokens],
                ape=compressor.ape,
                norm_weight=compressor.norm.weight,
                eps=compressor.rms_norm_eps,
                ratio=compressor.compress_ratio,
                positions=positions[:tokens],
                token_to_request=state.token_to_req_indices,
                rope_table=self._table(rotary.cos_sin_cache),
                view=self._views[compressor.k_cache_prefix],
                slots=metadata[compressor.k_cache_prefix].slot_mapping[:tokens],
                state={
                    "view": self._views[compressor.state_cache.prefix],
                    "slots": state.slot_mapping[:tokens],
                    "block_table": state.block_table,
                    "rollback_tokens": self._config.num_speculative_tokens,
                    # vLLM saves every token's state. We save that where a prefix hit can end.
                    "prefix_block": self._config.cache_config.cache_hit_alignment_tokens,
                },
            )
        )

    def index(self, stock: Stock, indexer: Any, *args: Any) -> Any:
        metadata = get_forward_context().attn_metadata
        if isinstance(metadata, dict):
            layer, known = self._indexed[indexer], of_this_pass("expected")
            window = metadata[layer.swa_cache_layer.prefix]
            pages = metadata[self._pages_name(layer)]
            if (key := (id(window), id(pages))) not in known:
                known[key] = list(self._expected(layer, window, pages))
            own = metadata[indexer.k_cache.prefix]
            indexer.skip_topk_buffer_clear = self.top_k.begin(own, known[key])
        return stock(indexer, *args)

    def _expected(self, layer: Any, window: Any, pages: Any) -> Iterator[Map]:
        """What the layer will pass to `global_topk` and `combine`."""
        top_k, ratio, first = layer.topk_indices_buffer, layer.compress_ratio, window.num_decodes
        if decodes := window.num_decode_tokens:
            yield _global_topk(
                top_k[:decodes],
                window.token_to_req_indices,
                pages.block_table[:first],
                self._by_rows[pages.block_size // ratio],
                window.is_valid_token[:decodes],
            )
        for a, b, offset, rows in window.get_prefill_chunk_plan(
            ratio, layer.PREFILL_CHUNK_SIZE, has_compressed=True
        ):
            starts = slice(first + a, first + b + 1)
            tokens = window.query_start_loc_cpu[starts].tolist()
            fields = self._combined(
                window.query_start_loc[starts],
                window.prefill_seq_lens[a:b],
                window.prefill_gather_lens[a:b],
                *(layer.window_size, ratio, rows, offset),
            )
            yield Map(ops.combine_topk_window(indices=top_k[tokens[0] : tokens[-1]], **fields))

    def chunk_plan(
        self,
        stock: Stock,
        window: Any,
        compress_ratio: int,
        prefill_chunk_size: int,
        has_compressed: bool | None = None,
    ) -> Any:
        """It takes a loop over the prompts, so `_expected` and the layers of a pass share one."""
        compressed = compress_ratio > 1 if has_compressed is None else has_compressed
        plans, args = of_this_pass("chunks"), (compress_ratio, prefill_chunk_size, compressed)
        if (key := (id(window), *args)) not in plans:
            plans[key] = stock(window, *args), window  # Kept, so that no other gets its id.
        return plans[key][0]

    def global_topk(
        self,
        stock: Stock,
        indices: Tensor,
        requests: Tensor,
        block_table: Tensor,
        block_size: int,
        valid: Tensor,
    ) -> tuple[Tensor, Tensor]:
        view = self._by_rows[block_size]
        return self.top_k.mapped(_global_topk(indices, requests, block_table, view, valid))

    def gather(
        self,
        stock: Stock,
        out: Tensor,
        k_cache: Tensor,
        *,
        seq_lens: Tensor,
        gather_lens: Tensor | None,
        block_table: Tensor,
        block_size: int,
        offset: int,
    ) -> None:
        self._launch(
            ops.gather_padded(
                view=self._view(k_cache),
                block_table=block_table,
                seq_lens=seq_lens,
                gather_lens=gather_lens,
                offset=offset,
                out=out,
            )
        )

    def combine(
        self,
        stock: Stock,
        indices: Tensor,
        query_starts: Tensor,
        seq_lens: Tensor,
        gather_lens: Tensor,
        window: int,
        ratio: int,
        top_k: int,
        request_rows: int,
        window_offset: int,
        *,
        out: tuple[Tensor, Tensor],
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        fields = self._combined(
            query_starts, seq_lens, gather_lens, window, ratio, request_rows, window_offset
        )
        if top_k and ratio != _UNSELECTED_RATIO:
            return self.top_k.mapped(Map(ops.combine_topk_window(indices=indices, **fields)))
        fields |= {"indices": indices} if top_k else {"tokens": len(indices)}
        self._launch(ops.combine_topk_window(**fields, indices_out=out[0], lengths_out=out[1]))
        return out

    def _combined(
        self,
        query_starts: Tensor,
        seq_lens: Tensor,
        gather_lens: Tensor,
        window: int,
        ratio: int,
        request_rows: int,
        window_offset: int,
    ) -> dict[str, Any]:
        return {
            "query_starts": query_starts,
            "seq_lens": seq_lens,
            "gather_lens": gather_lens,
            "window": window,
            "ratio": ratio,
            "request_rows": request_rows,
            "window_offset": window_offset,
            "bounded": self.BOUNDED,
        }
