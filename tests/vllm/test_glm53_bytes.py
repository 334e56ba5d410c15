"""GLM-5.3-Flash's layer calls give the index keys, queries and indices of vLLM's own kernels."""

import pytest
import torch
from same_bytes import assert_same_bytes, blank
from vllm.models.glm5next.nvidia.ops import kpool_compress as stock

import attnprep

LENGTH, POOL, TOP_K, HEADS = 62, 4, 16, 2
CONFIG = {
    "model_type": "glm5_next",
    "num_hidden_layers": 1,
    "layer_types": ["full_attention"],
    "num_attention_heads": 1,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "index_n_heads": HEADS,
    "index_head_dim": 128,
    "index_topk": TOP_K,
    "index_kpool": POOL,
    "max_position_embeddings": 256,
}
SHAPES = {
    "q_nope": (1, 512),
    "latent": (512,),
    "index_k": (128,),
    "index_gate": (128,),
    "index_q": (HEADS, 128),
    "index_weights": (HEADS,),
}


class Layer:
    """vLLM normalizes the keys before it pools them, so here the engine does too."""

    def __init__(self, client, **spec):
        spec |= {"max_sequences": 32, "max_step_tokens": 64, "engine_norms": True}
        cache = client.create_cache("kv", config=CONFIG, **spec)
        self.runner = attnprep.ModelRunner(cache, in_process=True)
        self.ape = torch.randn(POOL, 128)
        self.runner.layers.set_weights(0, index_ape=self.ape)
        self.inputs = {n: torch.randn(LENGTH, *shape).bfloat16() for n, shape in SHAPES.items()}

    def prepare(self, start, stop):
        """All pools keep position p in slot p."""
        positions = torch.arange(start, stop)
        values = {"positions": positions, "token_to_request": torch.zeros_like(positions).int()}
        for pool in ("context", "state4"):
            values |= {f"{pool}.slots": positions, f"{pool}.table": torch.arange(16).int()[None]}
        self.runner.begin(attnprep.Batch(values, [start], [stop - start], 0))
        return self.runner.prepare(0, **{name: x[start:stop] for name, x in self.inputs.items()})


@pytest.mark.parametrize("index_format", ["index_fp8", "index_fp8_packed"])
def test_pooled_keys(client, monkeypatch, index_format):
    monkeypatch.setattr(stock, "mqa_logits_use_mx_scales", lambda: index_format != "index_fp8")
    layer = Layer(client, index_format=index_format)
    for start, stop in [(0, 7), (7, 8), (8, 9), (9, 22), (22, LENGTH)]:
        layer.prepare(start, stop)
    ours, pools = layer.runner.layers.pages(0, "index")[:1], LENGTH // POOL
    k, gate = layer.inputs["index_k"], layer.inputs["index_gate"]

    prefilled = blank(ours)
    by_pool = (x[: POOL * pools].view(pools, POOL, 128) for x in (k, gate))
    stock.kpool_compress_and_write_cache(prefilled, *by_pool, layer.ape, torch.arange(pools), POOL)
    assert_same_bytes(ours.squeeze(2), prefilled)

    decoded, ring = blank(ours), torch.zeros(1, 2, POOL, 128).bfloat16()
    positions = torch.arange(LENGTH).int()[None]
    slots = torch.where(positions % POOL == POOL - 1, positions // POOL, -1)
    stock.kpool_decode_update_and_maybe_write_cache_batched(
        decoded, ring, positions % POOL, k[None], gate[None], layer.ape, slots, positions, POOL
    )
    assert_same_bytes(ours.squeeze(2), decoded)


def test_the_rotated_query_and_its_weights(client):
    layer = Layer(client)
    ours = layer.prepare(0, LENGTH)
    values, scales = stock.fwht128_quant_fp8(layer.inputs["index_q"].view(-1, 128))
    assert_same_bytes(ours["index_q_out"].view(-1, 128), values)
    weights = layer.inputs["index_weights"] * scales.view(LENGTH, HEADS) * (128 * HEADS) ** -0.5
    torch.testing.assert_close(ours["index_weights_out"], weights, rtol=1e-6, atol=0)


def test_pools_become_tokens_and_the_open_pool_follows(client):
    layer, lengths = Layer(client), torch.arange(LENGTH).int() + 1
    layer.prepare(0, LENGTH)
    chunk = layer.runner.chunks(0)[0]
    ours = layer.runner.prefill(0, chunk, scores=torch.randn(LENGTH, LENGTH // POOL))
    tokens = stock.expand_pools_and_append_tail(ours["top_k_out"], lengths, POOL)
    assert torch.equal(ours["indices"][:, : tokens.shape[1]], tokens)
    assert torch.equal(ours["lengths"], (tokens >= 0).sum(1).int())
