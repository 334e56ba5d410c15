"""Small caches and inputs, and the float64 formulas that results are checked against."""

import time
import urllib.request

import pytest
import torch

from attnprep import ops

IMPORTED = 'attnprep_memory_bytes{use="imported"}'
only_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)
only_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)

V4 = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_attention_heads": 2,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "index_n_heads": 4,
    "index_head_dim": 128,
    "index_topk": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 1024,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
}


def window_cache(client, name="window"):
    view = {"name": "kv", "format": "kv584", "page_rows": 64, "pages": 4}
    rope = {"name": "rope", "spec": {"max_positions": 256, "base": 10000}}
    return client.create_cache(name, layout={"views": [view], "rope_tables": [rope]})


def model_cache(client, name, config, **spec):
    """Its norm weights are 1 and its position embeddings 0."""
    spec = {"max_sequences": 4, "max_step_tokens": 512, "padded_heads": 2, **spec}
    cache = client.create_cache(name, config=config, **spec)
    for weight in cache.proto.tensors:
        if weight.startswith("layers."):
            cache.tensor(weight).fill_(1 if weight.endswith("norm") else 0)
    return cache


def v4_cache(client, name="v4", **spec):
    return model_cache(client, name, V4, **spec)


def randn(client, *shape, dtype=torch.bfloat16):
    return client.share(torch.randn(*shape).to(client.device, dtype))


def ints(client, values, dtype=torch.int32):
    return client.share(torch.as_tensor(values, dtype=dtype).to(client.device))


def v4_inputs(client, layer, tokens):
    inputs = {"q": randn(client, tokens, 2, 512), "kv": randn(client, tokens, 512)}
    if layer > 0:
        inputs["kv_score"] = randn(client, tokens, 2048 // layer, dtype=torch.float32)
    if layer == 1:
        inputs["index_kv_score"] = randn(client, tokens, 512, dtype=torch.float32)
        inputs["index_q"] = randn(client, tokens, 4, 128)
        inputs["index_weights"] = randn(client, tokens, 4)
    return inputs


def normalize(q, **fields):
    return ops.qnorm_rope_kv_insert(q=q, eps=1e-6, **fields)


def rms(x):
    x = x.double().cpu()
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def rotated(x, positions, base=10000):
    """Turns adjacent pairs of the last 64 elements. `positions` goes with the first axis."""
    x = x.double().cpu().clone()
    angles = torch.as_tensor(positions).cpu()[:, None] * base ** (-torch.arange(32.0).double() / 32)
    turn = torch.polar(torch.ones_like(angles), angles).view(len(x), *[1] * (x.dim() - 2), 32)
    x[..., -64:] = torch.view_as_real(torch.complex(x[..., -64::2], x[..., -63::2]) * turn).flatten(
        -2
    )
    return x


def assert_bf16(actual, expected):
    torch.testing.assert_close(actual.double().cpu(), expected, rtol=1e-2, atol=1e-2)


def assert_fp8(actual, expected):
    torch.testing.assert_close(actual.double().cpu(), expected, rtol=0.07, atol=1e-2)


def metric(service, name):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        service.metrics_url
    ) as page:
        lines = page.read().decode().splitlines()
    (value,) = (line.split()[-1] for line in lines if line.startswith(f"{name} "))
    return float(value)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
