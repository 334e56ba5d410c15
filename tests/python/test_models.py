"""A config means what it means to Transformers, and a cache keeps the limits that it states."""

import copy
import threading
from typing import Any

import pytest
import torch
import transformers
from helpers import V4, ints, only_cpu
from stored import GLM, SMALL, set_weights
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

import attnprep

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    "rope",
    [
        YARN,
        {**YARN, "mscale": 0.7},
        {**YARN, "mscale_all_dim": 0.7},
        {**YARN, "mscale": 1.0, "mscale_all_dim": 0.5},
        {**YARN, "attention_factor": 1.0},
        {**YARN, "attention_factor": 1.3, "truncate": False, "beta_fast": 16.0},
        {"rope_type": "linear", "factor": 2.0},
    ],
)
def test_rope_is_that_of_transformers(client: attnprep.Client, rope: Any) -> None:
    config = {**GLM, "rope_parameters": {**rope, "rope_theta": 1e6}}
    cache = client.create_cache("glm", config=config, **SMALL)
    theirs = transformers.AutoConfig.for_model(**copy.deepcopy(config), num_key_value_heads=2)
    cos, sin = glm.GlmMoeDsaRotaryEmbedding(theirs)(torch.zeros(1), torch.arange(1024)[None])
    expected = torch.cat([cos[0, :, :32], sin[0, :, :32]], 1)
    torch.testing.assert_close(cache.tensor("rope").cpu(), expected, rtol=0, atol=5e-4)
    with torch.device("meta"):
        scale = glm.GlmMoeDsaAttention(theirs, 0).scaling
    assert cache.info.model.config.softmax_scale == pytest.approx(scale)


@only_cpu
def test_added_yarn_lengthens_the_context(client: attnprep.Client) -> None:
    config = {**GLM, "max_position_embeddings": 4096, "rope_scaling": YARN}
    cache = client.create_cache("glm", config=config, **{**SMALL, "max_context": 16384})
    assert cache.tensor("rope").shape == (16384, 64) and cache.info.model.config.rope.base == 1e6


@only_cpu
def test_a_config_may_be_larger_than_a_message(client: attnprep.Client) -> None:
    config = {**GLM, "quantization_config": {"ignore": ["x" * 100] * 400_000}}
    assert len(client.create_cache("glm", config=config, **SMALL).info.model.layers) == 2


@only_cpu
def test_two_way_image_spans_are_refused_by_name(client: attnprep.Client) -> None:
    config = {**V4, "vision_n_layers": 32}
    with pytest.raises(attnprep.InvalidArgumentError, match="vision"):
        client.create_cache("vision", config=config, **SMALL)
    assert client.create_cache("vision", config=config, causal_only=True, **SMALL).created


def test_the_default_workspace_covers_a_cache_or_refuses_it() -> None:
    with attnprep.LocalService(device="cpu") as service, attnprep.Client(service.address) as client:
        spec = {"preset": "deepseek-v3.2", "layer_count": 1, "max_sequences": 1}
        with pytest.raises(attnprep.FailedPreconditionError, match="workspace"):
            client.create_cache("v32", max_step_tokens=32768, **spec)
        assert client.list_caches() == []

        config = {**GLM, "index_topk": 2048, "max_position_embeddings": 1 << 20}
        cache = client.create_cache("glm", config=config, layer_count=1, max_sequences=1)
        runner, start = set_weights(attnprep.ModelRunner(cache)), (1 << 20) - 1
        values = {
            "positions": ints(client, [start], torch.int64),
            "token_to_request": ints(client, [0]),
            "context.slots": ints(client, [127], torch.int64),
            "context.table": ints(client, [[1] * 16384]),  # One page stands for all.
        }
        runner.begin(attnprep.Batch(values, [start], [1], 0))
        out = runner.prefill(0, runner.chunks(0)[0], top_k=ints(client, [[start] + [-1] * 2047]))
        assert len(out["gathered_kv"]) == 1 << 20 and out["indices"][0, 0] == start


def test_a_failed_creation_leaves_anothers_cache_alone() -> None:
    spec = {"config": GLM, **SMALL, "max_context": 16384, "open_existing": True}
    with (
        attnprep.LocalService(device="cpu", max_regions=1) as service,
        attnprep.Client(service.address) as full,
    ):
        held = full.create_cache("first", **spec)  # Its connection can open no other.

        def fail(name: str) -> None:
            with pytest.raises(attnprep.ResourceExhaustedError):
                full.create_cache(name, **spec)

        fail("alone")
        for name in map(str, range(10)):
            with attnprep.Client(service.address) as engine:
                (failing := threading.Thread(target=fail, args=[name])).start()
                engine.create_cache(name, **spec)
                failing.join()
        assert {cache.name for cache in full.list_caches()} == {held.name, *map(str, range(10))}


def test_a_batchs_table_goes_before_the_caches(client: attnprep.Client) -> None:
    runner = attnprep.ModelRunner(client.create_cache("glm", config=GLM, **SMALL))
    set_weights(runner, 1)
    ones = lambda *shape: client.share(torch.ones(1, *shape, dtype=torch.bfloat16))  # noqa: E731
    heads, index_heads = runner.layers.model.heads, runner.layers.model.config.index_n_heads
    given = {"q_nope": ones(heads, 512), "q_rope": ones(heads, 64), "latent": ones(512)}
    given |= {"k_rope": ones(64), "index_k": ones(128), "index_q": ones(index_heads, 128)}
    given["index_weights"] = ones(index_heads)
    at = ints(client, [0], torch.int64)
    values = {"positions": at, "context.slots": at}
    doubling = client.share(torch.tensor([[2.0] * 32 + [0.0] * 32]))
    for extra, expected in (({}, 1), ({"rope": doubling}, 2)):
        runner.begin(attnprep.Batch(values | extra))
        assert (runner.prepare(0, **given)["q_out"][0, 0, 512:] == expected).all()


@only_cpu
@pytest.mark.parametrize("config", [V4, GLM])
def test_chunks_are_as_large_as_fits(client: attnprep.Client, config: Any) -> None:
    spec = {**SMALL, "max_sequences": 8, "managed": True}
    runner = attnprep.ModelRunner(client.create_cache("kv", config=config, **spec))
    with attnprep.Sequences("kv", client.address) as sequences:
        runner.begin(sequences.append({sequences.create(str(n)).id: 64 for n in range(4)}))
    for layer in runner.layers.model.layers:
        [chunk] = runner.chunks(layer.index)
        top_k = {"top_k": ints(client, [[-1] * layer.top_k] * 256)} if layer.top_k else {}
        outputs = [*runner.prefill_keys(layer.index, chunk).values()]
        outputs += runner.prefill(layer.index, chunk, **top_k).values()
        taken = sum(output.nbytes for output in outputs)
        assert len(runner.chunks(layer.index, taken - 1)) > 1
        assert len(runner.chunks(layer.index, int(1.4 * taken))) == 1
