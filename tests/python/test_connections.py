"""Outages, pauses, pings and other releases."""

import concurrent.futures
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import grpc
import pytest
from helpers import eventually, metric, window_cache

import attnprep
from attnprep import _rpc
from attnprep.v1 import sequences_pb2, service_pb2, service_pb2_grpc

SMALL = {"device": "cpu", "workspace_mib": 4, "staging_mib": 1}
HOLDER = """
import sys, attnprep
shape = {"blocks": 4, "identity": {"a": "b"}}
directory = attnprep.Directory("window", engine="first", address=sys.argv[1], **shape)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def tcp():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")


@contextlib.contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def holder(address):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, address], **pipes) as process:
        assert process.stdout.readline()
        yield process


def test_a_silent_tcp_peer_is_dropped_and_a_stopped_local_one_is_not(tcp):
    flags = {"tcp_address": tcp, "insecure_tcp": True, "tcp_keepalive": "300ms"}
    with attnprep.LocalService(**SMALL, **flags) as service:
        with attnprep.Client(service.address) as client:
            window_cache(client)
        with holder(service.address) as local, stopped(local):
            for _ in range(2):  # The local one has been silent for twice as long by the end.
                with holder(tcp) as remote, stopped(remote):
                    eventually(lambda: metric(service, "attnprep_connections") == 1)
            with pytest.raises(attnprep.FailedPreconditionError):
                attnprep.Directory("window", engine="second", address=service.address)


def test_a_clients_own_pings_do_not_end_its_connection():
    options = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with (
        attnprep.LocalService(**SMALL) as service,
        grpc.insecure_channel(service.address, options) as channel,
    ):
        stream = service_pb2_grpc.AttnPrepServiceStub(channel).Connect(service_pb2.ConnectRequest())
        next(stream)
        time.sleep(1.5)  # By default the third ping would end it.
        assert stream.is_active() and metric(service, "attnprep_connections") == 1


def test_a_scheduler_does_not_wait_for_a_frozen_service(monkeypatch):
    quick = [(name, value // 10) for name, value in _rpc.KEEPALIVE]
    with attnprep.LocalService(**SMALL) as service:
        timed = attnprep.Sequences("none", service.address, timeout=0.2)
        monkeypatch.setattr(_rpc, "KEEPALIVE", quick)
        untimed = attnprep.Sequences("none", service.address)
        with timed, untimed:
            untimed.call(sequences_pb2.GetStatusRequest())
            with stopped(service.process):
                with pytest.raises(attnprep.DeadlineExceededError):
                    timed.all()
                with pytest.raises(attnprep.UnavailableError):
                    untimed.all()
            eventually(lambda: answers(untimed))


def answers(sequences):
    with contextlib.suppress(attnprep.UnavailableError):
        return sequences.call(sequences_pb2.GetStatusRequest()) is not None


def test_a_scheduler_keeps_trying_through_an_outage(tmp_path):
    """gRPC's own backoff would need over two minutes for ten attempts."""
    with socket.socket(socket.AF_UNIX) as listener, attnprep.Sequences("", tmp_path / "s") as away:
        listener.bind(str(tmp_path / "s"))
        listener.listen()
        listener.setblocking(False)
        attempts = []

        def turned_away():
            with contextlib.suppress(BlockingIOError):
                attempts.append(listener.accept()[0].close())
            return len(attempts) >= 12

        with concurrent.futures.ThreadPoolExecutor() as pool:
            counting = pool.submit(eventually, turned_away)
            while not counting.done():
                assert not answers(away)
                time.sleep(0.05)
            counting.result()


def test_an_older_service_is_named_as_the_one_to_upgrade(tmp_path):
    class Old(service_pb2_grpc.AttnPrepServiceServicer):
        def GetServerInfo(self, request, context):
            return service_pb2.GetServerInfoResponse(info={"version": "0.1.0"})

    class Unknown(grpc.GenericRpcHandler):
        """As gRPC's C++ server, which gives no message."""

        def service(self, details):
            return grpc.unary_unary_rpc_method_handler(
                lambda _, context: context.abort(grpc.StatusCode.UNIMPLEMENTED, "")
            )

    address, server = f"unix:{tmp_path}/s", grpc.server(concurrent.futures.ThreadPoolExecutor())
    service_pb2_grpc.add_AttnPrepServiceServicer_to_server(Old(), server)
    server.add_generic_rpc_handlers([Unknown()])
    server.add_insecure_port(address)
    server.start()
    try:
        with pytest.raises(attnprep.FailedPreconditionError, match=r"0\.1\.0.*upgrade the service"):
            attnprep.Client(address)
        with (
            attnprep.Sequences("kv", address) as sequences,
            pytest.raises(attnprep.Error, match="upgrade the service"),
        ):
            sequences.declare_weights("id")
        demo = [os.environ["ATTNPREP_BINARY"], "demo", f"--address={address}"]
        assert "upgrade the service" in subprocess.run(demo, capture_output=True, text=True).stderr
    finally:
        server.stop(None)
