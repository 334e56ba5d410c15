"""vLLM's scheduler, with a block pool that every rank's directory mirrors."""

from __future__ import annotations

import collections
import os
import time
from collections.abc import Sequence
from typing import Any

from vllm.v1.core import kv_cache_utils

import attnprep
from attnprep.vllm import chunks, seams, service
from attnprep.vllm.service import logger
from attnprep.vllm.settings import Settings

_Base: Any = object  # vLLM's class goes here.
_IN_USE = (1 << 64) - 1  # As a block's last use.


class BlockPool(_Base):  # type: ignore[misc]
    """vLLM hashes a block when it schedules the write, so a hash waits for its step to return.

    Attributes:
        step: The last step that may write the blocks that are being hashed.
    """

    @classmethod
    def over(cls, stock: type, *args: Any, **kwargs: Any) -> Any:
        """Makes a pool of both classes. Changing an object's class later would slow its methods."""
        return type("AttnprepBlockPool", (cls, stock), {})(*args, **kwargs)

    def adopt(self, directories: Sequence[attnprep.Directory]) -> None:
        """Comes first. Fills the pool with what all ranks hold, in its order of eviction."""
        held = [{record[:4]: record for record in d.records()} for d in directories]
        common = set(held[0]).intersection(*held[1:])
        for directory, records in zip(directories, held, strict=True):
            for block, *_ in records.keys() - common:
                directory.withdraw(block)
            directory.count(adopted=len(common))
        # Of the blocks that were in use, a prefix's last go first.
        order = sorted((held[0][key] for key in common), key=lambda r: (r.last_use, -r.tokens))
        blocks = [self.blocks[record.block] for record in order]
        super().touch(blocks)
        for record, block in zip(order, blocks, strict=True):
            key = kv_cache_utils.make_block_hash_with_group_id(record.hash, record.group)
            super()._insert_block_hash(key, block, record.tokens)

        self.step = self._clock = 0
        self._directories = directories
        self._unwritten: dict[int, int] = {}  # The step of each block that waits, oldest first.
        self._adopted = {record.block for record in order}  # Those not used since.
        self._undated = set(self._adopted)  # Those that the directories do not know to be free.
        self.free_blocks(blocks)
        self.date_freed()
        if blocks:
            logger.info("attnprep: warm start, with %d of %d blocks", len(blocks), len(self.blocks))

    def publish_through(self, step: int) -> None:
        """All writes of the steps up to this one have finished."""
        for number in [n for n, needed in self._unwritten.items() if needed <= step]:
            del self._unwritten[number]
            block = self.blocks[number]
            group = kv_cache_utils.get_group_id(block.block_hash)
            hash = kv_cache_utils.get_block_hash(block.block_hash)
            for directory in self._directories:
                directory.publish(number, group, hash, block.block_hash_num_tokens)

    def date_freed(self) -> None:
        """Records the last use of the blocks freed since the last call, which end vLLM's queue.

        Overriding `free_blocks` would cost more: V4's windows call it every other token.
        """
        freed, block = [], self.free_block_queue.fake_free_list_tail
        while (block := block.prev_free_block).block_id in self._undated:
            freed.append(block.block_id)
        self._undated.difference_update(freed)
        for number in reversed(freed):
            self._clock += 1
            self._set_last_use(number, self._clock)

    def _insert_block_hash(self, key: bytes, block: Any, num_tokens: int | None) -> None:
        super()._insert_block_hash(key, block, num_tokens)
        self._unwritten[block.block_id] = self.step
        self._mark_in_use(block.block_id)

    def _remove_cached_block_hashes(self, block: Any) -> Any:
        self._withdraw(block.block_id)
        return super()._remove_cached_block_hashes(block)

    def touch(self, blocks: Sequence[Any]) -> None:
        for block in blocks:
            if block.ref_cnt == 0 and block.block_hash is not None:
                self._mark_in_use(block.block_id)
                if block.block_id in self._adopted:
                    self._adopted.remove(block.block_id)
                    for directory in self._directories:
                        directory.count(reused=1)
        super().touch(blocks)

    def reset_prefix_cache(self) -> bool:
        if not super().reset_prefix_cache():
            return False
        for number in range(len(self.blocks)):
            self._withdraw(number)
        return True

    def _withdraw(self, number: int) -> None:
        self._unwritten.pop(number, None)
        self._adopted.discard(number)
        for directory in self._directories:
            directory.withdraw(number)

    def _mark_in_use(self, number: int) -> None:
        self._undated.add(number)
        self._set_last_use(number, _IN_USE)

    def _set_last_use(self, number: int, last_use: int) -> None:
        for directory in self._directories:
            directory.set_last_use(number, last_use)


class Scheduler(_Base):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with seams.install(seams.POOL, BlockPool):
            super().__init__(*args, **kwargs)
        config = self.vllm_config
        settings = Settings.of(config.additional_config) or Settings()
        ranks, name = config.parallel_config.world_size, f"vllm scheduler, pid {os.getpid()}"
        directories = []
        self._reporters = []
        for rank in range(ranks):
            address, _ = settings.service(rank, ranks)
            directories.append(service.hold(address, settings.cache, config.instance_id, name))
            directories[-1].on_end(lambda address=address: _report_loss(address))  # type: ignore[misc]
            self._reporters.append(attnprep.StepReporter(address))
        self._mirrored: BlockPool = self.kv_cache_manager.block_pool
        self._mirrored.adopt(directories)
        # A step's output comes back before its draft layers have run.
        self._draft_lag = int(config.speculative_config is not None)
        self._unreturned: collections.deque[tuple[int, float]] = collections.deque()
        if (tokens := chunks.pool_tokens(config)) > 1:
            seams.install(seams.CHUNKS, chunks.WholePools(tokens))

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self._mirrored.step += 1
        self._unreturned.append((self._mirrored.step, time.monotonic()))
        return super().schedule(*args, **kwargs)

    def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = super().update_from_output(scheduler_output, *args, **kwargs)
        step, scheduled = self._unreturned.popleft()
        self._mirrored.publish_through(step - self._draft_lag)
        self._mirrored.date_freed()
        if tokens := scheduler_output.total_num_scheduled_tokens:
            for reporter in self._reporters:
                reporter.add(tokens, min(time.monotonic() - scheduled, 86_400))
        return outputs


def _report_loss(address: str) -> None:
    logger.warning(
        "attnprep: the service at %s has gone. vLLM goes on, but its next start will be cold",
        address,
    )


def __getattr__(name: str) -> type:
    return seams.layered(Scheduler, name)
