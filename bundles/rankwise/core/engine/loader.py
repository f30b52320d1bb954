"""Dealing out the slots of the global batch among ranks. A sample depends only on (seed, step, slot)."""

import json
import os
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from rankwise.core.cache import fingerprint
from rankwise.core.ranks import world
from rankwise.core.ranks.job import Job
from rankwise.core.ranks.seeds import derive, set_seeds
from rankwise.core.ranks.spread import spread
from rankwise.core.ranks.workers import in_workers
from rankwise.errors import UserError


def slots_of(rank: int, ranks: int, global_batch_size: int) -> range:
    """Slots are dealt like cards, so ranks beyond the batch get none and foreground slots are spread evenly."""
    return range(rank, global_batch_size, ranks)


def _generators(holder: Any, seen: set[int]) -> Iterator[Any]:
    """NumPy's, at any depth of a dataset and its transforms. Each `Randomizable` gets one of its own."""
    if id(holder) in seen:
        return
    seen.add(id(holder))
    if isinstance(holder, np.random.RandomState | np.random.Generator):
        yield holder
    elif isinstance(holder, list | tuple | Dataset | Randomizable) or callable(holder):
        if isinstance(holder, Randomizable):
            holder.R = np.random.RandomState(0)
        members = sorted(getattr(holder, "__dict__", {}).items())
        for part in holder if isinstance(holder, list | tuple) else [member for _, member in members]:
            yield from _generators(part, seen)


def _cases_of(dataset: Any) -> Sequence[Any]:
    """Its `data`, or else the rows of all its lists of files, records and numbers that have one for each item."""
    held = {**getattr(dataset, "__dict__", {}), "data": getattr(dataset, "data", None)}
    if hasattr(dataset, "mapped"):
        return dataset.data
    held = {name: x for name, x in held.items() if isinstance(x, list | tuple) and 0 < len(x) == len(dataset)}
    columns = (x for _, x in sorted(held.items()) if isinstance(x[0], str | os.PathLike | Mapping | int | float))
    return held.get("data") or list(zip(*columns, strict=True))


class Items:
    """What a `DataLoader` would load: its dataset's items, each a pure function of its index and a seed."""

    def __init__(self, loader: DataLoader) -> None:
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            raise UserError("Samples are dealt out by index, so rankwise needs a DataLoader over an indexed dataset.")
        if isinstance(loader.sampler, DistributedSampler) or hasattr(loader.dataset, "shard"):
            raise UserError("The loader is divided among ranks already. Leave out multi_gpu_train.json or the sampler.")
        if loader.batch_sampler is None:
            raise UserError("The DataLoader makes no batches, so it has no slots to deal out. Give it a batch_size.")
        self.loader: Any = loader
        self.dataset: Any = loader.dataset
        self.data = _cases_of(self.dataset)
        self.keys: dict[int, str | None] = {}
        self.is_prepared = False

    @cached_property
    def generators(self) -> list[Any]:
        return list(_generators(self.dataset, set()))

    def batches(self, seed: int, number: int) -> list[list[int]]:
        """One pass, in the order of the loader's own sampler."""
        set_seeds(seed := derive(seed, number, 4))
        if generator := getattr(self.loader.sampler, "generator", None):
            generator.manual_seed(seed)
        if hasattr(self.loader.sampler, "set_epoch"):
            self.loader.sampler.set_epoch(number + 1)
        return [list(batch) for batch in self.loader.batch_sampler]

    def prepare(self) -> None:
        """Fill the cache, if the dataset has ours. All ranks must call this."""
        if not self.is_prepared:
            listed = json.dumps([len(self.dataset), list(self.data)], default=lambda _: None, skipkeys=True)
            if len({*world.gather(fingerprint.digest(re.sub(r'"[^"]*/', '"', listed)))}) > 1:
                raise UserError("The ranks have different lists of cases. Sort the list, and seed what shuffles it.")
            if hasattr(self.dataset, "mapped"):
                self.dataset.prepare()
                for index in (index for index, key in (self.keys and self._keys()).items() if key != self.keys[index]):
                    raise fingerprint.changed(fingerprint.of_item(self.data[index], "", None, read=False)[1])
        self.is_prepared = True

    def digest(self) -> str:
        """Of the items and the content of their files, wherever those lie. All ranks must ask."""
        self.keys = self._keys()
        return fingerprint.digest(sorted(self.keys.items()))[:12]

    def _keys(self) -> dict[int, str | None]:
        def of_item(index: int) -> str | None:
            with suppress(fingerprint.NoFingerprint):
                return fingerprint.of_item(self.data[index], "", getattr(self.dataset, "store", None))[0]
            return None

        return spread("Checking", of_item, range(len(self.data)))

    def name(self, index: int) -> str:
        files = [leaf for leaf in tree_leaves(self.data[index] if len(self.data) else []) if isinstance(leaf, str)]
        return files[0] if files else f"number {index}"

    def _batch(self, drawn: Sequence[tuple[int, int]]) -> Any:
        items = []
        for index, seed in drawn:
            set_seeds(seed)
            for number, generator in enumerate([Randomizable.R, *self.generators]):
                if isinstance(generator, np.random.Generator):
                    generator.bit_generator.state = type(generator.bit_generator)([seed, number]).state
                else:
                    generator.seed([seed, number])
            items.append(self.dataset[index])
        return self.loader.collate_fn(items)

    def load(self, batches: Iterator[Sequence[tuple[int, int]]], job: Job) -> Generator[Any, None, None]:
        """A collated batch for each list of (index, seed). A rank starts no more workers than it has cores."""
        return in_workers(self._batch, batches, self.workers(job), pin_memory=job.device.type == "cuda")

    def workers(self, job: Job) -> int:
        has_threads = "Thread" in type(self.loader.multiprocessing_context).__name__  # as transforms on a GPU need
        return 0 if has_threads else int(min(self.loader.num_workers, job.cores))


class Loader:
    """This rank's part of each global batch. Its whole state is the step, which counts from 0.

    A subclass has `global_batch_size`, `seed`, `workers`, `last_step_of`, `names`, `prepare` and `steps`.
    """

    global_batch_size: Any
    seed: int
    team_size = 1  # the neighbouring ranks that share their samples
    last_step_of: Callable[[int], int]

    @property
    def teams(self) -> int:
        return world.current().size // self.team_size

    @property
    def training_ranks(self) -> int:
        return int(min(self.teams, self.global_batch_size) * self.team_size)

    @property
    def slots(self) -> range:
        team = world.current().rank // self.team_size
        return slots_of(team, self.teams, self.global_batch_size) if team < self.teams else range(0)

    def filled(self, step: int) -> int:
        """How many slots the step has. The last batch of a pass may be short."""
        return int(self.global_batch_size)

    def state_dict(self) -> dict[str, Any]:
        """What it chose when the run began."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class SlotLoader(Loader):
    """Takes a `DataLoader`'s batches as the global ones. A slot is one item, with all the crops that it becomes."""

    def __init__(self, loader: DataLoader, seed: int, epoch_length: int | None = None) -> None:
        self.items, self.dataset, self.seed = Items(loader), loader.dataset, seed
        self.steps_per_pass, self.repeats = len(loader), getattr(loader, "repeats", 1)
        self.epoch_length = epoch_length or len(loader)
        self._passes: dict[int, list[list[int]]] = {}

    def start(self, job: Job) -> None:
        if not self.steps_per_pass:
            raise UserError(
                f"The training set has {len(self.items.dataset)} cases, which make no batch. Check its path."
            )
        self.job, self.workers = job, self.items.workers(job)
        self.global_batch_size = self.items.loader.batch_size or len(self.cases(0))

    def last_step_of(self, epoch: int) -> int:
        return epoch * self.epoch_length

    def cases(self, step: int) -> list[int]:
        number, position = divmod(step // self.repeats, self.steps_per_pass)
        if number not in self._passes:  # workers read a little ahead of the step
            self._passes = {near: batches for near, batches in self._passes.items() if abs(near - number) < 2}
            self._passes[number] = self.items.batches(self.seed, number)
        return self._passes[number][position]

    def filled(self, step: int) -> int:
        return len(self.cases(step))

    def names(self, step: int) -> list[str]:
        return [self.items.name(index) for index in self.cases(step)]

    def describe(self) -> dict[str, Any]:
        """What fixes the samples, apart from the transforms. All ranks must ask."""
        sizes = {"batch_size": self.global_batch_size, "the number of cases": len(self.items.dataset)}
        return {**sizes, "seed": self.seed, "the digest of the data": self.items.digest()}

    def prepare(self) -> None:
        self.items.prepare()

    def _own(self, step: int) -> list[tuple[int, int]]:
        """Where a short batch leaves this rank no slot, it still takes part, with a sample that counts for nothing."""
        cases = self.cases(step)
        slots = range(self.slots.start, len(cases), self.slots.step) or [0]
        return [(cases[slot], derive(self.seed, step // self.repeats, slot)) for slot in slots]

    def steps(self, first: int, stop: int) -> Generator[Any, None, None]:
        """All ranks must go through these, even those that sit out."""
        steps = range(first, stop)
        with closing(self.items.load(map(self._own, steps), self.job)) as batches:
            for step in steps:
                batch = next(batches) if self.slots else []
                if self.training_ranks > 1:
                    self._compare_sizes(batch, step)
                yield batch

    def _compare_sizes(self, batch: Any, step: int) -> None:
        image = batch.get("image", batch) if isinstance(batch, Mapping) else batch
        tensors = [leaf for leaf in tree_leaves(image) if torch.is_tensor(leaf)]
        sizes = world.gather_numbers([tensors[0].numel() / len(self._own(step)) if tensors else 0])
        if len(sizes[: self.training_ranks].unique()) > 1:
            raise UserError(
                f"The cases {', '.join(self.names(step))} give samples of different sizes or numbers, so ranks cannot "
                "share their batch. Crop or pad them to one size in the transforms, or train on one rank."
            )
