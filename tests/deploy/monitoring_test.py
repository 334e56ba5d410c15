"""The alerts, the dashboard and the list of metrics, against a real Prometheus and service."""

import json
import math
import re
import shutil
import subprocess
import unittest
import urllib.parse
import urllib.request
from pathlib import Path

from servers import BINARY, CHART, ROOT, ServerTest, eventually, free_ports, run

ALERTS = (CHART / "files/alerts.yaml").read_text()
MODEL = {
    "preset": "deepseek-v4-flash",
    "managed": True,
    "layer_count": 4,
    "max_sequences": 2,
    "expected_context": 512,
    "max_context": 1024,
    "max_step_tokens": 256,
}


def fetch(port, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}{path}", timeout=20) as response:
        return response.read().decode()


class AlertTest(unittest.TestCase):
    @unittest.skipUnless(shutil.which("promtool"), "promtool is not on PATH")
    def test_each_alert_fires_when_it_should(self):
        tests = Path(__file__).with_name("alerts_test.yaml")
        run("promtool", "test", "rules", tests)
        tested = set(re.findall(r'alertname="(\w+)"', tests.read_text()))
        self.assertEqual(tested, set(re.findall(r"alert: (\w+)", ALERTS)))


class ScrapeTest(ServerTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.metrics, cls.port = free_ports(2)
        cls.address = f"--address=unix:{cls.folder}/socket"
        cls.start(
            BINARY,
            "serve",
            cls.address,
            "--device=cpu",
            f"--metrics_address=127.0.0.1:{cls.metrics}",
            "--caches=" + json.dumps({"kv": {"model": MODEL}}),
            "--workspace_mib=64",
            f"--snapshot_dir={cls.folder}/snapshots",
            ready=lambda: run(BINARY, "ready", cls.address),
        )
        target = {"targets": [f"127.0.0.1:{cls.metrics}"]}
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "1s"},
            "rule_files": [str(CHART / "files/alerts.yaml")],
            "scrape_configs": [{"job_name": "attnprep", "static_configs": [target]}],
        }
        (cls.folder / "prometheus.yml").write_text(json.dumps(config))
        cls.start(
            "prometheus",
            f"--config.file={cls.folder}/prometheus.yml",
            f"--storage.tsdb.path={cls.folder}/data",
            f"--web.listen-address=127.0.0.1:{cls.port}",
            ready=lambda: cls.expect_data("attnprep_ready == 1"),
        )
        # A rate needs load on both sides of a scrape.
        cls.load()
        eventually(lambda: cls.expect_data('attnprep_rpcs_total{code="INVALID_ARGUMENT"}'))
        cls.load()

    @classmethod
    def load(cls):
        """Runs the demo, a plan, a reported step, and a call that is refused for its tensors."""
        run(BINARY, "demo", cls.address)
        run(BINARY, "bench", "plans", cls.address)
        step = json.dumps({"steps": [{"tokens": 32, "seconds": 0.02}]})
        report = (f"unix://{cls.folder}/socket", "attnprep.v1.AdminService/ReportSteps")
        run("grpcurl", "-plaintext", "-d", step, *report)
        header = json.dumps({"__metadata__": {"op": "pack_query"}}).encode()
        (cls.folder / "call").write_bytes(len(header).to_bytes(8, "little") + header)
        replay = [BINARY, "replay", cls.folder / "call", cls.address, f"--out={cls.folder}/out"]
        errors = subprocess.run(replay, capture_output=True, text=True, check=False).stderr
        assert "ops[0]" in errors, errors

    @classmethod
    def expect_data(cls, query):
        answer = json.loads(fetch(cls.port, "/api/v1/query?query=" + urllib.parse.quote(query)))
        values = [float(series["value"][1]) for series in answer["data"]["result"]]
        assert values and all(map(math.isfinite, values)), f"{query} gives {values}"

    def test_every_dashboard_query_has_data(self):
        for panel in json.loads((CHART / "files/dashboard.json").read_text())["panels"]:
            for target in panel["targets"]:
                query = target["expr"].replace("$instance", ".*").replace("$__rate_interval", "5m")
                eventually(lambda query=query: self.expect_data(query), seconds=20)

    def test_alerts_use_real_metrics_and_are_quiet(self):
        for name in set(re.findall(r"attnprep_\w+", ALERTS)):
            eventually(lambda name=name: self.expect_data(name), seconds=20)
        (group,) = json.loads(fetch(self.port, "/api/v1/rules"))["data"]["groups"]
        for rule in group["rules"]:
            self.assertEqual(rule["health"], "ok", rule["name"])
            self.assertNotEqual(rule["state"], "firing", rule["name"])

    def test_the_docs_list_every_metric(self):
        served = re.findall(r"# TYPE (attnprep_\w+)", fetch(self.metrics, "/metrics"))
        listed = re.findall(r"`(attnprep_\w+)`", (ROOT / "docs/metrics.md").read_text())
        self.assertEqual(set(served), set(listed))
