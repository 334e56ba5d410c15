"""Writes compile_commands.json, with the flags that clang-tidy gets. Called by ./dev."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

sdk = runpy.run_path(sys.argv[1])  # @sdk's defs.bzl, which holds only constants.
clang = [f"{sdk['LINT_PREFIX']}/bin/clang-22", *sdk["CLANG_FLAGS"], "-iquote", "."]
clang += ["-isystem", "bazel-bin", "-isystem", "bazel-bin/proto"]
listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "*.cc", "*.cu"]
commands = [
    {
        "directory": str(Path.cwd()),
        "file": file,
        "arguments": [
            *clang,
            *(sdk["CLANG_CUDA_FLAGS"] if file.endswith(".cu") else []),
            "-c",
            file,
        ],
    }
    for file in subprocess.check_output(listing, text=True).splitlines()
]
Path("compile_commands.json").write_text(json.dumps(commands, indent=1) + "\n")
