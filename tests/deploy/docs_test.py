"""The docs' shell examples, and the service as grpcurl sees it."""

import json
import os
import re
import subprocess

from servers import ROOT, ServerTest, run

BUNDLE = ROOT / "dist/attnprep"


def examples(page, heading):
    """The shell blocks of a page's section, as one script."""
    sections = re.split(r"^## ", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    (section,) = (text for text in sections if text.startswith(heading + "\n"))
    return "".join(re.findall(r"^```sh\n(.*?)^```", section, re.MULTILINE | re.DOTALL))


class DocsTest(ServerTest):
    def shell(self, script):
        """Runs it in a folder of its own, and stops what it left in the background."""
        environment = os.environ | {
            "PATH": f"{BUNDLE}/bin:{os.environ['PATH']}",
            "ATTNPREP_ADDRESS": f"unix:{self.folder}/default",
        }
        stop = "trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\n"
        return run("bash", "-ec", stop + script, env=environment, cwd=self.folder)

    def test_the_service_on_a_host(self):
        # This test's bundle is built already, and ports and folders must be its own.
        script = examples("deployment.md", "On a host").split("\n", 1)[1]
        script = script.replace("/tmp/attnprep-state", "state --metrics_address=")
        self.assertRegex(self.shell(script), "ok +round trip")
        self.assertIn("Snapshots: 1.", self.shell("attnprep snapshots --snapshot_dir=state"))

    def test_the_readmes_first_commands(self):
        block = re.findall(r"^```sh\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)[1]
        script = block[block.index("attnprep serve") :]
        output = self.shell(script.replace("serve", "serve --metrics_address=", 1))
        self.assertIn("Caches: 0.", output)

    def test_the_walk_through_with_grpcurl(self):
        output = self.shell(examples("grpc.md", "A walk-through with grpcurl"))
        self.assertRegex(output, r"\b9 +36 +-1\n")

    def test_health_answers_through_reflection_and_follows_a_stop(self):
        address = f"unix://{self.folder}/socket"
        grpcurl = ("grpcurl", "-plaintext", address)
        serve = (BUNDLE / "bin/attnprep", "serve", "--device=cpu", "--metrics_address=")
        service = self.start(
            *serve, f"--address={self.folder}/socket", ready=lambda: run(*grpcurl, "list")
        )
        names = run(*grpcurl, "list").split()
        self.assertIn("attnprep.v1.PlanService", names)
        for name in names:
            self.assertIn("rpc ", run(*grpcurl, "describe", name))
        health = json.loads(run(*grpcurl, "grpc.health.v1.Health/Check"))
        self.assertEqual(health, {"status": "SERVING"})

        watch = (*grpcurl, "grpc.health.v1.Health/Watch")
        with subprocess.Popen(
            watch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as watcher:
            next(line for line in watcher.stdout if "SERVING" in line)
            service.terminate()
            self.assertIn("NOT_SERVING", watcher.stdout.read())
