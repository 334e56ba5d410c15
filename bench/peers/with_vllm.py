"""vLLM's CUDA, Triton and CuTe kernels.

It uses the last for V4's main compressors, index query and gather, and has Triton ones for the same
work. Its fused kernels for V3.2 use PDL.
"""

import functools
import importlib.util
import types
from typing import Any

import torch

from bench.peers import inputs, latent_inputs, selection_inputs, side, stand_ins, v4_inputs
from bench.peers.inputs import EPS, HEADS, PAGE_ROWS, POOL, WINDOW
from bench.peers.side import Work

_V4 = "models.deepseek_v4.common.ops"
_V32 = "models.deepseek_v32.common.kernels"
_POOLS = "models.glm5next.nvidia.ops.kpool_compress"


class Vllm(side.Side):
    variants = ({"cute": True, "pdl": True}, {"cute": False, "pdl": False})
    alternatives = types.MappingProxyType(
        {("select_top_k",): {"cute": True, "pdl": True, "persistent": True}}
    )

    def __init__(self, cute: bool, pdl: bool, persistent: bool = False) -> None:
        self._cute = cute = cute and importlib.util.find_spec("cutlass") is not None
        self._top_k = "persistent_topk" if persistent else "cooperative_topk"
        triton = importlib.import_module("triton")
        platform = stand_ins.absent(
            "current_platform",
            device_type="cuda",
            is_cuda=lambda: True,
            is_cuda_alike=lambda: True,
            is_arch_support_pdl=lambda: pdl,
            fp8_dtype=lambda: torch.float8_e4m3fn,
        )
        self._engine = stand_ins.Engine(
            ["vllm", "transformers"],
            real=[
                "vllm.cute_utils",
                "vllm.model_executor.warmup.jit_warmup",
                "vllm.model_executor.warmup.jit_warmup_cutedsl_helper",
                "vllm.model_executor.warmup.jit_warmup_triton_helper",
                "vllm.models.deepseek_v4.nvidia.ops",
                "vllm.utils.math_utils",
                "vllm.v1.attention.backends.mla.compressor_utils",
                "vllm.v1.attention.ops.common",
            ],
            given={
                "vllm.platforms": {"current_platform": platform},
                "vllm.triton_utils": {"HAS_TRITON": True, "triton": triton, "tl": triton.language},
                "vllm.utils.import_utils": {"has_cutedsl": lambda: cute},
            },
        )
        if cute:  # It is imported as a name of a package that is left out.
            self._load("vllm_flash_attn.cute.utils")

    def _load(self, name: str) -> Any:
        return self._engine.load(f"vllm.{name}")

    def _compiled(self, library: str, name: str) -> Any:
        self._load("_C_stable_libtorch")
        return getattr(getattr(torch.ops, library), name)

    def qnorm_rope_kv_insert(self, given: inputs.QueryAndWindow) -> Work:
        insert = self._compiled("_C", "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert")
        out, batch = given.out, given.batch
        arguments = (given.q, given.kv, out.data, out.slots, batch.positions, batch.rope)
        return Work(
            [lambda: insert(*arguments, HEADS, EPS, PAGE_ROWS, given.norm_q)],
            lambda q: {"q": q, "pages": out.decoded()},
        )

    def compress(self, given: inputs.Compressor) -> Work:
        """vLLM turns PDL off for these two kernels."""
        save = self._load(f"{_V4}.save_partial_states")._SAVE_PARTIAL_STATES_KERNEL
        self._load(f"{_V4}.fused_indexer_q")
        store = self._load(f"{_V4}.fused_compress_quant_cache").compress_norm_rope_store_triton
        batch, is_main = given.batch, given.width == 512
        if self._cute and is_main:
            ops = self._load("models.deepseek_v4.nvidia.ops.sparse_attn_compress_cutedsl")
            store = ops._SPARSE_ATTN_COMPRESSOR_CUTEDSL_KERNEL
        state, table, slots = given.paged_state()
        kv, score = given.kv_score.chunk(2, dim=1)
        shared = {
            "state_cache": state,
            "positions": batch.positions,
            "slot_mapping": slots,
            "block_size": state.shape[1],
            "state_width": given.projected,
            "compress_ratio": given.ratio,
            "pdl_kwargs": {"launch_pdl": False},
        }

        def launch() -> None:
            save(kv=kv, score=score, ape=given.ape, **shared)
            store(
                num_actual=batch.tokens,
                token_to_req_indices=batch.requests,
                block_table=table,
                cos_sin_cache=batch.rope,
                kv_cache=given.out.by_row(),
                k_cache_metadata=types.SimpleNamespace(slot_mapping=given.out.slots),
                head_dim=given.width,
                rope_head_dim=64,
                overlap=given.ratio == 4,
                use_fp4_cache=False,
                rms_norm_weight=given.weight,
                rms_norm_eps=EPS,
                quant_block=64 if is_main else 128,
                token_stride=576 if is_main else 128,
                scale_dim=8 if is_main else 4,
                **shared,
            )

        return side.writes(given.out, launch)

    def index_query(self, given: inputs.IndexQuery) -> Work:
        quantize = self._load(f"{_V4}.fused_indexer_q").fused_indexer_q_rope_quant
        arguments = (given.batch.positions, given.q, given.batch.rope, given.weights)
        return Work([lambda: quantize(*arguments, 128**-0.5, HEADS**-0.5)], side.weighted_query)

    def pool_index_keys(self, given: inputs.PooledKeys) -> Work:
        ops, batch, pages = self._load(_POOLS), given.batch, given.out.by_row()
        if not batch.is_decode:
            k, gate, slots = given.by_pool()
            pool = ops.kpool_compress_and_write_cache
            return side.writes(given.out, lambda: pool(pages, k, gate, given.ape, slots, POOL))
        launch = functools.partial(
            ops.kpool_decode_update_and_maybe_write_cache_batched,
            pages,
            given.history.transpose(0, 1).contiguous(),
            given.history_slots.int()[:, None],
            given.k[:, None],
            given.gate[:, None],
            given.ape,
            given.out.slots.int()[:, None],
            batch.positions.int()[:, None],
            POOL,
        )
        return side.writes(given.out, launch)

    def pack_query(self, given: inputs.QueryParts) -> Work:
        if given.is_fp8:
            raise NotImplementedError
        join, out = self._compiled("_C_cache_ops", "concat_mla_q"), given.empty()
        return side.packs(lambda: join(given.nope, given.rope, out), out)

    def mla_insert(self, given: inputs.Latents) -> Work:
        insert = self._compiled("_C_cache_ops", "concat_and_cache_mla")
        arguments = (given.latent, given.k_rope, given.out.by_row(), given.out.slots)
        scale = given.batch.rope.new_ones(1)
        return side.writes(given.out, lambda: insert(*arguments, "fp8_ds_mla", scale))

    def norm_and_insert(self, given: latent_inputs.Projected) -> Work:
        batch, keys = given.batch, given.keys
        launch = functools.partial(
            self._load(_V32).fused_norm_rope,
            batch.positions,
            *(given.q, given.q_weight, EPS),
            *(given.latent, given.latent_weight, EPS, given.k_rope, batch.rope),
            *(keys.k, keys.weight, keys.bias, EPS, batch.rope),
            given.top_k,
            slot_mapping=given.kv.slots,
            indexer_slot_mapping=keys.out.slots,
            indexer_k_cache=keys.out.by_row(),
            mla_kv_cache=given.kv.by_row(),
            mla_kv_cache_dtype="fp8_ds_mla",
            index_rope_interleave=given.model.interleaved,
        )
        return Work([launch], given.results)

    def rotate_queries(self, given: latent_inputs.Queries) -> Work:
        """With a bf16 query, the absorbed part and its scale are not read."""
        batch, model = given.batch, given.model
        launch = functools.partial(
            self._load(_V32).fused_q,
            *(batch.positions, given.rope, batch.rope, given.index, batch.rope),
            *(given.rope.new_empty(batch.tokens, model.heads, 512), batch.rope.new_ones(1)),
            *(given.weights, 128**-0.5, model.index_heads**-0.5),
            index_rope_interleave=model.interleaved,
            quantize_mqa=False,
        )
        return Work([launch], lambda made: side.both_queries(*made))

    def global_topk(self, given: inputs.TopK) -> Work:
        translate = self._load(f"{_V4}.cache_utils").compute_global_topk_indices_and_lens
        requests, valid = given.batch.requests, given.batch.valid
        return side.maps(lambda: translate(given.indices, requests, given.table, PAGE_ROWS, valid))

    def remap_indices(self, given: inputs.TopK) -> Work:
        launch = functools.partial(
            self._load(
                "v1.attention.backends.mla.sparse_utils"
            ).triton_convert_req_index_to_global_index,
            given.batch.requests,
            given.table,
            given.indices,
            BLOCK_SIZE=PAGE_ROWS,
            NUM_TOPK_TOKENS=given.top_k,
            return_valid_counts=given.counted,
        )
        return side.maps(launch)

    def window_indices(self, batch: inputs.Batch) -> Work:
        indices = batch.requests.new_empty(batch.tokens, 1, WINDOW)
        lengths, zeros = torch.empty_like(batch.requests), torch.zeros_like(batch.requests)
        launch = functools.partial(
            self._load("v1.attention.backends.mla.sparse_swa")._COMPUTE_SWA_INDICES_AND_LENS_KERNEL,
            indices,
            lengths,
            window_size=WINDOW,
            index_width=WINDOW,
            left_visible=zeros,
            right_visible=zeros,
            query_start_loc=batch.query_starts,
            seq_lens=batch.seq_lens,
            token_to_req_indices=batch.requests,
            is_valid_token=batch.valid,
            block_table=batch.table(1),
            block_size=PAGE_ROWS,
            replay_start=zeros,
            num_tokens=batch.tokens,
            token_offset=0,
        )
        return Work([launch], lambda _: {"indices": indices, "lengths": lengths})

    def combine_topk_window(self, given: inputs.PrefillIndices) -> Work:
        combine = self._load(f"{_V4}.cache_utils").combine_topk_swa_indices
        lengths = (given.batch.query_starts, given.batch.seq_lens, given.gather_lens)
        sizes = (WINDOW, 4, 512, given.request_rows, given.window_offset)
        return side.maps(lambda: combine(given.indices, *lengths, *sizes))

    def compressed_indices(self, given: inputs.CompressedRows) -> Work:
        batch, (indices, lengths) = given.batch, given.empty()
        launch = functools.partial(
            self._load("models.deepseek_v4.sparse_mla")._BUILD_C128A_TOPK_METADATA_KERNEL,
            indices,
            lengths,
            prefill_buffer=indices,
            positions=batch.positions,
            compress_ratio=given.ratio,
            max_compressed_tokens=given.width,
            num_decode_tokens=batch.tokens,
            token_to_req_indices=batch.requests,
            block_table=given.table,
            block_size=given.page_rows,
            slot_mapping=given.token_slots,
        )
        return Work([launch], lambda _: {"indices": indices, "lengths": lengths})

    def compressed_slots(self, given: inputs.CompressedRows) -> Work:
        ops, batch = self._load("v1.attention.backends.mla.compressor_utils"), given.batch
        tokens = (batch.tokens, given.token_slots, batch.query_starts, batch.seq_lens)
        pages = (given.table, given.page_rows, given.ratio)
        return side.maps(lambda: ops.get_compressed_slot_mapping(*tokens, *pages))

    def expand_pools(self, given: inputs.SelectedPools) -> Work:
        expand = self._load(_POOLS).expand_pools_and_append_tail
        seq_lens = given.batch.positions.int() + 1
        return side.maps(lambda: expand(given.pools, seq_lens, POOL))

    def gather_padded(self, given: inputs.Gather) -> Work:
        gather = self._load(f"{_V4}.cache_utils").dequantize_and_gather_k_cache
        out, pages = given.empty(512).view(given.REQUESTS, -1, 512), given.pages.by_row()
        return side.gathers(
            lambda: gather(out, pages, given.seq_lens, None, given.table, PAGE_ROWS, 0), out
        )

    def gather_packed(self, given: inputs.Gather) -> Work:
        gather = self._compiled("_C_cache_ops", "cp_gather_and_upconvert_fp8_kv_cache")
        out, pages, starts = given.empty(576), given.pages.by_row(), given.starts[:-1]
        return side.gathers(
            lambda: gather(pages, out, given.table, starts, given.REQUESTS, None), out
        )

    def gather_index_keys(self, given: inputs.Gather) -> Work:
        gather = self._compiled("_C_cache_ops", "cp_gather_indexer_k_quant_cache")
        outputs = given.empty(128, torch.float8_e4m3fn), given.empty(4, torch.uint8)
        pages = given.pages.by_row()
        return side.gathers(lambda: gather(pages, *outputs, given.table, given.starts), *outputs)

    def select_top_k(self, given: selection_inputs.DecodeScores) -> Work:
        """A graph is captured with the buffer's width as the longest row."""
        select = functools.partial(
            self._compiled("_C", self._top_k),
            *(given.scores, given.lengths, given.indices),
            *(selection_inputs.workspace(given.batch.device), given.top_k, given.width),
        )
        remap = self.global_topk(given) if given.is_v4 else self.remap_indices(given)
        return side.selects(select, remap, given.results)

    def select_prefill(self, given: selection_inputs.PrefillScores) -> Work:
        launch = functools.partial(
            self._compiled("_C", "top_k_per_row_prefill"),
            *(given.scores, given.starts, given.lengths, given.indices),
            *(given.batch.tokens, *given.scores.stride(), given.top_k),
        )
        return Work([launch], given.results)

    def norm_low_rank(self, given: v4_inputs.LowRank) -> Work:
        norm = self._load("models.common.ops.fused_qk_rmsnorm").fused_q_kv_rmsnorm
        arguments = (given.q, given.kv, given.q_weight, given.kv_weight, EPS)
        return Work([lambda: norm(*arguments)], lambda made: given.results(*made))

    def unrotate_output(self, given: v4_inputs.Output) -> Work:
        """This is the function behind its custom operator, which the stand-ins do not register."""
        batch = given.batch
        launch = functools.partial(
            self._load(f"{_V4}.fused_inv_rope_fp8_quant")._fused_inv_rope_fp8_quant_kernel_impl,
            *(given.attention, batch.positions, batch.rope),
            heads_per_group=v4_inputs.GROUP_HEADS,
            quant_group_size=128,
            chunks_per_head=4,
            nope_dim=448,
            half_rope=32,
            tma_aligned_scales=False,
            fp8_max=448.0,
            tma_aligned_T=-(-batch.tokens // 4) * 4,
            num_tokens=batch.tokens,
            n_groups=given.GROUPS,
            d=512 * v4_inputs.GROUP_HEADS,
            scale_inner=4 * v4_inputs.GROUP_HEADS,
            quantize=True,
        )
        return Work([launch], lambda made: given.results([x.transpose(0, 1) for x in made]))

    def compress_latent(self, given: v4_inputs.LatentCompressor) -> Work:
        """Given the pages, the compressor's launch inserts the row too."""
        self._load(f"{_V4}.fused_indexer_q")
        ops = self._load("models.deepseek_v41.common.ops.fused_compress_quant_cache")
        batch, slots = given.batch, given.ring_slots if given.ratio == 2 else given.out.slots
        launch = functools.partial(
            ops.fused_save_compress_norm,
            *(given.kv_score, batch.positions, given.ring, slots),
            *(batch.query_starts, batch.requests, given.weight, EPS, given.ratio, given.latent),
            kv_cache=given.out.by_row(),
            kv_slot_mapping=given.out.slots,
            cos_sin_cache=batch.rope,
        )
        return Work([launch], given.results)

    def block_window_indices(self, given: v4_inputs.DraftBlocks) -> Work:
        ops = self._load("v1.attention.backends.mla.sparse_swa")
        launch = functools.partial(
            ops._COMPUTE_DSPARK_NONCAUSAL_SWA_INDICES_KERNEL,
            *(given.slots, given.lengths, WINDOW, given.width),
            *(given.query_starts, given.batch.seq_lens, given.requests, given.valid),
            *(given.table, PAGE_ROWS),
            num_tokens=len(given.requests),
            token_offset=0,
        )
        return Work([launch], given.results)

    def rotate_query(self, given: latent_inputs.RotaryQuery) -> Work:
        batch, unread = given.batch, given.rope.new_empty(1, 1, 512)
        launch = functools.partial(
            self._load(_V32).fused_q,
            *(batch.positions, given.rope, batch.rope, None, None),
            *(unread.expand(*given.rope.shape[:2], 512), batch.rope.new_ones(1), None, 1.0, 1.0),
            has_indexer=False,
            quantize_mqa=False,
        )
        return Work([launch], lambda made: {"q": made[2]})

    def concat_keys(self, given: latent_inputs.KeyParts) -> Work:
        join = self._compiled("_C", "fused_kimi_k3_mla_kv_concat")
        return side.gathers(lambda: join(given.nope, given.rope, given.out), given.out)
