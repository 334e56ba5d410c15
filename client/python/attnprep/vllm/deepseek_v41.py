"""The kernels of DeepSeek-V4.1, where they differ from V4's.

No kernel of ours fuses two of a layer's steps here, so each is launched on vLLM's stream for it.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, in_piecewise_cudagraph

import attnprep
from attnprep import ops
from attnprep.vllm import deepseek_v4, seams
from attnprep.vllm.seams import Stock

_LATENT = 512


class Kernels(deepseek_v4.Kernels):
    SEAMS = seams.DEEPSEEK_V41
    BOUNDED = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        tokens = self._config.scheduler_config.max_num_batched_tokens
        self._places = torch.arange(tokens, dtype=torch.int32, device=self._device)

    def _submit(self, op: ops.Op) -> None:
        self._launch(op)

    def _norms(self, layer: Any) -> dict[str, Any]:
        return {"skip_q_norm": True}

    def _pages_name(self, layer: Any) -> str:
        return str(layer.compressed_cache_prefix)

    def build_ring(
        self,
        stock: Stock,
        builder: Any,
        common_prefix_len: int,
        common_attn_metadata: Any,
        **named: Any,
    ) -> Any:
        metadata = stock(builder, common_prefix_len, common_attn_metadata, **named)
        # vLLM gives a graph's padding real slots, which would overwrite a request's open group.
        builder.slot_mapping_buffer.masked_fill_(self._places >= metadata.query_start_loc[-1], -1)
        table = common_attn_metadata.block_table_tensor[:, :1]
        metadata.attnprep_table = attnprep.BlockTable(table, wraps=True)
        metadata.attnprep_longest = common_attn_metadata.max_query_len
        return metadata

    def compress_latent(
        self, stock: Stock, compressor: Any, kv_score: Tensor, positions: Tensor
    ) -> Tensor | None:
        """Stores the compressed rows too, and returns the latent for the index keys."""
        metadata = get_forward_context().attn_metadata
        if not isinstance(metadata, dict):  # A dummy run.
            return None
        latent = kv_score.new_empty(len(kv_score), _LATENT, dtype=torch.bfloat16)
        if self._state_is_stale():
            return latent.zero_()
        name, ring = compressor.k_cache_prefix, compressor.state_cache
        source = self._config.compilation_config.static_forward_context[name]
        requests = metadata[source.swa_cache_layer.prefix].token_to_req_indices
        tokens = len(requests)
        slots = metadata[name].slot_mapping[:tokens]

        def compress(slots: Tensor, out: Tensor, state: Any = None) -> ops.Op:
            return ops.compress_latent(
                kv_score=kv_score[:tokens],
                norm_weight=compressor.norm.weight,
                eps=compressor.rms_norm_eps,
                ratio=compressor.compress_ratio,
                positions=positions[:tokens],
                token_to_request=requests,
                rope_table=self._table(source.rotary_emb.cos_sin_cache),
                state=state,
                view=self._views[name],
                slots=slots,
                latent_out=out[:tokens],
            )

        if ring is None:
            self._launch(compress(slots, latent))
            return latent
        batch = metadata[ring.prefix]
        state = {
            "view": self._views[ring.prefix],
            "slots": batch.slot_mapping[:tokens],
            "block_table": batch.attnprep_table,
            "rollback_tokens": self._config.num_speculative_tokens,
        }
        # A chunk that goes round the ring saves to the row that its first token reads. A piecewise
        # graph serves later batches too.
        if (tokens if in_piecewise_cudagraph() else batch.attnprep_longest) < ring.block_size:
            self._launch(compress(slots, latent, state))
        else:
            emit = compress(slots, latent, state | {"slots": slots[:0]})
            self._launch(emit, compress(slots[:0], torch.empty_like(latent), state))
        return latent

    def insert_latent(self, stock: Stock, *_: Any) -> None:
        """`compress_latent` has stored it."""

    def insert_index_keys(
        self,
        stock: Stock,
        keys: Tensor,
        positions: Tensor,
        table: Tensor,
        norm_weight: Tensor,
        eps: float,
        pages: Tensor,
        slots: Tensor,
        ratio: int,
        mxfp4: bool,
    ) -> None:
        self._launch(
            ops.index_key_insert(
                k=keys,
                rms_norm=True,
                norm_weight=norm_weight,
                eps=eps,
                ratio=ratio,
                rotation="last_adjacent",
                rope_table=self._table(table),
                positions=positions,
                slots=slots[: len(keys)],
                view=self._view(pages),
            )
        )

    def project_index_query(
        self,
        stock: Stock,
        indexer: Any,
        q_c: Any,
        q_scale: None,
        weights: Tensor,
        positions: Tensor,
        rotary: Any,
    ) -> tuple[Tensor, None, Tensor]:
        q = indexer.wq_b(q_c)[0].unflatten(1, (indexer.n_head, -1))
        values, weights = self.index_query(stock, indexer, positions, q, rotary, weights)
        return values, None, weights
