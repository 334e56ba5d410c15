"""A worker's KV cache, in the service: kept if it is this engine's own, and else made anew."""

from __future__ import annotations

import copy
import dataclasses
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.distributed import get_world_group
from vllm.utils import deep_gemm
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups

import attnprep
from attnprep import errors
from attnprep.v1 import cache_pb2
from attnprep.vllm import identity, service
from attnprep.vllm.service import logger
from attnprep.vllm.settings import Settings

# By a row's type and width in vLLM's tensors.
_FORMATS = {
    (torch.uint8, 584): "kv584",
    (torch.uint8, 528): "kv528",
    (torch.uint8, 656): "kv656",
    (torch.uint8, 132): "index_fp8",
    (torch.bfloat16, 576): "bf16",
}
_END = "vllm.end"  # A view past vLLM's last page, which also marks the cache as the plugin's.
_BYTES = "bytes"  # In the identity: the size that vLLM planned.
# A new estimate may fall this share of the GPU short of the cache, which is then still kept.
_ESTIMATE_NOISE = 0.02
_FREEING_SECONDS = 10


def format_of(pages: torch.Tensor) -> str | None:
    """Of one of vLLM's tensors. Two index formats have one size, so vLLM says which it reads."""
    if pages.dtype == torch.float32:
        return "state"
    format = _FORMATS.get((pages.dtype, pages.shape[-1]))
    packed = format == "index_fp8" and deep_gemm.mqa_logits_use_mx_scales()
    return "index_fp8_packed" if packed else format


class Pages:
    """Made before the worker measures its GPU. It holds the directory for as long as it lives.

    Attributes:
        cache: Set by `allocate_kv_cache`.
        tensors: Likewise: vLLM's view of each layer's pages, by the layer's name.
        warming_up: True until the worker has warmed up.
    """

    warming_up = True
    cache: attnprep.Cache
    tensors: dict[str, torch.Tensor]

    def __init__(self, config: Any, settings: Settings, rank: int, device: torch.device) -> None:
        self._config, self._settings, self._rank = config, settings, rank
        self._name = f"vllm rank {rank}, pid {os.getpid()}"
        self._address, may_start = settings.service(rank, config.parallel_config.world_size)
        on = "cpu"
        if device.type == "cuda":
            on = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
        self.client = service.connect(
            self._address, self._name, on if may_start else None, settings.durable
        )
        if self.client.device != device:
            raise errors.FailedPreconditionError(
                f"rank {rank} runs on {device}, but the service at {self._address} on "
                f"{self.client.device}"
            )
        self._identity = identity.of_settings(config, rank)
        self._directory: attnprep.Directory | None = None
        self._held = 0  # Bytes of the cache that is there.
        self._cold: str | None = "its service has no cache"
        for found in self.client.list_caches():
            if found.name == settings.cache:
                self._claim(found)

    def _claim(self, found: cache_pb2.CacheInfo) -> None:
        if all(view.name != _END for view in found.layout.views):
            raise errors.FailedPreconditionError(
                f"the service's cache {found.name!r} is not vLLM's; set another attnprep.cache"
            )
        self._directory = self._hold(wait_seconds=self._settings.wait_seconds)
        self._old, self._held = dict(self._directory.info.identity), found.bytes
        # Now, because another model may need that memory for its weights.
        self._drop_for(identity.difference(self._old, self._identity))

    def request_memory(self, stock: Callable[..., int], snapshot: Any, *args: Any) -> int:
        """The cache counts as free, since it is part of this engine's share."""
        snapshot = copy.copy(snapshot)
        snapshot.free_memory += self._held
        return stock(snapshot, *args)

    def budget(self, estimate: int) -> int:
        """Returns the size of the cache that is there, if it fits. Another is another layout."""
        if self._cold is None:
            planned, device = int(self._old[_BYTES]), self.client.device
            total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else estimate
            if planned <= estimate + _ESTIMATE_NOISE * total:
                return planned
            self._drop_for("its cache no longer fits beside the model")
        return estimate

    def prepare(
        self,
        plan: Any,
        models: Sequence[torch.nn.Module],
        encoding: Callable[..., dict[str, Any]] | None,
    ) -> Any:
        """Returns vLLM's plan with a block more for each group, which only warm-up writes.

        `encoding(name, format)` gives the further fields of a layer's view. Without it, all
        views are opaque.
        """
        self._plan, self._models, self._encoding = plan, models, encoding
        blocks = plan.num_blocks + len(plan.kv_cache_groups)
        larger = get_kv_cache_config_from_groups(self._config, plan.kv_cache_groups, blocks)
        return dataclasses.replace(
            plan, num_blocks=blocks, kv_cache_tensors=larger.kv_cache_tensors
        )

    def warm_up_blocks(
        self, stock: Callable[..., Any], ids: Any, block_counts: Sequence[int]
    ) -> tuple[list[int], ...]:
        """vLLM's own would be real blocks, from 1 up."""
        first = self._plan.num_blocks
        return tuple([first + group] * count for group, count in enumerate(block_counts))

    def allocate_kv_cache(self, stock: Callable[..., Any], plan: Any, *args: Any, **_: Any) -> Any:
        placed = stock(
            plan, *args, allocate=lambda n: torch.empty(n, dtype=torch.int8, device="meta")
        )
        views = [self._view(name, pages) for name, pages in sorted(placed.items())]
        # vLLM also writes the padding after its last page, so the slab's header must come later.
        end = -(-plan.kv_cache_tensors[0].size // 16) * 16
        views.append({"name": _END, "format": "bf16", "page_rows": 1, "pages": 1, "offset": end})
        self._identity |= identity.of_contents(self._models, self._plan, views)
        if self._cold is None:
            self._drop_for(identity.difference(self._old, self._identity))
        self._agree()

        self.cache = self.client.create_cache(
            self._settings.cache, layout={"views": views}, open_existing=self._cold is None
        )
        self._identity[_BYTES] = str(self._plan.kv_cache_tensors[0].size)
        self._directory = self._hold(blocks=self._plan.num_blocks, identity=self._identity)
        self.tensors = stock(plan, *args, allocate=lambda n: self.cache.slab[:n].view(torch.int8))
        return self.tensors

    def _view(self, name: str, pages: torch.Tensor) -> dict[str, Any]:
        size, (count, _, rows, width) = pages.element_size(), pages.shape
        place = {
            "name": name,
            "pages": count,
            "offset": pages.storage_offset() * size,
            "page_stride": pages.stride(0) * size,
        }
        if self._encoding is None:
            return place | {"format": "opaque", "width": pages[0].nbytes, "page_rows": 1}
        if (format := format_of(pages)) is None:
            raise errors.InvalidArgumentError(
                f"attnprep has no page format for {name}, whose rows are {width} of {pages.dtype}"
            )
        rest = {"format": format, "width": width if size > 1 else 0, "page_rows": rows}
        return self._encoding(name, format) | place | rest

    def _agree(self) -> None:
        """If one rank starts cold, all do."""
        world = get_world_group()
        reasons: list[str | None] = [self._cold] * world.world_size
        if world.world_size > 1:
            torch.distributed.all_gather_object(reasons, self._cold, world.cpu_group)
        for rank, reason in enumerate(reasons):
            if reason is not None:
                self._drop_for(reason)
                if self._rank == 0:
                    logger.info("attnprep: cold start, for rank %d: %s", rank, reason)
                return

    def _hold(self, **options: Any) -> attnprep.Directory:
        cache, engine = self._settings.cache, self._config.instance_id
        return service.hold(self._address, cache, engine, self._name, **options)

    def _drop_for(self, reason: str | None) -> None:
        """Given a reason for a cold start, deletes the cache and waits for its memory."""
        self._cold = reason
        if reason is None or self._directory is None:
            return
        device = self.client.device
        before = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
        self.client.delete_cache(self._settings.cache)
        self._directory.close()
        deadline = time.monotonic() + _FREEING_SECONDS
        while device.type == "cuda" and time.monotonic() < deadline:
            if torch.cuda.mem_get_info(device)[0] - before >= self._held // 2:
                break
            time.sleep(0.01)
        self._directory, self._held = None, 0
