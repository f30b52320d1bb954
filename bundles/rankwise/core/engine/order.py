"""Which case fills each slot of each step, for a loader with no sampler. A pure function of a few integers."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from rankwise.core.engine.loader import slots_of


@lru_cache(maxsize=8)
def _permutation(size: int, *seed: int) -> np.ndarray:
    return np.random.RandomState(np.random.SeedSequence(seed).generate_state(1)).permutation(size)


@dataclass(frozen=True)
class Order:
    """Training goes in passes, each of which visits every case `patches_per_case` times in a fresh order.

    The last batch of a pass is filled with further cases. With `shards` above 1, slot s draws from shard s % `shards`.
    """

    cases: int
    global_batch_size: int
    seed: int
    patches_per_case: int = 1
    shards: int = 1

    @property
    def steps_per_pass(self) -> int:
        return -(-self.cases // self.global_batch_size) * self.patches_per_case

    @cached_property
    def shard_cases(self) -> list[list[int]]:
        """Shards are as large as their share of the batch, so that all cases are seen about equally often."""
        shard_of = [case % self.global_batch_size % self.shards for case in range(self.cases)]
        return [[case for case, shard in enumerate(shard_of) if shard == wanted] for wanted in range(self.shards)]

    def case(self, step: int, slot: int) -> int:
        """`step` counts from 0."""
        shard = slot % self.shards
        cases, width = self.shard_cases[shard], len(slots_of(shard, self.shards, self.global_batch_size))
        number, step_in_pass = divmod(step, self.steps_per_pass)
        lap, position = divmod(step_in_pass * width + slot // self.shards, len(cases))
        return cases[_permutation(len(cases), self.seed, number, lap, shard)[position]]
