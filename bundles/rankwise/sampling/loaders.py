"""Loaders that deal out work among ranks: patches for training, and whole cases for validation and prediction."""

import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cached_property
from typing import Any

import torch

from rankwise.cache.datasets import PartitionedCacheDataset, SharedCacheDataset, refuse_fewer_cases_than_ranks
from rankwise.datalist.listing import name_from_files
from rankwise.datalist.survey import PEAK_BYTES_PER_VALUE
from rankwise.errors import user_error_in
from rankwise.job import Job
from rankwise.plan.plan import Plan
from rankwise.runtime import world
from rankwise.runtime.seeds import derive
from rankwise.runtime.spread import deal
from rankwise.runtime.workers import in_workers
from rankwise.sampling.order import Order, slots_of
from rankwise.sampling.samples import Sample, Stages


def _files(item: dict[str, Any]) -> list[str]:
    return item["image"] if isinstance(item["image"], list) else [item["image"]]


def _name(item: dict[str, Any]) -> str:
    return str(item.get("name") or name_from_files(_files(item)))


def _peak_bytes(plan: Plan) -> int:
    return int(plan.data.get("largest_case_values", 0)) * PEAK_BYTES_PER_VALUE


class PatchLoader:
    """This rank's samples for each step. A sample depends only on (seed, step, slot)."""

    def __init__(
        self, job: Job, plan: Plan, dataset: SharedCacheDataset, stages: Stages, patches_per_case: int = 1
    ) -> None:
        self.job = job
        self.plan = plan
        self.dataset = dataset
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
        self.dataset.prepare(indices, _peak_bytes(self.plan), "Preprocessing for training")

    def names(self, step: int) -> list[str]:
        """The cases of a whole global batch. `step` counts from 0."""
        return [_name(self.dataset.data[self.order.case(step, slot)]) for slot in range(self.global_batch_size)]

    def _seed(self, step: int, slot: int) -> int:
        return derive(self.job.options.seed, step, slot)

    def _make(self, place: tuple[int, int]) -> Sample:
        seed, device = self._seed(*place), self.job.device
        sample = self.stages.cut(self.dataset.mapped(self.order.case(*place)), seed, place[1], self.global_batch_size)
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


class CaseLoader:
    """This rank's share of the cases, each exactly once over all ranks, read one ahead of the network.

    Args:
        keep_going: give a case that cannot be read an `error` instead of raising it.
    """

    def __init__(self, job: Job, plan: Plan, dataset: SharedCacheDataset, keep_going: bool = False) -> None:
        self.job = job
        self.plan = plan
        self.dataset = dataset
        self.keep_going = keep_going
        self.skipped: set[str] = set()  # names; must be the same on all ranks
        self.indices: Sequence[int] | None = None

    @property
    def names(self) -> list[str]:
        return [_name(item) for item in self.dataset.data]

    def prepare(self) -> None:
        """Deal the cases by size, and cache them. All ranks must call this; later calls do nothing."""
        if self.indices is not None:
            return
        wanted = [index for index, name in enumerate(self.names) if name not in self.skipped]
        sizes = world.from_leader(lambda: [_size(self.dataset.data[index]) for index in wanted])
        self.indices = [wanted[place] for place in deal(sizes, world.current().size)[world.current().rank]]
        own_only = isinstance(self.dataset, PartitionedCacheDataset)
        if own_only or wanted:
            self.dataset.prepare(self.indices if own_only else wanted, _peak_bytes(self.plan), "Preprocessing to score")

    def _load(self, index: int) -> dict[str, Any]:
        item = self.dataset.data[index]
        known = {"name": _name(item), "index": index, "source": item}
        try:
            return {**self.dataset.mapped(index, whole=True), **known}
        except RuntimeError as error:
            if self.keep_going and (cause := user_error_in(error)):
                return {**known, "error": str(cause)}
            raise

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with ThreadPoolExecutor(1, "reader") as reader:
            ahead: deque[Future] = deque()
            for index in self.indices or ():
                ahead.append(reader.submit(self._load, index))
                if len(ahead) > 1:
                    yield ahead.popleft().result()
            if ahead:
                yield ahead.popleft().result()


def _size(item: dict[str, Any]) -> int:
    with suppress(OSError):
        return sum(os.path.getsize(path) for path in _files(item))
    return 0
