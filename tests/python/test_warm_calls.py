"""What a warm call reuses or leaves for later never shows in its results."""

import os
import signal

import pytest
import torch
from helpers import assert_bf16, eventually, metric, normalize, only_cpu, randn, rms, v4_cache

import attnprep


@pytest.fixture
def untimed(service):
    torch.manual_seed(0)
    with attnprep.Client(service.address) as client:
        yield client


@pytest.fixture
def own_service(device):
    with attnprep.LocalService(device=device, workspace_mib=4, staging_mib=1) as service:
        yield service
        service.process.send_signal(signal.SIGCONT)


def check_a_call(client, tokens=3):
    q = randn(client, tokens, 2, 512)
    assert_bf16(client.run(normalize(q))["q_out"], rms(q))


def stop(service):
    service.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, service.process.pid, os.WSTOPPED)


def test_results_and_refusals_alternate(untimed):
    for _ in range(3):
        check_a_call(untimed)
        with pytest.raises(attnprep.InvalidArgumentError, match=r"ops\[0\]\.padded_heads"):
            untimed.run(normalize(randn(untimed, 3, 2, 512), padded_heads=1))
        check_a_call(untimed)


@only_cpu
def test_closed_clients_leave_no_socket(own_service):
    def descriptors():
        return len(os.listdir(f"/proc/{own_service.process.pid}/fd"))

    before, clients = descriptors(), [attnprep.Client(own_service.address) for _ in range(6)]
    for client in clients:
        check_a_call(client)
        client.close()
    eventually(lambda: descriptors() < before + 4)


@only_cpu
def test_a_call_meets_its_deadline(own_service):
    with attnprep.Client(own_service.address, timeout=1) as client:
        stop(own_service)
        with pytest.raises(attnprep.DeadlineExceededError):
            client.run(normalize(torch.ones(3, 2, 512).bfloat16()))


@only_cpu
def test_an_interrupted_wait_leaves_the_client_usable(own_service):
    with attnprep.Client(own_service.address) as client:
        q = randn(client, 3, 2, 512)
        client.run(normalize(q))
        stop(own_service)
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            client.run(normalize(q))
        signal.signal(signal.SIGALRM, previous)
        own_service.process.send_signal(signal.SIGCONT)
        check_a_call(client)
        check_a_call(client)


def test_outputs_at_one_place_are_new_tensors(untimed):
    addresses = []
    # The service reuses a released place only some calls later.
    for shape in ([(4, 2, 512)] * 4 + [(2, 4, 512), (8, 1, 512), (3, 2, 512)]) * 20:
        q = randn(untimed, *shape)
        out = untimed.run(normalize(q))["q_out"]
        assert out.is_contiguous() and out.untyped_storage().nbytes() == q.nbytes
        assert not out.requires_grad and not vars(out)
        assert_bf16(out, rms(q))
        addresses.append(out.data_ptr())
        out.transpose_(0, 1).requires_grad_().note = "seen"
        del out
        untimed.synchronize()
    assert len(set(addresses)) < len(addresses) / 2


def test_outputs_at_reused_places_keep_their_leases(untimed, service):
    for _ in range(4):
        check_a_call(untimed)
    inputs = [randn(untimed, 3, 2, 512) for _ in range(6)]
    rows = [untimed.run(normalize(q))["q_out"][1] for q in inputs]
    for q, row in zip(inputs, rows, strict=True):
        assert_bf16(row, rms(q[1]))
    del rows, row
    untimed.flush()
    eventually(lambda: metric(service, "attnprep_leases") == 0)


def test_a_layer_call_sees_a_tensor_change_in_place(client):
    runner = attnprep.ModelRunner(v4_cache(client, managed=True))
    with attnprep.Sequences("v4", client.address) as sequences:
        runner.begin(sequences.append({sequences.create(key).id: 1 for key in "ab"}))
    q, kv = randn(client, 2, 2, 512), randn(client, 2, 512)
    for change in (lambda: q.transpose_(0, 1), lambda: q.set_(randn(client, 2, 2, 512))):
        runner.prepare(0, q=q, kv=kv)
        change()
        assert_bf16(runner.prepare(0, q=q, kv=kv)["q_out"], rms(q))
    for wrong in (q.view(torch.int32), q[:1]):
        with pytest.raises(attnprep.InvalidArgumentError):
            runner.prepare(0, q=wrong, kv=kv)
