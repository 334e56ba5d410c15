"""What is compared, and at which sizes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from bench.peers import inputs, latent_inputs, selection_inputs, v4_inputs
from bench.peers.side import Side, Work

_TOKENS = (1, 32, 256, 8192)
_CONTEXTS = (4096, 65536)
_ONLY_DATA = ("longest", "mixed", "crowded")


@dataclasses.dataclass(frozen=True)
class Operation:
    method: str
    make_inputs: Callable[[inputs.Batch], Any]
    shapes: str = ""

    @property
    def key(self) -> tuple[str, str]:
        """Operations with equal keys compile the same kernels."""
        return self.method, self.shapes


@dataclasses.dataclass(frozen=True)
class Case:
    """Stages run in order. The operations of one do not depend on each other."""

    stages: list[list[Operation]]
    tokens: tuple[int, ...] = _TOKENS
    has_baseline: bool = False  # No peer has a kernel for it, so torch.compile stands in.
    in_mean: bool = True  # The geometric mean is over a fixed list, so that runs compare.
    bytes_read: int = 0  # For each token, where the share of the card's bandwidth is reported.

    @property
    def operations(self) -> list[Operation]:
        return list(dict.fromkeys(op for stage in self.stages for op in stage))

    @property
    def is_single(self) -> bool:
        return sum(map(len, self.stages)) == 1

    @property
    def has_indexer(self) -> bool:
        rotated = (_INDEX_QUERY, _INDEX_QUERY_MXFP4, _COMPRESS_INDEX)
        return any(op in rotated for stage in self.stages for op in stage)

    def is_offered_by(self, side: Side | type[Side]) -> bool:
        return all(hasattr(side, op.method) for stage in self.stages for op in stage)


def prepare(side: Side, stage: list[Operation], batch: inputs.Batch) -> list[Work]:
    """Raises NotImplementedError if the side has no kernel for this form of an operation."""
    return [getattr(side, op.method)(op.make_inputs(batch)) for op in stage]


def _op(method: str, make_inputs: Callable[..., Any], **settings: Any) -> Operation:
    shapes = {name: value for name, value in settings.items() if name not in _ONLY_DATA}
    return Operation(method, functools.partial(make_inputs, **settings), repr(shapes))


def _beside_mean(op: Operation, tokens: tuple[int, ...] = _TOKENS, bytes_read: int = 0) -> Case:
    return Case([[op]], tokens, in_mean=False, bytes_read=bytes_read)


def _gather(method: str, layout: str) -> Case:
    return Case([[_op(method, inputs.Gather, layout=layout)]], (256, 8192, inputs.CONTEXT))


def _latent_layer(model: latent_inputs.Model) -> list[list[Operation]]:
    return [
        [_op("norm_and_insert", latent_inputs.Projected, model=model)],
        [_op("rotate_queries", latent_inputs.Queries, model=model)],
        [_op("pack_query", inputs.QueryParts, dtype=torch.bfloat16, heads=model.heads)],
    ]


_INSERT = _op("qnorm_rope_kv_insert", inputs.QueryAndWindow)
_COMPRESS_4 = _op("compress", inputs.Compressor, ratio=4, width=512)
_COMPRESS_INDEX = _op("compress", inputs.Compressor, ratio=4, width=128)
_COMPRESS_128 = _op("compress", inputs.Compressor, ratio=128, width=512)
_INDEX_QUERY = _op("index_query", inputs.IndexQuery)
_INDEX_QUERY_MXFP4 = _op("index_query_mxfp4", inputs.IndexQuery)
_LAYER_4 = [_INSERT, _COMPRESS_4, _COMPRESS_INDEX, _INDEX_QUERY]
_LAYER_128 = [_INSERT, _COMPRESS_128]
_V32, _GLM = _latent_layer(latent_inputs.V32), _latent_layer(latent_inputs.GLM)
_UNROTATE = _op("unrotate_output", v4_inputs.Output)
_select = functools.partial(_op, "select_top_k", selection_inputs.DecodeScores)


def _whole_v4_step(context: int) -> Case:
    first = [_op("norm_low_rank", v4_inputs.LowRank, kv_later=True)]
    insert = _op("qnorm_rope_kv_insert", inputs.QueryAndWindow, norm_kv=True)
    select = _select(top_k=512, longest=context // 4, ratio=4, mixed=False)
    window = [first, [insert], [_UNROTATE]]
    ratio_4 = [first, [insert, *_LAYER_4[1:]], [select], [_UNROTATE]]
    ratio_128 = [first, [insert, _COMPRESS_128], [_UNROTATE]]
    return Case(window * 2 + (ratio_4 + ratio_128) * 20 + ratio_4, (32,))


def _whole_latent_step(model: latent_inputs.Model, context: int) -> Case:
    first = [_op("norm_and_insert", latent_inputs.Projected, model=model, clears=False)]
    _, queries, pack = _latent_layer(model)
    select = _select(top_k=latent_inputs.TOP_K, longest=context, mixed=False)
    return Case([first, queries, [select], pack] * model.layers, (32,))


CASES = {
    "qnorm_rope_kv_insert/64": Case([[_INSERT]]),
    "compress/4": Case([[_COMPRESS_4]]),
    "compress/4_index": Case([[_COMPRESS_INDEX]]),
    "compress/128": Case([[_COMPRESS_128]]),
    "index_query/fp8": Case([[_INDEX_QUERY]]),
    "index_query/mxfp4": Case([[_INDEX_QUERY_MXFP4]]),
    "pool_index_keys": Case([[_op("pool_index_keys", inputs.PooledKeys)]]),
    "global_topk/512": Case([[_op("global_topk", inputs.TopK, top_k=512, ratio=4)]]),
    "remap_indices/2048": Case(
        [[_op("remap_indices", inputs.TopK, top_k=2048, ratio=1, counted=False)]]
    ),
    "remap_indices/2176_compact": Case([[_op("remap_indices", inputs.TopK, top_k=2176, ratio=1)]]),
    "mla_insert/kv656": Case([[_op("mla_insert", inputs.Latents)]]),
    "pack_query/bf16": Case([[_op("pack_query", inputs.QueryParts, dtype=torch.bfloat16)]]),
    "pack_query/fp8": Case([[_op("pack_query", inputs.QueryParts, dtype=torch.float8_e4m3fn)]]),
    "index_key_insert": Case([[_op("index_key_insert", inputs.IndexKeys)]]),
    "norm_and_insert/v32": Case(_V32[:1]),
    "rotate_queries/v32": Case(_V32[1:2]),
    "window_indices": Case([[Operation("window_indices", lambda batch: batch)]]),
    "combine_topk_window": Case([[_op("combine_topk_window", inputs.PrefillIndices)]]),
    "compressed_indices": Case([[_op("compressed_indices", inputs.CompressedRows, ratio=128)]]),
    "compressed_slots": Case([[_op("compressed_slots", inputs.CompressedRows, ratio=4)]]),
    "expand_pools": Case([[_op("expand_pools", inputs.SelectedPools)]]),
    "mask_empty_rows": Case([[_op("mask_empty_rows", inputs.Attended)]]),
    "move_rows/kv656": Case([[_op("move_rows", inputs.Moves, layouts=("KV656",))]], (1, 32)),
    "gather_padded/kv584": _gather("gather_padded", "KV584"),
    "gather_packed/kv656": _gather("gather_packed", "KV656"),
    "gather_index_keys": _gather("gather_index_keys", "INDEX_FP8"),
    "layer/v4_ratio_4": Case([_LAYER_4]),
    "layer/v4_ratio_128": Case([_LAYER_128]),
    "step/v4_flash": Case([[_INSERT]] * 2 + [_LAYER_4, _LAYER_128] * 20 + [_LAYER_4], (32,)),
    "step/v32": Case(_V32 * latent_inputs.V32.layers, (32,)),
    "step/glm5": Case(_GLM * latent_inputs.GLM.layers, (32,)),
    "move_rows/kv656_and_index": Case(
        [[_op("move_rows", inputs.Moves, layouts=("KV656", "INDEX_FP8"))]],
        (32, 256),
        has_baseline=True,
    ),
    **{
        f"select_top_k/{top_k}_of_{longest}{'_crowded' * crowded}": _beside_mean(
            _select(top_k=top_k, longest=longest, crowded=crowded), (32,)
        )
        for top_k in (512, 2048)
        for longest in (4096, 65536, selection_inputs.MAX_TOKENS)
        for crowded in (False, True)
    },
    **{
        f"select_prefill/{top_k}": _beside_mean(
            _op("select_prefill", selection_inputs.PrefillScores, top_k=top_k),
            (1024, 8192),
            bytes_read=4 * selection_inputs.PREFILL_SCORES,
        )
        for top_k in (512, 2048)
    },
    "unrotate_output": _beside_mean(_UNROTATE),
    "rotate_query/bf16": _beside_mean(_op("rotate_query", latent_inputs.RotaryQuery)),
    "norm_low_rank/v4": _beside_mean(_op("norm_low_rank", v4_inputs.LowRank)),
    "concat_keys": _beside_mean(_op("concat_keys", latent_inputs.KeyParts), (256, 8192)),
    "block_window_indices": _beside_mean(
        _op("block_window_indices", v4_inputs.DraftBlocks), (1, 32, 256)
    ),
    "qnorm_rope_kv_insert/v41": _beside_mean(
        _op("qnorm_rope_kv_insert", inputs.QueryAndWindow, norm_q=False)
    ),
    **{
        f"compress_latent/{ratio}": _beside_mean(
            _op("compress_latent", v4_inputs.LatentCompressor, ratio=ratio)
        )
        for ratio in (1, 2)
    },
    **{f"step/whole_v4_flash_{n}": _whole_v4_step(n) for n in _CONTEXTS},
    **{f"step/whole_v32_{n}": _whole_latent_step(latent_inputs.V32, n) for n in _CONTEXTS},
    **{f"step/whole_glm5_{n}": _whole_latent_step(latent_inputs.GLM, n) for n in _CONTEXTS},
}
