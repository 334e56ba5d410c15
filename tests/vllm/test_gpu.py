"""With CUDA graphs and vLLM's real attention. All but the last can share a GPU, under `-n`."""

import contextlib
import itertools
import os
import random
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from bench.engine.server import VLLM, Server, text
from rig import FP8, ON_GPU, ask, drafts, gap, wait_for

# Short ones take vLLM's dense prefill, and the long ones are past the top-k.
PROMPTS = [text(300 + 331 * n, n) for n in range(12)]
# A block of GLM-5.3-Flash is as large as its recurrent state, which makes it 4,352 tokens.
PAST_A_STATE_BLOCK = [text(4400 + 331 * n, n) for n in range(8)]
KILLS = int(os.environ.get("ATTNPREP_TEST_KILLS", 4))


def answers(server, prompts=PROMPTS, **body):
    return [ask(server, prompt, 8, **body) for prompt in prompts]


def prompts_for(family):
    return PAST_A_STATE_BLOCK if family == "glm53" else PROMPTS


def assert_as_stock(stock, ours, label):
    prompts = prompts_for(label)
    cold, hit = answers(stock.ready(), prompts), answers(stock, prompts)
    ours_cold, ours_hit = answers(ours.ready(), prompts), answers(ours, prompts)
    own, gaps = gap(hit, cold), (gap(ours_cold, cold), gap(ours_hit, hit))
    print(f"{label}: gaps to stock {gaps[0]:.4f} and {gaps[1]:.4f}; stock's own {own:.4f}")
    assert [a.cached for a in ours_hit] == [a.cached for a in hit] and hit[0].cached > 0
    assert max(gaps) <= 2 * own


CASES = {
    "v4": ("v4", [FP8]),
    "v32": ("v32", [FP8]),
    "glm-bf16": ("glm", []),
    "v4-dspark": ("v4_dspark", [FP8, drafts(5, "dspark")]),
    "v41-dspark": ("v41", [FP8, drafts(5, "dspark")]),
    "glm53": ("glm53", []),
    "v3": ("v3", []),
    "k2": ("k2", []),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_stock(gpu_rig, case):
    family, options = CASES[case]
    model = gpu_rig.model(family)
    assert_as_stock(gpu_rig.stock(model, *options), gpu_rig.ours(model, *options), family)
    assert gpu_rig.metrics("attnprep_faults") == {}


def kill_under_load(server, shortest, seeds, draw):
    """Returns the prompts that were being served."""
    sent, answered = [], threading.Semaphore(0)

    def load():
        with contextlib.suppress(OSError):
            while True:
                sent.append(prompt := text(shortest + draw.randrange(3700), next(seeds)))
                ask(server, prompt, draw.randrange(1, 80))
                answered.release()

    with ThreadPoolExecutor(6) as pool:
        for _ in range(6):
            pool.submit(load)
        for _ in range(8):
            answered.acquire(timeout=300)
        time.sleep(draw.random())
        server.kill()
    return sent[-8:]


def gap_of_a_hit(server):
    cold = answers(server)
    return gap(answers(server), cold)


def gap_of_a_hit_on_other_chunks(stock):
    """For GLM-5.3-Flash, whose plain hit repeats the cold run's chunks and so rounds as that does.

    Prompts that are sent together are cut elsewhere, as under load. Their lengths are whole pools,
    or stock would write wrong index keys.
    """
    stock.complete([prompt[: len(prompt) // 4 * 4] for prompt in PAST_A_STATE_BLOCK], 1)
    hits = answers(stock, PAST_A_STATE_BLOCK)
    assert all(hit.cached > 0 for hit in hits)
    return gap(hits, answers(stock, PAST_A_STATE_BLOCK, cache_salt="cold"))


KILLED = CASES | {
    "v4-drafts": ("v4", [FP8, drafts(2)]),
    "v32-drafts": ("v32", [FP8, drafts(2)]),
    "glm": ("glm", [FP8]),
}


@pytest.mark.parametrize("case", KILLED)
def test_kills_under_load(gpu_rig, case):
    family, options = KILLED[case]
    model, seeds, draw = gpu_rig.model(family), itertools.count(100), random.Random(0)
    server = gpu_rig.ours(model, *options).ready()
    assert gpu_rig.metrics("attnprep_faults") == {}
    if family == "glm53":
        with gpu_rig.stock(model, *options) as stock:
            own = gap_of_a_hit_on_other_chunks(stock.ready())
    else:
        own = gap_of_a_hit(server)
    blocks, compared, warm, again = {}, 0, [], []
    for _ in range(KILLS):
        prompts = kill_under_load(server, len(prompts_for(family)[0]), seeds, draw)
        before, blocks = blocks, gpu_rig.published()
        kept = before.keys() & blocks.keys()
        assert [record for record in kept if before[record] != blocks[record]] == []
        compared += len(kept)
        server = gpu_rig.ours(model, *options).ready()
        assert f"warm start, with {len(blocks)} of" in server.log()
        warm += answers(server, prompts)
        again += answers(server, prompts, cache_salt="cold")
    hits = sum(answer.cached > 0 for answer in warm)
    print(
        f"{family}: {compared} blocks kept, {hits} hits, gap {gap(warm, again):.4f}, own {own:.4f}"
    )
    assert hits >= KILLS and (compared > 0 or KILLS == 1)
    assert gap(warm, again) <= 2 * own
    assert gpu_rig.metrics("attnprep_faults") == {}


@pytest.fixture
def mps(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for name in ("CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"):
            monkeypatch.setenv(name, folder)
        if not shutil.which("nvidia-cuda-mps-control"):
            pytest.skip("needs a GPU with MPS")
        daemon = subprocess.Popen(["nvidia-cuda-mps-control", "-f"], stdout=subprocess.DEVNULL)
        wait_for(lambda: os.path.exists(f"{folder}/control"), 30)
        yield
        subprocess.run(["nvidia-cuda-mps-control"], input=b"quit\n", timeout=30, check=True)
        daemon.wait(30)


@pytest.mark.parametrize("family", ["v4", "v32"])
def test_plans_give_the_answers_of_running_in_process(mps, gpu_rig, family):
    model, servers = gpu_rig.model(family), []
    for kernels in ("plan", "in_process"):
        settings = {"kernels": kernels, "cache": kernels}
        servers.append(gpu_rig.ours(model, FP8, "--shutdown-timeout=20", settings=settings))
    try:
        planned, in_process = (answers(server.ready()) for server in servers)
        own = gap(answers(servers[1]), in_process)
        steps = gpu_rig.metrics("attnprep_plan")["attnprep_plan_steps_total"]
        print(f"{family}: gap {gap(planned, in_process):.4f}, own {own:.4f}, {steps} steps")
    finally:
        # Under MPS a kill can harm the other clients.
        for process in [server.process for server in servers] + [gpu_rig.services[0].process]:
            process.terminate()
            process.wait(40)
    assert steps >= 7 * len(PROMPTS) and gap(planned, in_process) <= 2 * own


def test_restarts_warm_beside_vllm_preload(gpu_rig):
    model, log = (
        gpu_rig.model("v32"),
        gpu_rig.enter_context((gpu_rig.folder / "preload.log").open("w")),
    )
    sockets = gpu_rig.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
    command = [*VLLM, "preload", f"--model={model}", f"--weight-cache-socket-dir={sockets}"]
    command += ["--tokenizer-mode=hf", FP8, *ON_GPU]
    daemon = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    gpu_rig.callback(os.killpg, daemon.pid, signal.SIGKILL)
    wait_for(
        lambda: daemon.poll() is not None or any(n.endswith(".sock") for n in os.listdir(sockets))
    )
    extra = f'--model-loader-extra-config={{"socket_dir": "{sockets}", "fallback": false}}'
    replies = []
    for _ in range(2):
        with gpu_rig.ours(model, FP8, "--load-format=ipc_cache", extra) as server:
            replies.append(ask(server.ready(), PROMPTS[-1]))
    assert [reply.cached for reply in replies] == [0, (len(PROMPTS[-1]) - 1) // 64 * 64]


def test_one_option_takes_the_whole_gpu_and_keeps_it(gpu_rig):
    """It needs the GPU to itself, and no service at the default address."""
    options = [o for o in ON_GPU if not o.startswith(("--kv-cache-memory", "--gpu-memory"))]
    model, logs, replies = gpu_rig.model("glm"), [], []
    for n in range(2):
        log = gpu_rig.folder / f"vllm-{n}.log"
        with Server(model, *options, "--additional-config.attnprep=true", log=log) as server:
            try:
                replies.append(ask(server.ready(), PROMPTS[0]))
            finally:
                for pid in " ".join(re.findall(r"to stop it: kill ([\d ]+)", server.log())).split():
                    gpu_rig.callback(os.kill, int(pid), signal.SIGTERM)
            server.kill(signal.SIGTERM)
            logs.append(server.log())
    sizes = [re.findall(r"KV cache size: ([\d,]+) tokens", log) for log in logs]
    print(sizes, re.findall(r"Available KV cache memory: .*", "".join(logs)))
    assert sizes[0] == sizes[1] != []
    assert ["to stop it" in log for log in logs] == [True, False]
    assert [reply.cached for reply in replies] == [0, 256]
