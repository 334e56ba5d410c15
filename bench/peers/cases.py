"""What is compared, and at which sizes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from bench.peers import inputs, latent_inputs
from bench.peers.side import Side, Work


@dataclasses.dataclass(frozen=True)
class Operation:
    method: str
    make_inputs: Callable[[inputs.Batch], Any]


@dataclasses.dataclass(frozen=True)
class Case:
    """Stages run in order. The operations of one do not depend on each other."""

    stages: list[list[Operation]]
    tokens: tuple[int, ...] = (1, 32, 256, 8192)
    has_baseline: bool = False  # No peer has a kernel for it, so torch.compile stands in.

    @property
    def is_single(self) -> bool:
        return sum(map(len, self.stages)) == 1

    @property
    def has_indexer(self) -> bool:
        rotated = (_INDEX_QUERY, _INDEX_QUERY_MXFP4, _COMPRESS_INDEX)
        return any(op in rotated for stage in self.stages for op in stage)

    def is_offered_by(self, side: Side) -> bool:
        return all(hasattr(side, op.method) for stage in self.stages for op in stage)


def prepare(side: Side, stage: list[Operation], batch: inputs.Batch) -> list[Work]:
    """Raises NotImplementedError if the side has no kernel for this form of an operation."""
    return [getattr(side, op.method)(op.make_inputs(batch)) for op in stage]


def _op(method: str, make_inputs: Callable[..., Any], **settings: Any) -> Operation:
    return Operation(method, functools.partial(make_inputs, **settings))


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
}
