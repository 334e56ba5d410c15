"""The index maps that vLLM's builders of V4's metadata make once for a step."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from attnprep import ops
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
        launch: Callable[..., None],
    ) -> None:
        self._views, self._launch = views, launch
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

    def _lookup(self, start: int, end: int) -> dict[str, Any]:
        """The fields with which an index map finds the rows of some of the batch's tokens."""
        batch = self._batch
        return {
            "positions": batch.positions[start:end],
            "token_to_request": batch.token_to_req_indices(self._requests[self._builder])[
                start:end
            ],
            "block_table": batch.block_table_tensor,
            "view": self._views[self._builder.layer_names[0]],
            "valid": batch.slot_mapping[start:end],
        }

    def compressed_slots(self, stock: Stock, tokens: int, *args: Any, **named: Any) -> Any:
        if self._batch is None:
            return stock(tokens, *args, **named)
        out, ratio = named["out"], self._builder.compress_ratio
        out[tokens:].fill_(-1)  # A graph may be wider than the batch.
        self._launch(
            ops.compressed_slots(**self._lookup(0, tokens), ratio=ratio, slots_out=out[:tokens])
        )
        return out[:tokens]

    def window_indices(
        self, stock: Stock, out: Tensor, lengths: Tensor, *args: Any, **named: Any
    ) -> None:
        if self._batch is None:
            stock(out, lengths, *args, **named)
            return
        start, tokens = named["token_offset"], named["num_tokens"]
        self._launch(
            ops.window_indices(
                **self._lookup(start, start + tokens),
                window=self._builder.window_size,
                slots_out=out[:tokens],
                lengths_out=lengths[:tokens],
            )
        )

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
        prefills = len(positions) - decodes
        stage = []
        if decodes:
            stage.append(
                ops.compressed_indices(
                    **self._lookup(0, decodes),
                    ratio=ratio,
                    width=width,
                    slots_out=decode_out[:decodes, :width],
                    lengths_out=decode_lengths[:decodes],
                )
            )
        if prefills:
            stage.append(
                ops.compressed_indices(
                    **self._lookup(decodes, len(positions)),
                    ratio=ratio,
                    width=width,
                    prefill_tokens=prefills,
                    slots_out=prefill_out[:prefills, :width],
                    lengths_out=prefill_out.new_empty(prefills),
                )
            )
        self._launch(*stage)
