"""Stock vLLM and the plugin give the same answers, also after a kill."""

import re
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest
from bench.engine import models
from bench.engine.server import text
from rig import FP8, ask, gap

PROMPT = text(300, 0)
# V3.2 takes vLLM's path for many heads, and GLM-5 that for few.
ENV = {"v32": {"NO_GPU_GATHERS": "1"}}
# These operations only ever share a launch.
TOP_K = "select_top_k|global_topk|remap_indices|clear_indices"
MAPS = {"v4": ["combine_topk_window", "global_topk"]}


def scores(server):
    reply = server.complete(PROMPT, 4, logprobs=0, echo=True)
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


def mean_gap(a, b):
    return statistics.mean(abs(x - y) for x, y in zip(a, b, strict=True))


@pytest.mark.parametrize("family", ["v4", "v32", "glm"])
def test_matches_stock_and_restarts_warm(rig, family):
    model, env = rig.model(family), ENV.get(family, {})
    with rig.stock(model, FP8, **env) as server:
        stock = scores(server.ready())
    config = models.tiny(family)
    bases = {name: 2 * base for name, base in config.items() if name.endswith("rope_theta")}
    with rig.stock(rig.model(family, **bases), FP8, **env) as server:
        wrong = scores(server.ready())

    with rig.ours(model, FP8, **env) as server:
        cold = ask(server.ready(), PROMPT)
        ours = scores(server)
        # A prefill beside a decode.
        with ThreadPoolExecutor() as pool:
            hit, _ = pool.map(lambda prompt: ask(server, prompt), [PROMPT, text(200, 1)])
    print(f"{family}: {mean_gap(ours, stock):.4f}; a wrong base {mean_gap(wrong, stock):.4f}")
    assert mean_gap(ours, stock) < mean_gap(wrong, stock) / 20
    assert (cold.cached, hit.cached) == (0, 256)
    assert gap([hit], [cold]) < mean_gap(wrong, stock) / 20
    before = rig.published()

    launches = rig.folder / "launches"
    with rig.ours(model, FP8, **env, NO_GPU_LAUNCHES=str(launches)) as server:
        server.ready()
        launches.write_text("")
        warm = ask(server, PROMPT)
        assert f"warm start, with {len(before)} of" in server.log()
    # Any loss of V4's state at the prefix's end would show in the log-probabilities.
    assert warm.cached == 256
    assert warm == cold
    mapping = {line for line in launches.read_text().splitlines() if re.search(TOP_K, line)}
    assert mapping == {f"select_top_k {map}" for map in MAPS.get(family, ["remap_indices"])}
    # Warm-up has run, and has changed nothing.
    assert before.items() <= rig.published().items()
    assert rig.metrics("attnprep_faults") == {}
    assert rig.metrics("attnprep_tokens")["attnprep_tokens_total"] >= len(PROMPT)
    kept = rig.metrics("attnprep_prefix_blocks")
    assert kept["attnprep_prefix_blocks_adopted_total"] == len(before)
    assert 4 <= kept["attnprep_prefix_blocks_reused_total"] <= len(before)
