"""One step of an engine whose selection and attention are those of `attnprep.reference`."""

import typing

import torch

from attnprep import reference
from attnprep.layers import Batch
from attnprep.ops import Outputs
from attnprep.runner import ModelRunner
from attnprep.transformers._families import Attention, DeepseekV3
from attnprep.transformers._linear import LinearAttention
from attnprep.v1 import model_pb2


class Step:
    """Begins a step whose requests either all decode or all prefill."""

    def __init__(self, runner: ModelRunner, batch: Batch) -> None:
        self._runner = runner
        self._model = runner.layers.model
        self._scale = self._model.config.softmax_scale
        self._share = runner.share
        self._shared = runner.begin(batch)
        self._batch = batch
        self._positions: torch.Tensor = batch.values["positions"]
        # The latest selection, which GLM's shared layers reuse.
        self._top_k = self._positions.new_empty(0)

    def layer(self, index: int, attention: Attention, x: torch.Tensor) -> torch.Tensor:
        """Returns a layer's attention output for hidden states [T, hidden]."""
        layer = self._runner.layers[index]
        if layer.concat_keys.ops and not self._batch.decode_requests:
            return self._prefill_expanded(index, typing.cast(DeepseekV3, attention), x)
        inputs = {name: self._share(tensor) for name, tensor in attention.project(x).items()}
        queries = self._runner.prepare(index, **inputs, **attention.numbers())
        if "index_q_out" in queries:
            self._top_k = self._share(self._select(layer, queries))
        attend = self._decode if self._batch.decode_requests else self._prefill
        attended = attend(layer, queries["q_out"][:, : self._model.heads], attention.sinks)
        table = layer.rope_table
        rope = self._runner.cache.tensor(table)[self._positions] if table else x[:, :0]
        return attention.finish(attended, rope)

    def linear_layer(self, index: int, attention: LinearAttention, x: torch.Tensor) -> torch.Tensor:
        """Likewise, for a layer that has no calls."""
        values, tokens = self._batch.values, self._batch.tokens
        pages = self._runner.layers.pages(index, "recurrent")
        firsts = values["recurrent.table"].table[: len(tokens), 0].tolist()
        slots = values["recurrent.slots"].split(tokens)
        requests = zip(x.split(tokens), firsts, slots, strict=True)
        return torch.cat([attention.run(own, pages, at, to.tolist()) for own, at, to in requests])

    def _select(self, layer: model_pb2.Layer, queries: Outputs) -> torch.Tensor:
        visible = (self._positions + 1) // self._model.config.index_ratio
        each = (queries["index_q_out"], queries["index_weights_out"], visible)
        requests = zip(*(tensor.split(self._batch.tokens) for tensor in each), strict=True)
        return torch.cat(
            [
                reference.select(q, weights, keys, rows, layer.top_k)
                for (q, weights, rows), keys in zip(requests, self._keys(layer), strict=True)
            ]
        )

    def _keys(self, layer: model_pb2.Layer) -> list[torch.Tensor]:
        """Each request's index keys: from their pages to decode, and gathered to prefill."""
        pages = self._runner.layers.pages(layer.index, "index")
        table = self._batch.values["context.table"].table
        keys = []
        for request in range(self._batch.decode_requests):
            length = self._batch.starts[request] + self._batch.tokens[request]
            rows = torch.arange(length // self._model.config.index_ratio, device=pages.device)
            slots = table[request, rows // pages.shape[1]] * pages.shape[1] + rows % pages.shape[1]
            keys.append(reference.read_rows(pages, slots))
        for chunk in self._runner.chunks(layer.index):
            out = self._runner.prefill_keys(layer.index, chunk)
            gathered = reference.decode_index_keys(out["index_keys"], out["index_key_scales"])
            keys += gathered.tensor_split(chunk.key_starts[1:-1])
        return keys

    def _decode(
        self, layer: model_pb2.Layer, q: torch.Tensor, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        slots = {}
        if "window_indices" in self._shared:
            slots["window"] = self._shared["window_indices"][:, 0]
        if layer.top_k:
            selected = self._runner.decode(layer.index, top_k=self._top_k)["indices"]
            slots["compressed" if slots else "kv"] = selected
        elif layer.type == model_pb2.LAYER_TYPE_RATIO128:
            slots["compressed"] = self._shared["ratio128_indices"]
        elif layer.type == model_pb2.LAYER_TYPE_DENSE:
            slots["kv"] = self._every_slot()
        pages = self._runner.layers.pages
        kv = [reference.read_rows(pages(layer.index, role), at) for role, at in slots.items()]
        visible = torch.cat(list(slots.values()), 1) >= 0
        return reference.attend(q, torch.cat(kv, 1), visible, self._scale, sinks)

    def _every_slot(self) -> torch.Tensor:
        """What a dense kernel reads through the block table, as [T, rows] padded with -1."""
        table, page = self._batch.values["context.table"].table, self._model.pools[0].page_tokens
        rows = torch.arange(max(self._batch.starts) + 1, device=table.device)
        pages = table[self._batch.values["token_to_request"].long()][:, rows // page]
        slots: torch.Tensor = pages * page + rows % page
        return slots.masked_fill(rows > self._positions[:, None], -1)

    def _prefill_expanded(self, index: int, attention: DeepseekV3, x: torch.Tensor) -> torch.Tensor:
        """Dense MLA's prefill: ordinary attention, over keys and values of whole heads."""
        q = self._share(attention.queries(x).bfloat16())
        inputs = {name: self._share(tensor) for name, tensor in attention.latents(x).items()}
        inputs["q_rope"] = inputs["q_rope_out"] = q[..., -64:]
        self._runner.prepare(index, **inputs, **attention.numbers())
        queries, parts = q.split(self._batch.tokens), []
        for chunk in self._runner.chunks(index):
            gathered = self._runner.prefill(index, chunk)["gathered_kv"]
            lengths = [self._batch.starts[b] + self._batch.tokens[b] for b in chunk.requests]
            for b, rows in zip(chunk.requests, gathered.split(lengths), strict=True):
                own, values = attention.expand(rows[:, :512])
                keys = self._full_keys(index, self._share(own.bfloat16()), rows[:, 512:])
                logits = torch.einsum("thd,rhd->htr", queries[b].float(), keys) * self._scale
                later = torch.ones_like(logits[0], dtype=torch.bool).triu(self._batch.starts[b] + 1)
                weights = logits.masked_fill(later, -torch.inf).softmax(-1)
                parts.append(torch.einsum("htr,rhv->thv", weights.to(values.dtype), values))
        return attention.merge(torch.cat(parts))

    def _full_keys(self, index: int, own: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
        """Returns fp32. The workspace has room for a step's worth of keys at a time."""
        most = self._model.spec.max_step_tokens
        return torch.cat(
            [
                self._runner.concat_keys(index, k_nope=k_nope, k_rope=k_rope)["keys"].float()
                for k_nope, k_rope in zip(own.split(most), shared.split(most), strict=True)
            ]
        )

    def _prefill(
        self, layer: model_pb2.Layer, q: torch.Tensor, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        parts = []
        for chunk in self._runner.chunks(layer.index):
            given = {"top_k": self._top_k[chunk.tokens]} if layer.top_k else {}
            out = self._runner.prefill(layer.index, chunk, **given)
            kv = out["gathered_kv"].flatten(0, -2)
            visible = reference.listed(out["indices"], len(kv))
            # Rows that no request fills hold whatever the workspace did.
            kv = kv.masked_fill(~visible.any(0)[:, None], 0)
            parts.append(reference.attend(q[chunk.tokens], kv, visible, self._scale, sinks))
        return torch.cat(parts)
