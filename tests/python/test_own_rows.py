"""A token attends to its own request's rows, however the engine describes its batch."""

import pytest
import torch
from helpers import V4, assert_fp8, eventually, ints, metric, model_cache, randn, rms

import attnprep
from attnprep import ops, reference

GLM = {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 192,
    "index_n_heads": 2,
    "index_head_dim": 128,
    "index_topk": 8,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 1024,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000},
}
FLASH = {
    "model_type": "glm5_next_text",
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 0,
    "qk_nope_head_dim": 256,
    "index_n_heads": 2,
    "index_head_dim": 128,
    "index_topk": 16,
    "index_kpool": 4,
    "layer_types": ["deepseek_sparse_attention"],
}
SHAPES = {
    "q": (2, 512),
    "kv": (512,),
    "q_nope": (2, 512),
    "q_rope": (2, 64),
    "latent": (512,),
    "k_rope": (64,),
    "index_k": (128,),
    "index_q": (2, 128),
    "index_weights": (2,),
}
both_models = pytest.mark.parametrize("config", [V4, GLM], ids=["v4", "glm"])
prefilling = pytest.mark.parametrize("way", ["call", "in_process"])  # A plan's shapes are fixed.


@pytest.fixture(params=["call", "in_process", "plan"])
def way(request):
    return request.param


class Engine:
    """Runs the first layer of a model on pages of its own."""

    def __init__(self, client, way, config, **spec):
        self.client, self.way = client, way
        spec = {"layer_count": 1, "max_context": 1024, **spec}
        self.cache = model_cache(client, "own", config, **spec)
        self.layers = attnprep.Layers(self.cache)
        self.is_v4 = config is V4
        self.pool, self.role = ("window", "window") if self.is_v4 else ("context", "kv")

    def run(self, operations):
        if self.way == "plan":
            with attnprep.Plan(self.cache) as plan:
                stage = plan.add(operations)
                if not stage.outputs:
                    return {}  # A plan needs a stage that does something.
                plan.build()
                plan.start()
                outputs = {name: x.clone() for name, x in stage.run().items()}
                self.client.synchronize()
                plan.check()
            return {name: self.client.share(x) for name, x in outputs.items()}
        if self.way == "in_process":
            return attnprep.InProcess(self.cache).run(operations)
        return self.client.run(operations)

    def begin(self, positions, requests, slots, table, *counts):
        values = {
            "positions": ints(self.client, positions, torch.int64),
            "token_to_request": ints(self.client, requests),
            f"{self.pool}.slots": ints(self.client, slots, torch.int64),
            f"{self.pool}.table": ints(self.client, table),
        }
        batch = attnprep.Batch(values, *counts)
        self.batch = batch.including(self.run(self.layers.begin(batch)))

    def prepare(self, padding=0, dtype=torch.bfloat16):
        """Returns the rows that the tokens should have, without their rotary part."""
        tokens = len(self.batch.values["positions"])
        names = {hole.name for hole in self.layers[0].prepare.holes} & SHAPES.keys()
        inputs = {n: randn(self.client, tokens, *SHAPES[n], dtype=dtype) for n in sorted(names)}
        for tensor in inputs.values():
            tensor[tokens - padding :] = torch.nan
        self.run(self.layers.prepare(0, self.batch, **inputs))
        self.client.synchronize()
        return rms(inputs["kv" if self.is_v4 else "latent"])

    def rows(self, *slots):
        pages = self.layers.pages(0, self.role)
        return reference.read_rows(pages, torch.tensor(slots, device=pages.device))

    def prefill(self, top_k):
        (chunk,) = self.layers.chunks(0, self.batch, 1 << 24, self.client.device)
        given = {} if self.is_v4 else {"top_k": ints(self.client, top_k)}
        return self.run(self.layers.prefill(0, chunk, **given))


def faults(service, kind):
    return metric(service, f'attnprep_faults_total{{kind="{kind}"}}')


@both_models
def test_padding_leaves_slot_zero_to_its_token(client, way, config):
    engine = Engine(client, way, config)
    engine.begin([0], [0], [0], [[0], [1]], [0], [1])
    first = engine.prepare()
    engine.begin([0, 0, 0], [1, 0, 0], [64, 0, 0], [[0], [1]], [0], [1])
    second = engine.prepare(padding=2)
    assert_fp8(engine.rows(0, 64)[:, :448], torch.cat([first, second[:1]])[:, :448])


@prefilling
@both_models
def test_a_prefill_finds_its_tables_rows_in_any_order(client, way, config):
    engine = Engine(client, way, config)
    positions = [0, 1, 2, 0, 1]
    engine.begin(
        positions, [2, 2, 2, 0, 0], [64, 65, 66, 128, 129], [[2], [0], [1]], [0, 0], [3, 2]
    )
    stored = engine.prepare()
    out = engine.prefill([[p] + [-1] * 7 for p in positions])
    newest = out["indices"].gather(1, out["lengths"].long()[:, None] - 1)[:, 0]
    assert_fp8(out["gathered_kv"].flatten(0, -2)[newest.long(), :448], stored[:, :448])


@prefilling
@both_models
def test_a_token_that_is_not_where_the_host_says_sees_nothing(client, service, way, config):
    engine, before = Engine(client, way, config), faults(service, "position")
    engine.begin([0, 1, 5], [0, 0, 0], [64, 65, 69], [[1]], [0], [3])
    out = engine.prefill([[0] + [-1] * 7] * 3)
    assert (out["lengths"] > 0).tolist() == [True, True, False]
    eventually(lambda: faults(service, "position") == before + 1)


def test_an_index_past_its_request_is_dropped(client, service, way):
    engine, before = Engine(client, way, GLM), faults(service, "index")
    engine.begin([2], [0], [66], [[1]], [2], [1])
    top_k = ints(client, [[2, 3, 0] + [-1] * 5])
    out = engine.run(engine.layers.decode(0, engine.batch, top_k=top_k))
    assert out["indices"].flatten()[:3].tolist() == [66, 64, -1]
    eventually(lambda: faults(service, "index") == before + 1)


def test_a_table_of_token_slots_gives_compressed_rows(client, way):
    engine, at = Engine(client, way, V4, layer_count=3), torch.arange(128)
    values = {
        "positions": ints(client, at, torch.int64),
        "token_to_request": ints(client, [0] * 128),
        "window.slots": ints(client, at, torch.int64),
        "context.table": attnprep.BlockTable(ints(client, 256 + at[None]), page_rows=1),
    }
    maps = engine.run(engine.layers.begin(attnprep.Batch(values, [0], [128])))
    assert maps["ratio4.slots"][3::4].tolist() == list(range(64, 96))
    assert maps["ratio128.slots"][127] == 2


def test_half_precision_is_stored_as_readers_expect(client, way):
    engine = Engine(client, way, V4)
    engine.begin([0], [0], [64], [[1]], [0], [1])
    stored = engine.prepare(dtype=torch.float16)
    assert_fp8(engine.rows(64), stored)


@pytest.mark.parametrize(("given", "padded"), [({}, 1), ({"safe_lengths": False}, 0)])
def test_flashinfer_gets_no_empty_row(client, way, given, padded):
    engine = Engine(client, way, FLASH, kv_format="bf16")
    values = {
        "positions": ints(client, [2, 0], torch.int64),
        "token_to_request": ints(client, [0, 1]),
        "context.slots": ints(client, [2, -1], torch.int64),
        "context.table": ints(client, [[0], [0]]),
    }
    batch, top_k = attnprep.Batch(values, [2, 0], [1, 1]), ints(client, [[-1] * 4] * 2)
    out = engine.run(engine.layers.decode(0, batch, top_k=top_k, **given))
    assert out["lengths"].tolist() == [3, padded]


def test_an_operation_that_names_no_cache_is_counted(client, service, way):
    engine, before = Engine(client, way, V4), faults(service, "position")
    pools, positions = ints(client, [[0] * 4]), ints(client, [-2], torch.int64)
    engine.run(ops.expand_pools(pools=pools, positions=positions))
    eventually(lambda: faults(service, "position") == before + 1)


def test_a_layer_whose_weight_is_not_set_is_refused(client, way):
    engine = Engine(client, way, V4)
    engine.cache.tensor("layers.0.kv_norm").fill_(torch.nan)
    engine.begin([0], [0], [64], [[1]], [0], [1])
    with pytest.raises(attnprep.FailedPreconditionError, match="'kv_norm' is not set"):
        engine.prepare()
    assert not engine.rows(64).any()
