"""Small managed caches with real rows, for the tests of what is stored and moved."""

import io
from typing import Any

import torch

import attnprep

GLM = {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 192,
    "index_n_heads": 2,
    "index_head_dim": 128,
    "index_topk": 8,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 16384,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
SMALL = {"max_context": 1024, "max_sequences": 4, "max_step_tokens": 512, "padded_heads": 2}


def set_weights(runner: attnprep.ModelRunner, norm: float = 1) -> attnprep.ModelRunner:
    """The weights that are no norm's become 0."""
    for layer in runner.layers.model.layers:
        for name in layer.weights:
            like = runner.cache.tensor(f"layers.{layer.index}.{name}")
            value = norm if name.endswith("norm") else 0
            runner.layers.set_weights(layer.index, **{name: torch.full_like(like, value)})
    return runner


def managed(
    client: attnprep.Client, name: str = "kv", config: Any = GLM, norm: float = 1, **spec: Any
) -> tuple[attnprep.ModelRunner, attnprep.Sequences]:
    cache = client.create_cache(name, config=config, **{**SMALL, "managed": True, **spec})
    return set_weights(attnprep.ModelRunner(cache), norm), attnprep.Sequences(name, client.address)


def feed(
    runner: attnprep.ModelRunner,
    sequences: attnprep.Sequences,
    sequence: int,
    count: int,
    **numbers: float,
) -> None:
    """Commits so many random tokens."""
    model, device = runner.layers.model, runner.cache.client.device
    step = sequences.append({sequence: count})
    runner.begin(step)
    for layer in model.layers:
        shapes = {
            "q": (model.heads, 512),
            "kv": (512,),
            "kv_score": (2048 if layer.ratio == 4 else 1024,),
            "q_nope": (model.heads, 512),
            "q_rope": (model.heads, 64),
            "latent": (512,),
            "k_rope": (64,),
            "index_k": (128,),
            "index_kv_score": (512,),
            "index_q": (model.config.index_n_heads, 128),
            "index_weights": (model.config.index_n_heads,),
        }
        inputs = {}
        for name in sorted({hole.name for hole in layer.prepare.holes} & set(shapes)):
            dtype = torch.float32 if name.endswith("score") else torch.bfloat16
            inputs[name] = runner.share(torch.randn(count, *shapes[name]).to(device, dtype))
        runner.prepare(layer.index, **inputs, **numbers)
    runner.end()
    sequences.commit(step)


def exported(sequences: attnprep.Sequences, key: str | bytes) -> bytes:
    sequences.save(sequences.get(key).id, file := io.BytesIO())
    return file.getvalue()


def contents(sequences: attnprep.Sequences) -> dict[bytes, bytes]:
    """Every row, length and recorded token, by key."""
    return {sequence.key: exported(sequences, sequence.key) for sequence in sequences.all()}
