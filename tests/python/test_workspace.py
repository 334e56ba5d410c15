"""Another Bazel workspace can depend on the C++ client, set up as docs/api.md says."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BAZEL = (ROOT / ".tools/bazel").resolve()


def make_workspace(folder):
    docs = (ROOT / "docs/api.md").read_text()
    for name, text in re.findall(r"```\w+\n# (WORKSPACE|BUILD|\.bazelrc)\n(.*?)```", docs, re.S):
        (folder / name).write_text(text.replace("third_party/attnprep", str(ROOT)))
    with open(folder / "WORKSPACE", "a") as file:  # Bazel would download these.
        for name in ("rules_cc", "bazel_skylib", "rules_python"):
            print(
                f'local_repository(name="{name}", path="{ROOT}/toolchain/stubs/{name}")', file=file
            )
    (folder / "engine.cc").write_text(
        '#include "client/cpp/client.h"\n'
        "int main() { return attnprep::Client::Connect({}).ok() ? 0 : 1; }\n"
    )


@pytest.mark.skipif(not BAZEL.exists(), reason="needs the checkout's Bazel")
def test_each_action_finds_its_headers_from_another_workspace(tmp_path):
    """Nothing is compiled, which would take as long as the whole build."""
    (folder := tmp_path / "engine").mkdir()
    make_workspace(folder)
    command = [BAZEL / "bin/bazel-real", "--batch", f"--output_user_root={BAZEL}/share/bazel"]
    command += [f"--output_base={tmp_path}/out", "aquery", "--repository_disable_download"]
    command += ["--output=jsonproto", "--include_file_write_contents"]
    command += ['mnemonic("CppCompile|Nvcc|Protoc|FileWrite", deps(//:engine))']
    environment = {**os.environ, "JAVA_HOME": str(BAZEL / "lib/jvm")}
    found = subprocess.check_output(command, cwd=folder, env=environment)

    actions = json.loads(found)["actions"]
    assert len({action["mnemonic"] for action in actions}) == 4
    assert any('#include "client/cpp/client.cc"' in a.get("fileContents", "") for a in actions)
    lines = "\n".join(" ".join(action.get("arguments", ())) for action in actions)
    paths = set(re.findall(r" (?:-I|-include |--cpp_out=|--grpc_out=)([^/\s]\S*)", lines))
    assert len(paths) > 3
    assert [path for path in paths if "external/attnprep" not in path] == []
