"""TokenSpeed's CUDA and Triton kernels. The latter run on stock Triton, not on its fork."""

import functools
import importlib.util
import types
from collections.abc import Callable
from typing import Any

import torch

from bench.peers import inputs, selection_inputs, side, stand_ins, v4_inputs
from bench.peers.inputs import EPS, HEADS, PAGE_ROWS, POOL, WINDOW
from bench.peers.side import Work

_CUDA = "tokenspeed_kernel.thirdparty.cuda.dsv4_attention"
_DSA = "tokenspeed_kernel.ops.attention.dsa"


class TokenSpeed(side.Side):
    hadamard = True
    alternatives = types.MappingProxyType(
        {("select_top_k", "select_prefill"): {"deep_select": True}}
    )

    def __init__(self, deep_select: bool = False) -> None:
        if deep_select and not importlib.util.find_spec("cutlass"):
            raise NotImplementedError
        self._deep_select = deep_select
        triton = importlib.import_module("triton")
        self._engine = stand_ins.Engine(
            ["tokenspeed", "tokenspeed_kernel"],
            real=["tokenspeed_kernel.platform", "tokenspeed_kernel.signature"],
            given={
                "tokenspeed_kernel._triton": {"triton": triton, "tl": triton.language},
                "tokenspeed_kernel.registry": {"register_kernel": lambda *_, **__: lambda f: f},
                "tokenspeed_kernel.ops.transform": {"hadamard_transform": self._hadamard},
            },
        )
        self._triton = self._engine.load("tokenspeed_kernel.ops.attention.dsv4.triton")

    def _hadamard(self, values: Any, scale: float) -> Any:
        ops = self._engine.load("tokenspeed_kernel.ops.transform.triton")
        return ops.triton_hadamard_transform_128(values, scale=scale)

    def qnorm_rope_kv_insert(self, given: inputs.QueryAndWindow) -> Work:
        """The query is rewritten in place. The engine does not turn on this kernel's PDL."""
        if not given.norm_q:
            raise NotImplementedError
        ops = self._engine.load(_CUDA)
        out, batch = given.out, given.batch
        arguments = (given.q, given.kv, out.data, out.slots, batch.positions, batch.rope)
        return Work(
            [lambda: ops.fused_qnorm_rope_kv_insert(*arguments, EPS, PAGE_ROWS)],
            lambda _: {"q": given.q, "pages": out.decoded()},
        )

    def compress(self, given: inputs.Compressor) -> Work:
        batch, ops = given.batch, self._triton
        state, table, slots = given.paged_state()
        kv, score = given.kv_score.chunk(2, dim=1)
        ape = given.ape_by_member().view_as(given.ape)
        store = ops.triton_dsv4_csa_indexer_fp8_cache_insert
        if given.width == 512:
            store = functools.partial(
                ops.dsv4_fused_sparse_compress_cache_insert,
                overlap=given.ratio == 4,
                kv_write_mask=None,
            )

        def launch() -> None:
            ops.dsv4_save_compressor_state(
                kv, score, ape, state, slots, batch.positions, state.shape[1], given.ratio
            )
            store(
                state_cache=state,
                token_to_req_indices=batch.requests,
                positions=batch.positions,
                compressor_slot_mapping=slots,
                block_table=table,
                block_table_base_offsets=None,
                compressor_block_size=state.shape[1],
                rms_norm_weight=given.weight,
                rms_norm_eps=EPS,
                cos_sin_cache=batch.rope,
                kv_cache_2d=given.out.data,
                kv_slot_mapping=given.out.slots,
                kv_cache_block_size=given.out.rows,
                compress_ratio=given.ratio,
            )

        return side.writes(given.out, launch)

    def pool_index_keys(self, given: inputs.PooledKeys) -> Work:
        ops = self._engine.load("tokenspeed_kernel.ops.attention.kpool._triton.cache")
        values, scales = given.out.data.split(PAGE_ROWS * 128, dim=1)
        values = values.view(torch.float8_e4m3fn).unflatten(1, (PAGE_ROWS, 128))
        pages = (values, scales.view(torch.float32)[..., None])
        if given.batch.is_decode:
            pool = ops._triton_kpool_decode_append_impl
            table = given.table(1, inputs.CONTEXT // POOL // PAGE_ROWS)
            places = (given.batch.seq_lens, given.owners, table)
            tokens = (given.k[:, None], given.gate[:, None], *given.history, *places)
        else:
            pool, tokens = ops._triton_kpool_prefill_write_impl, given.by_pool()
        return side.writes(given.out, lambda: pool(*tokens, *pages, given.ape))

    def index_query(self, given: inputs.IndexQuery) -> Work:
        """For FP8 it is a chain of PyTorch's kernels around one for the Hadamard transform."""
        ops = self._engine.load("tokenspeed.runtime.layers.attention.deepseek_v4_ops")
        arguments = (given.q, given.batch.positions, given.batch.rope, given.weights)
        return Work(
            [lambda: ops.deepseek_v4_prepare_indexer_q_fp8(*arguments, 128**-0.5, HEADS**-0.5)],
            side.weighted_query,
        )

    def index_query_mxfp4(self, given: inputs.IndexQuery) -> Work:
        launch = functools.partial(
            self._triton.dsv4_fused_indexer_q_rope_hadamard_mxfp4,
            index_q=given.q,
            positions=given.batch.positions,
            cos_sin_cache=given.batch.rope,
            weights=given.weights,
            softmax_scale=128**-0.5,
            head_scale=HEADS**-0.5,
            prefer_serial_four_block=True,
        )
        return Work([launch], side.mxfp4_query)

    def pack_query(self, given: inputs.QueryParts) -> Work:
        """The kernel also casts the token's key, which is as large as one head."""
        if not given.is_fp8:
            raise NotImplementedError
        ops, out = self._engine.load("tokenspeed_kernel.ops.embedding.triton"), given.empty()
        key_out = torch.empty_like(out[:, :1])
        launch = functools.partial(
            ops.mla_nope_quantize_fp8_triton,
            q_nope=given.nope,
            q_rope=given.rope,
            k_nope=given.nope[:, :1],
            k_rope=given.rope[:, :1],
            q_nope_out=out[..., :512],
            q_rope_out=out[..., 512:],
            k_nope_out=key_out[..., :512],
            k_rope_out=key_out[..., 512:],
            enable_pdl=True,
        )
        return side.packs(launch, out)

    def global_topk(self, given: inputs.TopK) -> Work:
        launch = functools.partial(
            self._triton.dsv4_compute_global_topk_indices_and_lens,
            topk_indices=given.indices,
            token_to_req_indices=given.batch.requests,
            block_table=given.table,
            block_size=PAGE_ROWS,
            is_valid_token=given.batch.valid,
        )
        return side.maps(launch)

    def window_indices(self, batch: inputs.Batch) -> Work:
        launch = functools.partial(
            self._triton.dsv4_decode_swa_indices_and_lens,
            query_start_loc=batch.query_starts,
            seq_lens=batch.seq_lens,
            token_to_req_indices=batch.requests,
            block_table=batch.table(1),
            window_size=WINDOW,
            block_size=PAGE_ROWS,
            is_valid_token=batch.valid,
        )
        return side.maps(launch)

    def combine_topk_window(self, given: inputs.PrefillIndices) -> Work:
        launch = functools.partial(
            self._triton.dsv4_combine_topk_swa_indices,
            topk_indices=given.indices,
            query_start_loc=given.batch.query_starts,
            seq_lens=given.batch.seq_lens,
            gather_lens=given.gather_lens,
            window_size=WINDOW,
            compress_ratio=4,
            topk=512,
            workspace_width=given.request_rows,
            compressed_base=given.window_offset,
        )
        return side.maps(launch)

    def _compressed(self, kernel: Any, given: inputs.CompressedRows, **more: Any) -> Work:
        launch = functools.partial(
            kernel,
            token_to_req_indices=given.batch.requests,
            block_table=given.table,
            block_size=given.page_rows,
            compress_ratio=given.ratio,
            block_table_base_offsets=None,
            is_valid_token=given.batch.valid,
            **more,
        )
        return side.maps(launch)

    def compressed_indices(self, given: inputs.CompressedRows) -> Work:
        return self._compressed(
            self._triton.dsv4_decode_dense_compressed_indices_and_lens,
            given,
            positions=given.batch.positions,
            width=given.width,
            out_indices=None,
            out_lens=None,
        )

    def compressed_slots(self, given: inputs.CompressedRows) -> Work:
        return self._compressed(
            self._triton.dsv4_compact_compressed_slot_mapping,
            given,
            num_tokens=given.batch.tokens,
            query_start_loc=given.batch.query_starts,
            seq_lens=given.batch.seq_lens,
            out=None,
        )

    def gather_padded(self, given: inputs.Gather) -> Work:
        out = given.empty(512).view(given.REQUESTS, -1, 512)
        launch = functools.partial(
            self._triton.dsv4_dequantize_and_gather_k_cache,
            out=out,
            cache_2d=given.pages.data,
            seq_lens=given.seq_lens,
            gather_lens=None,
            block_table=given.table,
            block_size=PAGE_ROWS,
            offset=0,
        )
        return side.gathers(launch, out)

    def _select_deeply(
        self, given: selection_inputs.DecodeScores | selection_inputs.PrefillScores
    ) -> Callable[[], Any]:
        ops = self._engine.load(f"{_DSA}._cute_dsl.deep_select")
        capacity, card = ops.capacity_for(given.top_k), torch.cuda.get_device_properties(0)
        cluster = ops.choose_cluster_size(*given.scores.shape, capacity, card.multi_processor_count)
        return functools.partial(
            ops.deepselect_topk,
            *(given.scores, given.lengths, given.top_k),
            capacity=capacity,
            cluster_size=cluster,
            indices=given.indices,
        )

    def select_top_k(self, given: selection_inputs.DecodeScores) -> Work:
        select: Callable[[], Any] = functools.partial(
            self._engine.load(_CUDA).persistent_topk,
            *(given.scores, given.lengths, given.indices),
            *(selection_inputs.workspace(given.batch.device), given.top_k, given.width),
        )
        if self._deep_select:
            select = self._select_deeply(given)
        if given.is_v4:
            return side.selects(select, self.global_topk(given), given.results)
        remap = functools.partial(
            self._engine.load(f"{_DSA}._triton.topk").local_topk_to_global_slots,
            local_topk_offsets=given.indices,
            block_table=given.table,
            block_size=PAGE_ROWS,
            seq_lens=given.lengths,
        )
        return side.selects(select, side.maps(remap), given.results)

    def select_prefill(self, given: selection_inputs.PrefillScores) -> Work:
        if self._deep_select:
            return Work([self._select_deeply(given)], given.results)
        select = self._engine.load(_CUDA).indexer_topk_prefill
        arguments = (given.scores, given.starts, given.lengths, given.indices, given.top_k)
        return Work([lambda: select(*arguments)], given.results)

    def norm_low_rank(self, given: v4_inputs.LowRank) -> Work:
        launch = functools.partial(
            self._engine.load("tokenspeed_kernel.ops.layernorm.triton").rmsnorm_fused_parallel,
            *(given.q, given.q_weight, given.q_out),
            *(given.kv, given.kv_weight, given.kv_out),
            EPS,
        )
        return Work([launch], lambda _: given.results(given.q_out, given.kv_out))

    def unrotate_output(self, given: v4_inputs.Output) -> Work:
        launch = functools.partial(
            self._triton.dsv4_fused_inv_rope_fp8_quant,
            *(given.attention, given.batch.positions, given.batch.rope),
            *(given.GROUPS, v4_inputs.GROUP_HEADS),
            tma_aligned_scales=False,
        )
        return Work([launch], given.results)
