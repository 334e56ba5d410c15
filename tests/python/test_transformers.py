"""Transformers' own models give the same logits through the service, as far as FP8 allows."""

import functools
import subprocess
import sys

import generate
import pytest
import resume
import torch
import transformers
from helpers import only_cpu
from small_models import FAMILIES, make_model, make_prompt
from stored import feed

import attnprep
from attnprep.transformers import Adapter


class Case:
    """On a GPU the models have their real head counts and top-k."""

    def __init__(self, family, device):
        tiny = device.type == "cpu"
        self.length, self.chunk, self.decoded = (388, 150, 6) if tiny else (3080, 700, 10)
        self.model = make_model(family, device, tiny)
        self.text = make_prompt(self.length, device)
        self.expected, self.quantized = generate.baseline(
            self.model, self.text, self.chunk, self.decoded
        )
        self.spec = {"max_context": 4096, "max_sequences": 2, "max_step_tokens": 1024}
        if tiny:
            self.spec["padded_heads"] = 2

    def adapter(self, client, **options):
        return Adapter(self.model, client, "model", **self.spec, **options)

    def logits(self, adapter, key="text", decoded=None):
        past = adapter.past(key)
        return generate.logits_of(self.model, self.text, past, self.chunk, decoded or self.decoded)

    def error(self, logits):
        return generate.Error.of(self.model, logits, self.expected)


case_of = functools.cache(Case)


@pytest.fixture(scope="module")
def service(device):
    with attnprep.LocalService(device=device) as service:
        yield service


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("in_process", [False, True], ids=["calls", "in_process"])
def test_logits_are_as_close_as_a_quantized_cache_allows(client, family, in_process):
    case = case_of(family, client.device)
    with case.adapter(client, in_process=in_process) as adapter:
        logits = case.logits(adapter)
        prefilled = case.logits(adapter, "prefilled", decoded=1)
    served = case.error(logits)
    print(f"{family}: attnprep {served}; quantized cache {case.quantized}")
    assert served.within(case.quantized)
    # The few decoded tokens would vanish in the mean, so they are held to what prefill gives.
    assert generate.distances(logits, prefilled)[-case.decoded : -1].median() < 0.01


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("fault", ["position", "slot"])
def test_a_planted_fault_fails_the_check(client, family, fault):
    case = case_of(family, client.device)
    with case.adapter(client) as adapter:
        begin = adapter.runner.begin

        def begin_with_fault(batch):
            shared = begin(batch)
            if batch.starts == [0]:
                slots = batch.values.get("window.slots", batch.values["context.slots"])
                if fault == "position":
                    batch.values["positions"][3] = 40
                else:
                    slots[[1, 40]] = slots[[40, 1]]
            return shared

        adapter.runner.begin = begin_with_fault
        served = case.error(case.logits(adapter))
    print(f"{family}, wrong {fault}: {served}; quantized cache {case.quantized}")
    assert not served.within(case.quantized)


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_takes_a_padded_batch_in_chunks(client, family):
    case = case_of(family, client.device)
    text = make_prompt(2 * 40, client.device).view(2, 40)
    mask = torch.ones_like(text)
    mask[1, :21] = 0
    with case.adapter(client) as adapter:
        past = adapter.past("long", "short")
        result = case.model.generate(
            text,
            attention_mask=mask,
            past_key_values=past,
            prefill_chunk_size=16,
            max_new_tokens=3,
            do_sample=False,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert [sequence.length for sequence in adapter.sequences.all()] == past.lengths == [42, 21]
        # With its own cache the model is as it was.
        for row, start in enumerate((0, 21)):
            own = transformers.DynamicCache(config=case.model.config)
            expected = case.model(result.sequences[row : row + 1, start:-1], past_key_values=own)
            each = generate.distances(torch.stack(result.logits)[:, row], expected.logits[0, -3:])
            assert each.max() <= generate.TOLERANCE * case.quantized.worst


@only_cpu
def test_a_failed_pass_leaves_the_sequence_as_it_was(client):
    case = case_of("deepseek_v4", client.device)
    model, text = case.model, case.text[:, :12]
    with case.adapter(client) as adapter:
        past = adapter.past("text")
        model(text[:, :6], past_key_values=past)
        with pytest.raises(attnprep.InvalidArgumentError, match="do not follow"):
            model.generate(text + 1, past_key_values=past, prefill_chunk_size=4, max_new_tokens=1)
        with (
            model.base_model.layers[-1].register_forward_pre_hook(lambda *_: 1 / 0),
            pytest.raises(ZeroDivisionError),
        ):
            model(text[:, :5], past_key_values=past)
        logits = model(text[:, 6:], past_key_values=past).logits
    assert generate.distances(logits, case.expected[:, 6:12]).max() <= case.quantized.worst


@only_cpu
@pytest.mark.parametrize("embedded", [False, True], ids=["ids", "embeddings"])
def test_a_key_goes_on_only_with_its_own_tokens(client, embedded):
    case = case_of("glm_moe_dsa", client.device)
    model, text = case.model, case.text[:, :12]
    other = text.clone()
    other[0, 3] += 1

    def go_on(adapter, key, ids):
        inputs = (
            {"inputs_embeds": model.base_model.embed_tokens(ids)} if embedded else {"inputs": ids}
        )
        settings = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(**inputs, past_key_values=adapter.past(key), **settings).logits[0]

    with case.adapter(client) as adapter:
        go_on(adapter, "chat", text[:, :8])
    with case.adapter(client) as adapter:
        adapter.sequences.fork(adapter.sequences.get("chat").id, "fork", 3)
        with pytest.raises(attnprep.InvalidArgumentError, match="part at position 3"):
            go_on(adapter, "chat", other)
        with pytest.raises(attnprep.InvalidArgumentError, match="part at position 5"):
            go_on(adapter, "chat", text[:, :5])
        assert adapter.sequences.get("chat").length == 8
        logits = go_on(adapter, "chat", text)
        go_on(adapter, "fork", other)
        assert adapter.sequences.get("fork").length == 12
    assert generate.distances(logits, case.expected[:, 11]).max() <= case.quantized.worst


@only_cpu
def test_a_key_whose_tokens_nobody_recorded_is_computed_again(client):
    case = case_of("glm_moe_dsa", client.device)
    with case.adapter(client) as adapter:
        feed(adapter.runner, adapter.sequences, adapter.sequences.create("chat").id, 8)
        settings = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        text = case.text[:, :12]
        result = case.model.generate(text, past_key_values=adapter.past("chat"), **settings)
        assert adapter.sequences.token_ids("chat") == text[0].tolist()
    assert generate.distances(result.logits[0], case.expected[:, 11]).max() <= case.quantized.worst


@only_cpu
def test_a_key_does_not_go_on_under_other_weights(client):
    model, text = make_model("glm_moe_dsa", client.device, tiny=True), make_prompt(8, client.device)
    with Adapter(model, client, "model", max_context=64) as adapter:
        past = adapter.past("chat")
        model(text[:, :4], past_key_values=past)
        with torch.no_grad():
            model.base_model.layers[0].self_attn.o_proj.weight.mul_(
                2
            )  # The cache does not hold it.
        with pytest.raises(attnprep.FailedPreconditionError, match="other weights"):
            model(text[:, 4:], past_key_values=past)
    with pytest.raises(attnprep.FailedPreconditionError, match="other weights"):
        Adapter(model, client, "model", max_context=64)
    with Adapter(model, client, "model", max_context=64, keep_sequences=True) as adapter:
        model(text[:, 4:], past_key_values=adapter.past("chat"))
        assert adapter.sequences.get("chat").length == 8


def test_a_killed_engine_resumes_with_the_same_tokens(device):
    command = [sys.executable, resume.__file__, "--device", device]
    printed = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout
    cached = resume.PROMPT_TOKENS + resume.KILLED_AFTER - 1
    assert f"killed: {cached} of {cached + 1} tokens are cached" in printed
    uninterrupted, resumed = (line.partition("[")[2] for line in printed.splitlines()[-2:])
    assert resumed == uninterrupted
    assert len(set(resumed.split(","))) > 3
