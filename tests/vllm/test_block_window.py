"""A DSpark block's indices are those of vLLM's own kernel."""

import torch
from vllm.v1.attention.backends.mla import sparse_swa

import attnprep
from attnprep import ops


def test_slots_and_lengths(any_rig):
    any_rig.start_service()
    client = any_rig.enter_context(attnprep.Client(any_rig.services[0].address))
    view = {"name": "window", "format": "kv584", "page_rows": 64, "pages": 48}
    cache = client.create_cache("kv", layout={"views": [view]})
    torch.manual_seed(0)
    with torch.device(client.device):
        contexts = torch.tensor([0, 1, 127, 128, 191, 400])
        sizes = torch.tensor([5, 5, 1, 5, 3, 5])
        starts = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
        # Two tokens of padding follow, and claim the last request.
        requests = torch.cat([torch.repeat_interleave(sizes), torch.tensor([5, 5])]).int()
        tokens = torch.arange(len(requests))
        positions, valid = tokens - starts[requests] + contexts[requests], tokens < starts[-1]
        table = torch.randperm(48).int().view(6, 8)
        width = sparse_swa.get_dspark_swa_index_width(128, 5)
        slots, lengths = torch.zeros(len(tokens), 1, width).int(), torch.ones_like(requests)
    batch = (starts.int(), (contexts + sizes).int(), requests, valid, table, 64)
    sparse_swa.ComputeDSparkNoncausalSWAIndicesKernel()(
        slots, lengths, 128, width, *batch, num_tokens=len(tokens), token_offset=0
    )
    ours = attnprep.InProcess(cache).run(
        ops.block_window_indices(
            positions=positions,
            token_to_request=requests,
            valid=valid,
            block_table=table,
            view=cache.view("window"),
            window=128,
            max_block=5,
        )
    )
    assert torch.equal(ours["slots_out"], slots) and torch.equal(ours["lengths_out"], lengths)
