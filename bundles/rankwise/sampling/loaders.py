"""Dealing out training patches among ranks."""

from collections.abc import Generator
from contextlib import closing
from functools import cached_property
from typing import Any

import torch

from rankwise.cache.datasets import PartitionedCacheDataset, SharedCacheDataset, refuse_fewer_cases_than_ranks
from rankwise.job import Job
from rankwise.model.preprocessing import Preprocessing
from rankwise.plan.plan import Plan
from rankwise.runtime import world
from rankwise.runtime.seeds import derive
from rankwise.runtime.workers import in_workers
from rankwise.sampling.cases import name_of, peak_bytes
from rankwise.sampling.order import Order, slots_of
from rankwise.sampling.samples import Sample, Stages


class PatchLoader:
    """This rank's samples for each step. A sample depends only on (seed, step, slot)."""

    def __init__(
        self, job: Job, plan: Plan, dataset: SharedCacheDataset, stages: Stages, patches_per_case: int = 1
    ) -> None:
        self.job = job
        self.plan = plan
        self.preprocessing = Preprocessing.around(dataset.transform, plan)
        self.dataset = dataset.with_transform(self.preprocessing)
        self.stages = stages
        self.patches_per_case = patches_per_case
        self.global_batch_size = plan.global_batch_size

    @property
    def training_ranks(self) -> int:
        return min(world.current().size, self.global_batch_size)

    @property
    def slots(self) -> range:
        return slots_of(world.current().rank, world.current().size, self.global_batch_size)

    @cached_property
    def order(self) -> Order:
        shards = 1
        if isinstance(self.dataset, PartitionedCacheDataset):
            refuse_fewer_cases_than_ranks(len(self.dataset.data), world.current().size)
            shards = self.training_ranks
        return Order(
            len(self.dataset.data), self.global_batch_size, self.job.options.seed, self.patches_per_case, shards
        )

    @property
    def steps_per_epoch(self) -> int:
        steps = self.job.options.steps_per_epoch
        return self.order.steps_per_pass if steps == "auto" else int(steps)

    def prepare(self) -> None:
        indices = None
        if isinstance(self.dataset, PartitionedCacheDataset):
            indices = self.order.shard_cases[world.current().rank] if self.slots else []
        self.dataset.prepare(indices, peak_bytes(self.plan), "Preprocessing for training")

    def names(self, step: int) -> list[str]:
        """The cases of a whole global batch. `step` counts from 0."""
        return [name_of(self.dataset.data[self.order.case(step, slot)]) for slot in range(self.global_batch_size)]

    def _seed(self, step: int, slot: int) -> int:
        return derive(self.job.options.seed, step, slot)

    def _make(self, place: tuple[int, int]) -> Sample:
        seed, device = self._seed(*place), self.job.device
        case = self.dataset.drawn(self.order.case(*place), derive(seed, 2))
        sample = self.stages.cut(case, seed, place[1], self.global_batch_size)
        if device.type == "cpu":
            sample = self.stages.finish(sample, seed, device)
        if self.job.workers:
            _share(sample)
        return sample

    def steps(self, first: int, stop: int) -> Generator[list[Sample], None, None]:
        device, slots = self.job.device, self.slots
        workers = self.job.workers if slots else 0
        places = ((step, slot) for step in range(first, stop) for slot in slots)
        prefetch = max(2, -(-2 * len(slots) // max(workers, 1)))
        with closing(in_workers(self._make, places, workers, prefetch, device.type == "cuda")) as made:
            for step in range(first, stop):
                samples = [next(made) for _ in slots]
                if device.type != "cpu":
                    pairs = zip(samples, slots, strict=True)
                    samples = [self.stages.finish(sample, self._seed(step, slot), device) for sample, slot in pairs]
                yield samples


def _share(value: Any) -> None:
    """Move tensors to shared memory now: if the queue's own thread finds none left, the sample is lost in silence."""
    if isinstance(value, dict):
        for inner in value.values():
            _share(inner)
    elif isinstance(value, torch.Tensor):
        value.share_memory_()
