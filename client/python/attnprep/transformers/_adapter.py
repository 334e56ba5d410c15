"""Hooks a Transformers model up to a managed cache."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import json
import zlib
from typing import Any

import torch
from transformers.cache_utils import Cache

from attnprep import errors
from attnprep._closing import Closing
from attnprep._fingerprint import fingerprint
from attnprep.client import Client
from attnprep.runner import ModelRunner
from attnprep.sequences import Sequences
from attnprep.transformers._families import FAMILIES, Attention
from attnprep.transformers._linear import LinearAttention
from attnprep.transformers._step import Step
from attnprep.v1 import sequences_pb2, view_pb2


class ServiceCache(Cache):  # type: ignore[misc]
    """What `past_key_values` takes: one sequence of the service for each row of the batch.

    Attributes:
        keys: The sequences' keys.
        ids: Their ids.
        lengths: Their committed tokens.
    """

    def __init__(self, sequences: list[sequences_pb2.Sequence]) -> None:
        super().__init__(layers=[])
        self.keys = [sequence.key for sequence in sequences]
        self.ids = [sequence.id for sequence in sequences]
        self.lengths = [sequence.length for sequence in sequences]
        self._columns = max(self.lengths)  # With padding, as Transformers counts.

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._columns

    def advance(self, tokens: list[int], columns: int) -> None:
        """Notes a committed step: each row's new tokens, and the batch's width."""
        self.lengths = [length + n for length, n in zip(self.lengths, tokens, strict=True)]
        self._columns += columns

    def _refuse(self, *_: object) -> None:
        raise errors.FailedPreconditionError(
            "the adapter neither reorders nor crops its cache, as beam search and assisted "
            "generation need; sample or search greedily"
        )

    reorder_cache = crop = reset = batch_repeat_interleave = batch_select_indices = _refuse


class Adapter(Closing):
    """Makes a model use attnprep whenever its `past_key_values` comes from `past`.

    With any other cache the model runs as it did. Each forward pass is one committed step. The
    adapter is the cache's only engine: it drops the steps that an earlier one left unfinished.

    Args:
        model: A causal language model or its base, in fp32 or bf16, on the client's device.
        client: The connection.
        name: The cache's. One that is there already is opened, with its sequences.
        in_process: As in `ModelRunner`.
        weights_id: Names the model's weights. Default: `attnprep.fingerprint` of them.
        keep_sequences: The cache's sequences go on even if other weights made them.
        **spec: Fields of ModelSpec, such as `max_context` and `budget_bytes`.
    """

    def __init__(
        self,
        model: Any,
        client: Client,
        name: str,
        *,
        in_process: bool = False,
        weights_id: str | None = None,
        keep_sequences: bool = False,
        **spec: Any,
    ) -> None:
        self._model = model
        self._base = base = model.base_model
        self._text = text = model.config.get_text_config()
        family = FAMILIES.get(text.model_type)
        if family is None:
            raise errors.InvalidArgumentError(
                f"the model's type is {text.model_type!r}, and not {', '.join(FAMILIES)}"
            )
        if model.device != client.device:
            raise errors.InvalidArgumentError(
                f"the model is on {model.device}, but the service runs on {client.device}"
            )
        if "forward" in vars(base):
            raise errors.FailedPreconditionError(
                "the model's forward is hooked already; close its other adapter first"
            )
        config = json.loads(model.config.to_json_string(use_diff=False))
        spec = {"max_sequences": 8, **spec, "managed": True}
        self._attentions: list[Attention | LinearAttention] = []
        for layer in base.get_decoder().layers:
            if getattr(layer, "block_type", None) == "linear_attention":
                self._attentions.append(linear := LinearAttention(layer.self_attn))
                spec["recurrent_state_bytes"] = linear.state_bytes
            else:
                self._attentions.append(family(layer.self_attn))
        cache = client.create_cache(name, config=config, open_existing=True, **spec)
        if cache.info.model.spec.index_format != view_pb2.PAGE_FORMAT_INDEX_FP8:
            raise errors.InvalidArgumentError("the adapter reads only index_fp8 keys")
        self.runner = ModelRunner(cache, in_process=in_process)
        self.sequences = Sequences(name, client.address)
        self._step: tuple[Step, torch.Tensor] | None = None
        self._weights_id, self._keep_sequences = weights_id, keep_sequences
        try:
            self._declare_weights()
            self.sequences.recover()
        except BaseException:
            self.close()
            raise
        for index, attention in enumerate(self._attentions):
            own = attention.module.forward
            attention.module.forward = functools.partial(self._attention, own, index, attention)
        base.forward = functools.wraps(base.forward)(functools.partial(self._forward, base.forward))
        if (own := getattr(model, "generate", None)) is not None:
            model.generate = functools.wraps(own)(functools.partial(self._generate, own))

    def past(self, *keys: str | bytes) -> ServiceCache:
        """Returns a cache over the sequences with these keys, and creates any that are missing."""
        if not keys or len(set(keys)) != len(keys):
            raise errors.InvalidArgumentError("give a key of its own for each row of the batch")
        found = []
        for key in keys:
            try:
                found.append(self.sequences.get(key))
            except errors.NotFoundError:
                found.append(self.sequences.create(key))
        return ServiceCache(found)

    def close(self) -> None:
        """Restores the model. The cache and its sequences stay in the service."""
        for module in (self._base, *(attention.module for attention in self._attentions)):
            vars(module).pop("forward", None)
        vars(self._model).pop("generate", None)
        self.sequences.close()
        self.runner.cache.close()

    def _declare_weights(self) -> None:
        weights_id = self._weights_id
        if weights_id is None:
            weights_id = fingerprint(self._base.state_dict().items())
        self.sequences.declare_weights(weights_id, keep_sequences=self._keep_sequences)
        for index, attention in enumerate(self._attentions):
            if isinstance(attention, Attention):
                self.runner.layers.set_weights(index, **attention.weights())
        self._declared = _versions(self._base)

    def _generate(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        """`generate` cuts the cached part off its prompt, so only here can that be seen."""
        given = {**dict(zip(inspect.signature(own).parameters, args, strict=False)), **kwargs}
        past, mask = _past_among(given), given.get("attention_mask")
        name = "input_ids" if given.get("inputs_embeds") is None else "inputs_embeds"
        prompt = given.get("inputs") if given.get(name) is None else given[name]
        # With a longer mask, the prompt is only the new tokens.
        whole = prompt is not None and (mask is None or mask.shape[1] == prompt.shape[1])
        if past is not None and prompt is not None and whole:
            cached = prompt[:, : past.get_seq_length()]
            for row in range(min(len(cached), len(past.ids))):
                real = slice(None) if mask is None else mask[row, : cached.shape[1]].bool()
                self._check_prefix(past, row, name, cached[row, real])
        return own(*args, **kwargs)

    def _check_prefix(self, past: ServiceCache, row: int, name: str, prefix: torch.Tensor) -> None:
        """Makes sure that a row's sequence holds `prefix`, which is the model's input `name`."""
        key, length = past.keys[row], past.lengths[row]
        given, recorded = _token_ids(prefix), self.sequences.token_ids(key)
        pairs = enumerate(zip(given, recorded, strict=False))
        at = next((at for at, (one, other) in pairs if one != other), len(given))
        if at < length:
            raise errors.InvalidArgumentError(
                f"the inputs do not follow the {length} tokens of sequence {key!r}: they part at "
                f"position {at}; use another key, or truncate or release this one"
            )
        if len(recorded) < length == len(given):
            # Another engine made it and did not say of what, so it is made again.
            again = ServiceCache([self.sequences.truncate(past.ids[row], 0)])
            for chunk in prefix.split(self.runner.layers.model.spec.max_step_tokens):
                self._base(**{name: chunk[None]}, past_key_values=again)

    def _forward(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs.update(zip(inspect.signature(own).parameters, args, strict=False))
        past = _past_among(kwargs)
        if past is None:
            return own(**kwargs)
        # Every image has the same tokens, so a key could go on after another one.
        if images := [n for n in kwargs if n.startswith("pixel_values") and kwargs[n] is not None]:
            raise errors.InvalidArgumentError(f"the adapter takes no {images[0]}")
        if _versions(self._base) != self._declared:
            self._declare_weights()
        tokens = kwargs.get("input_ids")
        tokens = kwargs["inputs_embeds"] if tokens is None else tokens
        real = _real_tokens(past, tokens, kwargs)
        counts = real.sum(1).tolist()
        kwargs["attention_mask"] = self._no_mask()
        step = self.sequences.append({i: n for i, n in zip(past.ids, counts, strict=True) if n})
        try:
            rows = [row for row, count in enumerate(counts) if count]
            for row, start in zip(rows, step.starts, strict=True):
                self._record(past, row, start, tokens[row, real[row]])
            batch = self.runner.layers.batch_of(step, len(step.tokens) if max(counts) == 1 else 0)
            self._step = Step(self.runner, batch), real.flatten().nonzero()[:, 0]
            with torch.no_grad():
                output = own(**kwargs)
            self.runner.end()
            self.runner.cache.client.synchronize()
            self.sequences.commit(step)
        except BaseException:
            with contextlib.suppress(errors.Error):
                self.runner.cache.client.synchronize()
                self.sequences.recover()
            raise
        finally:
            self._step = None
        past.advance(counts, real.shape[1])
        return output

    def _no_mask(self) -> Any:
        """What a model takes for a finished mask, so that it builds none."""
        if self._text.model_type == "deepseek_v3":
            return torch.empty(0, 0, 0, 0)
        # The sparse models take one for each type of layer, or of mask.
        return collections.defaultdict(lambda: None, dict.fromkeys(self._text.layer_types))

    def _record(self, past: ServiceCache, row: int, start: int, tokens: torch.Tensor) -> None:
        if start != past.lengths[row]:
            raise errors.FailedPreconditionError(
                f"sequence {past.keys[row]!r} has {start} tokens, but had {past.lengths[row]} when "
                "this cache last saw it; call past() again"
            )
        # After tokens that another engine left unrecorded, the rest stays so too.
        with contextlib.suppress(errors.OutOfRangeError):
            self.sequences.record_tokens(past.ids[row], start, _token_ids(tokens))

    def _attention(
        self,
        own: Any,
        index: int,
        attention: Attention | LinearAttention,
        hidden_states: torch.Tensor,
        **kwargs: Any,
    ) -> Any:
        if self._step is None:
            return own(hidden_states, **kwargs)
        step, real = self._step
        flat = hidden_states.flatten(0, 1)
        output = torch.zeros_like(flat)
        if isinstance(attention, LinearAttention):
            output[real] = step.linear_layer(index, attention, flat[real]).to(flat.dtype)
            return output.view_as(hidden_states)
        output[real] = step.layer(index, attention, flat[real]).to(flat.dtype)
        return attention.returned(output.view_as(hidden_states))


def _past_among(arguments: dict[str, Any]) -> ServiceCache | None:
    """Transformers names that argument `past_key_values`, and in its newer releases `cache`."""
    return next((it for it in arguments.values() if isinstance(it, ServiceCache)), None)


def _versions(module: torch.nn.Module) -> list[tuple[int, int]]:
    """Changes when PyTorch replaces or overwrites a weight."""
    tensors = module.state_dict(keep_vars=True).values()
    # PyTorch has no public name for a tensor's count of writes.
    return [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]  # noqa: SLF001


def _token_ids(tokens: torch.Tensor) -> list[int]:
    """Embeddings get a checksum each, above any vocabulary."""
    if tokens.dim() == 1:
        return tokens.tolist()
    return [zlib.crc32(row.tobytes()) | 1 << 31 for row in tokens.detach().float().cpu().numpy()]


def _real_tokens(
    past: ServiceCache, tokens: torch.Tensor, arguments: dict[str, Any]
) -> torch.Tensor:
    """Returns bool [batch, tokens], false for padding. They must follow the cached ones."""
    rows, columns = tokens.shape[:2]
    if rows != len(past.ids):
        raise errors.InvalidArgumentError(
            f"the batch has {rows} rows, but the cache {len(past.ids)} sequences"
        )
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    lengths = torch.tensor(past.lengths, device=tokens.device)[:, None]
    real = torch.ones(rows, columns, dtype=torch.bool, device=tokens.device)
    follows = True
    if mask is not None:
        real = mask[:, -columns:].bool()
        follows = mask.shape[1] == columns or mask[:, :-columns].sum(1).equal(lengths[:, 0])
    if positions is not None:
        follows = follows and bool((positions == lengths + real.cumsum(1) - 1)[real].all())
    if not follows:
        raise errors.InvalidArgumentError(
            f"the inputs do not follow the {past.lengths} tokens in the cache; give generate() the "
            "whole text, and prefill_chunk_size only with an empty cache"
        )
    return real
