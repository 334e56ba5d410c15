"""./dev on a machine without micromamba, with a local server for its makers' release page."""

import hashlib
import os
import re
import shutil
import sys
import urllib.request

from servers import ROOT, ServerTest, free_ports, run

PROGRAMS = ("bash", "dirname", "cat", "cmp", "mkdir", "flock", "rm", "mv", "chmod")
# It makes the environment's folder, which is its fourth argument.
MICROMAMBA = b'#!/bin/sh\nmkdir -p "$4"\n'


class BootstrapTest(ServerTest):
    def test_micromamba_is_fetched_and_runs_only_with_the_pinned_sum(self):
        for name in ("bin", "page", "toolchain"):
            (self.folder / name).mkdir()
        for program in (*PROGRAMS, "curl", "sha256sum"):
            (self.folder / "bin" / program).symlink_to(shutil.which(program))
        (self.folder / "toolchain/lint.lock").write_text("")
        (self.folder / "page/micromamba").write_bytes(MICROMAMBA)
        (port,) = free_ports(1)
        url = f"http://127.0.0.1:{port}/micromamba"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        serve = (sys.executable, "-m", "http.server", "--bind=127.0.0.1", str(port))
        self.start(*serve, cwd=self.folder / "page", ready=lambda: direct.open(url).close())

        def dev(script):
            (self.folder / "dev").write_text(script)
            env = {"PATH": os.fspath(self.folder / "bin"), "MICROMAMBA_URL": url}
            return run(shutil.which("bash"), self.folder / "dev", "tool", "echo", "ran", env=env)

        script = (ROOT / "dev").read_text()
        with self.assertRaisesRegex(AssertionError, "does not have the SHA-256 sum"):
            dev(script)
        self.assertFalse((self.folder / ".tools/bin/micromamba").exists())
        pinned = re.sub("[0-9a-f]{64}", hashlib.sha256(MICROMAMBA).hexdigest(), script)
        self.assertEqual(dev(pinned), "ran\n")
