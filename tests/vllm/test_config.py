"""What the option does to vLLM's configuration."""

import pytest
import vllm
from bench.engine import models
from vllm.engine.arg_utils import EngineArgs

import attnprep

DSPARK = {"method": "dspark", "num_speculative_tokens": 5}
GLM53 = {"family": "glm53", "language_model_only": True}
PLAN = {"kernels": "plan"}


def configure(folder, settings=True, family="v32", changes=None, **options):
    model = models.write(folder, models.tiny(family) | (changes or {}), seed=None)
    options = {"max_model_len": 1024, "enforce_eager": True, "tokenizer_mode": "hf"} | options
    arguments = EngineArgs(model=str(model), additional_config={"attnprep": settings}, **options)
    return arguments.create_engine_config()


def test_changes_nothing_unless_asked(tmp_path):
    assert "attnprep" not in configure(tmp_path, False).parallel_config.worker_cls
    config = configure(tmp_path)
    assert config.parallel_config.worker_cls.startswith("attnprep")
    assert not config.cache_config.enable_extensible_kv_cache


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"enable_extensible_kv_cache": True}, "--enable-extensible-kv-cache"),
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ({"data_parallel_size": 2}, "--data-parallel-size"),
        ({"dtype": "float16"}, "--dtype"),
        ({"block_size": 256}, "--block-size 256"),
        ({"enable_lora": True}, "--enable-lora"),
        ({"kv_offloading_size": 1}, "--kv-offloading-size"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "method ngram"),
        ({"settings": {"kernels": "plan"}}, "kernels=plan without full CUDA graphs"),
        ({"changes": {"architectures": ["DeepseekV2ForCausalLM"]}}, "DeepseekV2ForCausalLM"),
        ({"changes": {"architectures": ["DeepseekV3ForCausalLM"]}}, "index_topk in DeepseekV3"),
        ({"family": "v3", "kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8"),
        ({"family": "v3", "settings": PLAN}, "kernels=plan for DeepseekV3"),
        ({"family": "v41", "changes": {"vision_n_layers": 2}}, "add --language-model-only"),
        (GLM53 | {"kv_cache_dtype": "fp8"}, "dtype fp8"),
        (GLM53 | {"long_prefill_token_threshold": 3}, "--long-prefill-token-threshold below 4"),
        (GLM53 | {"max_num_batched_tokens": 3, "max_num_seqs": 1}, "batched-tokens below 4"),
        ({"family": "v4_dspark", "speculative_config": DSPARK, "settings": PLAN}, "with dspark"),
    ],
)
def test_refuses_by_name(tmp_path, options, words):
    with pytest.raises(attnprep.InvalidArgumentError, match=f"cannot serve with.*{words}"):
        configure(tmp_path, **options)


def test_an_untested_version_needs_the_override(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    with pytest.raises(attnprep.FailedPreconditionError, match=r"this is 0\.37\.0"):
        configure(tmp_path)
    assert configure(tmp_path, {"untested_vllm": True}).scheduler_config.scheduler_cls
