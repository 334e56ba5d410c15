"""attnprep's operations for each case."""

from typing import Any

import torch
from torch import Tensor

from bench.peers import inputs, latent_inputs, selection_inputs, side, v4_inputs
from bench.peers.inputs import EPS, POOL, WINDOW
from bench.peers.library import Library, Pending, geometry, view_of
from bench.peers.side import Work


def _index_rotation(model: latent_inputs.Model) -> str:
    return "ROTATION_FIRST_ADJACENT" if model.interleaved else "ROTATION_FIRST_SPLIT"


def _ring_state(rows: Tensor, page_rows: int, slots: Tensor, table: Tensor) -> dict[str, Any]:
    """Returns a CompressorState over all of `rows`."""
    width = rows.shape[-1]
    view = geometry("STATE", rows.numel() // width // page_rows, page_rows, rows, width=width)
    return {"view": view, "slots": slots, "block_table": {"table": table, "wraps": True}}


class Attnprep(Library):
    def qnorm_rope_kv_insert(self, given: inputs.QueryAndWindow) -> Work:
        op = Pending(
            "qnorm_rope_kv_insert",
            q=given.q,
            kv=given.kv,
            positions=given.batch.positions,
            slots=given.out.slots,
            rope_table=given.batch.rope,
            eps=EPS,
            view=view_of(given.out),
            kv_norm_weight=given.kv.new_ones(512) if given.norm_kv else None,
            skip_q_norm=not given.norm_q,
            q_out=torch.empty_like(given.q) if given.norm_q else given.q,
        )
        return Work([op], lambda q: {"q": q, "pages": given.out.decoded()})

    def compress(self, given: inputs.Compressor) -> Work:
        batch, ring, pages_each = given.batch, given.ring(), given.ring_rows // 4
        table = inputs.ring_table(batch.sequences, pages_each, pages_each, batch.device)
        op = Pending(
            "compress",
            kv_score=given.kv_score,
            ape=given.ape,
            norm_weight=given.weight,
            eps=EPS,
            ratio=given.ratio,
            positions=batch.positions,
            token_to_request=batch.requests,
            rope_table=batch.rope,
            state=_ring_state(ring, 4, batch.ring_slots(given.ring_rows), table),
            view=view_of(given.out, hadamard=self.hadamard and given.width == 128),
            slots=given.out.slots,
        )
        return side.writes(given.out, op)

    def pool_index_keys(self, given: inputs.PooledKeys) -> Work:
        state = torch.cat(given.history.unbind(), dim=-1).float()
        op = Pending(
            "pool_index_keys",
            k=given.k,
            gate=given.gate,
            ape=given.ape,
            positions=given.batch.positions,
            token_to_request=given.batch.requests,
            state=_ring_state(state, POOL, given.history_slots, given.table(1, 1)),
            view=view_of(given.out, hadamard=True),
            slots=given.out.slots,
        )
        return side.writes(given.out, op)

    def _index_query(self, given: inputs.IndexQuery, layout: str, **outputs: Tensor) -> Pending:
        return Pending(
            "index_query",
            q=given.q,
            weights=given.weights,
            positions=given.batch.positions,
            rope_table=given.batch.rope,
            rotation="ROTATION_LAST_ADJACENT",
            view=geometry(layout, 1, hadamard=self.hadamard),
            **outputs,
            weights_out=torch.empty_like(given.weights, dtype=torch.float32),
        )

    def index_query(self, given: inputs.IndexQuery) -> Work:
        values = torch.empty_like(given.q, dtype=torch.float8_e4m3fn)
        return Work([self._index_query(given, "INDEX_FP8", values_out=values)], side.weighted_query)

    def index_query_mxfp4(self, given: inputs.IndexQuery) -> Work:
        values, scales = (
            given.q.new_empty(*given.weights.shape, width, dtype=torch.uint8) for width in (64, 4)
        )
        op = self._index_query(given, "INDEX_MXFP4", values_out=values, scales_out=scales)
        return Work([op], lambda made: side.mxfp4_query(((values, scales), made[-1])))

    def pack_query(self, given: inputs.QueryParts) -> Work:
        out, scale = given.empty(), 1.0 if given.is_fp8 else None
        op = Pending("pack_query", q_nope=given.nope, q_rope=given.rope, q_scale=scale, q_out=out)
        return side.packs(op, out)

    def index_key_insert(self, given: inputs.IndexKeys) -> Work:
        op = Pending(
            "index_key_insert",
            k=given.k,
            slots=given.out.slots,
            view=view_of(given.out),
            norm_weight=given.weight,
            norm_bias=given.bias,
            eps=EPS,
            rotation="ROTATION_FIRST_ADJACENT",
            rope_table=given.batch.rope,
            positions=given.batch.positions,
        )
        return side.writes(given.out, op)

    def mla_insert(self, given: inputs.Latents) -> Work:
        out = given.out
        op = Pending(
            "mla_insert",
            latent=given.latent,
            k_rope=given.k_rope,
            slots=out.slots,
            view=view_of(out),
        )
        return side.writes(out, op)

    def norm_and_insert(self, given: latent_inputs.Projected) -> Work:
        keys, q = given.keys, given.q.new_empty(given.q.shape)
        turned = {"eps": EPS, "rope_table": given.batch.rope, "positions": given.batch.positions}
        stage = [
            Pending("rms_norm", x=given.q, weight=given.q_weight, eps=EPS, out=q),
            Pending(
                "mla_insert",
                latent=given.latent,
                k_rope=given.k_rope,
                norm_weight=given.latent_weight,
                slots=given.kv.slots,
                view=view_of(given.kv, round_once=True),
                **turned,
            ),
            Pending(
                "index_key_insert",
                k=keys.k,
                norm_weight=keys.weight,
                norm_bias=keys.bias,
                rotation=_index_rotation(given.model),
                slots=keys.out.slots,
                view=view_of(keys.out, round_once=True),
                **turned,
            ),
        ]
        if given.clears:
            stage.append(Pending("clear_indices", indices_out=given.top_k))
        return Work(stage, lambda *_: given.results(q))

    def rotate_queries(self, given: latent_inputs.Queries) -> Work:
        rotated = torch.empty_like(given.rope)
        values = torch.empty_like(given.index, dtype=torch.float8_e4m3fn)
        weights = torch.empty_like(given.weights, dtype=torch.float32)
        turned = {"rope_table": given.batch.rope, "positions": given.batch.positions}
        stage = [
            Pending("rotate_query", q_rope=given.rope, q_out=rotated, **turned),
            Pending(
                "index_query",
                q=given.index,
                weights=given.weights,
                rotation=_index_rotation(given.model),
                view=geometry("INDEX_FP8", 1, round_once=True),
                values_out=values,
                weights_out=weights,
                **turned,
            ),
        ]
        return Work(stage, lambda *_: side.both_queries(values, weights, rotated))

    def _lookup(
        self, kind: str, batch: inputs.Batch, table: Tensor, pages: int = 1 << 16, **fields: Any
    ) -> Pending:
        return Pending(
            kind,
            token_to_request=batch.requests,
            block_table={"table": table},
            view=geometry("KV584", pages),
            **fields,
            lengths_out=torch.empty_like(batch.requests),
        )

    def global_topk(self, given: inputs.TopK) -> Work:
        batch, out = given.batch, torch.empty_like(given.indices)
        fields: dict[str, Any] = {"indices": given.indices, "valid": batch.valid, "slots_out": out}
        return side.maps(self._lookup("global_topk", batch, given.table, given.pages, **fields))

    def remap_indices(self, given: inputs.TopK) -> Work:
        out = torch.empty_like(given.indices)
        fields = {"indices": given.indices, "compact": given.counted, "slots_out": out}
        op = self._lookup("remap_indices", given.batch, given.table, given.pages, **fields)
        return side.maps(op) if given.counted else Work([op], lambda _: {"indices": out})

    def window_indices(self, batch: inputs.Batch) -> Work:
        op = self._lookup(
            "window_indices",
            batch,
            batch.table(1),
            positions=batch.positions,
            valid=batch.valid,
            window=WINDOW,
            slots_out=batch.requests.new_empty(batch.tokens, 1, WINDOW),
        )
        return side.maps(op)

    def combine_topk_window(self, given: inputs.PrefillIndices) -> Work:
        batch = given.batch
        op = Pending(
            "combine_topk_window",
            indices=given.indices,
            query_starts=batch.query_starts,
            seq_lens=batch.seq_lens,
            gather_lens=given.gather_lens,
            ratio=4,
            window=WINDOW,
            request_rows=given.request_rows,
            window_offset=given.window_offset,
            indices_out=given.indices.new_empty(batch.tokens, 512 + WINDOW),
            lengths_out=torch.empty_like(batch.requests),
        )
        return side.maps(op)

    def _compressed(self, kind: str, given: inputs.CompressedRows, **fields: Any) -> Pending:
        return Pending(
            kind,
            positions=given.batch.positions,
            token_to_request=given.batch.requests,
            block_table={"table": given.table},
            view=geometry("KV584", 1 << 16, given.page_rows),
            valid=given.batch.valid,
            ratio=given.ratio,
            **fields,
        )

    def compressed_indices(self, given: inputs.CompressedRows) -> Work:
        slots, lengths = given.empty()
        fields = {"width": given.width, "slots_out": slots, "lengths_out": lengths}
        return side.maps(self._compressed("compressed_indices", given, **fields))

    def compressed_slots(self, given: inputs.CompressedRows) -> Work:
        out = torch.empty_like(given.batch.positions)
        return side.maps(self._compressed("compressed_slots", given, slots_out=out))

    def expand_pools(self, given: inputs.SelectedPools) -> Work:
        """Its rows are padded to a multiple of 128, and peers' are not."""
        batch, used = given.batch, POOL * given.pools.shape[1] + POOL - 1
        out = given.pools.new_empty(batch.tokens, -(-used // 128) * 128)
        op = Pending("expand_pools", pools=given.pools, positions=batch.positions, indices_out=out)
        return Work([op], lambda _: {"indices": out[:, :used]})

    def mask_empty_rows(self, given: inputs.Attended) -> Work:
        op = Pending(
            "mask_empty_rows", lengths=given.lengths, lse_out=given.lse, attention_out=given.out
        )
        return side.changes(op, given.lse, given.out)

    def move_rows(self, given: inputs.Moves) -> Work:
        row_bytes = sum(-(-inputs.ROW_BYTES[view.layout] // 16) * 16 for view in given.views)
        op = Pending(
            "move_rows",
            views=[view_of(view) for view in given.views],
            sources=given.sources,
            destinations=given.destinations,
            scratch=given.sources.new_empty(len(given.sources) * row_bytes, dtype=torch.uint8),
        )
        return side.changes(op, *(view.data for view in given.views))

    def _gather(self, kind: str, given: inputs.Gather, **fields: Any) -> Pending:
        return Pending(
            kind, view=view_of(given.pages), block_table={"table": given.table}, **fields
        )

    def gather_padded(self, given: inputs.Gather) -> Work:
        out = given.empty(512).view(given.REQUESTS, -1, 512)
        return side.gathers(self._gather("gather_padded", given, seq_lens=given.seq_lens, out=out))

    def gather_packed(self, given: inputs.Gather) -> Work:
        fields = {"seq_lens": given.seq_lens, "row_starts": given.starts[:-1]}
        return side.gathers(self._gather("gather_packed", given, **fields, out=given.empty(576)))

    def gather_index_keys(self, given: inputs.Gather) -> Work:
        values, scales = given.empty(128, torch.float8_e4m3fn), given.empty(4, torch.uint8)
        fields = {"row_starts": given.starts, "values_out": values, "scales_out": scales}
        return side.gathers(self._gather("gather_index_keys", given, **fields), values, scales)

    def _select(
        self, given: selection_inputs.DecodeScores | selection_inputs.PrefillScores
    ) -> Pending:
        fields = {"scores": given.scores, "lengths": given.lengths, "top_k": given.top_k}
        return Pending("select_top_k", **fields, indices_out=given.indices)

    def select_top_k(self, given: selection_inputs.DecodeScores) -> Work:
        remap = self.global_topk(given) if given.is_v4 else self.remap_indices(given)
        return Work(
            [self._select(given), *remap.branches],
            lambda _, made: given.results(remap.results(made)["indices"]),
        )

    def select_prefill(self, given: selection_inputs.PrefillScores) -> Work:
        return Work([self._select(given)], given.results)

    def norm_low_rank(self, given: v4_inputs.LowRank) -> Work:
        norms = [Pending("rms_norm", x=x, weight=w, eps=EPS, out=y) for x, w, y in given.norms()]
        return Work(norms, lambda *_: given.results(given.q_out, given.kv_out))

    def unrotate_output(self, given: v4_inputs.Output) -> Work:
        batch, width = given.batch, 512 * v4_inputs.GROUP_HEADS
        values = batch.rope.new_empty(given.GROUPS, batch.tokens, width, dtype=torch.float8_e4m3fn)
        scales = batch.rope.new_empty(given.GROUPS, width // 128, -(-batch.tokens // 4) * 4)
        op = Pending(
            "unrotate_output",
            attention=given.attention,
            positions=batch.positions,
            rope_table=batch.rope,
            group_heads=v4_inputs.GROUP_HEADS,
            values_out=values,
            scales_out=scales,
        )
        by_token = values.transpose(0, 1), scales.permute(2, 0, 1)[: batch.tokens]
        return Work([op], lambda _: given.results(by_token))

    def compress_latent(self, given: v4_inputs.LatentCompressor) -> Work:
        batch, ring = given.batch, given.ring
        table = inputs.ring_table(len(ring), 1, 1, batch.device)
        state = _ring_state(ring, given.RING_ROWS, given.ring_slots, table)
        op = Pending(
            "compress_latent",
            kv_score=given.kv_score,
            norm_weight=given.weight,
            eps=EPS,
            ratio=given.ratio,
            positions=batch.positions,
            token_to_request=batch.requests,
            rope_table=batch.rope,
            state=state if given.ratio == 2 else None,
            view=view_of(given.out),
            slots=given.out.slots,
            latent_out=given.latent,
        )
        return Work([op], given.results)

    def block_window_indices(self, given: v4_inputs.DraftBlocks) -> Work:
        op = Pending(
            "block_window_indices",
            positions=given.positions,
            token_to_request=given.requests,
            block_table={"table": given.table},
            view=geometry("KV584", 1 << 16),
            valid=given.valid,
            window=WINDOW,
            max_block=given.BLOCK,
            slots_out=given.slots,
            lengths_out=given.lengths,
        )
        return Work([op], given.results)

    def rotate_query(self, given: latent_inputs.RotaryQuery) -> Work:
        turned = {"rope_table": given.batch.rope, "positions": given.batch.positions}
        op = Pending("rotate_query", q_rope=given.rope, q_out=given.rope, **turned)
        return Work([op], lambda q: {"q": q})

    def concat_keys(self, given: latent_inputs.KeyParts) -> Work:
        op = Pending("concat_keys", k_nope=given.nope, k_rope=given.rope, k_out=given.out)
        return side.gathers(op, given.out)
