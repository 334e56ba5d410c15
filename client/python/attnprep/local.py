"""A private service for notebooks and tests."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from attnprep import errors
from attnprep._closing import Closing

# Only the wheel that `./dev wheel` builds has it.
BUNDLED = Path(__file__).with_name("_bundle") / "bin/attnprep"


def find_binary(given: str | os.PathLike[str] | None = None) -> Path | None:
    """Returns the first of `given`, $ATTNPREP_BINARY, the wheel's own program and that on PATH."""
    default = BUNDLED if BUNDLED.exists() else "attnprep"
    found = shutil.which(os.fspath(given or os.environ.get("ATTNPREP_BINARY") or default))
    return Path(found) if found else None


def find_keeper(binary: Path) -> Path:
    """Returns the attnprep-keeper of that program's bundle, unless $ATTNPREP_KEEPER names one."""
    return Path(os.environ.get("ATTNPREP_KEEPER") or binary.resolve().with_name("attnprep-keeper"))


class LocalService(Closing):
    """Runs `attnprep serve` on a socket of its own. It ends with `close`, or with this process.

    Keywords are the command's flags: `LocalService(device="cpu", workspace_mib=64)`.
    """

    def __init__(self, binary: str | os.PathLike[str] | None = None, **flags: object) -> None:
        program = find_binary(binary)
        if program is None and binary:
            raise errors.UnavailableError(f"{os.fspath(binary)!r} is not a program that can be run")
        if program is None:
            raise errors.UnavailableError(
                "the attnprep binary is neither at $ATTNPREP_BINARY nor on PATH; unpack the bundle "
                "and name it in one of them"
            )
        # Not under TMPDIR, which can be longer than a socket's path may be.
        self._folder = tempfile.TemporaryDirectory(prefix="attnprep-", dir="/tmp")
        self.address = f"unix:{self._folder.name}/socket"
        defaults = {"metrics_address": "127.0.0.1:0", "drain_timeout": "0"}
        flags = {**defaults, "address": self.address, **flags}
        self.address = str(flags["address"])
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        log = Path(self._folder.name, "log")
        with log.open("wb") as stderr:
            # In a session of its own, so that interrupting a notebook's cell leaves it running.
            self.process = subprocess.Popen(
                [program.absolute(), "serve", "--until_stdin_closes", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                start_new_session=True,
            )
        assert self.process.stdout is not None
        ready = self.process.stdout.readline()
        if not ready:
            cause = log.read_text(errors="replace").strip()
            self.close()
            raise errors.UnavailableError(f"the service did not start: {cause}")
        self.metrics_url = ready.partition("metrics at ")[2].strip()

    def close(self) -> None:
        """Stops the service, and waits for it."""
        self.process.terminate()
        with self.process:
            self._folder.cleanup()
