"""When a block of vLLM's pool is published and withdrawn."""

import random
import types

import pytest
from vllm.v1.core import block_pool, kv_cache_coordinator
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id

import attnprep
from attnprep.vllm import scheduler

BLOCKS = 12
LAYOUT = {"views": [{"name": "kv", "format": "bf16", "page_rows": 1, "pages": BLOCKS}]}


@pytest.fixture
def service():
    with attnprep.LocalService(device="cpu", workspace_mib=1, staging_mib=1) as service:
        yield service


@pytest.fixture
def ranks(service):
    with attnprep.Client(service.address) as client:
        caches = [client.create_cache(name, layout=LAYOUT) for name in ("vllm", "other")]
        options = {"engine": "e", "blocks": BLOCKS, "identity": {"a": "b"}}
        yield [attnprep.Directory(c.name, address=service.address, **options) for c in caches]


def start(ranks):
    pool = scheduler.BlockPool.over(block_pool.BlockPool, BLOCKS, True, 4)
    pool.adopt(ranks)
    return pool


def fill(pool, name, count):
    blocks = pool.get_new_blocks(count)
    for n, block in enumerate(blocks):
        key = make_block_hash_with_group_id(f"{name}{n}".encode(), n % 2)
        pool._insert_block_hash(key, block, 4 * (n + 1))
    return blocks


def published(directory):
    return sorted(record.hash.decode() for record in directory.records())


def eviction_order(pool):
    free = pool.free_block_queue.get_all_free_blocks()
    return [(b.block_id, b.block_hash, b.block_hash_num_tokens) for b in free if b.block_hash]


def test_a_block_is_published_after_its_step_and_withdrawn_before_its_next_use(ranks):
    pool = start(ranks)
    pool.step = 1
    blocks = fill(pool, "a", 2)
    pool.step = 2
    late = fill(pool, "b", BLOCKS - 3)
    assert published(ranks[0]) == []
    pool.publish_through(1)
    assert published(ranks[0]) == published(ranks[1]) == ["a0", "a1"]
    pool.free_blocks([late[0], blocks[1]])
    pool.get_new_blocks(2)
    assert published(ranks[1]) == ["a0"]
    pool.publish_through(2)
    assert "b0" not in published(ranks[0]) and "b1" in published(ranks[0])


@pytest.mark.parametrize(("drafts", "steps"), [(None, 1), ("mtp", 2)])
def test_with_drafts_a_block_waits_for_the_next_step_too(
    service, ranks, monkeypatch, drafts, steps
):
    class Stock:
        vllm_config = types.SimpleNamespace(
            additional_config={"attnprep": {"address": service.address}},
            instance_id="e",
            model_config=types.SimpleNamespace(hf_text_config=types.SimpleNamespace()),
            parallel_config=types.SimpleNamespace(world_size=1),
            speculative_config=drafts,
        )

        def __init__(self):
            pool = kv_cache_coordinator.BlockPool(BLOCKS, True, 4)
            self.kv_cache_manager = types.SimpleNamespace(block_pool=pool)

        def schedule(self, name):
            fill(self.kv_cache_manager.block_pool, name, 1)
            return types.SimpleNamespace(total_num_scheduled_tokens=4)

        def update_from_output(self, scheduler_output):
            pass

    monkeypatch.setattr(scheduler.service, "hold", lambda *_: ranks[0])
    ours = type("Ours", (scheduler.Scheduler, Stock), {})()
    scheduled = [ours.schedule(name) for name in "abc"]  # It runs ahead of the outputs.
    for step in scheduled[:steps]:
        assert published(ranks[0]) == []
        ours.update_from_output(step)
    assert published(ranks[0]) == ["a0"]
    pool = ours.kv_cache_manager.block_pool
    pool.free_blocks([pool.blocks[ranks[0].records()[0].block]])
    ours.update_from_output(scheduled[steps])
    assert [record.last_use for record in ranks[0].records()] == [1, 2**64 - 1]


def test_only_what_every_rank_holds_is_adopted(ranks):
    pool = start(ranks)
    _, lost, changed = fill(pool, "a", 3)
    pool.publish_through(0)
    ranks[1].withdraw(lost.block_id)
    ranks[1].publish(changed.block_id, 0, b"z", 12)
    assert [key[:2] for _, key, _ in eviction_order(start(ranks))] == [b"a0"]
    assert published(ranks[0]) == published(ranks[1]) == ["a0"]


def test_a_prefix_that_was_in_use_goes_last_and_from_its_end(ranks):
    pool = start(ranks)
    fill(pool, "a", 3)
    pool.free_blocks(fill(pool, "b", 1))
    pool.publish_through(0)
    pool.date_freed()
    assert [key[:2] for _, key, _ in eviction_order(start(ranks))] == [b"b0", b"a2", b"a1", b"a0"]


@pytest.mark.parametrize("seed", range(20))
def test_eviction_goes_on_where_it_was(ranks, seed):
    draw, pool = random.Random(seed), start(ranks)
    for n in range(40):
        for m in range(draw.randrange(1, 4)):  # A step frees several requests' blocks.
            cached = [block for block in pool.blocks if block.block_hash]
            blocks = draw.sample(cached, min(len(cached), draw.randrange(3)))
            pool.touch(blocks)
            blocks += fill(pool, f"{n}.{m}.", draw.randrange(4))
            pool.free_blocks(reversed(blocks + pool.get_new_blocks(draw.randrange(2))))
        pool.publish_through(pool.step)
        pool.date_freed()
        if draw.random() < 0.05:
            assert pool.reset_prefix_cache()
        if draw.random() < 0.3:
            before, pool = eviction_order(pool), start(ranks)
            assert eviction_order(pool) == before
