"""The operations of each part of a model's step, whatever the layer's type.

docs/models.md names the tensors that each part takes and gives.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from attnprep import errors
from attnprep._encoding import BlockTable, as_tensor
from attnprep._template import Filled, Part, Scope
from attnprep.cache import Cache
from attnprep.ops import OpList
from attnprep.v1 import model_pb2, sequences_pb2


class Batch:
    """The requests of a step, those that decode first.

    Args:
        values: "positions", "token_to_request", and each pool's "<pool>.slots" and "<pool>.table".
            Optionally "token_count", int32 [1], which tells a plan or graph where padding starts.
        starts: The position of each request's first new token.
        tokens: How many each has. What follows them is padding. Default: only slots of -1 are.
        decode_requests: How many of the first requests decode. Default: those with one token.
        step: The ticket of a managed cache's step. With 0, `begin` takes whichever is next.
        replay_starts: For a bounded replay: each request's first position that has a window row.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        starts: Sequence[int] = (),
        tokens: Sequence[int] | None = None,
        decode_requests: int | None = None,
        step: int = 0,
        replay_starts: Sequence[int] = (),
    ) -> None:
        self._counted = tokens is not None
        tokens = () if tokens is None else tokens
        if decode_requests is None:
            decode_requests = next((b for b, count in enumerate(tokens) if count != 1), len(tokens))
        if len(starts) != len(tokens) or not 0 <= decode_requests <= len(tokens):
            raise errors.InvalidArgumentError(
                f"the batch has {len(starts)} starts, {len(tokens)} token counts and "
                f"{decode_requests} decode requests"
            )
        if len(replay_starts) not in (0, len(tokens)):
            raise errors.InvalidArgumentError(
                f"the batch has {len(replay_starts)} replay starts for {len(tokens)} requests"
            )
        self.values = dict(values)
        self.replay_starts = list(replay_starts)
        self.starts = list(starts)
        self.tokens = list(tokens)
        self.decode_requests = decode_requests
        self.decode_tokens = sum(self.tokens[:decode_requests])
        self.step = step
        self._all = Scope(self.values)

    def including(self, values: Mapping[str, Any]) -> Batch:
        """Returns the batch with more values, such as the outputs of `Layers.begin`."""
        tokens = self.tokens if self._counted else None
        values = {**self.values, **values}
        return Batch(
            values, self.starts, tokens, self.decode_requests, self.step, self.replay_starts
        )

    def _check_replay(self, window: int) -> None:
        for b, first in enumerate(self.replay_starts):
            before = max(window - 1, 0) if b < self.decode_requests else 0  # Decode reads them all.
            if not 0 <= first <= (latest := max(self.starts[b] - before, 0)):
                raise errors.InvalidArgumentError(
                    f"request {b} has replay start {first}, but needs rows from {latest} on; "
                    "within a window of that start it must be prefill"
                )

    def _may_have_padding(self) -> bool:
        shape: Sequence[int] = getattr(self.values.get("positions"), "shape", ())
        longer = self._counted and len(shape) == 1 and shape[0] > sum(self.tokens)
        return longer or "token_count" in self.values

    @functools.cached_property
    def _decoding(self) -> Scope:
        # A batch that only decodes keeps its padding, as a CUDA graph needs.
        if self.decode_requests == len(self.tokens):
            return self._all
        return Scope(self._cut(slice(0, self.decode_tokens)))

    def _cut(self, tokens: slice) -> dict[str, Any]:
        return {
            name: value[tokens]
            if name in ("positions", "token_to_request") or name.endswith(".slots")
            else value
            for name, value in self.values.items()
        }


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Neighbouring prefill requests whose KV is gathered together.

    Attributes:
        requests: Their places in the batch.
        tokens: Their tokens' places in the batch.
        key_starts: Each one's first row among the gathered index keys, and then the number of rows.
    """

    requests: range
    tokens: slice
    key_starts: list[int]
    _scope: Scope


class Layers:
    """Makes a model's lists of operations, and runs none: `ModelRunner` and `Plan` do.

    `given` holds the layer's tensors, and any outputs that are not to be allocated. Layers go by
    their numbers within the whole model.
    """

    def __init__(self, cache: Cache) -> None:
        if not cache.info.HasField("model"):
            raise errors.FailedPreconditionError(
                f"cache {cache.name!r} has an explicit layout; create it from a model"
            )
        self.cache = cache
        self.model = model = cache.info.model
        self._layers = {layer.index: layer for layer in model.layers}
        self._begins: dict[tuple[str, ...], Part] = {}
        self._end = Part("end", [model.end_step], cache.proto)
        # With each, the names of the cache's tensors that a batch's value goes before.
        self._parts: dict[tuple[object, ...], tuple[Part, list[str]]] = {}
        self._weighted: set[int] = set()  # The layers whose weights were seen to be set.

    def __getitem__(self, layer: int) -> model_pb2.Layer:
        if layer not in self._layers:
            raise errors.OutOfRangeError(
                f"the cache has no layer {layer}; it has those from {min(self._layers)} to "
                f"{max(self._layers)} with sparse attention"
            )
        return self._layers[layer]

    def pages(self, layer: int, role: str) -> torch.Tensor:
        """As `Cache.pages`, for a layer's "kv", "window", "compressed" or "index"."""
        shared = (view.name for view in self[layer].shared_views if view.role == role)
        return self.cache.pages(next(shared, f"layers.{layer}.{role}"))

    def set_weights(self, layer: int, **weights: torch.Tensor) -> None:
        """Copies in weights that `self[layer].weights` names. They outlive the engine."""
        targets = {}
        weights = {name: as_tensor(weight) for name, weight in weights.items()}
        for name, weight in weights.items():
            if name not in self[layer].weights:
                known = ", ".join(self[layer].weights)
                raise errors.InvalidArgumentError(f"layer {layer} has no {name!r}, but {known}")
            targets[name] = self.cache.tensor(f"layers.{layer}.{name}")
            if weight.shape != targets[name].shape:
                raise errors.InvalidArgumentError(
                    f"layer {layer}'s {name} has shape {list(weight.shape)}, but must have "
                    f"{list(targets[name].shape)}"
                )
        for name in targets:
            self.cache.write_weight(f"layers.{layer}.{name}", weights[name])

    def batch_of(self, step: sequences_pb2.Step, decode_requests: int | None = None) -> Batch:
        """Returns the batch of a managed cache's step. `begin` fills its tensors."""
        values: dict[str, Any] = {name: self.cache.tensor(t) for name, t in step.tensors.items()}
        for name, table in step.tables.items():
            values[name] = BlockTable(self.cache.tensor(table.table), table.page_rows, table.wraps)
        decoding = step.decode_sequences if decode_requests is None else decode_requests
        return Batch(values, step.starts, step.tokens, decoding, step.ticket)

    def begin(self, batch: Batch, /, **given: Any) -> OpList:
        """Begins a managed cache's step, and computes the index maps that all layers share."""
        batch._check_replay(self.model.config.sliding_window)
        told = Scope({**batch.values, "batch.step": batch.step, "batch.tokens": sum(batch.tokens)})
        scopes = {"begin_step": told}
        if 0 < batch.decode_requests < len(batch.tokens):
            # Cut to the decode tokens, the slots have no padding, and must not be replaced by all.
            scopes["decode_step"] = batch._decoding
        if batch._may_have_padding():
            scopes["padding"] = told
        scopes["step"] = batch._all
        if batch.decode_requests == len(batch.tokens):
            scopes["decode_step"] = batch._all
        if "decode_step" not in scopes:
            unused = {hole.name for hole in self.model.decode_step.holes if hole.optional}
            given = {name: value for name, value in given.items() if name not in unused}
        names = tuple(scopes)
        if names not in self._begins:
            templates = [getattr(self.model, name) for name in names]
            self._begins[names] = Part("begin", templates, self.cache.proto)
        return Filled(self._begins[names], list(scopes.values()), given)

    def prepare(self, layer: int, batch: Batch, /, **given: Any) -> OpList:
        """All tokens, before top-k selection: stores them, and makes the queries."""
        return self._fill(layer, "prepare", batch._all, given)

    def prepare_pieces(
        self,
        layer: int,
        batch: Batch,
        pieces: Sequence[str],
        tokens: slice | None = None,
        /,
        **given: Any,
    ) -> OpList:
        """Some of "norm", "rows", "query" and "index_query". Queries may be for a token range."""
        if len(set(pieces) & set(self[layer].pieces)) != len(pieces):
            raise errors.InvalidArgumentError(
                f"{pieces!r} is not a list of some of {', '.join(sorted(self[layer].pieces))}"
            )
        if tokens is not None and "rows" in pieces:  # A compressor keeps no state between ranges.
            raise errors.InvalidArgumentError("rows are stored for all tokens; give them no range")
        scope = batch._all if tokens is None else Scope(batch._cut(tokens))
        return self._fill(layer, "prepare", scope, given, pieces)

    def decode(self, layer: int, batch: Batch, /, **given: Any) -> OpList:
        """The decode tokens, from `top_k` or `scores`: gives the slots that attention reads."""
        return self._fill(layer, "decode", batch._decoding, given)

    def prefill_keys(self, layer: int, chunk: Chunk, /, **given: Any) -> OpList:
        """A chunk, before selection: gathers its index keys."""
        return self._fill(layer, "prefill_keys", chunk._scope, given)

    def prefill(self, layer: int, chunk: Chunk, /, **given: Any) -> OpList:
        """A chunk, from `top_k` or `scores`: gathers its KV, and gives indices into that."""
        return self._fill(layer, "prefill", chunk._scope, given)

    def concat_keys(self, layer: int, /, **given: Any) -> OpList:
        """Any of a chunk's gathered rows, after the engine's projection: dense MLA's full keys."""
        return self._fill(layer, "concat_keys", Scope({}), given)

    def finish(self, layer: int, batch: Batch, /, **given: Any) -> OpList:
        """All tokens, after attention: makes the input of V4's output projection."""
        return self._fill(layer, "finish", batch._all, given)

    def end(self, *, own_kernels: bool = False, accepted: torch.Tensor | None = None) -> OpList:
        """Ends a managed cache's step, so that it can be committed.

        With `own_kernels` the engine has stored some rows itself, and no layer counts as skipped.
        `accepted` is int32 [n], the new tokens that each of the first n sequences keeps.
        """
        given = {} if accepted is None else {"accepted": accepted}
        return Filled(self._end, [Scope({"own_kernels": own_kernels})], given)

    def _fill(
        self,
        layer: int,
        name: str,
        scope: Scope,
        given: Mapping[str, Any],
        pieces: Sequence[str] | None = None,
    ) -> OpList:
        call = (layer, name if pieces is None else tuple(pieces), *given)
        if call not in self._parts:
            found, own = self[layer], self.cache.proto.tensors
            lists = [getattr(found, name)] if pieces is None else [found.pieces[p] for p in pieces]
            lists = [next((v for v in it.variants if v.selector in given), it) for it in lists]
            holes = [hole for it in lists for hole in it.holes]
            names = [hole.name for hole in holes if hole.name in own and not hole.cache_first]
            self._parts[call] = Part(f"layer {layer}", lists, self.cache.proto), names
        part, names = self._parts[call]
        if replaced := {key: scope.values[key] for key in names if key in scope.values}:
            given = {**replaced, **given}
        filled = Filled(part, (scope,) * len(part.templates), given)
        if name == "prepare" and layer not in self._weighted:
            self._check_weights(layer)
        return filled

    def _check_weights(self, layer: int) -> None:
        """Weights start as NaN. Looking at them waits for the stream, which a capture cannot."""
        if self.cache.slab.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        for name in self[layer].weights:
            if self.cache.tensor(f"layers.{layer}.{name}").isnan().any():
                raise errors.FailedPreconditionError(
                    f"layer {layer}'s weight {name!r} is not set; call set_weights"
                )
        self._weighted.add(layer)

    def chunks(
        self, layer: int, batch: Batch, max_bytes: int, device: torch.device | str = "cpu"
    ) -> list[Chunk]:
        """Splits the prefill requests, so that a chunk's outputs fit unless it has only one.

        `device` is where a chunk's own small tensors go. A call takes them from the host.
        """
        batch._check_replay(self.model.config.sliding_window)
        chunks = []
        first = batch.decode_requests
        while first < len(batch.tokens):
            end = first + 1
            while end < len(batch.tokens):
                if self._measure(self[layer], batch, range(first, end + 1))[0] > max_bytes:
                    break
                end += 1
            own = self._measure(self[layer], batch, range(first, end))[1]
            tokens = slice(own["query_starts"][0], own["query_starts"][-1])
            values = batch._cut(tokens)
            for name, value in own.items():
                if isinstance(value, list):
                    value = torch.tensor(value, dtype=torch.int32, device=device)
                values[f"chunk.{name}"] = value
            chunks.append(Chunk(range(first, end), tokens, own["key_starts"], Scope(values)))
            first = end
        return chunks

    def _measure(
        self, layer: model_pb2.Layer, batch: Batch, requests: range
    ) -> tuple[int, dict[str, Any]]:
        """Returns at least the bytes of a chunk's outputs, and its "chunk." values."""
        window, key_ratio = self.model.config.sliding_window, layer.index_ratio
        starts, tokens = (v[requests.start : requests.stop] for v in (batch.starts, batch.tokens))
        lengths = [start + count for start, count in zip(starts, tokens, strict=True)]
        firsts = batch.replay_starts[requests.start : requests.stop] or [0] * len(requests)
        gather_lens = [
            count + min(start - first, window - 1) if window else 0
            for start, count, first in zip(starts, tokens, firsts, strict=True)
        ]
        compressed = max(lengths) // layer.compressed_ratio if layer.compressed_ratio else 0
        row_starts = _sums(lengths)
        key_starts = _sums([length // key_ratio if key_ratio else 0 for length in lengths])
        values: dict[str, Any] = {
            "requests": len(requests),
            "seq_lens": lengths,
            "tokens": sum(tokens),
            "key_starts": key_starts,
            "keys": key_starts[-1],
            "query_starts": _sums(tokens, sum(batch.tokens[: requests.start])),
            "gather_lens": gather_lens,
            "window_offset": compressed,
            "request_rows": compressed + max(gather_lens),
            "row_starts": row_starts[:-1],
            "rows": row_starts[-1],
            "bounded": bool(batch.replay_starts),
        }
        size = sum(
            term.bytes * math.prod(values[name.removeprefix("chunk.")] for name in term.factors)
            for term in layer.chunk_bytes
        )
        return size, values


def _sums(values: Sequence[int], first: int = 0) -> list[int]:
    return list(itertools.accumulate(values, initial=first))
