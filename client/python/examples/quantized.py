"""Transformers' own cache with its contents rounded to FP8. It shows what that alone costs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers


def round_fp8(x: torch.Tensor, group: int) -> torch.Tensor:
    """Rounds the last axis to e4m3, with a power-of-two scale for each group."""
    groups: torch.Tensor = x.bfloat16().float().unflatten(-1, (-1, group))
    scales = torch.exp2(torch.log2(groups.abs().amax(-1, True).clamp(min=1e-4) / 448).ceil())
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2).to(x.dtype)


def _round_v4(kv: torch.Tensor) -> torch.Tensor:
    return torch.cat([round_fp8(kv[..., :448], 64), kv[..., 448:].bfloat16().to(kv.dtype)], -1)


def _round_stream(x: torch.Tensor, name: str = "indexer") -> torch.Tensor:
    return round_fp8(x, 128) if name == "indexer" else _round_v4(x)


def _before(owner: Any, method: str, change: Callable[..., tuple[Any, ...]]) -> None:
    """Changes the positional arguments of a method, if this release of Transformers has it."""
    if (own := getattr(owner, method, None)) is not None:
        setattr(owner, method, lambda *args, **named: own(*change(*args, **named), **named))


@contextlib.contextmanager
def quantized_cache(model: Any) -> Iterator[Any]:
    """Gives a `past_key_values` for the model."""
    cache = transformers.DynamicCache(config=model.config)
    _before(
        cache,
        "update_compressed_states",
        lambda x, *rest, name="indexer", **_: (_round_stream(x, name), *rest),
    )
    with contextlib.ExitStack() as hooks:
        if model.config.model_type != "deepseek_v4":
            _before(cache, "update_indexer", lambda k, layer: (_round_stream(k), layer))
            # These models cache keys and values that they have expanded from the latent.
            for layer in model.base_model.layers:
                norm = layer.self_attn.kv_a_layernorm
                hooks.enter_context(norm.register_forward_hook(lambda *a: round_fp8(a[2], 128)))
            yield cache
            return
        _before(cache, "update", lambda k, v, layer, **_: (_round_v4(k), _round_v4(v), layer))
        for layer in cache.layers:
            _before(layer, "update_compressor_states", lambda n, x: (n, _round_stream(x, n)))
        yield cache
