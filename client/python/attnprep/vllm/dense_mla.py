"""The kernels of DeepSeek-V3 and Kimi K2, behind the signatures of vLLM's.

vLLM compiles these models, so only what lies within its opaque operators is replaced.
"""

from typing import Any

from torch import Tensor

from attnprep import ops
from attnprep.vllm import kernels, seams
from attnprep.vllm.seams import Stock


class Kernels(kernels.Kernels):
    SEAMS = seams.DENSE_MLA

    def insert(
        self, stock: Stock, latent: Tensor, k_rope: Tensor, pages: Tensor, slots: Tensor, **_: Any
    ) -> None:
        view = self._view(pages)
        self._launch(
            ops.mla_insert(latent=latent, k_rope=k_rope, slots=slots[: len(latent)], view=view)
        )

    def concat_keys(self, stock: Stock, impl: Any, k_nope: Tensor, k_rope: Tensor) -> Tensor:
        rows, heads, width = k_nope.shape
        keys = k_nope.new_empty(rows, heads, width + k_rope.shape[-1])
        self._launch(ops.concat_keys(k_nope=k_nope, k_rope=k_rope.flatten(1), k_out=keys))
        return keys

    def gather_context(
        self,
        stock: Stock,
        *,
        src_cache: Tensor,
        dst: Tensor,
        block_table: Tensor,
        cu_seq_lens: Tensor,
        num_tokens: int,
        seq_starts: Tensor | None = None,
        **_: Any,
    ) -> None:
        starts = cu_seq_lens[: len(block_table) + 1]
        self._gather(src_cache, dst[:num_tokens], block_table, starts, starts.diff(), seq_starts)

    def _gather(
        self,
        pages: Tensor,
        out: Tensor,
        block_table: Tensor,
        starts: Tensor,
        lengths: Tensor,
        first_rows: Tensor | None,
    ) -> None:
        self._launch(
            ops.gather_packed(
                view=self._view(pages),
                block_table=block_table,
                seq_lens=lengths,
                row_starts=starts[: len(lengths)],
                first_rows=None if first_rows is None else first_rows[: len(lengths)],
                out=out,
            )
        )
