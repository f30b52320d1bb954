"""A cache of which each rank has only its own shard."""

import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import DistributedSampler

from rankwise.core.cache.datasets import SharedCacheDataset
from rankwise.core.ranks import world
from rankwise.errors import UserError
from rankwise.wording import counted


class PartitionedCacheDataset(SharedCacheDataset):
    """Gives each rank its own shard, and preprocesses only that: for nodes whose disks cannot hold everything.

    All ranks have the same length, so that they take equally many steps; a short shard repeats its first item. Use a
    plain shuffling loader, since the dataset is already divided.
    """

    def __init__(
        self,
        data: Sequence,
        transform: Sequence[Callable] | Callable | None = None,
        cache_dir: str | os.PathLike | None = None,
        **unused: Any,
    ) -> None:
        super().__init__(data, transform, cache_dir, **unused)
        self.world = world.current()

    def shard(self) -> range:
        if self.world.size == 1:
            self.world = world.current()  # it may have been built before the process group
        refuse_fewer_cases_than_ranks(len(self.data), self.world.size)
        return range(self.world.rank, len(self.data), self.world.size)

    def __len__(self) -> int:
        for frame, _ in zip(traceback.walk_stack(sys._getframe(1)), range(8), strict=False):
            sampler = frame[0].f_locals.get("self")
            if isinstance(sampler, DistributedSampler) and getattr(sampler, "num_replicas", 1) > 1:
                raise UserError(
                    "PartitionedCacheDataset is already divided among ranks, and a DistributedSampler would divide it "
                    "again. Drop the sampler (in Lightning: Trainer(use_distributed_sampler=False)), or use "
                    "SharedCacheDataset."
                )
        return -(-len(self.data) // self.shard().step)

    def _transform(self, index: int) -> Any:
        shard = self.shard()
        position = range(-(-len(self.data) // shard.step))[index]
        return super()._transform(shard[position % len(shard)])

    def prepare(self, indices: Sequence[int] | None = None, peak_bytes: int = 0, title: str = "Preprocessing") -> None:
        super().prepare(self.shard() if indices is None else indices, peak_bytes, title)


def refuse_fewer_cases_than_ranks(cases: int, ranks: int) -> None:
    if cases < ranks:
        raise UserError(
            f"A partitioned cache needs a case for every rank, but there are {ranks} ranks and "
            f"{counted(cases, 'case')}. Use fewer ranks, or cache_mode shared."
        )


def cache_dataset(
    data: Sequence, transform: Callable, cache_dir: str | None = None, cache_mode: str = "shared"
) -> SharedCacheDataset:
    """The dataset for a bundle's `cache_mode`."""
    if cache_mode == "partitioned":
        return PartitionedCacheDataset(data, transform, cache_dir)
    return SharedCacheDataset(data, transform, cache_dir, enabled=cache_mode != "off")
