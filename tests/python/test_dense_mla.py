"""DeepSeek-V3 and Kimi K2 against Transformers, whose fp32 model keeps its own cache."""

import functools
import io
import json
from typing import Any

import generate
import pytest
import torch
import transformers
from helpers import only_cpu
from small_models import make_model, make_prompt
from stored import exported
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3

import attnprep
from attnprep.transformers import Adapter

# Prefill in steps of 60 crosses pages, and its context is expanded in up to three parts.
SPEC = {"max_context": 256, "max_sequences": 2, "max_step_tokens": 64}
LENGTH, CHUNK, DECODED = 150, 60, 6


@functools.cache
def checkpoint(device: torch.device) -> tuple[Any, torch.Tensor, torch.Tensor]:
    model, text = make_model("deepseek_v3", device, tiny=True), make_prompt(LENGTH, device)
    with torch.no_grad():
        return model, text, model(text).logits


@pytest.mark.parametrize("in_process", [False, True], ids=["calls", "in_process"])
@pytest.mark.parametrize(("kv_format", "bound"), [("bf16", 0.02), ("fp8", 0.1)])
def test_logits_are_those_of_transformers(
    client: attnprep.Client, kv_format: str, bound: float, in_process: bool
) -> None:
    model, text, expected = checkpoint(client.device)
    with Adapter(model, client, "v3", in_process=in_process, kv_format=kv_format, **SPEC) as served:
        logits = generate.logits_of(model, text, served.past("text"), CHUNK, DECODED)
    errors = generate.distances(logits, expected)
    print(f"{kv_format}: mean {errors.mean():.2%}, worst {errors.max():.2%}")
    assert errors.max() < bound


def test_requests_of_one_batch_see_only_their_own_rows(client: attnprep.Client) -> None:
    model, text, expected = checkpoint(client.device)
    batch = torch.stack([text[0, :30], text[0, :30].roll(11)])
    mask = torch.ones_like(batch)
    mask[1, :11] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with Adapter(model, client, "v3", **SPEC) as served:
        past = served.past("long", "short")
        first = model(batch, attention_mask=mask, position_ids=positions, past_key_values=past)
        at = torch.tensor([[30], [19]], device=client.device)
        second = model(text[0, at], position_ids=at, past_key_values=past)
    assert generate.distances(first.logits[1, 11:], expected[0, :19]).max() < 0.02
    assert generate.distances(second.logits, expected[0, at]).max() < 0.02


def test_a_sequence_goes_on_after_an_export(client: attnprep.Client) -> None:
    model, text, expected = checkpoint(client.device)
    with Adapter(model, client, "source", **SPEC) as served:
        generate.logits_of(model, text[:, :100], served.past("text"), CHUNK, 1)
        data = exported(served.sequences, "text")
    with Adapter(model, client, "target", **SPEC) as served:
        served.sequences.load(io.BytesIO(data))
        logits = model(text[:, 100:], past_key_values=served.past("text")).logits
    assert generate.distances(logits, expected[:, 100:]).max() < 0.02


def yarn(theta: float, factor: float, beta_fast: float) -> dict[str, Any]:
    gain = {"mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
    ramp = {"factor": factor, "beta_fast": beta_fast, "beta_slow": 1.0}
    return {"rope_type": "yarn", "rope_theta": theta, **ramp, **gain}


@only_cpu
@pytest.mark.parametrize(
    ("name", "rope", "scale"),
    [
        ("deepseek-v3", yarn(1e4, 40.0, 32.0), 0.13523378),
        ("kimi-k2", yarn(5e4, 32.0, 1.0), 0.13086080),
        ("kimi_k25", yarn(5e4, 64.0, 32.0), 0.14467963),
    ],
)
def test_each_model_has_its_frequencies_and_scale(
    client: attnprep.Client, name: str, rope: dict[str, Any], scale: float
) -> None:
    positions = int(4096 * rope["factor"])
    theirs = transformers.AutoConfig.for_model(
        "deepseek_v3", rope_parameters=rope, max_position_embeddings=positions
    )
    source: dict[str, Any] = {"preset": name}
    if name == "kimi_k25":
        whole = transformers.AutoConfig.for_model(name, text_config=theirs.to_dict())
        source = {"config": json.loads(whole.to_json_string(use_diff=False))}
    cache = client.create_cache("dense", **source, **SPEC, layer_count=1, tensor_parallel_size=8)
    cos, sin = v3.DeepseekV3RotaryEmbedding(theirs)(torch.zeros(1), torch.arange(256)[None])
    expected = torch.cat([cos[0, :, :32], sin[0, :, :32]], 1)
    torch.testing.assert_close(cache.tensor("rope"), expected, rtol=0, atol=1e-4)
    assert cache.info.model.config.softmax_scale == pytest.approx(scale)
