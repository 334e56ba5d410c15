"""Configs of the plugin's models with small experts, and random checkpoints for them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

Config = dict[str, Any]
Weights = dict[str, torch.Tensor]

VOCAB = 512
_INNER, _EXPERTS = 256, 8
_WITH_IMAGES = ("deepseek_v41", "glm5_next")
_YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1, "factor": 16}
_YARN |= {"original_max_position_embeddings": 4096}
_COMMON = {
    "vocab_size": VOCAB, "qk_rope_head_dim": 64, "index_head_dim": 128, "rope_theta": 10000,
    "moe_intermediate_size": _INNER, "n_routed_experts": _EXPERTS, "num_experts_per_tok": 2,
    "n_shared_experts": 1, "norm_topk_prob": True, "topk_method": "noaux_tc", "hidden_act": "silu",
    "rms_norm_eps": 1e-6, "max_position_embeddings": 65536, "num_nextn_predict_layers": 1,
    "bos_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": False, "torch_dtype": "bfloat16",
}  # fmt: skip
_DSPARK = {
    "dspark_block_size": 5, "dspark_markov_rank": 64, "dspark_noise_token_id": 2,
    "dspark_target_layer_ids": [1, 2], "num_nextn_predict_layers": 3,
}  # fmt: skip
_WINDOWED = _COMMON | {
    "head_dim": 512, "num_attention_heads": 64, "num_key_value_heads": 1, "o_groups": 8,
    "o_lora_rank": 1024, "sliding_window": 128, "index_topk": 512, "hc_mult": 4,
    "compress_rope_theta": 160000, "rope_scaling": _YARN,
}  # fmt: skip
_LATENT = _COMMON | {
    "kv_lora_rank": 512, "intermediate_size": _INNER, "n_group": 1,
    "topk_group": 1, "scoring_func": "sigmoid", "first_k_dense_replace": 1000,
}  # fmt: skip

_V3 = _LATENT | {
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3",
    "num_hidden_layers": 61, "hidden_size": 7168, "q_lora_rank": 1536, "num_attention_heads": 128,
    "qk_nope_head_dim": 128, "v_head_dim": 128,
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}  # fmt: skip
_V4 = _WINDOWED | {
    "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4",
    "num_hidden_layers": 43, "hidden_size": 4096, "q_lora_rank": 1024, "index_n_heads": 64,
    "num_hash_layers": 0, "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
}  # fmt: skip

# The attention layers are those of V4-Flash, V4.1-Flash, V3.2, GLM-5, GLM-5.3-Flash, V3 and K2.
_REAL: dict[str, Config] = {
    "v4": _V4,
    "v4_dspark": _V4 | _DSPARK,
    "v41": _WINDOWED | _DSPARK | {
        "architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41",
        "num_hidden_layers": 40, "hidden_size": 5120, "q_lora_rank": 1280, "index_n_heads": 32,
        "compress_ratios": [0, 0, *[2] * 18, *[1] * 20, 0, 0, 0], "rms_norm_eps": 1e-20,
        "kv_source_layer_ids": [2, 8, 14, 20],
        "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
        "candidate_source_layer_id": 20, "candidate_topk_blocks": 2048, "candidate_block_size": 8,
        "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "swiglu_limit": 10.0,
        "routed_scaling_factor": 1.5, "scoring_func": "sqrtsoftplus",
    },
    "v32": _V3 | {
        "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32",
        "index_n_heads": 64, "index_topk": 2048,
    },
    "glm": _LATENT | {
        "architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa",
        "num_hidden_layers": 78, "hidden_size": 6144, "q_lora_rank": 2048, "index_n_heads": 32,
        "num_attention_heads": 64, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_topk": 2048,
        "rope_theta": 1000000, "rope_interleave": True, "indexer_rope_interleave": True,
    },
    "glm53": _LATENT | {
        "architectures": ["Glm5NextForConditionalGeneration"], "model_type": "glm5_next",
        "num_hidden_layers": 45, "hidden_size": 4096, "q_lora_rank": 1536, "index_n_heads": 32,
        "num_attention_heads": 64, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0,
        "v_head_dim": 256, "index_topk": 2048, "index_kpool": 4, "mla_use_nope": True,
        "linear_num_heads": 64, "linear_head_dim": 128, "mhc": False, "pad_token_id": 2,
        "indexer_rope_interleave": True, "num_nextn_predict_layers": 0,
        "layer_types": [f"{'linear' if n % 4 < 3 else 'indexed'}_attention" for n in range(45)],
        "mlp_layer_types": ["dense"] * 45,
    },
    "v3": _V3,
    "k2": _V3 | {"model_type": "kimi_k2", "num_attention_heads": 64, "rope_theta": 50000},
}  # fmt: skip


def real(family: str) -> Config:
    return _REAL[family]


def shallow(family: str) -> Config:
    """One layer of each kind, with the head counts that FlashMLA and DeepGEMM insist on."""
    config = real(family)
    if config["model_type"] == "deepseek_v4":
        return config | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0]}
    if config["model_type"] == "deepseek_v41":
        return config | {
            "num_hidden_layers": 5, "compress_ratios": [0, 2, 2, 1, 1, 0, 0, 0],
            "kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3, 4],
            "candidate_source_layer_id": 3, "candidate_topk_blocks": 256,
        }  # fmt: skip
    kinds = {name: config[name][2:4] for name in config if name.endswith("layer_types")}
    return config | kinds | {"num_hidden_layers": 2, "hidden_size": 4096}


def tiny(family: str) -> Config:
    """Small enough for Triton's interpreter. Eight index heads keep the index keys aligned."""
    config = shallow(family) | {"hidden_size": 256, "q_lora_rank": 128, "num_attention_heads": 2}
    if "compress_ratios" in config:
        config |= {"o_groups": 2, "o_lora_rank": 128, "index_n_heads": 2, "index_topk": 64}
        short = {"sliding_window": 32, "index_topk": 16, "candidate_topk_blocks": 4}
        return config | (short if family == "v41" else {})
    if "linear_num_heads" in config:
        config |= {"linear_num_heads": 2, "linear_head_dim": 32}
    return config | ({"index_n_heads": 8, "index_topk": 128} if "index_topk" in config else {})


def options(family: str) -> list[str]:
    """What `vllm serve` needs for a family."""
    return ["--language-model-only"] if real(family)["model_type"] in _WITH_IMAGES else []


def write(folder: Path, config: Config, seed: int | None = 0) -> Path:
    """Writes a model whose tokens are t0, t1... Without a seed it has no weights."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"num_key_value_heads": config["num_attention_heads"]} | config
    (folder / "config.json").write_text(json.dumps(_as_published(config)))
    tokenizer = Tokenizer(models.WordLevel({f"t{i}": i for i in range(VOCAB)}, unk_token="t2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "t0", "eos_token": "t1"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    if seed is not None:
        make = _v4_weights if "compress_ratios" in config else _latent_weights
        generator = torch.Generator().manual_seed(seed)
        weights = make(config, _Random(lambda *shape: torch.randn(shape, generator=generator)))
        save_file(weights, folder / "model.safetensors")
    return folder


def _as_published(config: Config) -> Config:
    if config["model_type"] not in _WITH_IMAGES:
        return config
    outer = {name: config[name] for name in ("architectures", "model_type", "torch_dtype")}
    return outer | {"text_config": config}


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
    v41 = config["model_type"] == "deepseek_v41"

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
        if ratio == 1:
            del parts["wgate"]
        return _within("", parts, ".weight") | ({} if v41 else {"ape": r.normal(ratio, rows)})

    def layer(ratio: int, n: int = -1) -> Weights:
        indexes = n in config["index_source_layer_ids"] if v41 else ratio == 4
        compresses = n in config["kv_source_layer_ids"] if v41 else ratio > 0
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
        if v41 and compresses:
            parts |= {"attn.indexer.wk": r.matrix(128, 512), "attn.indexer.k_norm": r.norm(128)}
        if indexes:
            parts["attn.indexer.wq_b"] = r.matrix(index_heads * 128, rank)
            parts["attn.indexer.weights_proj"] = r.matrix(index_heads, hidden)
        # A large bias fixes the choice of experts, since a flipped one would drown what tests seek.
        rest = {"attn.attn_sink": r.normal(heads), "ffn.gate.bias": 10.0 * torch.arange(_EXPERTS)}
        if compresses:
            rest |= _within("attn.compressor.", compressor(ratio, 512))
        if ratio == 4:
            rest |= _within("attn.indexer.compressor.", compressor(4, 128))
        return _within("", parts, ".weight") | rest | mix("hc_attn", 24, 3) | mix("hc_ffn", 24, 3)

    ends = {"embed": r.matrix(VOCAB, hidden, hidden**0.5), "head": r.matrix(VOCAB, hidden, 3)}
    weights = _within("", ends | {"norm": r.norm(hidden)}, ".weight")
    if v41:
        weights |= {f"image_{name}": r.normal(hidden) for name in ("start", "end", "newline")}
    else:
        weights |= mix("hc_head", 4, 1)
    for n, ratio in enumerate(config["compress_ratios"][: config["num_hidden_layers"]]):
        weights |= _within(f"layers.{n}.", layer(ratio, n))
    if markov := config.get("dspark_markov_rank"):
        for n in range(3):
            weights |= _within(f"mtp.{n}.", layer(0))
        draft = {
            "0.main_proj": r.matrix(hidden, hidden * len(config["dspark_target_layer_ids"])),
            "0.main_norm": r.norm(hidden), "2.norm": r.norm(hidden),
            "2.markov_head.markov_w1": r.matrix(VOCAB, markov),
            "2.markov_head.markov_w2": r.matrix(VOCAB, markov),
            "2.confidence_head.proj": r.matrix(1, hidden + markov).float(),
        }  # fmt: skip
        weights |= {} if v41 else _within("mtp.2.", mix("hc_head", 4, 1))
        return weights | _within("mtp.", draft, ".weight")
    draft = {name: r.norm(hidden) for name in ("enorm", "hnorm", "norm")}
    draft |= {name: r.matrix(hidden, hidden) for name in ("e_proj", "h_proj")}
    draft |= {"emb.tok_emb": ends["embed"].clone(), "head": ends["head"].clone()}
    return weights | _within(
        "mtp.0.", _within("", draft, ".weight") | layer(0) | mix("hc_head", 4, 1)
    )


def _mla_weights(config: Config, r: _Random) -> Weights:
    hidden, rank = config["hidden_size"], config["q_lora_rank"]
    heads, value = config["num_attention_heads"], config["v_head_dim"]
    nope, rope = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    parts = {
        "q_a_proj": r.matrix(rank, hidden), "q_a_layernorm": r.norm(rank),
        "q_b_proj": r.matrix(heads * (nope + rope), rank),
        "kv_a_proj_with_mqa": r.matrix(512 + rope, hidden), "kv_a_layernorm": r.norm(512),
        "kv_b_proj": r.matrix(heads * (nope + value), 512),
        "o_proj": r.matrix(hidden, heads * value, 2),
    }  # fmt: skip
    rest: Weights = {}
    if index_heads := config.get("index_n_heads"):
        parts |= {
            "indexer.wq_b": r.matrix(index_heads * 128, rank),
            "indexer.wk": r.matrix(128, hidden), "indexer.k_norm": r.norm(128),
            "indexer.weights_proj": r.matrix(index_heads, hidden),
        }  # fmt: skip
    if pool := config.get("index_kpool"):
        pooling = {"ape": r.normal(pool, 128), "gate": r.matrix(128, hidden)}
        rest |= _within("indexer.index_kpool_compress_", pooling)
    return _within("", parts, ".weight") | rest


def _linear_weights(config: Config, r: _Random) -> Weights:
    hidden, heads, size = (
        config[n] for n in ("hidden_size", "linear_num_heads", "linear_head_dim")
    )
    parts = {"b_proj": r.matrix(heads, hidden), "o_norm": r.norm(size)}
    parts["o_proj"] = r.matrix(hidden, heads * size, 2)
    for name in "qkv":
        parts[f"{name}_proj"] = r.matrix(heads * size, hidden)
        parts[f"{name}_conv1d"] = r.normal(heads * size, 1, 4)
    for name in "fg":
        parts[f"{name}_a_proj"] = r.matrix(size, hidden)
        parts[f"{name}_b_proj"] = r.matrix(heads * size, size)
    # The state fades slowly, so that its loss shows many tokens later.
    fading = {"A_log": torch.zeros(heads), "dt_bias": torch.full((heads * size,), -6.0)}
    return _within("", parts, ".weight") | fading


def _latent_weights(config: Config, r: _Random) -> Weights:
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    root = "model.language_model." if config["model_type"] in _WITH_IMAGES else "model."
    embed, head = r.matrix(VOCAB, hidden, hidden**0.5), r.matrix(VOCAB, hidden, 3)
    ends = {f"{root}embed_tokens": embed, "lm_head": head, f"{root}norm": r.norm(hidden)}
    weights = _within("", ends, ".weight")
    for n in range(layers + config["num_nextn_predict_layers"]):
        linear = "layer_types" in config and config["layer_types"][n] == "linear_attention"
        attention = (_linear_weights if linear else _mla_weights)(config, r)
        parts = {"mlp.down_proj": r.matrix(hidden, _INNER)}
        parts |= {f"mlp.{name}_proj": r.matrix(_INNER, hidden) for name in ("gate", "up")}
        parts |= {f"{name}_layernorm": r.norm(hidden) for name in ("input", "post_attention")}
        if n == layers:  # The draft layer.
            parts |= {name: r.norm(hidden) for name in ("enorm", "hnorm", "shared_head.norm")}
            parts |= {"embed_tokens": embed.clone(), "shared_head.head": head.clone()}
            parts["eh_proj"] = r.matrix(hidden, 2 * hidden)
        layer = _within("self_attn.", attention) | _within("", parts, ".weight")
        if "indexer.k_norm.weight" in attention:
            layer["self_attn.indexer.k_norm.bias"] = r.norm(128) - 1
        weights |= _within(f"{root}layers.{n}.", layer)
    return weights
