"""What a restart may find, and what it must not."""

import contextlib
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from bench.engine.server import text
from rig import FP8, ask, drafts, gap, wait_for

PROMPT = text(300, 0)
# A product's sums depend on its batch. Lost rows give gaps a hundred times as large.
BATCH_GAP = 0.02


def cold_starts(server):
    return re.findall(r"attnprep: cold start, (.*)", server.log())


def test_a_kill_in_mid_prefill_keeps_the_blocks_that_were_written(rig):
    model, prompt = rig.model("v32"), text(1000, 0)
    with ThreadPoolExecutor() as pool, rig.ours(model, FP8) as server:
        pool.submit(ask, server.ready(), prompt)
        wait_for(lambda: rig.directory().published)
    with rig.ours(model, FP8) as server:
        warm, cold = ask(server.ready(), prompt), ask(server, prompt, cache_salt="cold")
    assert 0 < warm.cached < 960 and cold.cached == 0
    assert warm == cold


def test_eviction_and_preemption_leave_only_true_records(rig):
    model, prompts = rig.model("glm"), [text(190, seed) for seed in range(4)]
    # Each prompt fits alone, and two do until they grow. The rows are bf16.
    options = ("--num-gpu-blocks-override=8", "--max-model-len=384", "--no-async-scheduling")
    with rig.ours(model, *options) as server:
        alone = [ask(server.ready(), prompt, 6) for prompt in prompts]
        with ThreadPoolExecutor() as pool:
            together = list(pool.map(lambda prompt: ask(server, prompt, 6), prompts[:2]))
        assert re.search(r"vllm:num_preemptions_total\S* [1-9]", server.get("/metrics"))
        ask(server, prompts[3], 6)
    assert gap(together, alone[:2]) < BATCH_GAP
    with rig.ours(model, *options) as server:
        again = [ask(server.ready(), prompt, 6) for prompt in reversed(prompts)][::-1]
        server.post("/reset_prefix_cache")
        assert rig.directory().published == 0
    assert (again[3].cached, again[2].cached) == (128, 0)
    assert gap(again, alone) < BATCH_GAP


@pytest.mark.parametrize("family", ["v4", "v32"])
def test_drafts_change_no_answer_and_their_pages_are_kept(rig, family):
    model = rig.model(family)
    with rig.ours(model, FP8) as server:
        plain = ask(server.ready(), PROMPT, 10)
    with rig.ours(model, FP8, drafts(2)) as server:
        drafted = ask(server.ready(), PROMPT, 10)
        assert re.search(
            r"vllm:spec_decode_num_draft_tokens_total\S* [1-9]", server.get("/metrics")
        )
        assert "drafts" in "".join(cold_starts(server))
    assert drafted.cached == 0 and gap([drafted], [plain]) < BATCH_GAP
    before = rig.published()
    with rig.ours(model, FP8, drafts(2)) as server:
        warm = ask(server.ready(), PROMPT, 10)
    assert warm.cached == 256 and warm == drafted
    assert before.items() <= rig.published().items()
    assert rig.metrics("attnprep_faults") == {}


def test_two_ranks_are_warm_together_or_cold_together(rig):
    model, answers, lines = rig.model("v4"), [], []
    for lose in (False, False, True):
        if lose:
            rig.start_service(1)
        with rig.ours(model, FP8, ranks=2) as server:
            answers.append(ask(server.ready(), PROMPT))
            lines.append(cold_starts(server))
    assert [answer.cached for answer in answers] == [0, 256, 0]
    assert answers[0] == answers[1] == answers[2]
    assert lines[1:] == [[], ["for rank 1: its service has no cache"]]


def test_other_weights_or_hashes_start_cold_and_a_lost_service_stops_nothing(rig):
    with rig.ours(rig.model("glm"), FP8) as server:
        first = ask(server.ready(), PROMPT)
    tuned = rig.model("glm", seed=1)
    with rig.ours(tuned, FP8) as server:
        second = ask(server.ready(), PROMPT)
        assert cold_starts(server) == ["for rank 0: its cache was written with other weights"]
    assert second.cached == 0 and second != first
    with rig.ours(tuned, FP8, PYTHONHASHSEED="7") as server:
        server.ready()
        assert cold_starts(server) == ["for rank 0: its cache was written with other hashes"]
        assert rig.directory().published == 0
        rig.services[0].process.kill()
        wait_for(lambda: "its next start will be cold" in server.log())
        assert ask(server, PROMPT) == second


def test_kills_and_an_upgrade_of_a_durable_service_fail_no_request_and_change_no_block(any_rig):
    rig, model = any_rig, any_rig.model("glm")
    rig.start_durable_service()
    done = threading.Event()

    def load(server):
        answers = []
        while not done.is_set():
            answers.append(ask(server, PROMPT))
        return answers

    with rig.ours(model, FP8) as server, ThreadPoolExecutor() as pool:
        first = ask(server.ready(), PROMPT)
        before = rig.digests(list(range(rig.directory().blocks)))
        answers = pool.submit(load, server)
        try:
            for stop in [signal.SIGKILL] * 20 + [signal.SIGTERM]:
                time.sleep(0.2)
                rig.services[0].process.send_signal(stop)
                rig.services[0].process.wait()
                rig.start_durable_service()
        finally:
            done.set()
        answers = answers.result()
        ask(server, text(70, 1))
        wait_for(lambda: len(rig.directory().holders) == 2)
        assert "will be cold" not in server.log()
    print(f"{len(answers)} requests")
    assert {answer.cached for answer in answers} == {256}
    assert gap(answers, [first] * len(answers)) < BATCH_GAP
    # The prompt's four blocks, and one that was published since.
    same = [digest == before[record[0]] for record, digest in rig.published().items()]
    assert sorted(same) == [False, True, True, True, True]


def test_the_service_that_the_plugin_starts_may_be_killed(rig):
    model, later = rig.model("glm"), text(130, 1)

    def start():
        """Returns the server, and the pids of the service and its keeper."""
        address = f"unix:{rig.folder}/default.sock"
        server = rig.stock(
            model, "--additional-config.attnprep=true", NO_GPU_DEFAULT_ADDRESS=address
        )
        try:
            server.ready()
        finally:
            pids = "".join(re.findall(r"to stop it: kill ([\d ]+)", server.log())).split()
            for pid in pids:
                rig.callback(stop, int(pid))
        return server, *map(int, pids)

    def stop(pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)

    server, service, keeper = start()
    with server, ThreadPoolExecutor() as pool:
        running = pool.submit(ask, server, PROMPT, 40)
        wait_for(lambda: re.search(r"vllm:num_requests_running\S* 1", server.get("/metrics")))
        os.kill(service, signal.SIGKILL)
        assert not running.done()
        cold = [running.result(), ask(server, later)]
        assert "will be cold" not in server.log()
    server, _, same = start()
    warm = [ask(server, PROMPT, 40), ask(server, later)]
    assert same == keeper and [answer.cached for answer in warm] == [256, 128]
    assert warm == cold


def test_nothing_is_adopted_while_a_worker_of_the_last_engine_lives(rig):
    model, apart = rig.model("glm"), "--distributed-executor-backend=mp"
    with rig.ours(model, FP8, apart) as old:
        cold = ask(old.ready(), PROMPT)
        pids = dict(holder.split(", pid ") for holder in rig.directory().holders)
        worker = int(pids["vllm rank 0"])
        os.kill(worker, signal.SIGSTOP)
        os.kill(int(pids["vllm scheduler"]), signal.SIGKILL)
        old.process.kill()
        with rig.ours(model, FP8) as new:
            wait_for(lambda: "Waiting for up to 60 s" in new.log())
            assert f"pid {worker}" in new.log() and rig.directory().adopted == 0
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, signal.SIGKILL)
            warm = ask(new.ready(), PROMPT)
    assert warm.cached == 256 and warm == cold
