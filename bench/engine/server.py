"""A `vllm serve` of one's own, asked through its OpenAI route."""

from __future__ import annotations

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bench.engine.models import VOCAB

VLLM = (sys.executable, "-m", "vllm.entrypoints.cli.main")
_SECONDS = 1200


def text(tokens: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(3, VOCAB), k=tokens)


def through(address: str, **settings: object) -> str:
    """Returns the option that serves through the service at an address."""
    return "--additional-config=" + json.dumps({"attnprep": {"address": address, **settings}})


class Server:
    """It starts in the background, and `ready` waits. Leaving its block kills it."""

    def __init__(
        self, model: Path, *options: str, log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url, self._log = f"http://127.0.0.1:{port}", log
        command = [*VLLM, "serve", str(model), "--host=127.0.0.1", f"--port={port}"]
        command += ["--tokenizer-mode=hf", "--enable-prompt-tokens-details", *options]
        # The second is for /reset_prefix_cache.
        own = {"VLLM_NO_USAGE_STATS": "1", "VLLM_SERVER_DEV_MODE": "1", "HF_HUB_OFFLINE": "1"}
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command,
                stdout=file,
                stderr=file,
                env={**os.environ, **own, **(env or {})},
                start_new_session=True,
            )

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def ready(self, seconds: float = _SECONDS) -> Server:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with (
                contextlib.suppress(OSError),
                urllib.request.urlopen(f"{self._url}/health", timeout=5),
            ):
                return self
            time.sleep(0.25)
        raise RuntimeError(f"vLLM did not start; {self._log} ends with\n{self.log()[-6000:]}")

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self._url + path, timeout=_SECONDS) as reply:
            return str(reply.read().decode())

    def post(self, path: str, **body: object) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=_SECONDS) as reply:
            return json.loads(reply.read() or "null")

    def complete(self, prompt: list[int] | list[list[int]], tokens: int, **body: object) -> Any:
        """Decodes greedily."""
        body |= {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return self.post("/v1/completions", **body)

    def kill(self, how: signal.Signals = signal.SIGKILL) -> None:
        """Signals all its processes, and waits for the first."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, how)
        self.process.wait(_SECONDS)

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


def cached_tokens(reply: Any) -> int:
    return int((reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0))
