"""SGLang's kernels, which it compiles with nvcc or Triton on first use."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench.peers import inputs, latent_inputs, selection_inputs, side, stand_ins, v4_inputs
from bench.peers.inputs import EPS, HEADS, PAGE_ROWS, POOL, WINDOW
from bench.peers.side import Work

_OPS = "sglang.kernels.ops.attention"


@functools.cache
def _complex_rope(device: str) -> Tensor:
    return torch.complex(*inputs.rope_table(device).chunk(2, dim=1))


@functools.cache
def _table_by_token(table: Tensor, tokens_each: int) -> Tensor:
    return table.repeat_interleave(tokens_each, dim=0)


def _undecorated(function: Any = None, **_: Any) -> Any:
    return function or _undecorated


class Sglang(side.Side):
    hadamard = True
    variants = ({"pdl": True}, {"pdl": False})
    alternatives = types.MappingProxyType(
        {("select_top_k", "select_prefill"): {"pdl": True, "deep_select": True}}
    )

    def __init__(self, pdl: bool, deep_select: bool = False) -> None:
        self._deep_select = deep_select
        self._engine = stand_ins.Engine(
            ["sglang"],
            real=[
                "sglang.kernels.arch",
                "sglang.kernels.jit",
                "sglang.kernels.ops.kvcache.paged_rows",
                "sglang.kernels.spec",
                "sglang.srt.environ",
                f"{_OPS}.dsv4.kv_layout",
                f"{_OPS}.dsv4.utils",
            ],
            given={
                "sglang.srt.utils": {"ceil_align": lambda n, unit: -(-n // unit) * unit},
                "sglang.kernels.kernel_api_logging": {"debug_kernel_api": lambda f: f},
                "sglang.srt.utils.custom_op": {"register_custom_op": _undecorated},
                "sglang.srt.utils.device": {"is_cuda": lambda: True},
            },
        )
        self._engine.load("sglang.kernels.jit.utils").is_arch_support_pdl = lambda: pdl
        self._slot_table = functools.cache(inputs.slots_of)

    def _load(self, name: str) -> Any:
        return self._engine.load(f"{_OPS}.{name}")

    def qnorm_rope_kv_insert(self, given: inputs.QueryAndWindow) -> Work:
        """Two kernels. The second includes the KV's norm."""
        ops, positions = self._load("dsv4.norm_rope"), given.batch.positions
        rope, q_out = _complex_rope(given.batch.device), torch.empty_like(given.q)
        weight, slots = given.kv.new_ones(512), given.out.slots.int()
        query = functools.partial(ops.fused_q_norm_rope, given.q, q_out, EPS, rope, positions)
        if not given.norm_q:
            q_out, tail = given.q, given.q[..., -64:]
            query = functools.partial(ops.fused_rope_inplace, tail, None, rope, positions)
        return Work(
            [
                query,
                lambda: ops.fused_k_norm_rope_flashmla(
                    given.kv, weight, EPS, rope, positions, slots, given.out.data, PAGE_ROWS
                ),
            ],
            lambda *_: {"q": q_out, "pages": given.out.decoded()},
        )

    def compress(self, given: inputs.Compressor) -> Work:
        """The plan is made once a step for all layers, so it is not timed."""
        ops, batch = self._load("dsv4.compress"), given.batch
        planning = {
            "compress_ratio": given.ratio,
            "req_pool_indices": batch.requests[:: batch.each].long(),
            # With a ring for each request, these two tables are not read.
            "req_to_token": batch.table(1),
            "full_to_state": batch.positions,
            "swa_page_size": 256,
            "ring_size": given.members,
            "use_req_ring": given.ratio == 4,
        }
        if batch.is_decode:
            plan = ops.CompressorDecodePlan.generate(seq_lens=batch.positions + 1, **planning)
        else:
            plan = ops.CompressorPrefillPlan.generate(
                seq_lens=torch.tensor([batch.first + batch.tokens]),
                extend_lens=torch.tensor([batch.tokens]),
                num_q_tokens=batch.tokens,
                **planning,
            )
        state = given.history.view(-1, given.ratio, 2 * given.projected)
        ape, weight, rope = given.ape_by_member(), given.weight.float(), _complex_rope(batch.device)

        def launch() -> None:
            pooled = ops.compress_forward(
                state, given.kv_score, ape, plan, head_dim=given.width, compress_ratio=given.ratio
            )
            ops.compress_norm_rope_store(
                pooled,
                plan,
                norm_weight=weight,
                norm_eps=EPS,
                freq_cis=rope,
                out_loc=given.out.slots,
                kvcache=given.out.data,
                page_size=given.out.rows,
            )

        return side.writes(given.out, launch)

    def pool_index_keys(self, given: inputs.PooledKeys) -> Work:
        ops = self._engine.load("sglang.srt.layers.attention.dsa.kpool_fp8_index")
        batch, pages = given.batch, given.out.data
        sizes = types.SimpleNamespace(
            index_kpool=POOL,
            tail_extra_slots=0,
            page_size=PAGE_ROWS,
            index_page_size=PAGE_ROWS,
            index_head_dim=128,
        )
        if batch.is_decode:
            pool = ops.kpool_decode_update_and_maybe_write_cache
            table = given.table(POOL, inputs.CONTEXT // PAGE_ROWS)
            tensors = (*given.history, given.k, given.gate, given.ape, table)
            places = (given.owners, batch.positions, batch.seq_lens, given.history_slots)
        else:
            pool = ops.kpool_assemble_softmax_rotate_write_cache
            starts = torch.arange(0, batch.tokens, POOL, dtype=torch.int32, device=batch.device)
            from_history, slots = torch.zeros_like(starts), given.by_pool()[-1]
            tensors = (
                given.k,
                given.gate,
                *given.history,
                given.owners[: len(starts)],
                from_history,
            )
            places = (starts, starts + batch.first, given.ape, slots)
        return side.writes(
            given.out, lambda: pool(sizes, pages, *tensors, *places, round_scale=True)
        )

    def _index_query(self, given: inputs.IndexQuery, kernel: str) -> Callable[[], Any]:
        return functools.partial(
            getattr(self._load("dsv4.norm_rope"), kernel),
            given.q,
            given.weights,
            (128 * HEADS) ** -0.5,
            _complex_rope(given.batch.device),
            given.batch.positions,
        )

    def index_query(self, given: inputs.IndexQuery) -> Work:
        launch = self._index_query(given, "fused_q_indexer_rope_hadamard_quant")
        return Work([launch], side.weighted_query)

    def index_query_mxfp4(self, given: inputs.IndexQuery) -> Work:
        launch = self._index_query(given, "fused_q_indexer_rope_hadamard_fp4_quant")
        return Work([launch], side.mxfp4_query)

    def pack_query(self, given: inputs.QueryParts) -> Work:
        if not given.is_fp8:
            join = self._load("concat_mla").concat_mla_absorb_q
            return side.gathers(lambda: join(given.nope, given.rope))
        cast, out = self._load("mla_qk_prep").concat_and_cast_q_fp8_pad, given.empty()
        return side.packs(lambda: cast(out, given.nope, given.rope, HEADS), out)

    def index_key_insert(self, given: inputs.IndexKeys) -> Work:
        launch = functools.partial(
            self._load("dsa.indexer_k").fused_k_indexer_norm_rope_store,
            given.k,
            given.out.data,
            given.out.slots,
            given.weight,
            given.bias,
            EPS,
            given.batch.rope,
            given.batch.positions,
            PAGE_ROWS,
        )
        return side.writes(given.out, launch)

    def remap_indices(self, given: inputs.TopK) -> Work:
        if given.counted:
            raise NotImplementedError
        ops, batch = self._load("dsa.transform_index"), given.batch
        table, starts = self._slot_table(given.table), batch.query_starts
        if batch.is_decode:
            return side.maps(lambda: ops.transform_index_page_table_decode(table, given.indices))
        return side.maps(
            lambda: ops.transform_index_page_table_prefill(
                table, given.indices, [batch.tokens], cu_seqlens_q=starts
            )
        )

    def combine_topk_window(self, given: inputs.PrefillIndices) -> Work:
        batch = given.batch
        first_rows = batch.requests[:: batch.each] * given.request_rows
        launch = functools.partial(
            self._load("dsv4.sparse_prefill_kernels").combine_topk_swa_indices,
            given.indices,
            batch.query_starts,
            batch.positions.int(),
            batch.seq_lens,
            given.gather_lens,
            compressed_base=first_rows,
            swa_base=first_rows + given.window_offset,
            window_size=WINDOW,
            compress_ratio=4,
            topk=512,
        )
        return side.maps(launch)

    def _compression_metadata(self, given: inputs.CompressedRows, **more: Any) -> Callable[[], Any]:
        """One kernel gives both ratios' slots, positions and lengths, and optionally indices."""
        positions = given.batch.positions.int()
        make = self._load("dsv4.metadata_kernel").init_compression_metadata
        return functools.partial(make, positions + 1, positions, given.token_slots, **more)

    def compressed_indices(self, given: inputs.CompressedRows) -> Work:
        table = _table_by_token(given.table, given.batch.each)
        launch = self._compression_metadata(given, page_table=table, page_size=given.PAGE_TOKENS)
        return Work([launch], lambda made: {"indices": made[8], "lengths": made[6]})

    def compressed_slots(self, given: inputs.CompressedRows) -> Work:
        """A token that ends no group gets slot 0, where attnprep gives -1."""
        is_open = (given.batch.positions + 1) % given.ratio != 0
        launch = self._compression_metadata(given, compute_page_indices=False)
        return Work([launch], lambda made: {"indices": made[0] - is_open.long()})

    def mask_empty_rows(self, given: inputs.Attended) -> Work:
        """It takes a length for each sequence, so every token is one."""
        mask, lengths = self._load("fixup_zero_kv").fixup_zero_kv_rows, given.lengths
        starts = torch.arange(len(lengths) + 1, dtype=torch.int32, device=lengths.device)
        return side.changes(
            lambda: mask(given.out, given.lse, lengths, starts, 1), given.lse, given.out
        )

    def move_rows(self, given: inputs.Moves) -> Work:
        """The kernel needs each row in one piece. The tiles are SGLang's for rows under 4 KB."""
        if any(view.layout != "KV656" for view in given.views):
            raise NotImplementedError
        layers, rows = [view.data for view in given.views], len(given.sources)
        width = inputs.ROW_BYTES["KV656"]
        launch = functools.partial(
            self._engine.load("sglang.kernels.ops.kvcache.cache_move").copy_all_layer_kv_cache_func,
            given.sources.new_tensor([layer.data_ptr() for layer in layers]),
            given.sources.new_full([len(layers)], width),
            given.destinations,
            given.sources,
            num_locs=rows,
            num_locs_upper=1 << (rows - 1).bit_length(),
            kv_copy_config={"bytes_per_tile": 128, "byte_tiles": -(-width // 128), "num_warps": 4},
        )
        return side.changes(launch, *layers)

    def gather_padded(self, given: inputs.Gather) -> Work:
        gather = self._load("dsv4.dequant_k_cache").dequantize_k_cache_paged_dsv4
        slots = inputs.slots_of(given.table).flatten()
        return side.gathers(lambda: gather(given.pages.data, slots, PAGE_ROWS))

    def gather_packed(self, given: inputs.Gather) -> Work:
        gather = self._load("dsa.dequant_k_cache").dequantize_k_cache_paged_dsa
        slots = inputs.slots_of(given.table).flatten()
        return side.gathers(lambda: gather(given.pages.by_row().view(torch.float8_e4m3fn), slots))

    def select_top_k(self, given: selection_inputs.DecodeScores) -> Work:
        """The plan is made once a step for all layers, so it is not timed."""
        if self._deep_select:
            launch = functools.partial(
                self._load("deep_select").topk_page_transform,
                *(given.scores, given.top_k),
                page_table=given.table,
                page_size=PAGE_ROWS,
                end=given.lengths,
                output_idx=given.indices,
            )
        else:
            ops = self._load("dsv4.topk")
            launch = functools.partial(
                ops.topk_transform_paged_v2,
                *(given.scores, given.lengths, given.table, given.indices),
                *(PAGE_ROWS, ops.plan_topk_v2(given.lengths)),
            )
        return Work([launch], lambda _: given.results(given.indices))

    def select_prefill(self, given: selection_inputs.PrefillScores) -> Work:
        if self._deep_select:
            select = self._load("deep_select").topk
            fields = {"topk": given.top_k, "end": given.lengths, "output_idx": given.indices}
        else:
            select = self._load("dsv4.topk").topk_transform_ragged_v2
            fields = {
                "seq_lens": given.lengths,
                "out_offsets": given.starts,
                "out_indices": given.indices,
            }
        return Work([lambda: select(given.scores, **fields)], given.results)

    def norm_low_rank(self, given: v4_inputs.LowRank) -> Work:
        norm = self._engine.load("sglang.kernels.ops.layernorm.norm").rmsnorm
        return Work(
            [functools.partial(norm, *tensors, EPS) for tensors in given.norms()],
            lambda *_: given.results(given.q_out, given.kv_out),
        )

    def unrotate_output(self, given: v4_inputs.Output) -> Work:
        """Its one launch for packed scales stands for the two that it takes on Hopper."""
        ops = self._engine.load("sglang.kernels.ops.quantization.fp8_group_major_quant_ue8m0")
        launch = functools.partial(
            ops.sglang_per_token_group_quant_fp8_dsv4_wo_a_with_rope,
            given.attention.view(given.batch.tokens, given.GROUPS, -1),
            _complex_rope(given.batch.device),
            given.batch.positions,
        )
        return Work([launch], given.results)

    def compress_latent(self, given: v4_inputs.LatentCompressor) -> Work:
        """It rounds a row to four bits before it stores it. At ratio 1 it reads bf16."""
        ops, batch = self._load("dsv4.low_ratio_compress"), given.batch
        rope = torch.view_as_real(_complex_rope(batch.device)).flatten(1)
        slots = batch.ring_slots(
            len(given.out.data[1:]) // batch.sequences * PAGE_ROWS * given.ratio
        )
        store = (slots + PAGE_ROWS * given.ratio, EPS, rope, given.out.data)
        if given.ratio == 1:
            kv = batch.produced(given.kv_score.bfloat16())
            launch = functools.partial(
                ops.c1_decode_norm_rope_store, kv, given.weight, batch.positions, *store
            )
        else:
            chunks = () if batch.is_decode else (batch.query_starts[:-1], batch.query_starts.diff())
            launch = functools.partial(
                ops.c2_prefill_norm_rope_store if chunks else ops.c2_decode_norm_rope_store,
                *(given.kv_score, given.ring.flatten(0, 1), given.weight),
                *(batch.positions, batch.requests.long(), *store, *chunks),
                ring_size=given.RING_ROWS,
            )
        return Work(
            [functools.partial(launch, page_size=PAGE_ROWS, out=given.latent)],
            functools.partial(given.results, dtype=torch.float16),
        )

    def rotate_query(self, given: latent_inputs.RotaryQuery) -> Work:
        rotate = self._load("dsv4.norm_rope").fused_rope_inplace
        arguments = (given.rope, None, _complex_rope(given.batch.device), given.batch.positions)
        return Work([lambda: rotate(*arguments)], lambda _: {"q": given.rope})

    def concat_keys(self, given: latent_inputs.KeyParts) -> Work:
        join = self._load("concat_mla").concat_mla_k
        return side.gathers(lambda: join(given.out, given.nope, given.rope[:, None]), given.out)
