"""Clients of a service with a keeper, while that service is killed and replaced."""

import contextlib
import gc
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import stored
import torch
from helpers import assert_bf16, eventually, normalize, only_cpu, randn, rms, window_cache

import attnprep
from attnprep import local, ops

IDENTITY = {"blocks": 4, "identity": {"weights": "a"}}
HOLDER = """
import sys, attnprep
directory = attnprep.Directory("window", engine="first", address=sys.argv[1])
print(flush=True)
sys.stdin.read()
"""


class Kept:
    def __init__(self, device, folder, stack):
        self.address, self._stack = f"unix:{folder}/socket", stack
        binary, keeper = local.find_binary(), f"unix:{folder}/keeper"
        self._serve = [binary, "serve", f"--address={self.address}", f"--keeper={keeper}"]
        self._serve += [f"--device={device}", "--workspace_mib=16", "--staging_mib=8"]
        self._serve += ["--metrics_address=", "--quiet"]
        self.keeper = self.run(local.find_keeper(binary), keeper, "--until_stdin_closes")
        self.start()

    def run(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self._stack.enter_context(subprocess.Popen(command, **pipes))
        assert process.stdout.readline()
        return process

    def start(self):
        self.service = self.run(*self._serve, "--until_stdin_closes")

    def kill(self):
        self.service.kill()
        self.service.wait()


@pytest.fixture
def kept(device):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.ExitStack() as stack:
        kept = Kept(device, folder, stack)
        with attnprep.Client(kept.address) as client:
            if client.server.device.mps:
                pytest.skip("no process is killed under MPS")
        yield kept


class Outage:
    """Stands for `sequences`, whose service is dead from an append until the commit."""

    def __init__(self, kept, sequences):
        self._kept, self._sequences = kept, sequences

    def append(self, tokens):
        step = self._sequences.append(tokens)
        self._kept.kill()
        return step

    def commit(self, step):
        self._kept.start()
        for _ in range(1000):
            with contextlib.suppress(attnprep.UnavailableError):
                return self._sequences.commit(step)
            time.sleep(0.02)


def insert(cache, kv, slot):
    def one(value):
        return torch.tensor([value], device=kv.device)

    return ops.qnorm_rope_kv_insert(
        kv=kv,
        positions=one(0),
        slots=one(slot),
        view=cache.view("kv"),
        rope_table=cache.tensor("rope"),
        eps=1e-6,
    )


def test_an_engine_in_process_never_stops_and_its_client_reconnects(kept):
    with attnprep.Client(kept.address) as client:
        cache = window_cache(client)
        engine = attnprep.InProcess(cache)
        kv = torch.randn(1, 512).to(client.device, torch.bfloat16)
        engine.run(insert(cache, kv, 0))
        client.synchronize()
        kept.kill()
        eventually(lambda: client.connection.ended)
        engine.run(insert(cache, kv, 64))
        starter = threading.Timer(0.2, kept.start)
        starter.start()

        # The same view and table, through the next service.
        fields = insert(cache, kv, 128).fields
        shared = {n: client.share(v) if torch.is_tensor(v) else v for n, v in fields.items()}
        client.run(ops.qnorm_rope_kv_insert(**shared))
        client.synchronize()
        starter.join()
        assert client.list_caches()[0].open_count == 1
        written = cache.pages("kv").cpu().clone()
        assert written[0].any() and not written[3].any()
        assert torch.equal(written[0], written[1]) and torch.equal(written[0], written[2])

        del cache, engine, fields, shared
        gc.collect()
        client.flush()
        assert client.list_caches()[0].open_count == 0
    kept.kill()
    kept.start()
    with attnprep.Client(kept.address) as other:
        assert torch.equal(other.open_cache("window").pages("kv").cpu(), written)


def test_a_managed_step_runs_in_process_while_there_is_no_service(kept):
    with attnprep.Client(kept.address) as client:
        served, sequences = stored.managed(client)
        runner = attnprep.ModelRunner(served.cache, in_process=True)
        for key in ("undisturbed", "chat"):
            torch.manual_seed(0)
            chat = sequences.create(key).id
            stored.feed(runner, sequences, chat, 70)
            stored.feed(runner, Outage(kept, sequences) if key == "chat" else sequences, chat, 9)
        assert sequences.get("chat").length == 79
        rows = [stored.exported(sequences, key)[-100_000:] for key in ("undisturbed", "chat")]
        assert rows[0] == rows[1]


def test_lost_calls_are_reported_once_and_the_wait_for_a_service_ends(kept):
    with attnprep.Client(kept.address, reconnect_timeout=0.1) as client:
        client.connection.submitted += 1  # As after a call that is still queued.
        kept.kill()
        eventually(lambda: client.connection.ended)
        with pytest.raises(attnprep.UnavailableError, match="has ended"):
            client.synchronize()
        with pytest.raises(attnprep.UnavailableError, match="cannot connect"):
            client.list_caches()
        kept.start()
        q = randn(client, 2, 2, 512)
        assert_bf16(client.run(normalize(q))["q_out"][:, :2], rms(q))
    with pytest.raises(attnprep.UnavailableError):
        client.list_caches()


def test_a_thread_hears_of_lost_calls_although_another_has_reconnected(kept):
    with attnprep.Client(kept.address) as client, ThreadPoolExecutor(1) as other:
        other.submit(client.synchronize).result()
        client.connection.submitted += 1
        kept.kill()
        eventually(lambda: client.connection.ended)
        kept.start()
        with pytest.raises(attnprep.UnavailableError, match="has ended"):
            client.synchronize()
        client.synchronize()
        with pytest.raises(attnprep.UnavailableError, match="has ended"):
            other.submit(client.synchronize).result()
        other.submit(client.synchronize).result()


@only_cpu
def test_a_directory_outlives_the_service_and_keeps_one_writer(kept):
    with attnprep.Client(kept.address) as client:
        window_cache(client)
        with attnprep.Directory("window", engine="first", address=kept.address, **IDENTITY) as own:
            lost = threading.Event()
            own.on_end(lost.set)
            own.publish(0, 0, b"before", 64)
            own.publish(1, 0, b"overwritten", 64)
            kept.kill()
            own.withdraw(1)
            own.publish(2, 0, b"during", 128)
            kept.start()
            eventually(lambda: client.list_directories()[0].holders == ["python"])
            assert not lost.is_set()

        # An engine that is stopped cannot join the next service, and may write at any time.
        stopped = kept.run(sys.executable, "-c", HOLDER, kept.address)
        stopped.send_signal(signal.SIGSTOP)
        try:
            kept.kill()
            kept.start()
            with pytest.raises(attnprep.FailedPreconditionError, match="before the service"):
                attnprep.Directory("window", engine="second", address=kept.address, **IDENTITY)
        finally:
            stopped.kill()
            stopped.wait()
        with attnprep.Directory("window", engine="second", address=kept.address, **IDENTITY) as own:
            assert [record.hash for record in own.records()] == [b"before", b"during"]
            lost.clear()
            own.on_end(lost.set)
            kept.keeper.kill()
            kept.kill()
            kept.keeper.wait()
            kept.run(*kept.keeper.args)
            kept.start()
            assert lost.wait(20)
