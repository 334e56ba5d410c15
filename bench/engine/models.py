"""Configs of DeepSeek-V4, V3.2 and GLM-5 with small experts, and random checkpoints for them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

Config = dict[str, Any]
Weights = dict[str, torch.Tensor]

FAMILIES = ("v4", "v32", "glm")
VOCAB = 512
_INNER, _EXPERTS = 256, 8
_YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1, "factor": 16}
_YARN |= {"original_max_position_embeddings": 4096}
_COMMON = {
    "vocab_size": VOCAB, "qk_rope_head_dim": 64, "index_head_dim": 128, "rope_theta": 10000,
    "moe_intermediate_size": _INNER, "n_routed_experts": _EXPERTS, "num_experts_per_tok": 2,
    "n_shared_experts": 1, "norm_topk_prob": True, "topk_method": "noaux_tc", "hidden_act": "silu",
    "rms_norm_eps": 1e-6, "max_position_embeddings": 65536, "num_nextn_predict_layers": 1,
    "bos_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": False, "torch_dtype": "bfloat16",
}  # fmt: skip
_LATENT = _COMMON | {
    "kv_lora_rank": 512, "index_topk": 2048, "intermediate_size": _INNER, "n_group": 1,
    "topk_group": 1, "scoring_func": "sigmoid", "first_k_dense_replace": 1000,
}  # fmt: skip

# The attention layers are those of V4-Flash, V3.2 and GLM-5.
_REAL: dict[str, Config] = {
    "v4": _COMMON | {
        "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4",
        "num_hidden_layers": 43, "hidden_size": 4096, "q_lora_rank": 1024, "head_dim": 512,
        "num_attention_heads": 64, "num_key_value_heads": 1, "o_groups": 8, "o_lora_rank": 1024,
        "sliding_window": 128, "index_n_heads": 64, "index_topk": 512, "num_hash_layers": 0,
        "hc_mult": 4, "compress_rope_theta": 160000, "rope_scaling": _YARN,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    },
    "v32": _LATENT | {
        "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32",
        "num_hidden_layers": 61, "hidden_size": 7168, "q_lora_rank": 1536, "index_n_heads": 64,
        "num_attention_heads": 128, "qk_nope_head_dim": 128, "v_head_dim": 128,
        "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "glm": _LATENT | {
        "architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa",
        "num_hidden_layers": 78, "hidden_size": 6144, "q_lora_rank": 2048, "index_n_heads": 32,
        "num_attention_heads": 64, "qk_nope_head_dim": 192, "v_head_dim": 256,
        "rope_theta": 1000000, "rope_interleave": True, "indexer_rope_interleave": True,
    },
}  # fmt: skip


def real(family: str) -> Config:
    return _REAL[family]


def shallow(family: str) -> Config:
    """One layer of each kind, with the head counts that FlashMLA and DeepGEMM insist on."""
    if family == "v4":
        return real(family) | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0]}
    return real(family) | {"num_hidden_layers": 2, "hidden_size": 4096}


def tiny(family: str) -> Config:
    """Small enough for Triton's interpreter. Eight index heads keep the index keys aligned."""
    config = shallow(family) | {"hidden_size": 256, "q_lora_rank": 128, "num_attention_heads": 2}
    if family == "v4":
        return config | {"o_groups": 2, "o_lora_rank": 128, "index_n_heads": 2, "index_topk": 64}
    return config | {"index_n_heads": 8, "index_topk": 128}


def write(folder: Path, config: Config, seed: int | None = 0) -> Path:
    """Writes a model whose tokens are t0, t1... Without a seed it has no weights."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"num_key_value_heads": config["num_attention_heads"]} | config
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({f"t{i}": i for i in range(VOCAB)}, unk_token="t2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "t0", "eos_token": "t1"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    if seed is not None:
        make = _v4_weights if config["model_type"] == "deepseek_v4" else _latent_weights
        generator = torch.Generator().manual_seed(seed)
        weights = make(config, _Random(lambda *shape: torch.randn(shape, generator=generator)))
        save_file(weights, folder / "model.safetensors")
    return folder


class _Random:
    def __init__(self, normal: Callable[..., torch.Tensor]) -> None:
        self.normal = normal

    def matrix(self, rows: int, columns: int, gain: float = 1) -> torch.Tensor:
        return self.normal(rows, columns).mul_(gain * columns**-0.5).bfloat16()

    def norm(self, width: int) -> torch.Tensor:
        return self.normal(width).mul_(0.1).add_(1).bfloat16()


def _within(prefix: str, weights: Weights, suffix: str = "") -> Weights:
    return {f"{prefix}{name}{suffix}": tensor for name, tensor in weights.items()}


def _v4_weights(config: Config, r: _Random) -> Weights:
    hidden, rank, heads = (
        config["hidden_size"],
        config["q_lora_rank"],
        config["num_attention_heads"],
    )
    groups, index_heads = config["o_groups"], config["index_n_heads"]

    def mix(name: str, rows: int, scales: int) -> Weights:
        return {
            f"{name}_fn": r.matrix(rows, 4 * hidden).float(),
            f"{name}_base": 0.1 * r.normal(rows),
            f"{name}_scale": torch.full((scales,), 0.1),
        }

    def compressor(ratio: int, width: int) -> Weights:
        rows = width * (2 if ratio == 4 else 1)
        parts = {
            "wkv": r.matrix(rows, hidden),
            "wgate": r.matrix(rows, hidden),
            "norm": r.norm(width),
        }
        return _within("", parts, ".weight") | {"ape": r.normal(ratio, rows)}

    def layer(ratio: int) -> Weights:
        parts = {
            "attn_norm": r.norm(hidden), "ffn_norm": r.norm(hidden),
            "attn.wq_a": r.matrix(rank, hidden), "attn.q_norm": r.norm(rank),
            "attn.wkv": r.matrix(512, hidden), "attn.kv_norm": 2 * r.norm(512),
            "attn.wq_b": r.matrix(heads * 512, rank),
            "attn.wo_a": r.matrix(groups * config["o_lora_rank"], heads * 512 // groups),
            "attn.wo_b": r.matrix(hidden, groups * config["o_lora_rank"], 2),
            "ffn.gate": r.matrix(_EXPERTS, hidden),
        }  # fmt: skip
        for expert in [*(f"experts.{e}" for e in range(_EXPERTS)), "shared_experts"]:
            up = {name: r.matrix(_INNER, hidden) for name in ("w1", "w3")}
            parts |= _within(f"ffn.{expert}.", up | {"w2": r.matrix(hidden, _INNER)})
        if ratio == 4:
            parts["attn.indexer.wq_b"] = r.matrix(index_heads * 128, rank)
            parts["attn.indexer.weights_proj"] = r.matrix(index_heads, hidden)
        # A large bias fixes the choice of experts, since a flipped one would drown what tests seek.
        rest = {"attn.attn_sink": r.normal(heads), "ffn.gate.bias": 10.0 * torch.arange(_EXPERTS)}
        if ratio:
            rest |= _within("attn.compressor.", compressor(ratio, 512))
        if ratio == 4:
            rest |= _within("attn.indexer.compressor.", compressor(4, 128))
        return _within("", parts, ".weight") | rest | mix("hc_attn", 24, 3) | mix("hc_ffn", 24, 3)

    ends = {"embed": r.matrix(VOCAB, hidden, hidden**0.5), "head": r.matrix(VOCAB, hidden, 3)}
    weights = _within("", ends | {"norm": r.norm(hidden)}, ".weight") | mix("hc_head", 4, 1)
    for n, ratio in enumerate(config["compress_ratios"][:-1]):
        weights |= _within(f"layers.{n}.", layer(ratio))
    draft = {name: r.norm(hidden) for name in ("enorm", "hnorm", "norm")}
    draft |= {name: r.matrix(hidden, hidden) for name in ("e_proj", "h_proj")}
    draft |= {"emb.tok_emb": ends["embed"].clone(), "head": ends["head"].clone()}
    return weights | _within(
        "mtp.0.", _within("", draft, ".weight") | layer(0) | mix("hc_head", 4, 1)
    )


def _latent_weights(config: Config, r: _Random) -> Weights:
    hidden, rank, heads = (
        config["hidden_size"],
        config["q_lora_rank"],
        config["num_attention_heads"],
    )
    nope, value, layers = (
        config["qk_nope_head_dim"],
        config["v_head_dim"],
        config["num_hidden_layers"],
    )
    embed, head = r.matrix(VOCAB, hidden, hidden**0.5), r.matrix(VOCAB, hidden, 3)
    ends = {"model.embed_tokens": embed, "lm_head": head, "model.norm": r.norm(hidden)}
    weights = _within("", ends, ".weight")
    for n in range(layers + 1):
        attention = {
            "q_a_proj": r.matrix(rank, hidden), "q_a_layernorm": r.norm(rank),
            "q_b_proj": r.matrix(heads * (nope + 64), rank),
            "kv_a_proj_with_mqa": r.matrix(576, hidden), "kv_a_layernorm": r.norm(512),
            "kv_b_proj": r.matrix(heads * (nope + value), 512),
            "o_proj": r.matrix(hidden, heads * value, 2),
            "indexer.wq_b": r.matrix(config["index_n_heads"] * 128, rank),
            "indexer.wk": r.matrix(128, hidden), "indexer.k_norm": r.norm(128),
            "indexer.weights_proj": r.matrix(config["index_n_heads"], hidden),
        }  # fmt: skip
        parts = _within("self_attn.", attention) | {"mlp.down_proj": r.matrix(hidden, _INNER)}
        parts |= {f"mlp.{name}_proj": r.matrix(_INNER, hidden) for name in ("gate", "up")}
        parts |= {f"{name}_layernorm": r.norm(hidden) for name in ("input", "post_attention")}
        if n == layers:  # The draft layer.
            parts |= {name: r.norm(hidden) for name in ("enorm", "hnorm", "shared_head.norm")}
            parts |= {"embed_tokens": embed.clone(), "shared_head.head": head.clone()}
            parts["eh_proj"] = r.matrix(hidden, 2 * hidden)
        weights |= _within(f"model.layers.{n}.", parts, ".weight")
        weights[f"model.layers.{n}.self_attn.indexer.k_norm.bias"] = r.norm(128) - 1
    return weights
