"""DeepSeek-V4.1's layer calls give each token the rows that a plain model of it attends to."""

import io

import pytest
import torch
from helpers import V4, assert_bf16, only_cpu, rms, rotated
from stored import SMALL, managed, set_weights

import attnprep
from attnprep import reference
from attnprep.v1 import view_pb2

WINDOW, TOP_K, BLOCKS, BLOCK = 8, 4, 3, 2
RATIOS = [0, 2, 2, 1, 1, 1]
KV_SOURCE = {1: 1, 2: 1, 3: 3, 4: 3, 5: 3}
INDEX_SOURCE = {1: 1, 2: 1, 3: 3, 4: 4, 5: 4}
TEXT = {
    **V4,
    "model_type": "deepseek_v41_text",
    "num_hidden_layers": 6,
    "compress_ratios": RATIOS,
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 4],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": BLOCKS,
    "candidate_block_size": BLOCK,
    "index_topk": TOP_K,
    "sliding_window": WINDOW,
}
BLACKWELL = {
    "kv_format": "kv528",
    "compressed_format": "kv288",
    "index_format": "index_fp8_packed",
    "page_tokens": 128,
}
# The most that a format rounds away, for rows whose values are about 1.
ERRORS = {"bf16": 0.03, "kv584": 0.3, "kv528": 0.3, "kv288": 0.9}


def v41(**changes):
    return {
        "model_type": "deepseek_v41",
        "text_config": TEXT | changes,
        "vision_config": {"num_hidden_layers": 2},
    }


class Chat:
    """Random inputs of every layer, and what follows from them by the model's definition."""

    def __init__(self, length):
        self.length = length
        self.inputs = [
            {"q": torch.randn(length, 2, 512).bfloat16(), "kv": torch.randn(length, 512).bfloat16()}
            for _ in RATIOS
        ]
        for n in set(KV_SOURCE.values()):
            self.inputs[n]["kv_score"] = torch.randn(length, 512 * RATIOS[n])
        for n in set(INDEX_SOURCE.values()):
            self.inputs[n]["index_q"] = torch.randn(length, 4, 128).bfloat16()
            self.inputs[n]["index_weights"] = torch.randn(length, 4).bfloat16()
        self.scores = torch.randn(len(RATIOS), length, length)

    def rotate(self, n, x, positions):
        return rotated(x, positions, 160000 if RATIOS[n] else 10000)

    def window(self, n):
        return self.rotate(n, rms(self.inputs[n]["kv"]).bfloat16(), torch.arange(self.length))

    def latents(self, n):
        x = self.inputs[KV_SOURCE[n]]["kv_score"].double()
        if RATIOS[n] == 2:
            pairs = x[: self.length // 2 * 2].unflatten(0, (-1, 2))
            x = (pairs[..., :512] * pairs[..., 512:].softmax(1)).sum(1)
        return rms(x).bfloat16()

    def compressed(self, n, latents):
        return self.rotate(n, latents, torch.arange(len(latents)) * RATIOS[n])

    def selected(self, n, position):
        count, source = (position + 1) // RATIOS[n], INDEX_SOURCE[n]
        rows = list(range(count))
        if source > 3:
            best = [max(part) for part in self.scores[3, position, :count].split(BLOCK)]
            blocks = sorted(range(len(best) - 1), key=lambda b: -best[b])[: BLOCKS - 1]
            rows = [i for i in rows if i // BLOCK in (*blocks, len(best) - 1)]
        return sorted(sorted(rows, key=lambda i: -self.scores[source, position, i])[:TOP_K])

    def seen(self, n, positions, first=0):
        """The rows of each position: the selected ones, then its window from `first` on."""
        window = self.window(n)
        rows = self.compressed(n, self.latents(n)) if RATIOS[n] else window
        return [
            torch.cat(
                [
                    rows[self.selected(n, p) if RATIOS[n] else []],
                    window[max(p + 1 - WINDOW, first) : p + 1],
                ]
            )
            for p in positions
        ]


def run_layers(runner, chat, span, shared, error, first=0):
    """Runs one request's tokens through every layer, and checks all that the layers give."""
    positions, pages = range(span.start, span.stop), runner.layers.pages
    decodes = runner.batch.decode_requests > 0

    def on_device(tensor):
        return runner.share(tensor.contiguous().to(runner.cache.client.device))

    carried = {}
    for n, ratio in enumerate(RATIOS):
        out = runner.prepare(n, **{name: on_device(x[span]) for name, x in chat.inputs[n].items()})
        assert_bf16(out["q_out"], chat.rotate(n, chat.inputs[n]["q"][span], list(positions)))
        if KV_SOURCE.get(n) == n:
            runner.prepare(n, index_k=on_device(out["latent_out"][:, :128]))
        given = {"top_k": carried["top_k"]} if carried else {}
        if INDEX_SOURCE.get(n) == n:
            given = {"scores": on_device(chat.scores[n, span])}
            given |= {"candidates": carried["candidates"]} if n > 3 else {}

        if decodes:
            out = runner.decode(n, **given) if ratio else {}
            reads = [("compressed", out["indices"])] if ratio else []
            reads.append(("window", shared["window_indices"][:, 0]))
            rows = torch.cat([reference.read_rows(pages(n, role), at) for role, at in reads], 1)
            indices = torch.cat([at for _, at in reads], 1)
        else:
            (chunk,) = runner.chunks(n)
            if INDEX_SOURCE.get(n) == n:
                check_keys(runner, chat, n, chunk, span.stop // ratio)
            out = runner.prefill(n, chunk, **given)
            indices = out["indices"]
            rows = out["gathered_kv"].flatten(0, 1)[indices.long()]
        carried |= {
            key: out[f"{key}_out"] for key in ("top_k", "candidates") if f"{key}_out" in out
        }
        for got, at, want in zip(rows, indices, chat.seen(n, positions, first), strict=True):
            torch.testing.assert_close(got[at >= 0].double().cpu(), want, rtol=0, atol=error)


def check_keys(runner, chat, n, chunk, count):
    out = runner.prefill_keys(n, chunk)
    packed = runner.layers.pages(n, "index").page_format == view_pb2.PAGE_FORMAT_INDEX_FP8_PACKED
    keys = reference.decode_index_keys(out["index_keys"], out["index_key_scales"], packed=packed)
    want = chat.compressed(n, rms(chat.latents(n)[:count, :128]).bfloat16())
    torch.testing.assert_close(keys.double().cpu(), want, rtol=0.07, atol=0.04)


def advance(runner, sequences, chat, sequence, span, error, accepted=()):
    step = sequences.append({sequence: span.stop - span.start})
    run_layers(runner, chat, span, runner.begin(step), error)
    runner.end()
    sequences.commit(step, accepted)


@pytest.mark.parametrize("in_process", [False, True], ids=["calls", "in_process"])
@pytest.mark.parametrize("spec", [{"kv_format": "bf16"}, {}, BLACKWELL], ids=["bf16", "584", "288"])
def test_prefill_decode_and_drafts(client, spec, in_process):
    runner, sequences = managed(client, config=v41(), max_draft_tokens=3, **spec)
    runner = attnprep.ModelRunner(runner.cache, in_process=in_process)
    error = ERRORS[spec.get("compressed_format", spec.get("kv_format", "kv584"))]
    chat, sequence = Chat(140), sequences.create("chat").id
    for start, stop in [(0, 7), (7, 8), (8, 9), (9, 131)]:
        advance(runner, sequences, chat, sequence, slice(start, stop), error)
    advance(runner, sequences, chat, sequence, slice(131, 134), error, accepted=[2])
    advance(runner, sequences, chat, sequence, slice(133, 140), error)


@pytest.mark.parametrize("spec", [{}, BLACKWELL], ids=["584", "288"])
def test_a_fork_and_an_export_go_on_in_the_middle_of_a_pair(client, spec):
    runner, sequences = managed(client, "source", v41(), **spec)
    chat, sequence = Chat(80), sequences.create("chat").id
    advance(runner, sequences, chat, sequence, slice(0, 71), 0.9)
    sequences.save(sequence, file := io.BytesIO())
    advance(runner, sequences, chat, sequences.fork(sequence, "fork").id, slice(71, 80), 0.9)
    runner, sequences = managed(client, "target", v41(), **spec)
    advance(
        runner, sequences, chat, sequences.load(io.BytesIO(file.getvalue())), slice(71, 80), 0.9
    )


def test_a_step_without_its_index_keys_is_not_committed(client):
    runner, sequences = managed(client, config=v41(), layer_count=2)
    runner.begin(step := sequences.append({sequences.create("chat").id: 4}))
    for n, inputs in enumerate(Chat(4).inputs[:2]):
        runner.prepare(n, **{key: runner.share(x.to(client.device)) for key, x in inputs.items()})
    runner.end()
    with pytest.raises(attnprep.AbortedError, match=r"layers\.1\.index"):
        sequences.commit(step)


def own_batch(client, span, window_page, **options):
    """Of an engine that hands out the pages. Its requests are within one page of each pool."""
    positions = torch.arange(span.start, span.stop)
    values = {
        "positions": positions,
        "token_to_request": torch.zeros_like(positions).int(),
        "context.table": torch.tensor([[1]]).int(),
        "window.table": torch.tensor([[window_page]]).int(),
        "window.slots": 64 * window_page + positions,
        "state2.table": torch.arange(32).int()[None],
        "state2.slots": positions,
    }
    values = {name: client.share(value.to(client.device)) for name, value in values.items()}
    return attnprep.Batch(values, [span.start], [len(positions)], **options)


def test_a_bounded_replay_needs_no_window_from_before_it(client):
    cache = client.create_cache("own", config=v41(), kv_format="bf16", **SMALL)
    runner, chat = set_weights(attnprep.ModelRunner(cache)), Chat(41)
    span = slice(0, 32)
    run_layers(runner, chat, span, runner.begin(own_batch(client, span, 1)), 0.03)
    for span in (slice(24, 28), slice(28, 40), slice(40, 41)):
        batch = own_batch(client, span, 2, replay_starts=[24])
        run_layers(runner, chat, span, runner.begin(batch), 0.03, first=24)
    with pytest.raises(attnprep.InvalidArgumentError, match="must be prefill"):
        runner.begin(own_batch(client, slice(28, 29), 2, replay_starts=[24]))


def test_its_drafts_are_dsparks_with_a_query_that_is_only_rotated(client):
    runner, sequences = managed(
        client, config=v41(num_nextn_predict_layers=3), first_layer=6, max_draft_tokens=5
    )
    assert [layer.index for layer in runner.layers.model.layers] == [6, 7, 8]
    inputs = {name: runner.share(x.to(client.device)) for name, x in Chat(5).inputs[0].items()}
    runner.begin(sequences.append({sequences.create("chat").id: 5}, decode_sequences=1))
    assert_bf16(runner.prepare(6, **inputs)["q_out"], rotated(inputs["q"], torch.arange(5)))
    assert runner.decode(6)["lengths"].tolist() == [5] * 5


@only_cpu
@pytest.mark.parametrize(
    ("spec", "token_bytes"),
    [({}, 1790), (BLACKWELL, 1050), (BLACKWELL | {"index_format": "index_mxfp4"}, 890)],
)
def test_the_preset_has_four_layers_of_rows(client, spec, token_bytes):
    limits = {"max_context": 128, "max_sequences": 1, "max_step_tokens": 8}
    model = client.create_cache("flash", preset="deepseek-v4.1-flash", **limits, **spec).info.model
    owners = [it.index for it in model.layers if any(v.pool == "context" for v in it.views)]
    assert owners == [2, 8, 14, 20]
    assert [it.index for it in model.layers if it.prefill_keys.ops] == [*owners, 24, 28, 32, 36]
    context = model.pools[0]
    assert token_bytes <= context.page_bytes / context.page_tokens < 1.02 * token_bytes


@only_cpu
@pytest.mark.parametrize(
    ("changes", "spec", "message"),
    [
        ({"compress_ratios": [0, 2, 2, 4, 1, 1]}, {}, r"compress_ratios\[3\]"),
        ({"kv_source_layer_ids": [1]}, {}, "no rows of its ratio to layer 3"),
        ({"kv_source_layer_ids": [0, 1, 3]}, {}, "window-only layer 0"),
        ({"kv_source_layer_ids": [1, 6]}, {}, r"kv_source_layer_ids\[1\]"),
        ({"index_source_layer_ids": [1, 4]}, {}, "no top-k of its KV source's rows to layer 3"),
        ({"candidate_source_layer_id": 5}, {}, "not one of index_source_layer_ids"),
        ({"candidate_source_layer_id": 1}, {}, "comes before a KV source"),
        ({"candidate_topk_blocks": 1}, {}, "fewer rows than index_topk"),
        ({}, {"first_layer": 4}, "layer 4 reads the rows of layer 3"),
        ({}, {"compressed_format": "kv288"}, "compressed_format is PAGE_FORMAT_KV288"),
        ({}, {"kv_format": "kv288"}, "kv_format is PAGE_FORMAT_KV288"),
        ({}, {"page_tokens": 256}, "takes 64 or 128"),
    ],
)
def test_refuses_by_name(client, changes, spec, message):
    with pytest.raises(attnprep.InvalidArgumentError, match=message):
        client.create_cache("bad", config=v41(**changes), **SMALL, **spec)
