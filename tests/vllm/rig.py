"""Models, services and vLLM servers that end with a test."""

import contextlib
import dataclasses
import hashlib
import os
import shlex
import statistics
import subprocess
import time
import urllib.request
from pathlib import Path

import torch
from bench.engine import models
from bench.engine.server import Server, cached_tokens, through

import attnprep
from attnprep import local

ON_CPU = (
    "--enforce-eager",
    "--max-model-len=1024",
    "--max-num-seqs=2",
    "--max-num-batched-tokens=192",
    "--kv-cache-memory-bytes=64M",
)
# Small enough for several tests to share a GPU.
ON_GPU = (
    "--max-model-len=8192",
    "--max-num-seqs=8",
    "--max-num-batched-tokens=2048",
    "--kv-cache-memory-bytes=1G",
    "--gpu-memory-utilization=0.05",
    *shlex.split(os.environ.get("ATTNPREP_TEST_VLLM_OPTIONS", "")),
)
LIKELIEST = 10
FP8 = "--kv-cache-dtype=fp8_ds_mla"


def drafts(tokens, method="mtp"):
    return f'--speculative-config={{"method": "{method}", "num_speculative_tokens": {tokens}}}'


def cpu_environment(folder):
    """Announces the test platform to vLLM."""
    info = folder / "no_gpu-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Name: no_gpu\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nno_gpu = no_gpu:activate\n")
    path = [str(folder), str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        # vLLM keeps Triton without a driver only if the list of devices is empty.
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }


class Rig(contextlib.ExitStack):
    def __init__(self, folder, gpu):
        super().__init__()
        self.folder, self.gpu, self.services, self._servers = folder, gpu, {}, 0
        self._needs = {}  # Options, by model.
        self.env = {} if gpu else cpu_environment(folder)

    def model(self, family, seed=0, **changes):
        config = (models.shallow if self.gpu else models.tiny)(family) | changes
        name = "-".join([family, str(seed), *changes])
        self._needs[self.folder / name] = models.options(family)
        return models.write(self.folder / name, config, seed)

    def start_service(self, rank=0):
        """Replaces the one that the rank had."""
        if rank in self.services:
            self.services[rank].close()
        device = "cuda" if self.gpu else "cpu"
        service = attnprep.LocalService(device=device, workspace_mib=16, staging_mib=8)
        self.services[rank] = self.enter_context(service)
        link = self.folder / f"{rank}.sock"
        link.unlink(missing_ok=True)
        link.symlink_to(service.address.removeprefix("unix:"))

    def start_durable_service(self):
        """Rank 0's. Each call starts the next service of one keeper, once the last has ended."""
        address = f"unix:{self.folder}/0.sock"
        if 0 not in self.services:
            program = local.find_keeper(local.find_binary())
            command = [program, f"{address}.keeper", "--until_stdin_closes"]
            self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
        flags = {"address": address, "keeper": f"{address}.keeper", "workspace_mib": 16}
        service = attnprep.LocalService(device="cuda" if self.gpu else "cpu", **flags)
        self.services[0] = self.enter_context(service)

    def stock(self, model, *options, **env):
        """Returns before it is ready."""
        self._servers += 1
        log = self.folder / f"vllm-{self._servers}.log"
        options = (*(ON_GPU if self.gpu else ON_CPU), *self._needs.get(model, ()), *options)
        return self.enter_context(Server(model, *options, log=log, env=self.env | env))

    def ours(self, model, *options, ranks=1, settings=None, **env):
        for rank in set(range(ranks)) - set(self.services):
            self.start_service(rank)
        option = through(f"unix:{self.folder}/{{rank}}.sock", **settings or {})
        return self.stock(model, option, f"-tp={ranks}", *options, **env)

    def directory(self, rank=0):
        with attnprep.Client(self.services[rank].address) as client:
            (info,) = client.list_directories()
            return info

    def metrics(self, prefix, rank=0):
        with urllib.request.urlopen(self.services[rank].metrics_url, timeout=30) as reply:
            lines = [line.rsplit(" ", 1) for line in reply.read().decode().splitlines()]
        return {n: float(value) for n, value in lines if n.startswith(prefix) and float(value)}

    def published(self, rank=0):
        """Once the engine has gone, returns a digest of each published block by its record."""
        address = self.services[rank].address
        wait_for(lambda: not self.directory(rank).holders)
        with attnprep.Directory("vllm", engine="test", address=address) as directory:
            records = directory.records()
        digests = self.digests([record.block for record in records], rank)
        return {r[:4]: digest for r, digest in zip(records, digests, strict=True)}

    def digests(self, numbers, rank=0):
        with attnprep.Client(self.services[rank].address) as client:
            cache = client.open_cache("vllm")
            views = [view.name for view in cache.info.layout.views if view.name != "vllm.end"]
            pages = [cache.pages(name)[numbers].flatten(1).view(torch.uint8) for name in views]
            blocks = torch.cat(pages, 1).cpu().numpy()
        return [hashlib.sha1(block).digest() for block in blocks]


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@dataclasses.dataclass
class Answer:
    tokens: list
    likeliest: list  # For each token, log-probabilities by token.
    cached: int = dataclasses.field(compare=False)


def ask(server, prompt, tokens=4, **body):
    reply = server.complete(prompt, tokens, logprobs=LIKELIEST, **body)
    logprobs = reply["choices"][0]["logprobs"]
    return Answer(logprobs["tokens"], logprobs["top_logprobs"], cached_tokens(reply))


def gap(these, those):
    """The mean gap in log-probability between answers, for as long as their contexts agree."""
    gaps = []
    for a, b in zip(these, those, strict=True):
        for n, (x, y) in enumerate(zip(a.likeliest, b.likeliest, strict=True)):
            if x is not None:  # The first token of an echo has none.
                # A token that the other lacks is at most as likely as the last of its likeliest.
                least = sorted(y.values())[-LIKELIEST]
                gaps += [abs(x[t] - y.get(t, min(least, x[t]))) for t in x]
            if a.tokens[n] != b.tokens[n]:
                break
    return statistics.mean(gaps)
