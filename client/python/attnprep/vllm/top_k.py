"""Selects the indexer's top-k, in one launch with the index map that attention will ask for."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context

from attnprep import ops
from attnprep.v1 import view_pb2
from attnprep.vllm.seams import Stock

_MAX_TOP_K = 2048
_BY_TOKEN = ("indices", "token_to_request", "valid", "prefill_request", "slots_out", "lengths_out")
_COMBINED_COLUMNS = 128  # A combined row is a multiple of this.


def of_this_pass(name: str) -> dict[Any, Any]:
    """Returns a table that ends with the model's forward pass."""
    table: dict[Any, Any] = vars(get_forward_context()).setdefault(f"attnprep_{name}", {})
    return table


class Map:
    """An index map of rows of vLLM's top-k buffer, without its outputs."""

    def __init__(self, op: ops.Op) -> None:
        self.op = op
        self.indices: Tensor = op.fields["indices"]
        # Each group of layers has a `valid` of its own, and all are equal.
        self.key = tuple(_identity(v) for name, v in op.fields.items() if name != "valid")


def _identity(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape
    return value.name if isinstance(value, view_pb2.ViewRef) else value


@dataclasses.dataclass
class _Result:
    whole: ops.Op
    outputs: tuple[Tensor, Tensor]
    missing: int  # Rows that no launch has written.

    @staticmethod
    def of(map: Map) -> "_Result":
        (rows, columns), name = map.indices.shape, "slots_out"
        if map.op.kind == "combine_topk_window":
            columns, name = columns + map.op.fields["window"], "indices_out"
            columns += -columns % _COMBINED_COLUMNS
        outputs = map.indices.new_empty(rows, columns), map.indices.new_empty(rows)
        fields = {**map.op.fields, name: outputs[0], "lengths_out": outputs[1]}
        return _Result(ops.Op(map.op.kind, fields), outputs, rows)

    def part(self, start: int, stop: int) -> ops.Op | None:
        """Returns the operation for these rows, if there is one."""
        rows = len(self.outputs[1])
        if (start, stop) == (0, rows):
            return self.whole
        if start < 0 or stop > rows or "slots_out" not in self.whole.fields:
            return None
        cut = {n: self.whole.fields[n][start:stop] for n in _BY_TOKEN if n in self.whole.fields}
        return ops.Op(self.whole.kind, {**self.whole.fields, **cut})


class TopK:
    """A map that was not expected, or whose rows vLLM selected itself, gets a launch of its own.

    So a wrong expectation costs time and never a result.
    """

    def __init__(self, config: Any, launch: Callable[..., None]) -> None:
        self._launch = launch
        self._ours = (
            config.kernel_config.sparse_indexer_topk_backend == "auto"
            and getattr(config.model_config.hf_text_config, "index_topk", 0) <= _MAX_TOP_K
        )

    def begin(self, indexer: Any, expected: Iterable[Map]) -> bool:
        """Comes before an indexer, given its metadata. Returns whether it will write every row."""
        results = of_this_pass("maps")
        results.clear()
        decode, chunks = indexer.decode, indexer.prefill.chunks if indexer.prefill else ()
        # vLLM selects a ragged batch of drafts in padded rows, and then moves them.
        moved = decode is not None and (
            decode.requires_padding or indexer.num_decode_tokens % len(decode.decode_lens)
        )
        if self._ours and not moved:
            results.update((map.key, _Result.of(map)) for map in expected)
        # It leaves out prompts that have no key yet, and the tokens of other ranks.
        prefills = sum(chunk.token_end - chunk.token_start for chunk in chunks)
        return bool(self._ours and prefills == indexer.num_prefill_tokens)

    def mapped(self, map: Map) -> tuple[Tensor, Tensor]:
        """Returns the rows and their lengths, which all layers up to the next indexer share."""
        results = of_this_pass("maps")
        if map.key not in results:
            results[map.key] = _Result.of(map)
        result: _Result = results[map.key]
        if result.missing:
            self._launch(result.whole)
            result.missing = 0
        return result.outputs

    def decode(
        self,
        stock: Stock,
        selector: Any,
        scores: Tensor,
        seq_lens: Tensor,
        tokens_each: int,
        out: Tensor,
        *args: Any,
    ) -> None:
        if self._ours:
            lengths = selector._row_ends(seq_lens, tokens_each, len(scores))  # noqa: SLF001
            self._select(scores, lengths, out)
        else:
            stock(selector, scores, seq_lens, tokens_each, out, *args)

    def prefill(
        self,
        stock: Stock,
        selector: Any,
        scores: Tensor,
        starts: Tensor | None,
        ends: Tensor,
        out: Tensor,
        top_k: int,
    ) -> None:
        if self._ours:
            assert starts is None, "on CUDA, every row of scores begins at column 0"
            self._select(scores, ends, out)
        else:
            stock(selector, scores, starts, ends, out, top_k)

    def _select(self, scores: Tensor, lengths: Tensor, out: Tensor) -> None:
        rows, top_k = out.shape
        stage = [ops.select_top_k(scores=scores, lengths=lengths, top_k=top_k, indices_out=out)]
        for result in of_this_pass("maps").values():
            indices = result.whole.fields["indices"]
            start = (out.data_ptr() - indices.data_ptr()) // (indices.stride(0) * out.itemsize)
            if (part := result.part(start, start + rows)) is not None:
                stage.append(part)
                result.missing -= rows
                break
        self._launch(*stage)
