"""V4.1, DSpark, GLM-5.3-Flash and dense MLA give stock vLLM's answers, also after a kill."""

import functools
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from bench.engine.server import text
from rig import FP8, ask, drafts, gap

DSPARK = drafts(5, "dspark")
# The prompt's tokens, those of a hit, and the options.
CASES = {
    # A chunk begins inside a group of two, and goes round the ring of state.
    "v41": (103, 64, [FP8, DSPARK, "--max-num-batched-tokens=63"]),
    "v4_dspark": (262, 256, [FP8, DSPARK]),
    "glm53": (300, 256, []),
    "k2": (300, 256, []),
}
# After one last place has differed, FP8 rows give gaps of up to 0.05. A wrong RoPE base gives 1.
GAP = 0.1
SAME_TOKENS = {"allowed_token_ids": [7]}


def observe(start, prompt, file):
    """Returns the answers to a prompt and to its hit, and the draft model's outputs."""
    with start(NO_GPU_DRAFTS=str(file)) as server:
        server.ready()
        file.write_text("")
        cold = ask(server, prompt, 1, echo=True, **SAME_TOKENS)
        hit = ask(server, prompt, 3, **SAME_TOKENS)
    lines = file.read_text().splitlines()
    return cold, hit, [torch.tensor([*map(float, line.split())]) for line in lines]


@pytest.mark.parametrize("family", CASES)
def test_matches_stock_and_restarts_warm(rig, family):
    tokens, cached, options = CASES[family]
    model, prompt = rig.model(family), text(tokens, 0)
    (stock_cold, stock_hit, stock_drafts), (cold, hit, our_drafts) = (
        observe(functools.partial(start, model, *options), prompt, rig.folder / "drafts")
        for start in (rig.stock, rig.ours)
    )
    found = [gap([cold], [stock_cold]), gap([hit], [stock_hit])]
    if DSPARK in options:
        pairs = zip(our_drafts, stock_drafts, strict=True)
        found.append(statistics.mean(((a - b).norm() / b.norm()).item() for a, b in pairs))
    print(family, *(f"{x:.4f}" for x in found))
    assert max(found) < GAP
    assert hit.cached == stock_hit.cached == cached
    before = rig.published()

    with rig.ours(model, *options) as server:
        warm = ask(server.ready(), prompt, 3, **SAME_TOKENS)
        assert f"warm start, with {len(before)} of" in server.log()
    assert warm.cached == cached and warm == hit
    assert before.items() <= rig.published().items()
    assert rig.metrics("attnprep_faults") == {}


def test_a_chunk_cuts_no_pool_of_glm53s_index_keys(rig):
    # The first ends one token past a block, and leaves the other a part of a step's tokens.
    model, prompts = rig.model("glm53"), [text(257, 0), text(303, 1)]
    with rig.stock(model) as server:
        alone = [ask(server.ready(), prompt, **SAME_TOKENS) for prompt in prompts]
    with rig.ours(model, "--max-num-batched-tokens=101") as server, ThreadPoolExecutor() as pool:
        ask_ours = functools.partial(ask, server.ready(), **SAME_TOKENS)
        together, hits = (list(pool.map(ask_ours, prompts)) for _ in range(2))
    print(gap(together, alone), gap(hits, alone))
    assert [hit.cached for hit in hits] == [256, 256]
    assert max(gap(together, alone), gap(hits, alone)) < 0.005
