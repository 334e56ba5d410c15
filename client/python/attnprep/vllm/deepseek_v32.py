"""The kernels of DeepSeek-V3.2 and GLM-5, behind the signatures of vLLM's."""

from typing import Any

import torch
from torch import Tensor

from attnprep import ops
from attnprep.vllm import kernels, seams
from attnprep.vllm.kernels import Stock


def _rotation(interleave: bool) -> str:
    return "first_adjacent" if interleave else "first_split"


class Kernels(kernels.Kernels):
    SEAMS = seams.DEEPSEEK_V32

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # A query needs only its keys' encoding, which all layers share.
        self._index_view = next(v for name, v in self._views.items() if ".indexer." in name)

    @staticmethod
    def encoding(layer: Any, format: str) -> dict[str, Any]:
        return {"round_once": True}

    def norm_rope(self, stock: Stock, *args: Any, **named: Any) -> Any:
        # A dummy run has no pages.
        return (stock if named["mla_kv_cache"] is None else self._norm_rope)(*args, **named)

    def _norm_rope(
        self,
        positions: Tensor,
        q_c: Tensor,
        q_weight: Tensor,
        q_eps: float,
        latent: Tensor,
        latent_weight: Tensor,
        latent_eps: float,
        k_rope: Tensor,
        table: Tensor,
        index_k: Tensor,
        index_weight: Tensor,
        index_bias: Tensor,
        index_eps: float,
        index_table: Tensor,
        top_k: Tensor,
        *,
        slot_mapping: Tensor,
        indexer_slot_mapping: Tensor,
        mla_kv_cache: Tensor,
        indexer_k_cache: Tensor,
        has_indexer: bool,
        index_rope_interleave: bool,
        kv_c_out: Tensor,
        k_pe_out: Tensor,
        **_: Any,
    ) -> Tensor:
        tokens, q_out = len(positions), q_c.new_empty(q_c.shape)
        stage = [
            ops.rms_norm(x=q_c, weight=q_weight, eps=q_eps, out=q_out),
            ops.mla_insert(
                latent=latent,
                k_rope=k_rope,
                norm_weight=latent_weight,
                eps=latent_eps,
                rope_table=self._table(table),
                positions=positions,
                slots=slot_mapping[:tokens],
                view=self._view(mla_kv_cache),
                latent_out=kv_c_out,
                k_rope_out=k_pe_out,
            ),
        ]
        if has_indexer:
            stage += [
                ops.index_key_insert(
                    k=index_k,
                    norm_weight=index_weight,
                    norm_bias=index_bias,
                    eps=index_eps,
                    rotation=_rotation(index_rope_interleave),
                    rope_table=self._table(index_table),
                    positions=positions,
                    slots=indexer_slot_mapping[:tokens],
                    view=self._view(indexer_k_cache),
                ),
                ops.clear_indices(indices_out=top_k[:tokens]),
            ]
        self._launch(*stage)
        return q_out

    def queries(
        self,
        stock: Stock,
        positions: Tensor,
        q_rope: Tensor,
        table: Tensor,
        index_q: Tensor,
        index_table: Tensor,
        q_nope: Tensor,
        q_scale: Tensor,
        index_weights: Tensor,
        softmax_scale: float,
        head_scale: float,
        *,
        has_indexer: bool,
        index_rope_interleave: bool,
        quantize_mqa: bool,
    ) -> tuple[Tensor | None, Tensor | None, Tensor]:
        assert not quantize_mqa, "only backends that config.check_layers refuses take FP8 queries"
        q_out, valid = q_rope.new_empty(q_rope.shape), self._valid(len(q_rope))
        rotate = ops.rotate_query(
            q_rope=q_rope,
            rope_table=self._table(table),
            positions=positions,
            valid=valid,
            q_out=q_out,
        )
        if not has_indexer:
            self._launch(rotate)
            return None, None, q_out
        outputs = kernels.index_query_outputs(index_q)
        index = ops.index_query(
            q=index_q,
            weights=index_weights,
            rotation=_rotation(index_rope_interleave),
            rope_table=self._table(index_table),
            positions=positions,
            view=self._index_view,
            softmax_scale=softmax_scale,
            head_scale=head_scale,
            valid=valid,
            **outputs,
        )
        self._launch(rotate, index)
        return outputs["values_out"], outputs["weights_out"], q_out

    def pack_query(self, stock: Stock, ql_nope: Tensor, q_pe: Tensor, q_out: Tensor) -> None:
        valid, heads = self._valid(len(q_pe)), q_out[:, : q_pe.shape[1]]
        self._launch(ops.pack_query(q_nope=ql_nope, q_rope=q_pe, valid=valid, q_out=heads))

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
        out: Tensor | None = None,
        valid_counts_out: Tensor | None = None,
        **_: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if out is None:
            out = token_indices.new_empty(token_indices.shape)
        lengths = kernels.lengths_for(out) if valid_counts_out is None else valid_counts_out
        prefill = {}
        if HAS_PREFILL_WORKSPACE:
            assert prefill_workspace_request_ids is not None
            prefill = {
                "prefill_request": prefill_workspace_request_ids[: len(out)],
                "prefill_starts": prefill_workspace_starts,
            }
        self._launch(
            ops.remap_indices(
                indices=token_indices,
                token_to_request=req_id,
                block_table=block_table,
                view=self._by_rows[BLOCK_SIZE],
                page_stride_rows=BLOCK_STRIDE_ROWS,
                compact=return_valid_counts,
                slots_out=out,
                lengths_out=lengths,
                **prefill,
            )
        )
        return (out, lengths) if return_valid_counts else out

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
        self._launch(
            ops.gather_packed(
                view=self._view(src_cache),
                block_table=block_table,
                seq_lens=torch.diff(starts, append=starts.new_full((1,), len(dst))),
                row_starts=starts,
                first_rows=None if seq_starts is None else seq_starts[:batch_size],
                out=dst,
            )
        )

    def gather_context(
        self,
        stock: Stock,
        *,
        src_cache: Tensor,
        dst: Tensor,
        block_table: Tensor,
        cu_seq_lens: Tensor,
        num_tokens: int,
        seq_starts: Tensor | None = None,
        **_: Any,
    ) -> None:
        self.gather_packed(
            stock,
            src_cache,
            dst[:num_tokens],
            block_table,
            cu_seq_lens,
            len(block_table),
            seq_starts,
        )
