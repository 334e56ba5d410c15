"""What the families' replacements of vLLM's kernels share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.forward_context import get_forward_context

from attnprep import ops
from attnprep.v1 import view_pb2
from attnprep.vllm.pages import Pages
from attnprep.vllm.seams import Stock
from attnprep.vllm.top_k import TopK


class Kernels:
    """Its public methods take vLLM's own function, and then that function's arguments."""

    def __init__(
        self,
        config: Any,
        pages: Pages,
        models: Sequence[torch.nn.Module],
        launch: Callable[..., None],
        bind: Callable[..., Callable[[], None]],
    ) -> None:
        self._config = config
        self._pages = pages
        self._device = pages.cache.client.device
        self._launch, self._bind = launch, bind
        self.top_k = TopK(config, launch)
        self._views = {name: pages.cache.view(name) for name in pages.tensors}
        self._by_place = {_place(t): self._views[name] for name, t in pages.tensors.items()}
        # An index map needs only a view's geometry, and all views have the same number of pages.
        self._by_rows = {t.shape[-2]: self._views[name] for name, t in pages.tensors.items()}
        # The tuned kernels take fp32 tables. These are made here, outside any graph's capture.
        self._modules: list[Any] = [module for model in models for module in model.modules()]
        tables = {m.cos_sin_cache for m in self._modules if hasattr(m, "cos_sin_cache")}
        self._tables: dict[torch.Tensor, torch.Tensor] = {t: t.float() for t in tables}

    @staticmethod
    def encoding(layer: Any, format: str) -> dict[str, Any]:
        """Returns the further fields of a layer's view, with which it gets vLLM's bytes."""
        return {}

    def _view(self, pages: torch.Tensor) -> view_pb2.ViewRef:
        return self._by_place[_place(pages)]

    def _table(self, cos_sin_cache: torch.Tensor) -> torch.Tensor:
        return self._tables.get(cos_sin_cache, cos_sin_cache)

    def _valid(self, tokens: int) -> torch.Tensor:
        """Tells padding apart, whose garbage is no fault. A dummy run has nothing else."""
        for slots in (get_forward_context().slot_mapping or {}).values():
            return slots[:tokens]  # type: ignore[no-any-return]
        return torch.empty(0, dtype=torch.int64, device=self._device)

    def gather_index_keys(
        self,
        stock: Stock,
        kv_cache: torch.Tensor,
        dst_k: torch.Tensor,
        dst_scale: torch.Tensor,
        block_table: torch.Tensor,
        cu_seq_lens: torch.Tensor,
    ) -> None:
        self._launch(
            ops.gather_index_keys(
                view=self._view(kv_cache),
                block_table=block_table,
                row_starts=cu_seq_lens,
                values_out=dst_k,
                scales_out=dst_scale.view(torch.uint8),
            )
        )


def _place(pages: torch.Tensor) -> tuple[int, ...]:
    """V4's groups overlay each other, so an address alone does not tell their views apart."""
    return pages.data_ptr(), pages.shape[-2], pages.shape[-1]


def index_query_outputs(q: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        "values_out": q.new_empty(q.shape, dtype=torch.float8_e4m3fn),
        "weights_out": q.new_empty(q.shape[:2], dtype=torch.float32),
    }
