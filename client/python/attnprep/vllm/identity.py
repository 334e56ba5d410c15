"""All that a block's bytes and its hash depend on. The keys appear in the log of a cold start."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import resolve_none_hash_seed

import attnprep


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def of_settings(config: Any, rank: int) -> dict[str, str]:
    """What is known before the model takes any memory."""
    model, cache = config.model_config, config.cache_config
    # The file itself: a newer Transformers would add defaults to the parsed form.
    file = get_hf_file_to_dict("config.json", model.hf_config_path or model.model, model.revision)
    hashes = "off"
    if cache.enable_prefix_caching:
        seed = resolve_none_hash_seed(get_hash_fn_by_name(cache.prefix_caching_hash_algo))
        hashes = _digest(cache.prefix_caching_hash_algo, seed, config.num_hash_lookahead_tokens)
    return {
        "model config": _digest(
            file or model.hf_config.to_dict(), model.hf_overrides, model.quantization
        ),
        "ranks": f"{rank} of {config.parallel_config.world_size}",
        "hashes": hashes,
        "cache dtype": cache.cache_dtype,
        "drafts": str(config.num_speculative_tokens),
        "memory settings": _digest(
            cache.resolved_gpu_memory_utilization,
            cache.kv_cache_memory_bytes,
            cache.num_gpu_blocks_override,
        ),
    }


def of_contents(
    models: Iterable[torch.nn.Module], plan: Any, views: list[dict[str, Any]]
) -> dict[str, str]:
    """What is known once the weights are loaded and vLLM has laid its pages out."""
    weights = [
        (f"{n}.{name}", tensor)
        for n, model in enumerate(models)
        for name, tensor in model.named_parameters()
        if not tensor.is_meta  # Of a part that is not loaded.
    ]
    groups = [(group.block_size, sorted(group.layer_names)) for group in plan.kv_cache_groups]
    # An opaque page does not show how recurrent state lies in it.
    states = {
        name: (spec.shapes, spec.dtypes)
        for group in plan.kv_cache_groups
        for name, spec in group.kv_cache_specs.items()
        if hasattr(spec, "shapes")
    }
    return {
        "weights": attnprep.fingerprint(weights),
        "layout": _digest(
            views, groups, states, plan.hash_block_size, plan.cache_hit_alignment_tokens
        ),
    }


def difference(old: Mapping[str, str], new: Mapping[str, str]) -> str | None:
    """Says why pages that were written under `old` cannot serve under `new`."""
    changed = [name for name, value in new.items() if old.get(name) != value]
    if not changed:
        return None
    return f"its cache was written with other {', '.join(changed)}" if old else "its cache is empty"
