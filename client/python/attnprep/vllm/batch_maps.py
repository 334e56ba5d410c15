"""The index maps that vLLM's builders of V4's metadata make once for a step."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from attnprep import ops
from attnprep._encoding import memoize
from attnprep.v1 import view_pb2
from attnprep.vllm.seams import Stock


class BatchMaps:
    """vLLM's maps work a position out from lengths, and ours take it from the batch.

    That is known while a builder runs. The steps between drafts have none, and keep vLLM's maps.
    """

    def __init__(
        self,
        config: Any,
        views: Mapping[str, view_pb2.ViewRef],
        device: torch.device,
        bind: Callable[..., Callable[[], None]],
    ) -> None:
        self._views, self._bind = views, bind
        self._bound: dict[object, Callable[[], None]] = {}
        self._batch: Any = None
        self._builder: Any = None
        tokens = config.scheduler_config.max_num_batched_tokens
        self._requests: dict[Any, Tensor] = collections.defaultdict(  # By builder.
            lambda: torch.zeros(tokens, dtype=torch.int32, device=device)
        )

    def build(
        self,
        stock: Stock,
        builder: Any,
        common_prefix_len: int,
        common_attn_metadata: Any,
        **kw: Any,
    ) -> Any:
        if common_attn_metadata.positions is not None:
            self._builder, self._batch = builder, common_attn_metadata
        try:
            return stock(builder, common_prefix_len, common_attn_metadata, **kw)
        finally:
            self._batch = None

    def _map(
        self, make: Callable[..., ops.Op], start: int, end: int, *outs: Tensor, **numbers: int
    ) -> None:
        """Maps some of the batch's tokens into the first rows of the slots, and of the lengths.

        Most steps use the buffers of an earlier one, and so its launch.
        """
        batch, builder = self._batch, self._builder
        requests = batch.token_to_req_indices(self._requests[builder])
        tensors = batch.positions, requests, batch.block_table_tensor, batch.slot_mapping, *outs
        places = [(t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors]
        key = builder, make, start, end, *numbers.values(), *places
        if (launch := self._bound.get(key)) is None:
            rows = (out[: end - start] for out in outs)
            op = make(
                positions=batch.positions[start:end],
                token_to_request=requests[start:end],
                block_table=batch.block_table_tensor,
                view=self._views[builder.layer_names[0]],
                valid=batch.slot_mapping[start:end],
                **dict(zip(("slots_out", "lengths_out"), rows, strict=False)),
                **numbers,
            )
            memoize(self._bound, key, launch := self._bind(op))
        launch()

    def compressed_slots(self, stock: Stock, tokens: int, *args: Any, **named: Any) -> Any:
        if self._batch is None:
            return stock(tokens, *args, **named)
        out, ratio = named["out"], self._builder.compress_ratio
        out[tokens:].fill_(-1)  # A graph may be wider than the batch.
        self._map(ops.compressed_slots, 0, tokens, out, ratio=ratio)
        return out[:tokens]

    def window_indices(
        self, stock: Stock, out: Tensor, lengths: Tensor, *args: Any, **named: Any
    ) -> None:
        if self._batch is None:
            stock(out, lengths, *args, **named)
            return
        start, tokens = named["token_offset"], named["num_tokens"]
        window = self._builder.window_size
        self._map(ops.window_indices, start, start + tokens, out, lengths, window=window)

    def compressed_indices(
        self,
        stock: Stock,
        decode_out: Tensor,
        decode_lengths: Tensor,
        prefill_out: Tensor,
        positions: Tensor,
        ratio: int,
        width: int,
        decodes: int,
        *_: Any,
    ) -> None:
        make, numbers = ops.compressed_indices, {"ratio": ratio, "width": width}
        if decodes:
            self._map(make, 0, decodes, decode_out[:, :width], decode_lengths, **numbers)
        if prefills := len(positions) - decodes:
            outs = prefill_out[:, :width], prefill_out.new_empty(prefills)
            self._map(make, decodes, len(positions), *outs, prefill_tokens=prefills, **numbers)
