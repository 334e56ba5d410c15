"""Layer calls that select, leave the query where it is, come in pieces, or follow attention."""

from typing import Any

import pytest
import torch
from helpers import V4, assert_bf16, assert_fp8, ints, randn, rotated
from test_own_rows import FLASH, GLM, SHAPES, Engine

import attnprep

ways = pytest.mark.parametrize("way", ["call", "in_process", "plan"])
families = pytest.mark.parametrize("config", [V4, GLM, FLASH], ids=["v4", "glm", "flash"])


def batch_at(engine: Engine, starts: list[int], tokens: list[int], decoding: int) -> attnprep.Batch:
    """Every request has the same few pages, in reverse."""
    client = engine.client
    at = [start + i for start, count in zip(starts, tokens, strict=True) for i in range(count)]
    requests = [b for b, count in enumerate(tokens) for _ in range(count)]
    values = {
        "positions": ints(client, at, torch.int64),
        "token_to_request": ints(client, requests),
    }
    for pool in engine.layers.model.pools:
        table = [[3 - page % 4 for page in range(16)]] * len(starts)
        values[f"{pool.name}.table"] = ints(client, table)
        values[f"{pool.name}.slots"] = ints(client, range(len(at)), torch.int64)
    return attnprep.Batch(values, starts, tokens, decoding)


def sorted_top_k(engine: Engine, layer: int, scores: Any, positions: Any) -> torch.Tensor:
    top_k, rows = engine.layers[layer].top_k, []
    for row, position in zip(scores.tolist(), positions.tolist(), strict=True):
        seen = range((position + 1) // engine.layers.model.config.index_ratio)
        best = sorted(sorted(seen, key=row.__getitem__, reverse=True)[:top_k])
        rows.append(best + [-1] * (top_k - len(best)))
    return ints(engine.client, rows)


def indexed(client: attnprep.Client, way: str, config: Any) -> tuple[Engine, int]:
    layer = int(config is V4)
    return Engine(client, way, config, first_layer=layer), layer


@ways
@families
def test_decode_takes_scores_and_each_draft_sees_its_own_rows(
    client: attnprep.Client, way: str, config: Any
) -> None:
    engine, layer = indexed(client, way, config)
    batch = batch_at(engine, [2, 701], [1, 4], 2)
    scores = randn(client, 5, 1024)
    top_k = sorted_top_k(engine, layer, scores, batch.values["positions"])
    fused = engine.run(engine.layers.decode(layer, batch, scores=scores))
    assert fused["top_k_out"].equal(top_k)
    for name, expected in engine.run(engine.layers.decode(layer, batch, top_k=top_k)).items():
        assert fused[name].equal(expected), name


@families
def test_prefill_takes_scores_from_any_column(client: attnprep.Client, config: Any) -> None:
    engine, layer = indexed(client, "call", config)
    batch = batch_at(engine, [0, 500], [9, 7], 0)
    (chunk,) = engine.layers.chunks(layer, batch, 1 << 30)
    scores, starts = randn(client, 16, 1027, dtype=torch.float32), ints(client, [3] * 16)
    top_k = sorted_top_k(engine, layer, scores[:, 3:], batch.values["positions"])
    fused = engine.run(engine.layers.prefill(layer, chunk, scores=scores, score_starts=starts))
    apart = engine.run(engine.layers.prefill(layer, chunk, top_k=top_k))
    assert fused["top_k_out"].equal(top_k) and apart["lengths"].any()
    assert fused["indices"].equal(apart["indices"]) and fused["lengths"].equal(apart["lengths"])


@ways
def test_a_query_is_rotated_into_the_engines_buffer(client: attnprep.Client, way: str) -> None:
    engine = Engine(client, way, GLM)
    batch = batch_at(engine, [5], [3], 0)
    names = ("q_rope", "latent", "k_rope", "index_k", "index_q", "index_weights")
    inputs = {name: randn(client, 3, *SHAPES[name]) for name in names}
    query = randn(client, 3, 2, 576)
    before = query.clone()
    out = engine.run(engine.layers.prepare(0, batch, q_rope_out=query[..., 512:], **inputs))
    assert "q_out" not in out and query[..., :512].equal(before[..., :512])
    assert_bf16(query[..., 512:], rotated(inputs["q_rope"], [5, 6, 7]))
    assert engine.layers.pages(0, "kv")[0, 2].any()


def inputs_of(engine: Engine, template: Any, tokens: int) -> dict[str, torch.Tensor]:
    shapes = SHAPES | {"kv_score": (2048,), "index_kv_score": (512,), "index_gate": (128,)}
    names = sorted({hole.name for hole in template.holes} & set(shapes))
    kinds = {name: torch.float32 if "score" in name else torch.bfloat16 for name in names}
    return {name: randn(engine.client, tokens, *shapes[name], dtype=kinds[name]) for name in names}


@ways
@families
def test_all_rows_and_some_queries_are_those_of_a_whole_prepare(
    client: attnprep.Client, way: str, config: Any
) -> None:
    engine, layer = indexed(client, way, config)
    layers, batch = engine.layers, batch_at(engine, [0], [8], 0)
    batch = batch.including(engine.run(layers.begin(batch)) if layers.model.step.ops else {})
    inputs, roles = inputs_of(engine, layers[layer].prepare, 8), layers[layer].views

    def run(pieces: list[str], tokens: slice | None = None) -> dict[str, torch.Tensor]:
        names = {hole.name for piece in pieces for hole in layers[layer].pieces[piece].holes}
        given = {name: x[tokens or slice(None)] for name, x in inputs.items() if name in names}
        return engine.run(layers.prepare_pieces(layer, batch, pieces, tokens, **given))

    def take_rows() -> list[torch.Tensor]:
        pages = [layers.pages(layer, view.role) for view in roles if "state" not in view.role]
        copies = [it.clone() for it in pages]
        for it in pages:
            it.zero_()
        return copies

    whole, rows = engine.run(layers.prepare(layer, batch, **inputs)), take_rows()
    some = run(["query", "index_query"], slice(3, 7))
    assert some.keys() == whole.keys() and not any(it.any() for it in take_rows())
    assert all(some[name].float().equal(whole[name][3:7].float()) for name in whole)
    cases = [(["rows", "query"], {"q_out"}), (["rows"], set())]
    for pieces, outputs in cases[: 1 if way == "plan" else 2]:  # The engine's plans need an output.
        assert run(pieces).keys() == outputs
        assert all(a.any() and a.equal(b) for a, b in zip(take_rows(), rows, strict=True))


@ways
@families
def test_the_first_stage_normalizes_the_query_beside_the_rows(
    client: attnprep.Client, way: str, config: Any
) -> None:
    engine, layer = indexed(client, way, config)
    layers, batch = engine.layers, batch_at(engine, [0], [8], 0)
    batch = batch.including(engine.run(layers.begin(batch)) if layers.model.step.ops else {})
    x, weight = randn(client, 8, 256), randn(client, 256)
    given = inputs_of(engine, layers[layer].pieces["rows"], 8) | {"q_lora": x, "q_norm": weight}
    expected = torch.nn.functional.rms_norm(x.double(), [256], weight.double(), 1e-6).cpu()

    out = engine.run(layers.prepare_pieces(layer, batch, ["norm", "rows"], **given))
    assert_bf16(out["q_lora_out"], expected)
    assert layers.pages(layer, layers[layer].views[0].role).any()

    given = {"q_lora": x, "q_norm": weight, "scale_layout": "fp32"}
    out = engine.run(layers.prepare_pieces(layer, batch, ["norm"], **given))
    decoded = out["q_lora_out"].float() * out["q_lora_scales"].T.repeat_interleave(128, 1)
    torch.testing.assert_close(decoded.double().cpu(), expected, rtol=0.07, atol=1e-4)


def test_a_piece_has_its_variants_and_a_misspelt_one_is_refused(client: attnprep.Client) -> None:
    engine = Engine(client, "call", GLM)
    batch, rope = batch_at(engine, [5], [3], 0), randn(client, 2, 2, 64)
    given = {"q_rope": rope, "q_rope_out": randn(client, 2, 2, 64)}
    out = engine.run(engine.layers.prepare_pieces(0, batch, ["query"], slice(1, 3), **given))
    assert_bf16(out["q_rope_out"], rotated(rope, [6, 7]))
    for pieces in (["queries"], ["rows", "rows"], "rows"):
        with pytest.raises(attnprep.InvalidArgumentError, match="index_query, norm, query, rows"):
            engine.layers.prepare_pieces(0, batch, pieces)
    with pytest.raises(attnprep.InvalidArgumentError, match="no range"):
        engine.layers.prepare_pieces(0, batch, ["rows"], slice(1, 3))


@ways
def test_finish_takes_the_rotation_off(client: attnprep.Client, way: str) -> None:
    engine = Engine(client, way, V4)
    batch, attention = batch_at(engine, [5], [3], 0), randn(client, 3, 4, 512)[:, :2]
    expected = rotated(attention, [-5, -6, -7]).transpose(0, 1)
    given = {"attention": attention, "group_heads": 1}
    out = engine.run(engine.layers.finish(0, batch, **given))
    scales = out["scales_out"][..., :3].transpose(1, 2).repeat_interleave(128, 2)
    assert_fp8(out["values_out"].float() * scales, expected)
    out = engine.run(engine.layers.finish(0, batch, bf16=True, **given))
    assert out.keys() == {"values_out"}
    assert_bf16(out["values_out"], expected)


def test_the_compiler_passes_through_finish(client: attnprep.Client) -> None:
    engine = Engine(client, "in_process", V4)
    runner = attnprep.ModelRunner(engine.cache, in_process=True)
    runner.begin(batch_at(engine, [5], [4], 0))
    attention = randn(client, 4, 8, 512)
    expected = runner.finish(0, attention=attention)
    given = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    finish = torch.compile(runner.finish, backend="aot_eager", fullgraph=True)
    finish(0, attention=attention, **given)
    assert all(given[name].float().equal(expected[name].float()) for name in expected)
