"""attnprep, through libattnprep.so, on the caller's stream."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnprep.v1 import cache_pb2, plans_pb2, sharing_pb2
from bench.peers import inputs, latent_inputs, side
from bench.peers.inputs import EPS, PAGE_ROWS, POOL, WINDOW
from bench.peers.side import Work

_LAYOUT_VERSION = 2
# Peers need tensors of their own, so the one cache that is attached spans all addresses.
_CACHE, _BASE, _BYTES = 1, 256, 1 << 47
_DTYPE_NAMES = {torch.float8_e4m3fn: "float8_e4m3"}


def _view(pages: inputs.Pages, **more: bool) -> dict[str, Any]:
    return _geometry(pages.layout, len(pages.data), pages.rows, pages.data, **more)


def _index_rotation(model: latent_inputs.Model) -> str:
    return "ROTATION_FIRST_ADJACENT" if model.interleaved else "ROTATION_FIRST_SPLIT"


def _geometry(
    layout: str, pages: int, rows: int = PAGE_ROWS, data: Tensor | None = None, **more: Any
) -> dict[str, Any]:
    """Returns a View. Without `data` it must not be read or written."""
    return dict(format=f"PAGE_FORMAT_{layout}", pages=pages, page_rows=rows, data=data, **more)


def _encode(value: Any, views: list[dict[str, Any]]) -> Any:
    """Replaces tensors and views by references, and adds the views to the list."""
    if isinstance(value, Tensor):
        dtype = _DTYPE_NAMES.get(value.dtype, str(value.dtype).removeprefix("torch."))
        return {
            "region": _CACHE,
            "offset": value.data_ptr() - _BASE,
            "dtype": f"DATA_TYPE_{dtype.upper()}",
            "shape": value.shape,
            "strides": value.stride(),
        }
    if isinstance(value, list):
        return [_encode(each, views) for each in value]
    if not isinstance(value, dict):
        return value
    if "format" not in value:
        return {name: _encode(field, views) for name, field in value.items()}
    view: dict[str, Any] = dict(value, name=str(len(views)))
    data = view.pop("data")
    views.append(dict(view, offset=0 if data is None else data.data_ptr() - _BASE))
    return {"cache": _CACHE, "name": view["name"]}


class _Pending:
    """An operation. It runs once a stage has compiled it, and keeps its tensors alive."""

    def __init__(self, kind: str, **fields: Any) -> None:
        self.operation = {kind: fields}

    def __call__(self) -> Any:
        """Returns the outputs, as a peer's launch would."""
        (fields,) = self.operation.values()
        outputs = [value for name, value in fields.items() if name.endswith("out")]
        return outputs[0] if len(outputs) == 1 else outputs


class Attnprep(side.Side):
    def __init__(self, device: str) -> None:
        self._device = device
        self._library = ctypes.CDLL(os.environ["ATTNPREP_LIBRARY"])
        self._library.attnprep_last_error.restype = ctypes.c_char_p
        self._header = torch.zeros(64, dtype=torch.int64, device=device)
        self._header[0] = _LAYOUT_VERSION
        self._header.cpu()  # The library reads it on a stream of its own.
        info = sharing_pb2.DeviceInfo(kind=f"DEVICE_KIND_{device.upper()}")
        if device == "cuda":
            info.gpu_uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
        self._session = ctypes.c_void_p()
        self._call("open", info.SerializeToString(), ctypes.byref(self._session))

    def _call(self, name: str, *arguments: Any) -> None:
        """Bytes are passed with their size, and integers as 64 bits."""
        passed = []
        for argument in arguments:
            passed += [argument, len(argument)] if isinstance(argument, bytes) else [argument]
        wide = [ctypes.c_uint64(a) if isinstance(a, int) else a for a in passed]
        if getattr(self._library, f"attnprep_{name}")(*wide) != 0:
            raise RuntimeError(self._library.attnprep_last_error().decode())

    def stage(self, works: Sequence[Work]) -> Sequence[Callable[[], Any]]:
        """The operations become one list, which the library fuses."""
        pending: Any = super().stage(works)
        views: list[dict[str, Any]] = []
        stage = plans_pb2.Stage(ops=[_encode(each.operation, views) for each in pending])
        info: Any = {
            "bytes": _BYTES,
            "layout": {"views": views},
            "layout_version": _LAYOUT_VERSION,
            "header_offset": self._header.data_ptr() - _BASE,
        }
        cache = cache_pb2.Cache(region=sharing_pb2.Region(id=_CACHE), info=info)
        self._call("attach", self._session, cache.SerializeToString(), _BASE)
        program = ctypes.c_void_p()
        ops = stage.SerializeToString()
        self._call("program_create", self._session, ops, None, 0, None, 0, ctypes.byref(program))

        def launch() -> None:
            stream = torch.cuda.current_stream().cuda_stream if self._device == "cuda" else 0
            self._call("program_launch", program, stream)

        weakref.finalize(launch, self._library.attnprep_program_destroy, program)
        return [launch]

    def check_faults(self) -> None:
        if self._header[1:].any():
            raise ValueError("a kernel counted a bad value in its input")

    def qnorm_rope_kv_insert(self, given: inputs.QueryAndWindow) -> Work:
        op = _Pending(
            "qnorm_rope_kv_insert",
            q=given.q,
            kv=given.kv,
            positions=given.batch.positions,
            slots=given.out.slots,
            rope_table=given.batch.rope,
            eps=EPS,
            view=_view(given.out),
            q_out=torch.empty_like(given.q),
        )
        return Work([op], lambda q: {"q": q, "pages": given.out.decoded()})

    def compress(self, given: inputs.Compressor) -> Work:
        batch, ring, pages_each = given.batch, given.ring(), given.ring_rows // 4
        table = inputs.ring_table(batch.sequences, pages_each, pages_each, batch.device)
        op = _Pending(
            "compress",
            kv_score=given.kv_score,
            ape=given.ape,
            norm_weight=given.weight,
            eps=EPS,
            ratio=given.ratio,
            positions=batch.positions,
            token_to_request=batch.requests,
            rope_table=batch.rope,
            state={
                "view": _geometry("STATE", table.numel(), 4, ring, width=ring.shape[-1]),
                "slots": batch.ring_slots(given.ring_rows),
                "block_table": {"table": table, "wraps": True},
            },
            view=_view(given.out, hadamard=self.hadamard and given.width == 128),
            slots=given.out.slots,
        )
        return side.writes(given.out, op)

    def pool_index_keys(self, given: inputs.PooledKeys) -> Work:
        state = torch.cat(given.history.unbind(), dim=-1).float()
        op = _Pending(
            "pool_index_keys",
            k=given.k,
            gate=given.gate,
            ape=given.ape,
            positions=given.batch.positions,
            token_to_request=given.batch.requests,
            state={
                "view": _geometry("STATE", len(state), POOL, state, width=state.shape[-1]),
                "slots": given.history_slots,
                "block_table": {"table": given.table(1, 1), "wraps": True},
            },
            view=_view(given.out, hadamard=True),
            slots=given.out.slots,
        )
        return side.writes(given.out, op)

    def _index_query(self, given: inputs.IndexQuery, layout: str, **outputs: Tensor) -> _Pending:
        return _Pending(
            "index_query",
            q=given.q,
            weights=given.weights,
            positions=given.batch.positions,
            rope_table=given.batch.rope,
            rotation="ROTATION_LAST_ADJACENT",
            view=_geometry(layout, 1, hadamard=self.hadamard),
            **outputs,
            weights_out=torch.empty_like(given.weights, dtype=torch.float32),
        )

    def index_query(self, given: inputs.IndexQuery) -> Work:
        values = torch.empty_like(given.q, dtype=torch.float8_e4m3fn)
        return Work([self._index_query(given, "INDEX_FP8", values_out=values)], side.weighted_query)

    def index_query_mxfp4(self, given: inputs.IndexQuery) -> Work:
        values, scales = (
            given.q.new_empty(*given.weights.shape, width, dtype=torch.uint8) for width in (64, 4)
        )
        op = self._index_query(given, "INDEX_MXFP4", values_out=values, scales_out=scales)
        return Work([op], lambda made: side.mxfp4_query(((values, scales), made[-1])))

    def pack_query(self, given: inputs.QueryParts) -> Work:
        out, scale = given.empty(), 1.0 if given.is_fp8 else None
        op = _Pending("pack_query", q_nope=given.nope, q_rope=given.rope, q_scale=scale, q_out=out)
        return side.packs(op, out)

    def index_key_insert(self, given: inputs.IndexKeys) -> Work:
        op = _Pending(
            "index_key_insert",
            k=given.k,
            slots=given.out.slots,
            view=_view(given.out),
            norm_weight=given.weight,
            norm_bias=given.bias,
            eps=EPS,
            rotation="ROTATION_FIRST_ADJACENT",
            rope_table=given.batch.rope,
            positions=given.batch.positions,
        )
        return side.writes(given.out, op)

    def mla_insert(self, given: inputs.Latents) -> Work:
        out = given.out
        op = _Pending(
            "mla_insert", latent=given.latent, k_rope=given.k_rope, slots=out.slots, view=_view(out)
        )
        return side.writes(out, op)

    def norm_and_insert(self, given: latent_inputs.Projected) -> Work:
        keys, q = given.keys, given.q.new_empty(given.q.shape)
        turned = {"eps": EPS, "rope_table": given.batch.rope, "positions": given.batch.positions}
        stage = [
            _Pending("rms_norm", x=given.q, weight=given.q_weight, eps=EPS, out=q),
            _Pending(
                "mla_insert",
                latent=given.latent,
                k_rope=given.k_rope,
                norm_weight=given.latent_weight,
                slots=given.kv.slots,
                view=_view(given.kv, round_once=True),
                **turned,
            ),
            _Pending(
                "index_key_insert",
                k=keys.k,
                norm_weight=keys.weight,
                norm_bias=keys.bias,
                rotation=_index_rotation(given.model),
                slots=keys.out.slots,
                view=_view(keys.out, round_once=True),
                **turned,
            ),
            _Pending("clear_indices", indices_out=given.top_k),
        ]
        return Work(stage, lambda *_: given.results(q))

    def rotate_queries(self, given: latent_inputs.Queries) -> Work:
        rotated = torch.empty_like(given.rope)
        values = torch.empty_like(given.index, dtype=torch.float8_e4m3fn)
        weights = torch.empty_like(given.weights, dtype=torch.float32)
        turned = {"rope_table": given.batch.rope, "positions": given.batch.positions}
        stage = [
            _Pending("rotate_query", q_rope=given.rope, q_out=rotated, **turned),
            _Pending(
                "index_query",
                q=given.index,
                weights=given.weights,
                rotation=_index_rotation(given.model),
                view=_geometry("INDEX_FP8", 1, round_once=True),
                values_out=values,
                weights_out=weights,
                **turned,
            ),
        ]
        return Work(stage, lambda *_: side.both_queries(values, weights, rotated))

    def _lookup(self, kind: str, batch: inputs.Batch, table: Tensor, **fields: Any) -> _Pending:
        return _Pending(
            kind,
            token_to_request=batch.requests,
            block_table={"table": table},
            view=_geometry("KV584", 1 << 16),
            **fields,
            lengths_out=torch.empty_like(batch.requests),
        )

    def global_topk(self, given: inputs.TopK) -> Work:
        batch, out = given.batch, torch.empty_like(given.indices)
        fields = {"indices": given.indices, "valid": batch.valid, "slots_out": out}
        return side.maps(self._lookup("global_topk", batch, given.table, **fields))

    def remap_indices(self, given: inputs.TopK) -> Work:
        out = torch.empty_like(given.indices)
        fields = {"indices": given.indices, "compact": given.counted, "slots_out": out}
        op = self._lookup("remap_indices", given.batch, given.table, **fields)
        return side.maps(op) if given.counted else Work([op], lambda _: {"indices": out})

    def window_indices(self, batch: inputs.Batch) -> Work:
        op = self._lookup(
            "window_indices",
            batch,
            batch.table(1),
            positions=batch.positions,
            valid=batch.valid,
            window=WINDOW,
            slots_out=batch.requests.new_empty(batch.tokens, 1, WINDOW),
        )
        return side.maps(op)

    def combine_topk_window(self, given: inputs.PrefillIndices) -> Work:
        batch = given.batch
        op = _Pending(
            "combine_topk_window",
            indices=given.indices,
            query_starts=batch.query_starts,
            seq_lens=batch.seq_lens,
            gather_lens=given.gather_lens,
            ratio=4,
            window=WINDOW,
            request_rows=given.request_rows,
            window_offset=given.window_offset,
            indices_out=given.indices.new_empty(batch.tokens, 512 + WINDOW),
            lengths_out=torch.empty_like(batch.requests),
        )
        return side.maps(op)

    def _compressed(self, kind: str, given: inputs.CompressedRows, **fields: Any) -> _Pending:
        return _Pending(
            kind,
            positions=given.batch.positions,
            token_to_request=given.batch.requests,
            block_table={"table": given.table},
            view=_geometry("KV584", 1 << 16, given.page_rows),
            valid=given.batch.valid,
            ratio=given.ratio,
            **fields,
        )

    def compressed_indices(self, given: inputs.CompressedRows) -> Work:
        slots, lengths = given.empty()
        fields = {"width": given.width, "slots_out": slots, "lengths_out": lengths}
        return side.maps(self._compressed("compressed_indices", given, **fields))

    def compressed_slots(self, given: inputs.CompressedRows) -> Work:
        out = torch.empty_like(given.batch.positions)
        return side.maps(self._compressed("compressed_slots", given, slots_out=out))

    def expand_pools(self, given: inputs.SelectedPools) -> Work:
        """Its rows are padded to a multiple of 128, and peers' are not."""
        batch, used = given.batch, POOL * given.pools.shape[1] + POOL - 1
        out = given.pools.new_empty(batch.tokens, -(-used // 128) * 128)
        op = _Pending("expand_pools", pools=given.pools, positions=batch.positions, indices_out=out)
        return Work([op], lambda _: {"indices": out[:, :used]})

    def mask_empty_rows(self, given: inputs.Attended) -> Work:
        op = _Pending(
            "mask_empty_rows", lengths=given.lengths, lse_out=given.lse, attention_out=given.out
        )
        return side.changes(op, given.lse, given.out)

    def move_rows(self, given: inputs.Moves) -> Work:
        row_bytes = sum(-(-inputs.ROW_BYTES[view.layout] // 16) * 16 for view in given.views)
        op = _Pending(
            "move_rows",
            views=[_view(view) for view in given.views],
            sources=given.sources,
            destinations=given.destinations,
            scratch=given.sources.new_empty(len(given.sources) * row_bytes, dtype=torch.uint8),
        )
        return side.changes(op, *(view.data for view in given.views))

    def _gather(self, kind: str, given: inputs.Gather, **fields: Any) -> _Pending:
        return _Pending(kind, view=_view(given.pages), block_table={"table": given.table}, **fields)

    def gather_padded(self, given: inputs.Gather) -> Work:
        out = given.empty(512).view(given.REQUESTS, -1, 512)
        return side.gathers(self._gather("gather_padded", given, seq_lens=given.seq_lens, out=out))

    def gather_packed(self, given: inputs.Gather) -> Work:
        fields = {"seq_lens": given.seq_lens, "row_starts": given.starts[:-1]}
        return side.gathers(self._gather("gather_packed", given, **fields, out=given.empty(576)))

    def gather_index_keys(self, given: inputs.Gather) -> Work:
        values, scales = given.empty(128, torch.float8_e4m3fn), given.empty(4, torch.uint8)
        fields = {"row_starts": given.starts, "values_out": values, "scales_out": scales}
        return side.gathers(self._gather("gather_index_keys", given, **fields), values, scales)
