"""Every function and method of vLLM that the plugin replaces.

A table maps a place, as "module:attribute", to the name of its replacement, which gets vLLM's own
function as its first argument. tests/vllm/test_seams.py fails when vLLM's side of one changes.
"""

import functools
import operator
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from attnprep import errors

TESTED_VERSIONS = ("0.36",)
Stock = Callable[..., Any]  # vLLM's own function.

_V4 = "vllm.models.deepseek_v4"
_V41 = "vllm.models.deepseek_v41"
_V32 = "vllm.models.deepseek_v32"
_LAYERS = "vllm.model_executor.layers"
_MLA = "vllm.v1.attention.backends.mla"
_GPU = "vllm.v1.worker.gpu"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"

# In `config`, and in every process.
START = {"vllm.engine.arg_utils:EngineArgs.create_engine_config": "create_engine_config"}

# In `pages.Pages`, each for one phase of a worker's start.
MEMORY = {"vllm.v1.worker.gpu_worker:request_memory": "request_memory"}
ALLOCATION = {f"{_GPU}.attn_utils:allocate_kv_cache": "allocate_kv_cache"}
WARM_UP = {f"{_GPU}.warmup:_WarmupBlockIds.alloc": "warm_up_blocks"}

# In `scheduler.BlockPool`, while the scheduler is made.
POOL = {"vllm.v1.core.kv_cache_coordinator:BlockPool": "over"}

# In `chunks.WholePools`, if the model pools its index keys.
CHUNKS = {f"{_SCHEDULER}._clip_prefill_chunk_end": "clip"}

_INDEXER = {
    "vllm._custom_ops:cp_gather_indexer_k_quant_cache": "gather_index_keys",
    f"{_LAYERS}.indexer_topk:SparseIndexerTopk.forward": "top_k.decode",
    f"{_LAYERS}.indexer_topk:SparseIndexerTopk.forward_prefill": "top_k.prefill",
}

_WINDOWED = _INDEXER | {
    f"{_V4}.nvidia.ops.o_proj:fused_inv_rope_fp8_quant": "unrotate",
    f"{_LAYERS}.sparse_attn_indexer:SparseAttnIndexer.forward": "index",
    f"{_MLA}.sparse_swa:DeepseekSparseSWAMetadata.get_prefill_chunk_plan": "chunk_plan",
}

# In `deepseek_v4.Kernels`, once the service's pages are bound.
DEEPSEEK_V4 = _WINDOWED | {
    f"{_V4}.attention:DeepseekV4Attention._split_qkv_and_norm": "norm",
    f"{_V4}.attention:DeepseekV4Attention._sparse_indexer_and_attn": "attend",
    f"{_V4}.nvidia.dspark:_insert_context_kv": "insert_context",
    f"{_V4}.attention:DeepseekV4Attention._fused_qnorm_rope_kv_insert": "insert",
    f"{_V4}.attention:DeepseekV4Indexer._q_rope_quant": "index_query",
    f"{_V4}.compressor:DeepseekCompressor.forward": "compress",
    f"{_V4}.nvidia.flashmla:compute_global_topk_indices_and_lens": "global_topk",
    f"{_V4}.nvidia.flashmla:dequantize_and_gather_k_cache": "gather",
    f"{_V4}.nvidia.flashmla:combine_topk_swa_indices": "combine",
    f"{_V4}.sparse_mla:DeepseekV4SparseMLAMetadataBuilder.build": "maps.build",
    f"{_V4}.sparse_mla:get_compressed_slot_mapping": "maps.compressed_slots",
    f"{_V4}.sparse_mla:_BUILD_C128A_TOPK_METADATA_KERNEL": "maps.compressed_indices",
    f"{_MLA}.indexer:DeepseekV32IndexerMetadataBuilder.build": "maps.build",
    f"{_MLA}.indexer:get_compressed_slot_mapping": "maps.compressed_slots",
    f"{_MLA}.sparse_swa:DeepseekSparseSWAMetadataBuilder.build": "maps.build",
    f"{_MLA}.sparse_swa:_COMPUTE_SWA_INDICES_AND_LENS_KERNEL": "maps.window_indices",
}

# In `deepseek_v41.Kernels`, likewise.
DEEPSEEK_V41 = _WINDOWED | {
    f"{_V41}.attention:DeepseekV4Attention._fused_qnorm_rope_kv_insert": "insert",
    f"{_V41}.attention:DeepseekV4Indexer.forward_q": "project_index_query",
    f"{_V41}.attention:indexer_k_norm_rope_store": "insert_index_keys",
    f"{_V41}.compressor:CompressorMetadataBuilder.build": "build_ring",
    f"{_V41}.compressor:DeepseekCompressor.forward": "compress_latent",
    f"{_V41}.compressor:DeepseekCompressor.insert_cache": "insert_latent",
    f"{_V41}.nvidia.dspark:_insert_context_kv": "insert_context",
    f"{_V41}.nvidia.flashmla:compute_global_topk_indices_and_lens": "global_topk",
    f"{_V41}.nvidia.flashmla:dequantize_and_gather_k_cache": "gather",
    f"{_V41}.nvidia.flashmla:combine_topk_swa_indices": "combine",
    f"{_V41}.nvidia.specialized_decode.hopper.attention"
    ":compute_global_topk_indices_and_lens": "global_topk",
}

# In `dense_mla.Kernels`, likewise.
DENSE_MLA = {
    "vllm._custom_ops:concat_and_cache_mla": "insert",
    "vllm._custom_ops:gather_and_maybe_dequant_cache": "gather_context",
    f"{_LAYERS}.attention.mla_attention:MLACommonBaseImpl._concat_k_nope_k_pe": "concat_keys",
}

# In `deepseek_v32.Kernels`, likewise. GLM-5 has the same layers.
DEEPSEEK_V32 = _INDEXER | {
    f"{_V32}.attention:DeepseekV32Attention.forward": "forward",
    f"{_V32}.attention:DeepseekV32Attention._forward_sparse_mqa": "attend",
    f"{_V32}.attention:sparse_attn_indexer": "index",
    "vllm._custom_ops:concat_mla_q": "pack_query",
    "vllm._custom_ops:cp_gather_and_upconvert_fp8_kv_cache": "gather_packed",
    "vllm._custom_ops:gather_and_maybe_dequant_cache": "gather_context",
    f"{_MLA}.flashmla_sparse:triton_convert_req_index_to_global_index": "remap",
    f"{_LAYERS}.attention.sparse_mla_attention:triton_convert_req_index_to_global_index": "remap",
    f"{_LAYERS}.attention.sparse_mla_attention"
    ":SparseMLACommonImpl._convert_logical_to_physical_topk": "remap_for_group",
}

# In `graphs.Graphs`, if the kernels of decode steps run in the service.
PLANS = {
    f"{_GPU}.cudagraph_utils:CudaGraphManager.capture": "capture",
    f"{_GPU}.cudagraph_utils:CudaGraphManager.run_fullgraph": "run_fullgraph",
    f"{_GPU}.async_utils:AsyncOutput.get_output": "get_output",
}

# Code that stays vLLM's, but in whose order and arguments the replacements trust.
RELIED_ON = (
    f"{_LAYERS}.sparse_attn_indexer",
    f"{_V4}.attention",
    f"{_V41}.nvidia.ops.candidate_indexer",
    f"{_V41}.nvidia.specialized_decode.hopper.indexer",
    f"{_V32}.common.kernels",
    "vllm.models.glm5next.nvidia.sparse_indexer",
    "vllm.v1.core.block_pool:BlockPool.free_blocks",
    "vllm.v1.core.kv_cache_utils:FreeKVCacheBlockQueue",
)

# Classes of vLLM, each with the class of ours that is laid over it, and the methods overridden.
OVERRIDES = {
    "vllm.v1.worker.gpu_worker:Worker": (
        "attnprep.vllm.worker:Worker",
        (
            "init_device",
            "determine_available_memory",
            "initialize_from_config",
            "compile_or_warm_up_model",
            "execute_model",
            "reload_weights",
        ),
    ),
    _SCHEDULER: (
        "attnprep.vllm.scheduler:Scheduler",
        ("__init__", "schedule", "update_from_output"),
    ),
    "vllm.v1.core.block_pool:BlockPool": (
        "attnprep.vllm.scheduler:BlockPool",
        ("_insert_block_hash", "_remove_cached_block_hashes", "touch", "reset_prefix_cache"),
    ),
}


class _Replacement:
    """Takes a function's or a kernel object's place. The latter's attributes stay in reach."""

    def __init__(self, stock: Any, ours: Callable[..., Any]) -> None:
        self._stock = stock
        self._call = functools.partial(ours, stock)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self._call, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)


def locate(place: str) -> tuple[Any, str]:
    """Returns the module or class that has a place's attribute, and the attribute's name."""
    module, path = place.split(":")
    owner, _, name = path.rpartition(".")
    try:
        found = pkgutil.resolve_name(f"{module}:{owner}")
        getattr(found, name)
    except (ImportError, AttributeError) as error:
        raise errors.FailedPreconditionError(
            f"attnprep replaces {place}, which this vLLM lacks: {error}"
        ) from error
    return found, name


def install(table: Mapping[str, str], replacements: object) -> ExitStack:
    """Replaces a table's places. The result can be closed to put vLLM's own back."""
    undo = ExitStack()
    for place, replacement in table.items():
        owner, name = locate(place)
        stock = getattr(owner, name)
        setattr(owner, name, _Replacement(stock, operator.attrgetter(replacement)(replacements)))
        undo.callback(setattr, owner, name, stock)
    return undo


def layered_name(module: str, base: str) -> str:
    """Returns the name under which vLLM's other processes get `layered(..., base)` of a module."""
    return f"{module}.{base.replace('.', '/')}"


def layered(ours: type, name: str) -> type:
    """Returns `ours` laid over the class that the last part of a `layered_name` stands for."""
    if "/" not in name:
        raise AttributeError(name)
    return type(
        f"Attnprep{ours.__name__}", (ours, pkgutil.resolve_name(name.replace("/", "."))), {}
    )
