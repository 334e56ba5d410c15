"""Linear attention's state goes wherever its sequence does."""

import io

import pytest
import torch
from helpers import only_cpu
from stored import GLM, SMALL, exported, managed, set_weights

import attnprep

STATE_BYTES = 80_000
# Layers 0 and 2 have linear attention.
FLASH = {
    **GLM,
    "model_type": "glm5_next",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "qk_rope_head_dim": 0,
    "index_kpool": 4,
}
INPUTS = {
    "q_nope": (2, 512),
    "latent": (512,),
    "index_k": (128,),
    "index_gate": (128,),
    "index_q": (2, 128),
    "index_weights": (2,),
}
FORMATS = pytest.mark.parametrize("kv_format", ["kv656", "bf16"], ids=["shared", "split"])


def flash(client, name="kv", **spec):
    return managed(client, name, FLASH, **{"recurrent_state_bytes": STATE_BYTES, **spec})


def fold(state, tokens):
    """The toy recurrence, which depends on every token and on their order."""
    for token in tokens:
        state = (31 * state + token) % 1_000_003
    return state


def run(runner, step, tokens):
    """Acts as the engine for one sequence. Returns the state that it went on from."""
    runner.begin(step)
    values, device = runner.batch.values, runner.cache.client.device
    inputs = {name: torch.randn(len(tokens), *shape).bfloat16() for name, shape in INPUTS.items()}
    runner.prepare(1, **{name: runner.share(x.to(device)) for name, x in inputs.items()})
    page, slots = int(values["recurrent.table"].table[0, 0]), values["recurrent.slots"].tolist()
    found = set()
    for layer in (0, 2):
        states = runner.layers.pages(layer, "recurrent")[:, 0, 0].view(torch.int32)
        (state,) = (states[page] - layer).unique().tolist() if page >= 0 else [0]
        found.add(state)
        for token, slot in zip(tokens, slots, strict=True):
            state = fold(state, [token])
            if slot >= 0:
                states[slot] = state + layer
    runner.end()
    (state,) = found
    return state


def feed(runner, sequences, sequence, tokens, accepted=()):
    state = run(runner, step := sequences.append({sequence: len(tokens)}), tokens)
    sequences.commit(step, accepted)
    return state


@FORMATS
def test_forks_drafts_and_steps_in_flight_go_on_from_their_own_state(client, kv_format):
    runner, sequences = flash(client, kv_format=kv_format, max_draft_tokens=4)
    chat = sequences.create("chat").id
    assert feed(runner, sequences, chat, range(70)) == 0
    fork, state = sequences.fork(chat, "fork").id, fold(0, range(70))
    assert feed(runner, sequences, chat, [1, 2, 3, 4], accepted=[2]) == state
    assert feed(runner, sequences, fork, [9]) == state

    steps = [sequences.append({chat: 1}) for _ in range(2)]
    assert [run(runner, step, [5]) for step in steps] == [
        fold(state, [1, 2]),
        fold(state, [1, 2, 5]),
    ]
    sequences.commit(steps[0])
    sequences.commit(steps[1], accepted=[0])
    assert feed(runner, sequences, chat, [6]) == fold(state, [1, 2, 5])
    assert feed(runner, sequences, fork, [6]) == fold(state, [9])


@FORMATS
def test_a_prefix_hit_brings_the_state_at_its_end(client, kv_format):
    runner, sequences = flash(client, kv_format=kv_format)
    prompt = list(range(300))
    feed(runner, sequences, chat := sequences.create("chat", prompt).id, prompt)
    sequences.release(chat)
    for length, then in [(300, [*prompt, 7]), (256, [*prompt[:280], 7])]:
        hit = sequences.create(str(length), then)
        assert hit.length == length
        assert feed(runner, sequences, hit.id, then[length:]) == fold(0, prompt[:length])


def test_an_export_carries_it_and_only_to_a_cache_that_holds_it(client):
    runner, sequences = flash(client, "source")
    feed(runner, sequences, sequences.create("chat").id, range(41))
    data = exported(sequences, "chat")
    runner, sequences = flash(client, "target")
    assert feed(runner, sequences, sequences.load(io.BytesIO(data)), [0]) == fold(0, range(41))

    without = flash(client, "without", recurrent_state_bytes=0)[1]
    without.create("empty")
    for target, file in [
        (without, data),
        (flash(client, "other", recurrent_state_bytes=16)[1], data),
        (sequences, exported(without, "empty")),
    ]:
        with pytest.raises(attnprep.FailedPreconditionError):
            target.load(io.BytesIO(file), "moved")


def test_a_snapshot_keeps_it(device, tmp_path):
    for tokens, state in [(range(41), 0), ([0], fold(0, range(41)))]:
        with (
            attnprep.LocalService(
                device=device, workspace_mib=8, staging_mib=8, snapshot_dir=tmp_path
            ) as service,
            attnprep.Client(service.address) as client,
        ):
            cache = client.open_cache("kv") if state else flash(client)[0].cache
            runner = set_weights(attnprep.ModelRunner(cache))
            sequences = attnprep.Sequences("kv", service.address)
            chat = sequences.get("chat") if state else sequences.create("chat")
            assert feed(runner, sequences, chat.id, tokens) == state


@only_cpu
@pytest.mark.parametrize(
    ("config", "size", "message"),
    [(FLASH, 100, "multiple of 16"), (FLASH, 1 << 29, "up to"), (GLM, 16, "no layer with linear")],
)
def test_refuses_by_name(client, config, size, message):
    with pytest.raises(attnprep.InvalidArgumentError, match=f"recurrent_state_bytes.*{message}"):
        client.create_cache("bad", config=config, recurrent_state_bytes=size, **SMALL)
