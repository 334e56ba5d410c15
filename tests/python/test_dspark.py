"""DSpark's draft layers store the target's context without a query, and attend block by block."""

import io
from typing import Any

import pytest
import torch
from helpers import V4, assert_bf16, only_cpu, randn, rms, rotated
from stored import GLM, SMALL, exported, feed, managed

import attnprep
from attnprep import reference

DSPARK = {**V4, "num_nextn_predict_layers": 1, "dspark_block_size": 5}
DRAFTS = (3, 4, 5)


def drafting(
    client: attnprep.Client, name: str, **spec: Any
) -> tuple[attnprep.ModelRunner, attnprep.Sequences]:
    return managed(client, name, DSPARK, kv_format="bf16", max_draft_tokens=6, **spec)


def draft(
    runner: attnprep.ModelRunner, sequences: attnprep.Sequences, ids: list[int], kv: torch.Tensor
) -> list[torch.Tensor]:
    """Runs a block of five for each sequence. Returns each layer's rows that each token sees."""
    step = sequences.append(dict.fromkeys(ids, 5))
    runner.begin(step)
    seen = []
    for n, layer in enumerate(DRAFTS):
        runner.prepare(layer, q=randn(runner.cache.client, len(kv), 2, 512), kv=kv[:, n])
        out = runner.decode(layer)
        slots = out["indices"][:, 0]
        assert out["lengths"].tolist() == (slots >= 0).sum(1).tolist()
        seen.append(reference.read_rows(runner.layers.pages(layer, "window"), slots))
    runner.end(own_kernels=True)
    sequences.commit(step, accepted=[0] * len(ids))
    return seen


@pytest.mark.parametrize("in_process", [False, True], ids=["calls", "in_process"])
def test_a_block_sees_the_window_before_it_and_itself(
    client: attnprep.Client, in_process: bool
) -> None:
    runner, sequences = drafting(client, "drafts", first_layer=3)
    runner = attnprep.ModelRunner(runner.cache, in_process=in_process)
    # After 191 tokens, the oldest row that a block sees is the last of a page.
    contexts = [randn(client, length, 3, 512) for length in (3, 191, 300)]
    ids = [sequences.create(str(b)).id for b in range(3)]
    for sequence, context in zip(ids, contexts, strict=True):
        runner.begin(step := sequences.append({sequence: len(context)}))
        for n, layer in enumerate(DRAFTS):
            assert not runner.prepare(layer, context_kv=context[:, n])
        runner.end()
        sequences.commit(step)

    block = randn(client, 15, 3, 512)
    for n, seen in enumerate(draft(runner, sequences, ids, block)):
        for b, context in enumerate(contexts):
            kv = torch.cat([context, block[5 * b : 5 * b + 5]])[:, n]
            rows = rotated(rms(kv).bfloat16(), torch.arange(len(kv)))[-133:]
            padded = torch.nn.functional.pad(rows, (0, 0, 0, 192 - len(rows)))
            assert_bf16(seen[5 * b : 5 * b + 5], padded.expand(5, -1, -1))
    assert [sequences.get(str(b)).length for b in range(3)] == [3, 191, 300]


def test_drafts_go_on_after_an_export_and_leave_no_trace(client: attnprep.Client) -> None:
    runner, sequences = drafting(client, "source", layer_count=6)
    feed(runner, sequences, sequence := sequences.create("chat").id, 191)
    data, block = exported(sequences, "chat"), randn(client, 5, 3, 512)
    before = draft(runner, sequences, [sequence], block)
    assert exported(sequences, "chat") == data

    runner, sequences = drafting(client, "target", layer_count=6)
    after = draft(runner, sequences, [sequences.load(io.BytesIO(data))], block)
    assert torch.equal(torch.stack(after), torch.stack(before))
    assert before[0][0, :133].any(1).all()


@only_cpu
def test_plain_draft_layers_have_no_blocks_and_keep_a_row_too_few(client: attnprep.Client) -> None:
    runner, sequences = drafting(client, "plain", first_layer=3, causal_only=True)
    assert not runner.layers[3].decode.ops
    feed(runner, sequences, sequences.create("chat").id, 200)
    with pytest.raises(attnprep.FailedPreconditionError, match="block_window"):
        drafting(client, "blocks", first_layer=3)[1].load(io.BytesIO(exported(sequences, "chat")))


@only_cpu
def test_a_family_without_a_window_has_no_such_layers(client: attnprep.Client) -> None:
    with pytest.raises(attnprep.InvalidArgumentError, match="DSpark"):
        client.create_cache("glm", config={**GLM, "dspark_block_size": 5}, first_layer=2, **SMALL)
