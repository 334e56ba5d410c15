"""V4's index maps reuse a launch only for the same memory and numbers."""

import random
from types import SimpleNamespace as Fake

import torch

import attnprep
from attnprep.vllm.batch_maps import BatchMaps

TOKENS, ROWS, PAGES = 6, 4, 8
CONFIG = Fake(scheduler_config=Fake(max_num_batched_tokens=TOKENS))
VIEW = {"name": "kv", "format": "bf16", "page_rows": ROWS, "pages": PAGES}


class Builder:
    layer_names = ("kv",)


def test_each_step_gets_its_own_slots_from_few_launches(client):
    cache = client.create_cache("kv", layout={"views": [VIEW]})
    in_process, bound = attnprep.InProcess(cache), []

    def bind(op):
        bound.append(op)
        return in_process.bind(op)

    maps = BatchMaps(CONFIG, {"kv": cache.view("kv")}, client.device, bind)
    builder, draw, seen = Builder(), random.Random(0), set()
    positions, outs = torch.zeros(2, 2, TOKENS, dtype=torch.int64)
    table = torch.zeros(2, 2 * PAGES, dtype=torch.int32)
    tables = table[:, :PAGES], table.view(4, PAGES)[:2]  # They differ only in their stride.
    requests, valid = torch.arange(TOKENS).int() % 2, torch.zeros(TOKENS, dtype=torch.int64)

    def stock(builder, common_prefix_len, batch):
        return maps.compressed_slots(None, len(batch.positions), out=batch.out)

    for _ in range(200):
        p, o, t, fewer, r = choice = tuple(draw.randrange(2) for _ in range(5))
        seen.add(choice)
        tokens, builder.compress_ratio = TOKENS - fewer, (2, 4)[r]
        positions.random_(2 * ROWS * PAGES)
        table.random_(PAGES)
        batch = Fake(
            positions=positions[p, :tokens],
            token_to_req_indices=lambda _: requests,
            block_table_tensor=tables[t],
            slot_mapping=valid,
            out=outs[o],
        )
        maps.build(stock, builder, 0, batch)
        want = [-1] * TOKENS
        for n, position in enumerate(batch.positions.tolist()):
            row, rest = divmod(position + 1, builder.compress_ratio)
            if rest == 0:
                page, place = divmod(row - 1, ROWS)
                want[n] = int(tables[t][n % 2, page]) * ROWS + place
        assert outs[o].tolist() == want
    assert len(bound) == len(seen)
