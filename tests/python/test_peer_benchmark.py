"""The parts of bench/peers that need neither a GPU nor another engine."""

import sys
from xml.etree import ElementTree

import pytest
import torch
from bench.peers import cases, chart, inputs, measure, report, side, stand_ins, v4_inputs
from bench.peers.with_attnprep import Attnprep


@pytest.mark.parametrize("name", [name for name in cases.CASES if not name.startswith("step")])
def test_attnprep_runs_each_case_without_dropping_input(name):
    case = cases.CASES[name]
    batch = inputs.Batch(case.tokens[0], 0, "cpu")
    results = measure.run_once(Attnprep("cpu"), case.stages[0], batch)
    assert results and all(value.any() for value in results.values())


def test_a_wrong_peer_is_caught():
    class Formula(side.Side):
        error = 0

        def remap_indices(self, given):
            rows = given.indices.long()
            slots = given.table.gather(1, rows // 64) * 64 + rows % 64
            slots[-1, -1] += self.error
            return side.maps(lambda: slots)

    peer, case = Formula(), cases.CASES["remap_indices/2048"]
    assert measure.check(peer, Attnprep("cpu"), case, 4, "cpu") is None
    peer.error = 1
    assert "1 of 8192 values" in measure.check(peer, Attnprep("cpu"), case, 4, "cpu")


@pytest.mark.parametrize("bad", [0.0, float("nan")])
def test_one_bad_row_among_many_is_a_mismatch(bad):
    expected, actual = torch.ones(1000, 8), torch.full((1000, 8), 1.03)
    assert side.mismatch({"rows": expected}, {"rows": actual}) is None
    actual[500] = bad
    assert "a row of rows differs" in side.mismatch({"rows": expected}, {"rows": actual})


def test_one_tokens_packed_scales_are_read_from_a_padded_column():
    given = v4_inputs.Output(inputs.Batch(1, 0, "cpu"))
    scales = torch.full((2, 4), 0x7F7E7F7E, dtype=torch.int32).T[:1, :, None]
    output = given.results([torch.ones(1, 2, 512), scales])["output"]
    assert output[:, ::128].tolist() == [[0.5, 1, 0.5, 1]] * 2


def test_the_step_has_v4_flashs_layers_and_ends_groups_at_the_true_rate():
    sizes = [len(stage) for stage in cases.CASES["step/v4_flash"].stages]
    assert [sizes.count(n) for n in (4, 2, 1)] == [21, 20, 2]
    positions = torch.cat([inputs.Batch(32, number, "cpu").positions for number in range(4)])
    assert sorted((positions % 128).tolist()) == list(range(128))


def test_the_fastest_peer_that_passed_meets_attnprep_doing_the_same_work():
    sides = {
        "plain": {"microseconds": 1.0},
        "rotating": {"microseconds": 2.0},
        "A": {"microseconds": 8.0},
        "B<": {"microseconds": 9.0},
        "C": {"error": "differs", "launched": {"one stream": 0.1}},
    }
    rivals = {"A": "rotating", "B<": "plain", "C": "plain"}
    first = report.summarize(sides, rivals)
    assert (first["fastest_peer"], first["speedup"]) == ("A", 4.0)
    del sides["A"]
    rows = [
        {"case": "x", "tokens": 1, "single_operation": True, **first},
        {"case": "x", "tokens": 32, "single_operation": True, **report.summarize(sides, rivals)},
        {"case": "layer", "tokens": 1, "single_operation": False, **first},
    ]
    rows = [row | {"neighbour": "small"} for row in rows] + [rows[0] | {"neighbour": "add"}]
    assert report.geometric_means(rows) == pytest.approx({"small": 6.0, "add": 4.0})
    svg = chart.draw({"card": "H200", "versions": {}, "rows": rows})
    assert "9.00: 1.0 µs, B< 9.0" in [node.text for node in ElementTree.fromstring(svg)]


def test_a_peer_counts_with_its_best_right_variant_behind_each_neighbour():
    replies = [
        {"error": "differs"},
        {"microseconds": {"add": 1.0, "small": 4.0}, "pdl": True},
        {"microseconds": {"add": 2.0, "small": 3.0}, "pdl": False},
    ]
    assert report.best(replies, "add") == {"microseconds": 1.0, "pdl": True}
    assert report.best(replies, "small") == {"microseconds": 3.0, "pdl": False}
    assert report.best(replies[:1], "add") == {"error": "differs"}


def test_a_module_is_imported_without_the_rest_of_its_engine(tmp_path, monkeypatch):
    package = tmp_path / "some_engine"
    package.mkdir()
    for name in ("__init__", "platform"):
        (package / f"{name}.py").write_text("import a_missing_dependency")
    (package / "kernel.py").write_text(
        "from some_engine.platform import is_hip, warp\nLANES = 64 if is_hip() else warp"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    engine = stand_ins.Engine(["some_engine"], [], {"some_engine.platform": {"warp": 32}})
    try:
        assert engine.load("some_engine.kernel").LANES == 32
    finally:
        for name in [name for name in sys.modules if name.startswith("some_engine")]:
            del sys.modules[name]
