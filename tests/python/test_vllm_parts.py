"""The parts of the vLLM plugin that need no vLLM. tests/vllm has the others."""

import logging
import os
import re
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import eventually

import attnprep
from attnprep import ops
from attnprep.vllm import config, service
from attnprep.vllm.recording import Buffers, Recording
from attnprep.vllm.settings import Settings

LAYOUT = {"views": [{"name": "kv", "format": "bf16", "page_rows": 4, "pages": 2}]}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("yes", "must be true, false or an object"),
        ({"adress": "x"}, "attnprep.adress is none of address, cache"),
        ({"kernels": "fast"}, "must be in_process or plan"),
        ({"untested_vllm": "false"}, "must be a bool"),
    ],
)
def test_a_mistyped_setting_is_refused(given, words):
    with pytest.raises(attnprep.InvalidArgumentError, match=words):
        Settings.of({"attnprep": given})


def test_is_off_unless_asked_for():
    assert [Settings.of(given) for given in ({}, {"attnprep": False}, None)] == [None] * 3
    assert Settings.of({"attnprep": True}) == Settings.of({"attnprep": {}}) == Settings()


def test_each_gpu_has_an_address_and_only_the_default_ones_get_a_service(monkeypatch):
    monkeypatch.delenv("ATTNPREP_ADDRESS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 0")
    stem = f"unix:/tmp/attnprep-{os.getuid()}"
    assert [Settings().service(rank, 2) for rank in (0, 1)] == [
        (f"{stem}-3.sock", True),
        (f"{stem}.sock", True),
    ]
    monkeypatch.setenv("ATTNPREP_ADDRESS", "/run/a.sock")
    assert Settings().service(0, 1) == ("/run/a.sock", False)
    assert Settings(address="/run/{rank}.sock").service(1, 2) == ("/run/1.sock", False)
    with pytest.raises(attnprep.InvalidArgumentError, match=r"must have \{rank\}"):
        Settings().service(0, 2)


def test_an_untested_vllm_is_refused_by_name():
    config.check_version("0.36.1rc2+cu130")
    with pytest.raises(attnprep.FailedPreconditionError, match=r"is 0\.360\.0.*untested_vllm=true"):
        config.check_version("0.360.0")


def test_starts_a_service_that_is_no_descendant_and_says_how_to_stop_it(caplog):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, caplog.at_level(logging.INFO):
        address = f"unix:{folder}/a.sock"
        with pytest.raises(attnprep.UnavailableError):
            service.connect(address, "test", start_on=None)
        with service.connect(address, "test", start_on="cpu") as client:
            pid = client.server.pid
        try:
            assert f"kill {pid}" in caplog.text
            _, parent, _, session = Path(f"/proc/{pid}/stat").read_text().rsplit(")")[1].split()[:4]
            assert int(parent) != os.getpid() and int(session) != os.getsid(0)
            with service.connect(address, "test", start_on="cpu") as again:
                assert again.server.pid == pid
        finally:
            os.kill(pid, signal.SIGTERM)


def test_a_durable_service_that_it_starts_again_finds_the_keeper_and_the_cache(caplog):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, caplog.at_level(logging.INFO):
        address = f"unix:{folder}/a.sock"
        try:
            with service.connect(address, "test", "cpu", durable=True) as client:
                client.create_cache("kv", layout=LAYOUT).slab[:3] = 7
                os.kill(client.server.pid, signal.SIGKILL)
                eventually(lambda: client.connection.ended)
            eventually(lambda: not Path(f"/proc/{client.server.pid}/fd/0").exists())
            with service.connect(address, "test", "cpu", durable=True) as client:
                assert client.open_cache("kv").slab[:4].tolist() == [7, 7, 7, 0]
        finally:
            named = re.findall(r"to stop it: kill (\d+) (\d+)", caplog.text)
            for pid in named[-1]:
                os.kill(int(pid), signal.SIGTERM)
        assert len(named) == 2 and named[0][1] == named[1][1]


def test_launches_follow_their_arguments_and_outlive_the_service(device):
    with attnprep.LocalService(device=device, workspace_mib=4, staging_mib=4) as own:
        cache = attnprep.Client(own.address).create_cache("kv", layout=LAYOUT)
        runner = attnprep.InProcess(cache)
    x = torch.tensor([[3.0] * 8, [-5.0] * 8], device=device).bfloat16()
    weight, out = torch.full((8,), 2.0, device=device), torch.zeros_like(x)
    for rows, eps, want in [(x, 1e-9, [2, -2]), (x[:1], 27.0, [1, -2]), (x[:1], 1e-9, [2, -2])]:
        runner.launch(ops.rms_norm(x=rows, weight=weight, eps=eps, out=out[: len(rows)]))
        assert out[:, 0].tolist() == want
    with pytest.raises(attnprep.FailedPreconditionError, match="give each output a tensor"):
        runner.launch(ops.rms_norm(x=x, weight=weight, eps=1.0))


def test_a_bound_launch_reads_its_memory_at_each_call(client):
    runner = attnprep.InProcess(client.create_cache("kv", layout=LAYOUT))
    x = torch.ones(2, 8, device=client.device).bfloat16()
    weight, out = torch.full((8,), 2.0, device=client.device), torch.zeros_like(x)
    with pytest.raises(attnprep.InvalidArgumentError, match="weight"):
        runner.bind(ops.rms_norm(x=x, weight=weight[:3], eps=1e-9, out=out))
    launch = runner.bind(ops.rms_norm(x=x[:1], weight=weight, eps=1e-9, out=out[:1]))
    del runner
    assert out.count_nonzero() == 0
    for value, want in [(3, [2, 0]), (-5, [-2, 0])]:
        x.fill_(value)
        launch()
        assert out[:, 0].tolist() == want


def test_a_recorded_plan_gives_the_bytes_of_the_launches(client):
    cache = client.create_cache("kv", layout=LAYOUT)
    weight = client.share(torch.randn(512, device=client.device))
    slots = client.share(torch.tensor([5, -1, 2], device=client.device))

    def layer(launch, x, slots=slots):
        normed = torch.empty_like(x)
        launch([ops.rms_norm(x=x, weight=weight, eps=1e-6, out=normed)])
        launch([ops.mla_insert(latent=2 * normed, slots=slots, view=cache.view("kv"))])
        return normed.cpu(), cache.pages("kv").cpu().clone()

    recording, in_process = Recording(cache), attnprep.InProcess(cache)
    layer(recording.note, torch.zeros(3, 512, device=client.device).bfloat16())
    recording.build(Buffers(client))
    for _ in range(2):
        x = torch.randn(3, 512, device=client.device).bfloat16()
        recording.plan.start()
        planned = layer(recording.run, x)
        recording.plan.check()
        assert planned[1].count_nonzero() == 2 * 512
        torch.testing.assert_close(
            planned, layer(lambda o: in_process.launch(*o), x), atol=0, rtol=0
        )
    with pytest.raises(attnprep.FailedPreconditionError, match="rms_norm differs"):
        layer(recording.run, x[:2])
