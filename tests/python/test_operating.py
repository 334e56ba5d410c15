"""What an operator sees and does: the version, declared caches, draining, logs and metrics."""

import base64
import io
import json
import os
import subprocess

import pytest
import torch
from helpers import V4, eventually, ints, metric, randn, v4_cache, v4_inputs, window_cache

import attnprep
from attnprep import ops
from attnprep.v1 import admin_pb2, sequences_pb2

SMALL = {"device": "cpu", "workspace_mib": 16, "staging_mib": 1}


def command(*arguments):
    return subprocess.run(
        [os.environ["ATTNPREP_BINARY"], *arguments], capture_output=True, text=True
    )


def run_step(runner, step):
    client = runner.cache.client
    runner.begin(step)
    for layer in range(3):
        runner.prepare(layer, **v4_inputs(client, layer, sum(step.tokens)))
    runner.end()
    client.synchronize()


def growth(service, *names):
    """Returns a function that gives how much these metrics have grown."""
    before = [metric(service, f"attnprep_{name}") for name in names]
    return lambda: [
        metric(service, f"attnprep_{n}") - b for n, b in zip(names, before, strict=True)
    ]


def test_there_is_one_version(client, service):
    version, device = attnprep.__version__, client.server.device
    assert command("--version").stdout == f"attnprep {version}\n"
    assert client.server.version == version
    labels = f'device="{device.name}",mps="{str(device.mps).lower()}",version="{version}"'
    assert metric(service, f"attnprep_info{{{labels}}}") == 1


def test_a_config_is_taken_in_every_form(tmp_path):
    text = json.dumps(V4)
    (tmp_path / "config.json").write_text(text)
    spec = {"max_sequences": 1, "max_step_tokens": 64}
    forms = {
        "object": {"config_json": V4},
        "string": {"config_json": text},
        "base64": {"config_json": base64.b64encode(text.encode()).decode()},
        "folder": {"config_file": str(tmp_path)},
    }
    caches = json.dumps({name: {"model": form | spec} for name, form in forms.items()})
    with (
        attnprep.LocalService(**SMALL, caches=caches) as service,
        attnprep.Client(service.address) as client,
    ):
        expected = client.create_cache("python", config=tmp_path, **spec).info.model.config
        assert expected.sliding_window == 128
        for name in forms:
            assert client.open_cache(name).info.model.config == expected


def test_a_drain_lets_steps_end_and_shows_what_is_left():
    with (
        attnprep.LocalService(**SMALL) as service,
        attnprep.Client(service.address, name="engine") as client,
        attnprep.Sequences("v4", service.address) as sequences,
    ):
        address = f"--address={service.address}"
        runner = attnprep.ModelRunner(v4_cache(client, managed=True))
        chat = sequences.create("chat").id
        step = sequences.append({chat: 5})
        late = command("drain", address, "--drain_timeout=0")
        assert late.returncode == 1 and "uncommitted steps: 1" in late.stderr
        assert command("ready", address).returncode == 1 and metric(service, "attnprep_ready") == 0
        assert command("ready", address, "--or_drained", "--undefok=or_drained").returncode == 0
        with pytest.raises(attnprep.UnavailableError, match="drained"):
            sequences.create("other")

        run_step(runner, step)
        sequences.commit(step)
        done = command("drain", address, "--json")
        left = json.loads(done.stdout)
        assert done.returncode == 0 and int(left["caches"][0]["tokens"]) == 5
        assert [it["client_name"] for it in left["connections"]] == ["engine"]
        sequences.save(chat, io.BytesIO())

        assert command("drain", address, "--resume").returncode == 0
        assert command("ready", address).returncode == 0 and metric(service, "attnprep_ready") == 1
        sequences.create("other")


def test_a_json_log_has_the_request_ids_of_slow_and_failed_calls(tmp_path):
    flags = [f"--{name}={value}" for name, value in SMALL.items()]
    flags += [f"--address={tmp_path}/s", "--metrics_address=", "--log_format=json", "--slow_call=0"]
    serve = [os.environ["ATTNPREP_BINARY"], "serve", *flags]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as service:
        try:
            while "attnprep " not in json.loads(service.stdout.readline())["message"]:
                pass
            with attnprep.Sequences("none", tmp_path / "s") as sequences:
                with attnprep.request_id('slow"'):
                    sequences.call(sequences_pb2.GetStatusRequest())
                with attnprep.request_id("failed"), pytest.raises(attnprep.NotFoundError):
                    sequences.create("chat")
                sequences.call(admin_pb2.GetDrainedRequest())
            second = command("serve", *flags)
        finally:
            service.terminate()
        lines = [json.loads(line) for line in service.stdout]
    assert [(it["method"], it["code"], it.get("request_id")) for it in lines if "method" in it] == [
        ("GetStatus", "OK", 'slow"'),
        ("CreateSequence", "NOT_FOUND", "failed"),
        ("GetDrained", "OK", None),
    ]
    assert json.loads(second.stderr.splitlines()[-1])["severity"] == "ERROR"
    assert "text or json" in command("serve", *flags, "--log_format=xml").stderr
    with pytest.raises(attnprep.InvalidArgumentError), attnprep.request_id("two\nlines"):
        pass


@pytest.mark.parametrize("in_process", [False, True], ids=["calls", "in_process"])
def test_a_managed_step_counts_once(client, service, in_process):
    runner = attnprep.ModelRunner(v4_cache(client, managed=True), in_process=in_process)
    grown = growth(service, "tokens_total", "step_seconds_count")
    with attnprep.Sequences("v4", client.address) as sequences:
        step = sequences.append({sequences.create("a").id: 7, sequences.create("b").id: 3})
        run_step(runner, step)
        sequences.commit(step)
        sequences.commit(step)  # As after a lost reply.
    assert grown() == [10, 1]


def test_an_engines_own_tokens_count_once_in_calls_and_plans(client, service):
    views = [{"name": name, "format": "kv584", "page_rows": 64, "pages": 1} for name in "ab"]
    rope = {"name": "rope", "spec": {"max_positions": 256, "base": 10000}}
    cache = client.create_cache("own", layout={"views": views, "rope_tables": [rope]})
    numbers, kv = ints(client, range(10), torch.int64), randn(client, 10, 512)
    fields = {"kv": kv, "positions": numbers, "slots": numbers, "rope_table": cache.tensor("rope")}
    layers = [ops.qnorm_rope_kv_insert(view=cache.view(name), **fields) for name in "ab"]
    grown = growth(service, "tokens_total", "plan_step_seconds_count")
    for layer in layers:
        client.run(layer)
    assert grown() == [10, 0]
    with attnprep.Plan(cache) as plan:
        stages = [plan.add(layer) for layer in layers]
        plan.build()
        plan.start(2)
        for stage in stages * 2:
            stage.run()
        client.synchronize()
        eventually(lambda: grown() == [30, 1])


def test_an_engine_reports_the_steps_that_the_service_cannot_see(service):
    grown = growth(service, "tokens_total", "step_seconds_count", "step_seconds_sum")
    with attnprep.StepReporter(service.address) as reporter:
        reporter.add(100, 0.5)
        eventually(lambda: grown()[0] == 100)
        reporter.add(4, 0.25)
        with pytest.raises(attnprep.InvalidArgumentError):
            reporter.add(1, float("nan"))
    steps = [{"tokens": 1}, {"seconds": float("nan")}]
    with (
        attnprep.Sequences("", service.address) as caller,
        pytest.raises(attnprep.InvalidArgumentError, match=r"steps\[1\]"),
    ):
        caller.call(admin_pb2.ReportStepsRequest(steps=steps))
    assert grown() == pytest.approx([104, 2, 0.75])


def test_a_full_pool_shows_beside_an_empty_one_and_a_first_failure_follows_a_zero():
    with (
        attnprep.LocalService(**SMALL) as service,
        attnprep.Client(service.address) as client,
        attnprep.Sequences("full", service.address) as sequences,
    ):
        for name in ("full", "empty"):
            v4_cache(client, name, managed=True)
        sequences.append({sequences.create("chat").id: 300})
        pool = sequences.status().pools[0]
        used = 'attnprep_pool_used_pages{{cache="{}",pool="{}"}}'.format
        assert metric(service, used("full", pool.name)) == pool.used_pages > 0
        assert metric(service, used("empty", pool.name)) == 0

        failures = 'attnprep_rpc_failures_total{code="ALREADY_EXISTS"}'
        assert metric(service, failures) == 0
        with pytest.raises(attnprep.AlreadyExistsError):
            window_cache(client, "full")
        assert metric(service, failures) == 1
