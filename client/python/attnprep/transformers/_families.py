"""Where each family of Transformers keeps its weights and projections."""

import abc
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]


class Attention(abc.ABC):
    """What is left of an attention module once attnprep does its preprocessing."""

    sinks: torch.Tensor | None = None

    def __init__(self, module: Any) -> None:
        self.module = module

    def numbers(self) -> dict[str, float]:
        """The inputs of `prepare` that are not tensors."""
        return {}

    @abc.abstractmethod
    def weights(self) -> Tensors:
        """The layer's weights that the cache holds."""

    @abc.abstractmethod
    def project(self, x: torch.Tensor) -> Tensors:
        """Makes the inputs of `prepare` from hidden states [T, hidden]."""

    @abc.abstractmethod
    def finish(self, attended: torch.Tensor, rope: torch.Tensor) -> torch.Tensor:
        """Makes hidden states from attention's [T, H, 512] and the tokens' RoPE rows."""

    def returned(self, output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """What the module's own `forward` would return."""
        return output, None


def _kv_score(compressor: Any, x: torch.Tensor) -> torch.Tensor:
    return torch.cat([compressor.kv_proj(x), compressor.gate_proj(x)], -1).float()


class DeepseekV4(Attention):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.sinks = module.sinks
        self._compressor = module.compressor
        self._indexer = getattr(module.compressor, "indexer", None)

    def weights(self) -> Tensors:
        weights = {"kv_norm": self.module.kv_norm.weight}
        for prefix, compressor in (("", self._compressor), ("index_", self._indexer)):
            if compressor is not None:
                weights[f"{prefix}ape"] = compressor.position_bias
                weights[f"{prefix}compress_norm"] = compressor.kv_norm.weight
        return weights

    def project(self, x: torch.Tensor) -> Tensors:
        module = self.module
        low_rank = module.q_a_norm(module.q_a_proj(x)).to(x.dtype)
        inputs = {
            "q": module.q_b_proj(low_rank).view(len(x), -1, 512).bfloat16(),
            "kv": module.kv_proj(x).bfloat16(),
        }
        if self._compressor is not None:
            inputs["kv_score"] = _kv_score(self._compressor, x)
        if self._indexer is not None:
            inputs["index_kv_score"] = _kv_score(self._indexer, x)
            inputs["index_q"] = self._indexer.q_b_proj(low_rank).view(len(x), -1, 128).bfloat16()
            inputs["index_weights"] = self._indexer.scorer.weights_proj(x).float()
        return inputs

    def finish(self, attended: torch.Tensor, rope: torch.Tensor) -> torch.Tensor:
        # The values were the rotated keys, so the query's rotation is taken off the result.
        pairs = torch.view_as_complex(attended[..., 448:].unflatten(-1, (32, 2)))
        pairs *= torch.complex(rope[:, :32], -rope[:, 32:])[:, None]
        module = self.module
        groups = attended.reshape(len(attended), module.config.o_groups, -1)
        low_rank = module.o_a_proj(groups.to(module.o_b_proj.weight.dtype))
        output: torch.Tensor = module.o_b_proj(low_rank.flatten(1))
        return output


class DeepseekV3(Attention):
    def _up(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The up-projections of keys and values, each [H, width, 512]."""
        module = self.module
        both = module.kv_b_proj.weight.view(module.num_heads, -1, module.kv_lora_rank)
        return both[:, : module.qk_nope_head_dim], both[:, module.qk_nope_head_dim :]

    def numbers(self) -> dict[str, float]:
        return {"kv_norm_eps": self.module.kv_a_layernorm.variance_epsilon}

    def weights(self) -> Tensors:
        return {"kv_norm": self.module.kv_a_layernorm.weight}

    def queries(self, x: torch.Tensor) -> torch.Tensor:
        """Returns [T, H, width], with the rotary part last and not yet rotated."""
        module = self.module
        q: torch.Tensor = (
            module.q_proj(x) if module.q_lora_rank is None else module.q_b_proj(self._low_rank(x))
        )
        return q.view(len(x), module.num_heads, -1)

    def _low_rank(self, x: torch.Tensor) -> Any:
        return self.module.q_a_layernorm(self.module.q_a_proj(x))

    def latents(self, x: torch.Tensor) -> Tensors:
        """The inputs of `prepare` that are stored."""
        kv = self.module.kv_a_proj_with_mqa(x).bfloat16()
        return {"latent": kv[:, :512], "k_rope": kv[:, 512:]}

    def expand(self, latent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the heads' own keys and their values, each [rows, H, width]."""
        module = self.module
        both = module.kv_b_proj(latent.to(module.kv_b_proj.weight.dtype))
        both = both.view(len(latent), module.num_heads, -1)
        return both[..., : module.qk_nope_head_dim], both[..., module.qk_nope_head_dim :]

    def project(self, x: torch.Tensor) -> Tensors:
        q = self.queries(x)
        nope = self.module.qk_nope_head_dim
        absorbed = q[..., :nope].transpose(0, 1) @ self._up()[0]
        return self.latents(x) | {
            "q_nope": absorbed.bfloat16().transpose(0, 1),
            "q_rope": q.bfloat16()[..., nope:],
        }

    def finish(self, attended: torch.Tensor, rope: torch.Tensor) -> torch.Tensor:
        up = self._up()[1]
        return self.merge(torch.einsum("thl,hvl->thv", attended.to(up.dtype), up))

    def merge(self, heads: torch.Tensor) -> torch.Tensor:
        """Makes hidden states from attention over expanded values."""
        output: torch.Tensor = self.module.o_proj(heads.flatten(1))
        return output


class DeepseekV32(DeepseekV3):
    def weights(self) -> Tensors:
        weights = super().weights()
        if (indexer := self.module.indexer) is not None:
            weights.update(index_norm=indexer.k_norm.weight, index_norm_bias=indexer.k_norm.bias)
        return weights

    def project(self, x: torch.Tensor) -> Tensors:
        inputs = super().project(x)
        if (indexer := self.module.indexer) is not None:
            weights = indexer.weights_proj
            inputs["index_k"] = indexer.wk(x).bfloat16()
            inputs["index_q"] = indexer.wq_b(self._low_rank(x)).view(len(x), -1, 128).bfloat16()
            inputs["index_weights"] = weights(x.to(weights.weight.dtype)).float()
        return inputs


class GlmMoeDsa(DeepseekV32):
    def returned(self, output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # The last would hand the selection on to the next layer, but the step keeps it.
        return output, None, None


class Glm5Next(GlmMoeDsa):
    """Its layers with sparse attention."""

    def weights(self) -> Tensors:
        weights = super().weights()
        if (indexer := self.module.indexer) is not None:
            weights["index_ape"] = indexer.index_kpool_compress_ape
        return weights

    def project(self, x: torch.Tensor) -> Tensors:
        inputs = super().project(x)
        del inputs["q_rope"], inputs["k_rope"]
        if (indexer := self.module.indexer) is not None:
            inputs["index_gate"] = (x @ indexer.index_kpool_compress_gate.T).bfloat16()
        return inputs


FAMILIES: dict[str, type[Attention]] = {
    "deepseek_v4": DeepseekV4,
    "deepseek_v3": DeepseekV3,
    "deepseek_v32": DeepseekV32,
    "glm_moe_dsa": GlmMoeDsa,
    "glm5_next_text": Glm5Next,
}
