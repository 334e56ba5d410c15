"""Turns the plugin on in vLLM's configuration, or refuses what it cannot honour."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from attnprep import errors
from attnprep.vllm import chunks, seams
from attnprep.vllm.settings import Settings


@dataclasses.dataclass(frozen=True)
class Family:
    """An architecture's module of kernels, and the settings that they have run with.

    Without a module, all kernels stay vLLM's and all pages are opaque.
    """

    module: str | None
    block_size: int | None
    kv_dtypes: tuple[str, ...] = ("auto", "bfloat16", "fp8", "fp8_e4m3", "fp8_ds_mla")
    drafts: tuple[str, ...] = ("mtp",)
    plans: bool = True


FAMILIES = {
    "DeepseekV4ForCausalLM": Family("deepseek_v4", 256, drafts=("mtp", "dspark")),
    "DeepseekV41ForCausalLM": Family("deepseek_v41", 64, drafts=("dspark",), plans=False),
    "DeepseekV32ForCausalLM": Family("deepseek_v32", 64),
    "GlmMoeDsaForCausalLM": Family("deepseek_v32", 64),
    "DeepseekV3ForCausalLM": Family("dense_mla", None, ("auto", "bfloat16"), plans=False),
    "Glm5NextForConditionalGeneration": Family(None, None, ("auto", "bfloat16"), (), plans=False),
}
_SPARSE_BACKENDS = {
    "FLASHMLA_SPARSE",
    "FLASH_ATTN_MLA_SPARSE",
    "FLASHMLA_SPARSE_DSV4",
    "FLASHMLA_SPARSE_DSV41",
}
_MAX_DRAFTS = 16
_CHUNK_LIMITS = (
    "max_num_batched_tokens",
    "max_num_scheduled_tokens",
    "long_prefill_token_threshold",
)


def create_engine_config(stock: Callable[..., Any], engine_args: Any, *args: Any, **kw: Any) -> Any:
    settings = Settings.of(engine_args.additional_config)
    if settings is None:
        return stock(engine_args, *args, **kw)
    import vllm

    if not settings.untested_vllm:
        check_version(vllm.__version__)
    _refuse(["--enable-extensible-kv-cache"] if engine_args.enable_extensible_kv_cache else [])
    engine_args.enable_extensible_kv_cache = False  # It would map the pages itself.
    config = stock(engine_args, *args, **kw)
    _refuse(list(_unsupported(config, settings)))
    settings.service(0, config.parallel_config.world_size)

    parallel, scheduler = config.parallel_config, config.scheduler_config
    base = scheduler.get_scheduler_cls()
    base_name = f"{base.__module__}.{base.__qualname__}"
    scheduler.scheduler_cls = seams.layered_name("attnprep.vllm.scheduler", base_name)
    parallel.worker_cls = seams.layered_name("attnprep.vllm.worker", parallel.worker_cls)
    return config


def check_version(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in seams.TESTED_VERSIONS:
        raise errors.FailedPreconditionError(
            f"attnprep is tested with vLLM {' and '.join(seams.TESTED_VERSIONS)}, but this is "
            f"{version}; to try it anyway, add --additional-config.attnprep.untested_vllm=true"
        )


def check_layers(layers: dict[str, Any]) -> None:
    """Refuses what is known only once a worker has made the model."""
    backends = [
        layer.get_attn_backend() for layer in layers.values() if hasattr(layer, "get_attn_backend")
    ]
    attending = {b.get_name() for b in backends if b.is_mla() and b.is_sparse()}
    _refuse([f"--attention-backend {name}" for name in sorted(attending - _SPARSE_BACKENDS)])
    if any(backend.get_name() == "DEEPSEEK_V41_SPARSE_INDEXER" for backend in backends):
        _refuse(["indexer_sparse_logits on this GPU"])


def check_plan(plan: Any) -> None:
    """A block that serves a hit at several places has several hashes, and a record has one."""
    if any(g.block_size > plan.cache_hit_alignment_tokens for g in plan.kv_cache_groups):
        _refuse(["prefix hits inside a block"])


def _refuse(names: list[str]) -> None:
    if names:
        raise errors.InvalidArgumentError(f"attnprep cannot serve with {'; '.join(names)}")


def _unsupported(config: Any, settings: Settings) -> Iterator[str]:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    attention, drafts = config.attention_config, config.speculative_config
    if model.architecture not in FAMILIES:
        yield f"the model {model.architecture}, which is none of {', '.join(FAMILIES)}"
        return
    family = FAMILIES[model.architecture]
    block_size, plan = family.block_size, settings.kernels == "plan"
    executor = parallel.distributed_executor_backend
    graphs = config.compilation_config.cudagraph_mode
    rules = {
        f"--dtype {model.dtype}": str(model.dtype) != "torch.bfloat16",
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype not in family.kv_dtypes,
        "--kv-cache-dtype-skip-layers": cache.kv_cache_dtype_skip_layers,
        f"--block-size {cache.block_size}, but only {block_size}": cache.user_specified_block_size
        and block_size not in (None, cache.block_size),
        "--prefix-match-unit": cache.prefix_match_unit,
        f"indexer_kv_dtype {attention.indexer_kv_dtype}": attention.indexer_kv_dtype
        not in ("auto", "fp8"),
        "indexer_decode_cp": attention.indexer_decode_cp,
        "hisparse_config": attention.hisparse_config,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--nnodes": parallel.nnodes > 1,
        "--device-ids; use CUDA_VISIBLE_DEVICES": parallel.assigned_physical_gpu_ids,
        f"--distributed-executor-backend {executor}": executor not in ("uni", "mp"),
        "--enable-dbo": parallel.use_ubatching,
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        # Their pages or weights change in ways that a block's hash does not show.
        "--enable-lora": config.lora_config,
        "--enable-sleep-mode": model.enable_sleep_mode,
        "--weight-transfer-config": config.weight_transfer_config,
        "--kv-transfer-config or --kv-offloading-size": config.kv_transfer_config,
        "images; add --language-model-only": model.supports_multimodal_inputs,
        "a vision tower": family.module == "deepseek_v4"
        and bool(getattr(model.hf_config, "vision_n_layers", 0)),
        f"index_topk in {model.architecture}": family.module == "dense_mla"
        and hasattr(model.hf_config, "index_topk"),
        "VLLM_MLA_DISABLE or is_causal=false": not model.use_mla,
        f"--runner {model.runner_type}": model.runner_type != "generate",
        "attnprep.kernels=plan without full CUDA graphs": plan
        and (model.enforce_eager or not graphs.has_full_cudagraphs()),
        f"attnprep.kernels=plan for {model.architecture}": plan and not family.plans,
    }
    pool = chunks.pool_tokens(config)
    for limit in _CHUNK_LIMITS:
        tokens = getattr(config.scheduler_config, limit) or pool
        rules[f"--{limit.replace('_', '-')} below {pool}"] = tokens < pool
    if drafts is not None:
        method = drafts.method
        others = f", but only {' or '.join(family.drafts)}" if family.drafts else ""
        rules[f"the speculative method {method}{others}"] = method not in family.drafts
        rules["attnprep.kernels=plan with dspark"] = plan and method == "dspark"
        rules[f"more than {_MAX_DRAFTS} drafts"] = drafts.num_speculative_tokens > _MAX_DRAFTS
    yield from (name for name, given in rules.items() if given)
