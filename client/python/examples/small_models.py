"""The families with their real head sizes and every layer type, but seeded random weights."""

from typing import Any

import torch
import transformers

FAMILIES = ("deepseek_v4", "deepseek_v32", "glm_moe_dsa")
VOCABULARY = 512
_SMALL_VISION = {
    "hidden_size": 16,
    "num_heads": 1,
    "out_hidden_size": 16,
    "projection_intermediate_size": 16,
}


def _settings(family: str, tiny: bool) -> dict[str, Any]:
    """Tiny models have few heads and select few rows, so that a CPU can run them."""
    heads = 2 if tiny else 128 if family == "deepseek_v32" else 64
    shared = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64 if tiny else 1024,
        "q_lora_rank": 32 if tiny else 256,
        "num_attention_heads": heads,
        "index_n_heads": 8 if tiny else 32 if family == "glm_moe_dsa" else 64,
        "moe_intermediate_size": 32,
        # Every expert is taken, so that no rounding error can change the route.
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "eos_token_id": None,
    }
    yarn = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
    if family == "deepseek_v4":
        ratios = [0, 4, 128] if tiny else [0, 4, 128, 4, 128]
        return shared | {
            "num_hidden_layers": len(ratios),
            "compress_ratios": ratios,
            "index_topk": 32 if tiny else 512,
            "o_groups": 2,
            "o_lora_rank": 32 if tiny else 256,
            "num_hash_layers": 0,
            "rope_parameters": yarn | {"factor": 16.0, "original_max_position_embeddings": 65536},
        }
    shared |= {
        "num_key_value_heads": heads,
        "index_topk": 128 if tiny else 2048,
        "intermediate_size": 64,
        "n_group": 1,
        "topk_group": 1,
    }
    if family == "glm5_next":
        text = shared | {
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention", *["full_attention"] * 2, "linear_attention"],
            "indexer_types": ["full", "full", "shared", "full"],
            "index_kpool": 4,
            "linear_num_heads": 2,
            "linear_head_dim": 16,
            "pad_token_id": None,
        }
        return {"text_config": text, "vision_config": {"depth": 0, **_SMALL_VISION}}
    if family == "deepseek_v3":
        del shared["index_topk"], shared["index_n_heads"]
        shared["max_position_embeddings"] = 163840
    if family in ("deepseek_v32", "deepseek_v3"):
        stretch = {"factor": 40.0, "original_max_position_embeddings": 4096}
        gain = {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}
        return shared | {"num_hidden_layers": 2, "rope_parameters": yarn | stretch | gain}
    return shared | {
        "num_hidden_layers": 3,
        "indexer_types": ["full", "shared", "full"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }


@torch.no_grad()
def make_model(family: str, device: torch.device, tiny: bool) -> Any:
    """Returns an fp32 model in which every weight matters. Each call gives the same one."""
    config = transformers.AutoConfig.for_model(family, **_settings(family, tiny))
    sees = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with device:
        model = auto.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.normal_(1.0 if name.endswith("weight") else 0.0, 0.2, generator=generator)
        elif name.endswith(("position_bias", "compress_ape", "embed_tokens.weight")):
            weight.normal_(generator=generator)
        else:
            weight.normal_(0, weight.shape[-1] ** -0.5, generator=generator)
    return model.eval()


def make_prompt(tokens: int, device: torch.device, seed: int = 1) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (1, tokens), generator=generator).to(device)
