"""Dealing out training patches among ranks."""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch

from rankwise.core.cache.datasets import SharedCacheDataset, writable
from rankwise.core.cache.partitioned import PartitionedCacheDataset, refuse_fewer_cases_than_ranks
from rankwise.core.engine.loader import Loader
from rankwise.core.engine.order import Order
from rankwise.core.ranks import world
from rankwise.core.ranks.seeds import derive, set_seeds
from rankwise.core.ranks.workers import in_workers
from rankwise.errors import UserError
from rankwise.segmentation.data.data import Data
from rankwise.segmentation.plan.planner import Planner
from rankwise.segmentation.predict.preprocessing import Preprocessing, flattened
from rankwise.segmentation.sampling.cascade import for_a_stage
from rankwise.segmentation.sampling.cases import confirm_surveyed, name_of, peak_bytes, with_transform
from rankwise.segmentation.sampling.partial import annotated_outputs
from rankwise.segmentation.sampling.rare import RareClasses, centred_on
from rankwise.segmentation.sampling.samples import Stages
from rankwise.segmentation.training.batch_scale import least_to_occupy
from rankwise.segmentation.transforms.sample import Sample, on_device
from rankwise.wording import counted

logger = logging.getLogger(__name__)
TRIES_WHEN_SELF_LABELLED = 6
# Samples that a worker makes ahead. They are taken in turn, so with fewer all wait for one that has several to rotate.
PREFETCH = 4


def drawn(dataset: SharedCacheDataset, index: int, seed: int) -> Any:
    """A mapped case, after any steps that are not cached, as a pure function of `seed`."""
    if dataset.cached_steps == len(dataset.transform.transforms):
        return dataset.mapped(index)
    item = writable(dataset.mapped(index, whole=True))
    set_seeds(derive(seed))  # a plain function may draw from the global generators
    return dataset.transform.set_random_state(seed)(item, start=dataset.cached_steps)


def _one_crop_each(transforms: Any) -> int:
    """A slot holds one patch. So MONAI's crops make one, and a case gets as many slots as they would have made."""
    count = 1
    for cropper in (getattr(step, "cropper", None) for step in flattened(transforms)):
        if cropper is not None and getattr(cropper, "num_samples", 1) > 1:
            count, cropper.num_samples = count * cropper.num_samples, 1
    return count


class PatchLoader(Loader):
    """This rank's samples for each step. A sample depends only on (seed, step, slot).

    Under `batch_scale` k, a step holds the samples of k steps of the recipe. `steps_per_epoch` stays the recipe's.
    """

    def __init__(
        self, job: Any, planner: Planner, dataset: SharedCacheDataset, stages: Stages, patches_per_case: int = 1
    ) -> None:
        self.job, self.planner, self.plan = job, planner, planner.plan()
        self.seed, self.team_size = job.options.seed, job.options.ranks_per_patch
        self.preprocessing = Preprocessing.around(dataset.transform, self.plan)
        self.dataset = with_transform(dataset, self.preprocessing)
        self.stages = stages
        self.annotated: np.ndarray | None = None  # (cases, outputs), where labels are partial
        self.rare: RareClasses | None = None
        self.self_labelled: SharedCacheDataset | None = None  # every other sample is from these, once there are any
        self.patches_per_case = patches_per_case * _one_crop_each([self.preprocessing, getattr(stages, "patch", [])])
        self.batch_scale = 1

    @property
    def global_batch_size(self) -> int:  # type: ignore[override]
        return self.plan.global_batch_size * self.batch_scale

    @property
    def workers(self) -> int:
        return int(self.job.workers)

    def start(self, _: Any = None) -> None:
        """Fit the sampling to the classes that the cases have, and the batch to the ranks. It reads the data."""
        self.planner.confirm()
        self.plan = self.planner.plan()  # now with what a host's cases are like
        self.learn_classes(self.planner.data)
        scale, steps, ranks = self.job.options.batch_scale, self.steps_per_epoch, world.current().size
        if self.team_size > ranks:
            message = f"ranks_per_patch is {self.team_size}, but the job has {counted(ranks, 'rank')}."
            raise UserError(f"{message} Start {self.team_size}.")
        self.batch_scale = least_to_occupy(self.teams, self.plan.global_batch_size, steps) if scale == "auto" else scale
        if self.batch_scale > steps:
            raise UserError(f"batch_scale is {scale}, but an epoch has only {steps} steps. Raise steps_per_epoch.")

    def state_dict(self) -> dict[str, Any]:
        return {"batch_scale": self.batch_scale, "samples_rare": self.rare is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batch_scale, self.rare = state["batch_scale"], self.rare if state["samples_rare"] else None

    def last_step_of(self, epoch: int) -> int:  # type: ignore[override]
        """Where `batch_scale` does not divide an epoch's steps, some epochs are a step shorter than the first."""
        return -(-epoch * self.steps_per_epoch // self.batch_scale)

    @cached_property
    def order(self) -> Order:
        shards, batch = 1, self.plan.global_batch_size
        if isinstance(self.dataset, PartitionedCacheDataset):
            refuse_fewer_cases_than_ranks(len(self.dataset.data), world.current().size)
            shards, batch = min(self.teams, self.global_batch_size), self.global_batch_size
        return Order(len(self.dataset.data), batch, self.seed, self.patches_per_case, shards)

    @property
    def steps_per_epoch(self) -> int:
        if (steps := self.job.options.steps_per_epoch) != "auto":
            return int(steps)
        return Order(len(self.dataset.data), self.plan.global_batch_size, 0, self.patches_per_case).steps_per_pass

    def learn_classes(self, data: Data) -> None:
        """Learn which classes each case has, and which were not drawn in it."""
        if not (labels := self.plan.labels):
            return
        options, records, undrawn = self.job.options, data.checked.records, data.undrawn(labels)
        names = [data.name_of(item) or "" for item in self.dataset.data]
        self.annotated = annotated_outputs(labels, [undrawn.get(name, []) for name in names], bool(options.pretrained))
        if options.oversample_rare:
            values = {name: record.label_values or [] for name, record in records.items()}
            self.rare = RareClasses(labels, [values.get(name, []) for name in names])

    def prepare(self) -> None:
        if self.rare and self.rare.holders:
            logger.info("Some patches are set aside for rare classes: %s.", self.rare.describe())
        indices = None
        if isinstance(self.dataset, PartitionedCacheDataset):
            indices = self.order.shard_cases[self.slots.start] if self.slots else []
        self.dataset.prepare(indices, peak_bytes(self.plan), "Preprocessing for training")
        confirm_surveyed(self.planner.data, self.dataset.data)

    def names(self, step: int) -> list[str]:
        """The cases of a whole global batch. `step` counts from 0."""
        cases = (self._case(step, slot) for slot in range(self.global_batch_size))
        return [name_of(dataset.data[index]) for dataset, index, _ in cases]

    def _in_batches_of(self, size: int, step: int, slot: int) -> tuple[int, int]:
        return divmod(step * self.global_batch_size + slot, size)

    def _is_self_labelled(self, step: int, slot: int) -> bool:
        return bool(self.self_labelled and sum(self._in_batches_of(self.plan.global_batch_size, step, slot)) % 2)

    def _stages(self, step: int, slot: int) -> Stages:
        return self._harder if self._is_self_labelled(step, slot) else self.stages

    @cached_property
    def _harder(self) -> Stages:
        """A network learns little from its own mask of the very image that it has labelled."""
        return self.stages.oftener(TRIES_WHEN_SELF_LABELLED)

    def _case(self, step: int, slot: int) -> tuple[SharedCacheDataset, int, int | None]:
        """A sample's dataset and case, and the rare class that it was chosen for, if any."""
        if self.self_labelled and self._is_self_labelled(step, slot):
            return self.self_labelled, derive(self._seed(step, slot), 4) % len(self.self_labelled), None
        usual = self.order.case(*self._in_batches_of(self.order.global_batch_size, step, slot))
        chosen = self.rare.choose(usual, self._seed(step, slot), self.order) if self.rare else (usual, None)
        return self.dataset, *chosen

    def _seed(self, step: int, slot: int) -> int:
        return derive(self.seed, *self._in_batches_of(self.plan.global_batch_size, step, slot))

    def sample(self, step: int, slot: int) -> Sample:
        """One sample of any rank. Off the CPU, it has yet to go through the device stage."""
        seed, device, batch = self._seed(step, slot), self.job.device, self.plan.global_batch_size
        dataset, index, rare = self._case(step, slot)
        case = centred_on(drawn(dataset, index, derive(seed, 2)), rare)
        if self.annotated is not None:  # a model draws all that any case has taught it
            case = {**case, "annotated": self.annotated[index] if dataset is self.dataset else self.annotated.any(0)}
        if self.plan.cascade:
            case = for_a_stage(case, self.plan.cascade, seed)
        stages = self._stages(step, slot)
        sample = stages.cut(case, seed, slot % batch, batch)
        return stages.finish(sample, seed, device) if device.type == "cpu" else sample

    def _make(self, place: tuple[int, int]) -> Sample:
        sample = self.sample(*place)
        if self.job.workers:
            for tensor in _tensors(sample):
                tensor.share_memory_()  # if the queue's own thread finds none left, the sample is lost in silence
        return sample

    def steps(self, first: int, stop: int) -> Generator[list[Sample], None, None]:
        while first < stop:
            source = self.self_labelled
            with closing(self._steps(first, stop)) as batches:
                while first < stop and source is self.self_labelled:  # else what was made ahead is out of date
                    yield next(batches)
                    first += 1

    def _steps(self, first: int, stop: int) -> Generator[list[Sample], None, None]:
        device, slots = self.job.device, self.slots
        workers = self.job.workers if slots else 0
        places = ((step, slot) for step in range(first, stop) for slot in slots)
        prefetch = max(PREFETCH, -(-2 * len(slots) // max(workers, 1)))
        with closing(in_workers(self._make, places, workers, prefetch, device.type == "cuda")) as made:
            batches = ([next(made) for _ in slots] for _ in range(first, stop))
            if device.type == "cpu" or not slots:
                yield from batches
                return
            for step, samples in enumerate(_sent_ahead(batches, device), start=first):
                yield self._finished(dict(zip(slots, samples, strict=True)), step)

    def _finished(self, samples: dict[int, Sample], step: int) -> list[Sample]:
        """The samples, which are given by slot, after the device stage."""
        for stages in dict.fromkeys(self._stages(step, slot) for slot in samples):
            own = [slot for slot in samples if self._stages(step, slot) is stages]
            seeds = [self._seed(step, slot) for slot in own]
            samples |= zip(own, stages.finish_all([samples[slot] for slot in own], seeds, self.job.device), strict=True)
        return list(samples.values())


def _sent_ahead(batches: Iterator[list[Sample]], device: torch.device) -> Iterator[list[Sample]]:
    """Each batch on the device. The next is copied on a stream of its own, while the device computes this one."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start() -> list[Sample]:
        with torch.cuda.stream(stream) if stream else nullcontext():
            return [on_device(sample, device) for sample in next(batches, ())]

    ahead = start()
    while samples := ahead:
        if stream:
            computing = torch.cuda.current_stream(device)
            computing.wait_stream(stream)
            for tensor in (tensor for sample in samples for tensor in _tensors(sample)):
                tensor.record_stream(computing)  # or a later copy could reuse its memory before the step has read it
        ahead = start()
        yield samples


def _tensors(sample: Sample) -> Iterator[torch.Tensor]:
    for value in sample.values():
        if isinstance(value, dict):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value
