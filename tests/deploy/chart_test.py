"""The chart and the plain example, as a real kube-apiserver takes them."""

import json
import os
import runpy

from cluster import ClusterTest
from servers import BINARY, CHART, ROOT, run

RELEASE = "34b0ddc"
IMAGES = {"image": "registry.example/attnprep:0.1.0", "engine": {"image": "registry.example/e:1"}}
CACHES = {"kv": {"model": {"preset": "deepseek-v4-flash", "budget_bytes": 40_000_000_000}}}
EVERYTHING = {
    **IMAGES,
    "engine": {
        **IMAGES["engine"],
        "args": ["--tp=2"],
        "env": [{"name": "HOME", "value": "/models"}],
        "ports": [{"containerPort": 8000}],
        "resources": {"limits": {"memory": "100Gi"}},
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    },
    "gpu": {"count": 2, "mps": {"enabled": True}},
    "caches": CACHES,
    "flags": {"max_leases": 10_000_000, "stall_timeout": "5s", "socket_group": "a: $(HOME)"}
    | {"tcp_address": "[::]:7000", "insecure_tcp": True},
    "replicas": 2,
    "podAnnotations": {"a": "1"},
    "serviceAccountName": "account",
    "affinity": {
        "podAntiAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "a"}]
        }
    },
    "networkPolicy": {"enabled": True, "tcpFrom": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
    "snapshots": {"enabled": True},
    "volumes": [{"name": "models", "emptyDir": {}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    "monitoring": {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"a": "b"}},
}


def services(pod):
    return [c for c in pod["initContainers"] if not c["name"].startswith("keeper-")]


class ChartTest(ClusterTest):
    def admit(self, manifest):
        """Returns the objects by kind, or a Service by name, as the server would store them."""
        flags = ("--dry-run=server", "--validate=strict", "-ojson")
        stored = json.loads(self.kubectl("apply", *flags, "-f-", stdin=manifest))
        return {
            item["metadata"]["name"] if item["kind"] == "Service" else item["kind"]: item
            for item in stored.get("items", [stored])
        }

    def render(self, values, *flags):
        flags += ("--kube-version=1.34.0", "--values=-")
        return run("helm", "template", "llm", CHART, *flags, stdin=json.dumps(values))

    def admit_pod(self, objects, **changes):
        """The pod that the StatefulSet's controller would make."""
        spec = objects["StatefulSet"]["spec"]
        pod = {**spec["template"]["spec"], **changes}
        for claim in spec.get("volumeClaimTemplates", []):
            name = claim["metadata"]["name"]
            pod["volumes"] = [*pod["volumes"], {"name": name, "emptyDir": {}}]
        manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": pod}
        return self.admit(json.dumps(manifest))["Pod"]["spec"]

    def check_pod(self, pod, claim):
        self.assertTrue(pod["shareProcessNamespace"])
        (shared,) = pod["resourceClaims"]
        self.assertEqual(shared["resourceClaimTemplateName"], claim["metadata"]["name"])
        for container in services(pod) + pod["containers"]:
            self.assertEqual(container["resources"]["claims"], [{"name": shared["name"]}])
            mounts = {mount["mountPath"] for mount in container["volumeMounts"]}
            self.assertLessEqual({"/run/attnprep", "/dev/shm"}, mounts)
        flags = run(BINARY, "serve", "--help")
        for sidecar in services(pod):
            self.assertEqual(sidecar["restartPolicy"], "Always")
            self.assertIn("memory", sidecar["resources"]["limits"])
            run(BINARY, sidecar["startupProbe"]["exec"]["command"][1], "--help")
            for argument in sidecar["args"][1:]:
                self.assertIn(f" {argument.split('=')[0]}=", flags)

    def test_defaults_make_a_restricted_pod(self):
        objects = self.admit(self.render(IMAGES))
        self.check_pod(self.admit_pod(objects), objects["ResourceClaimTemplate"])
        with self.assertRaisesRegex(AssertionError, "violates PodSecurity"):
            self.admit_pod(objects, hostIPC=True)

    def test_every_option(self):
        objects = self.admit(self.render(EVERYTHING))
        pod = self.admit_pod(objects)
        self.check_pod(pod, objects["ResourceClaimTemplate"])
        devices = objects["ResourceClaimTemplate"]["spec"]["spec"]["devices"]
        self.assertEqual(devices["requests"][0]["exactly"]["count"], 2)
        sharing = devices["config"][0]["opaque"]["parameters"]["sharing"]
        self.assertEqual(sharing, {"strategy": "MPS", "mpsConfig": {}})

        first, second = (dict(a.split("=", 1) for a in c["args"][1:]) for c in services(pod))
        for flag in ("--gpu", "--metrics_address", "--snapshot_dir", "--tcp_address"):
            self.assertNotEqual(first[flag], second[flag])
        self.assertEqual(json.loads(first["--caches"]), CACHES)
        self.assertEqual(first["--max_leases"], "10000000")
        self.assertEqual(first["--socket_group"], "a: $$(HOME)")
        self.assertEqual(pod["containers"][0]["resources"]["limits"], {"memory": "100Gi"})

        self.assertEqual(
            [endpoint["port"] for endpoint in objects["PodMonitor"]["spec"]["podMetricsEndpoints"]],
            [sidecar["ports"][0]["name"] for sidecar in services(pod)],
        )
        for rule in objects["PrometheusRule"]["spec"]["groups"][0]["rules"]:
            self.assertTrue(rule["annotations"]["action"])
        dashboard = (CHART / "files/dashboard.json").read_text()
        self.assertEqual(objects["ConfigMap"]["data"]["attnprep.json"], dashboard)

    def test_the_docs_values(self):
        docs = (ROOT / "docs/deployment.md").read_text()
        values = docs.partition("--values - <<'YAML'\n")[2].partition("\nYAML\n")[0]
        flags = ("--kube-version=1.34.0", "--values=-")
        objects = self.admit(run("helm", "template", "llm", CHART, *flags, stdin=values))
        pod = self.admit_pod(objects)
        self.check_pod(pod, objects["ResourceClaimTemplate"])
        self.assertEqual(len(services(pod)), 2)

    def test_each_durable_sidecar_has_a_keeper_that_starts_before_it(self):
        values = IMAGES | {"gpu": {"count": 2}, "durable": True, "updateStrategy": "OnDelete"}
        objects = self.admit(self.render(values))
        self.assertEqual(objects["StatefulSet"]["spec"]["updateStrategy"], {"type": "OnDelete"})
        pod = self.admit_pod(objects)
        self.check_pod(pod, objects["ResourceClaimTemplate"])
        keepers, sidecars = pod["initContainers"][::2], pod["initContainers"][1::2]
        self.assertEqual(len({keeper["command"][1] for keeper in keepers}), 2)
        for keeper, sidecar in zip(keepers, sidecars, strict=True):
            program, address = keeper["command"]
            self.assertIn("unix:PATH", run(ROOT / "dist/attnprep/bin" / program, "--help"))
            self.assertIn(f"--keeper={address}", sidecar["args"])
            self.assertEqual(keeper["restartPolicy"], "Always")
        self.assertNotIn("keeper", self.render(IMAGES | {"durable": False}))

    def test_bad_values_are_named(self):
        with self.assertRaisesRegex(AssertionError, "engine.image"):
            self.render({"image": "a"})
        with self.assertRaisesRegex(AssertionError, "gpu.count"):
            self.render({**IMAGES, "gpu": {"count": 0}})

    def test_a_mistyped_value_is_refused_at_every_level(self):
        for values, name in [
            ({"snapshot": {}}, "snapshot"),
            ({"snapshots": {"enable": True}}, "enable"),
            ({"monitoring": {"podmonitor": True}}, "podmonitor"),
            ({"flags": {"workspace_mb": 1}}, "workspace_mb"),
            ({"flags": {"tcp_address": "localhost"}}, "tcp_address"),
            ({"caches": {"kv": {"preset": "glm-5"}}}, "preset"),
            ({"gpu": {"mps": {"config": {"multiuser": True}}}}, "multiuser"),
            ({"engine": {"image": "a", "env": [{"name": "A", "valeu": "b"}]}}, "valeu"),
            ({"resources": {"limit": {}}}, "limit"),
            ({"volumes": [{"name": "a", "emptyDir": {"sizelimit": 1}}]}, "sizelimit"),
        ]:
            with (
                self.subTest(name),
                self.assertRaisesRegex(AssertionError, rf"(?s)schema.*\b{name}\b"),
            ):
                self.render(IMAGES | values)

    def test_the_schema_has_kubernetes_fields_and_the_services_flags(self):
        open_api = {}
        for group in ("api/v1", "apis/networking.k8s.io/v1"):
            found = json.loads(self.kubectl("get", f"--raw=/openapi/v3/{group}"))
            open_api |= found["components"]["schemas"]
        text = runpy.run_path(CHART.parent / "write_schema.py")["text"]
        schema = text(open_api, run(BINARY, "serve", "--help"))
        if os.environ.get("UPDATE_SCHEMA"):
            (CHART / "values.schema.json").write_text(schema)
        self.assertEqual((CHART / "values.schema.json").read_text(), schema)

    def test_the_pods_settings_are_honoured(self):
        classes = {"priorityClassName": "high", "runtimeClassName": "nvidia"}
        objects = self.admit(self.render(EVERYTHING | classes))
        template = objects["StatefulSet"]["spec"]["template"]
        for name in ("affinity", "serviceAccountName", *classes):
            self.assertEqual(template["spec"][name], (EVERYTHING | classes)[name])
        self.assertEqual(template["metadata"]["annotations"]["a"], "1")
        self.assertEqual(objects["PodDisruptionBudget"]["spec"]["maxUnavailable"], 1)

    def test_the_grace_period_covers_every_sidecar(self):
        eight = {"gpu": {"count": 8}, "snapshots": {"enabled": True}}
        for values, seconds in [
            ({}, 300),
            (eight, 120 + 8 * (30 + 150)),
            (eight | {"terminationGracePeriodSeconds": 0}, 0),
        ]:
            self.assertIn(
                f"terminationGracePeriodSeconds: {seconds}\n", self.render(IMAGES | values)
            )

    def test_each_sidecar_can_be_reached_by_those_allowed(self):
        objects = self.admit(self.render(EVERYTHING))
        self.assertEqual([p["port"] for p in objects["llm-engine"]["spec"]["ports"]], [8000])
        service = objects["llm-1-attnprep"]["spec"]
        self.assertEqual(list(service["selector"].values()), ["llm-1"])
        sidecars = services(self.admit_pod(objects))
        for port, sidecar in zip(service["ports"], sidecars, strict=True):
            self.assertIn(f"--tcp_address=[::]:{port['port']}", sidecar["args"])
        metrics, engine, tcp = objects["NetworkPolicy"]["spec"]["ingress"]
        self.assertEqual((metrics["ports"][0]["endPort"], engine["ports"][0]["port"]), (9465, 8000))
        self.assertEqual(tcp["ports"], [{"port": 7000, "endPort": 7001, "protocol": "TCP"}])
        self.assertEqual([next(iter(peer)) for peer in tcp["from"]], ["podSelector", "ipBlock"])

    def test_the_values_for_vllm_make_a_restricted_pod_with_a_home(self):
        objects = self.admit(self.render(IMAGES, f"--values={CHART.parent}/vllm.yaml"))
        pod = self.admit_pod(objects)
        self.check_pod(pod, objects["ResourceClaimTemplate"])
        (engine,) = pod["containers"]
        self.assertIn(f"--tensor-parallel-size={len(services(pod))}", engine["args"])
        address = engine["args"][-1].split("=")[1]
        for rank, sidecar in enumerate(services(pod)):
            self.assertEqual(sidecar["env"][0]["value"], address.format(rank=rank))
        (home,) = (variable["value"] for variable in engine["env"] if variable["name"] == "HOME")
        self.assertIn(home, [mount["mountPath"] for mount in engine["volumeMounts"]])

    def test_an_upgrade_from_the_released_chart_works_or_says_what_to_do(self):
        run("git", "archive", f"--output={self.folder}/old.tar", RELEASE, "deploy/helm", cwd=ROOT)
        run("tar", "xf", "old.tar", cwd=self.folder)
        self.helm("install", "old", self.folder / "deploy/helm/attnprep", values=IMAGES)
        self.helm("upgrade", "old", CHART, values=EVERYTHING | {"snapshots": {}})
        saving = IMAGES | {"snapshots": {"enabled": True, "size": "1024Gi"}}
        with self.assertRaisesRegex(AssertionError, "delete statefulset old --cascade=orphan"):
            self.helm("upgrade", "old", CHART, values=saving)
        self.kubectl("delete", "statefulset", "old")  # There is no controller to orphan pods.
        for _ in range(2):
            self.helm("upgrade", "old", CHART, values=saving)
        with self.assertRaisesRegex(AssertionError, "cascade=orphan"):
            self.helm("upgrade", "old", CHART, values=IMAGES | {"snapshots": {"enabled": True}})

    def test_plain_example(self):
        objects = self.admit((ROOT / "deploy/example.yaml").read_text())
        self.check_pod(objects["Pod"]["spec"], objects["ResourceClaimTemplate"])
