"""GLM-5.3-Flash against Transformers, whose fp32 model keeps its own cache."""

import contextlib
import functools
import io

import generate
import pytest
import torch
from quantized import round_fp8
from small_models import make_model, make_prompt
from stored import exported

import attnprep
from attnprep.transformers import Adapter

SPEC = {"max_context": 512, "max_sequences": 3, "max_step_tokens": 256, "padded_heads": 2}
# Chunks end inside a pool of four, and the third crosses a page. Top-k takes 128 tokens.
LENGTH, CHUNK, DECODED, TOP_K = 300, 103, 6, 128
BF16 = 0.02


@functools.cache
def checkpoint(device):
    model, text = make_model("glm5_next", device, tiny=True), make_prompt(LENGTH, device)
    with torch.no_grad():
        return model, text, model(text).logits


@functools.cache
def cost_of_fp8(device):
    """The mean error before selection, if Transformers' own latents are rounded."""
    model, text, expected = checkpoint(device)
    with torch.no_grad(), contextlib.ExitStack() as hooks:
        for layer in model.get_decoder().layers[1:3]:
            norm = layer.self_attn.kv_a_layernorm
            hooks.enter_context(norm.register_forward_hook(lambda *call: round_fp8(call[2], 128)))
        return generate.distances(model(text).logits, expected)[:TOP_K].mean()


@pytest.mark.parametrize("in_process", [False, True], ids=["calls", "in_process"])
@pytest.mark.parametrize("kv_format", ["bf16", "kv656"])
def test_logits_are_those_of_transformers(client, kv_format, in_process):
    model, text, expected = checkpoint(client.device)
    with Adapter(model, client, "kv", in_process=in_process, kv_format=kv_format, **SPEC) as served:
        logits, prefilled = (
            generate.logits_of(model, text, served.past(str(decoded)), CHUNK, decoded)
            for decoded in (DECODED, 1)
        )
    errors = generate.distances(logits, expected)[:TOP_K]
    print(f"{kv_format}: mean {errors.mean():.2%}; FP8 alone {cost_of_fp8(client.device):.2%}")
    assert errors.mean() < generate.TOLERANCE * cost_of_fp8(client.device)
    assert kv_format != "bf16" or errors.max() < BF16
    assert generate.distances(logits, prefilled)[-DECODED:-1].median() < 0.01


@pytest.mark.parametrize("shift", [0, 1], ids=["right", "wrong_ape"])
def test_it_selects_the_pools_that_transformers_does(client, monkeypatch, shift):
    model, text, _ = checkpoint(client.device)
    indexer, selections = model.get_decoder().layers[1].self_attn.indexer, []
    with torch.no_grad(), indexer.register_forward_hook(lambda *call: selections.append(call[2])):
        model(text)
    with Adapter(model, client, "kv", **SPEC) as served:
        served.runner.layers.set_weights(
            1, index_ape=indexer.index_kpool_compress_ape.roll(shift, 0)
        )
        prefill = served.runner.prefill

        def watched(layer, chunk, top_k):
            selections.append(top_k.clone())
            return prefill(layer, chunk, top_k=top_k)

        monkeypatch.setattr(served.runner, "prefill", watched)
        generate.logits_of(model, text, served.past("text"), LENGTH - 45, 1)
    # The last tokens take fewer than half of their pools.
    theirs = selections[0][0, -45:-1, :TOP_K:4] // 4
    agreeing = (selections[-1][:, :, None] == theirs[:, None]).any(2).float().mean()
    print(f"{agreeing:.1%} of the pools agree")
    assert (agreeing > 0.95) == (shift == 0)


def test_requests_of_one_batch_have_their_own_state(client):
    model, text, expected = checkpoint(client.device)
    batch = torch.stack([text[0, :30], text[0, :30].roll(11)])
    mask = torch.ones_like(batch)
    mask[1, :11] = 0
    with Adapter(model, client, "kv", kv_format="bf16", **SPEC) as served:
        past = served.past("long", "short")
        first = model(batch, attention_mask=mask, past_key_values=past)
        at = torch.tensor([[30], [19]], device=client.device)
        second = model(text[0, at], past_key_values=past)
    assert generate.distances(first.logits[1, 11:], expected[0, :19]).max() < BF16
    assert generate.distances(second.logits, expected[0, at]).max() < BF16


def test_a_fork_and_an_export_go_on_from_inside_a_pool(client):
    model, text, expected = checkpoint(client.device)

    def error_after_70(served, key):
        logits = model(text[:, 70:TOP_K], past_key_values=served.past(key)).logits
        return generate.distances(logits, expected[:, 70:TOP_K]).max()

    with Adapter(model, client, "source", kv_format="bf16", **SPEC) as served:
        model(text[:, :70], past_key_values=(past := served.past("text")))
        data = exported(served.sequences, "text")
        served.sequences.fork(past.ids[0], "fork")
        model(text[:, :9], past_key_values=past)
        assert error_after_70(served, "fork") < BF16
    with Adapter(model, client, "target", kv_format="bf16", **SPEC) as served:
        served.sequences.load(io.BytesIO(data))
        assert error_after_70(served, "text") < BF16


def test_generate_goes_on_with_a_key_and_refuses_images(client):
    model, text, _ = checkpoint(client.device)
    options = {"max_new_tokens": 3, "do_sample": False}
    with Adapter(model, client, "kv", kv_format="bf16", **SPEC) as served:
        first = model.generate(text[:, :21], past_key_values=served.past("chat"), **options)
        both = model.generate(first, past_key_values=served.past("chat"), **options)
        with pytest.raises(attnprep.InvalidArgumentError, match="pixel_values"):
            model(text, pixel_values=torch.zeros(1, 1), past_key_values=served.past("image"))
    assert both.equal(model.generate(text[:, :21], max_new_tokens=6, do_sample=False))
