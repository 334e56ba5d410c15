"""The inputs of a layer of V3.2 or GLM-5, on either side of its query projections."""

import dataclasses

import torch

from bench.peers import inputs

TOP_K = 2048


@dataclasses.dataclass(frozen=True)
class Model:
    layers: int
    heads: int
    index_heads: int
    query_rank: int
    interleaved: bool  # How index rows are rotated.


V32 = Model(layers=61, heads=128, index_heads=64, query_rank=1536, interleaved=False)
GLM = Model(layers=78, heads=64, index_heads=32, query_rank=2048, interleaved=True)


class Projected:
    """What the layer's first product gives. With `clears`, the top-k list must become -1."""

    def __init__(self, batch: inputs.Batch, model: Model, clears: bool = True) -> None:
        self.batch, self.model, self.clears = batch, model, clears
        parts = [model.query_rank, 512, 64]
        self.q, self.latent, self.k_rope = batch.activation(sum(parts)).split(parts, dim=1)
        self.q_weight, self.latent_weight = batch.normal(model.query_rank), batch.normal(512)
        self.kv, self.keys = inputs.Destination(batch, "KV656"), inputs.IndexKeys(batch)
        self.top_k = batch.requests.new_zeros(batch.tokens, TOP_K)

    def results(self, q: torch.Tensor) -> dict[str, torch.Tensor]:
        pages = {"kv": self.kv.decoded(), "keys": self.keys.out.decoded()}
        return {"q": q, **pages} | ({"top-k": self.top_k} if self.clears else {})


class Queries:
    def __init__(self, batch: inputs.Batch, model: Model) -> None:
        self.batch, self.model = batch, model
        self.rope = batch.activation(model.heads, 64)
        self.index = batch.activation(model.index_heads, 128)
        self.weights = batch.activation(model.index_heads)


class RotaryQuery:
    """The last 64 columns of each head of V3.2's query projection."""

    def __init__(self, batch: inputs.Batch) -> None:
        self.batch = batch
        self.rope = batch.activation(V32.heads, 192)[..., 128:]


class KeyParts:
    """Dense MLA's prefill: the keys' half of the latent's projection, and the rotated key."""

    def __init__(self, batch: inputs.Batch) -> None:
        self.nope = batch.activation(V32.heads, 256)[..., :128]
        self.rope = batch.activation(64)
        self.out = self.rope.new_empty(batch.tokens, V32.heads, 192)
