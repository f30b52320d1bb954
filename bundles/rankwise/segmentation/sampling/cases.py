"""Dealing out whole cases among ranks, for validation and prediction."""

import copy
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any

from monai.transforms import Compose, ThreadUnsafe

from rankwise.core.cache import fingerprint
from rankwise.core.cache.datasets import SharedCacheDataset
from rankwise.core.cache.partitioned import PartitionedCacheDataset
from rankwise.core.ranks import resources, world
from rankwise.errors import UserError, user_error_in
from rankwise.segmentation.data.data import Data
from rankwise.segmentation.data.listing import name_from_files
from rankwise.segmentation.data.survey import PEAK_BYTES_PER_VALUE, survey
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.predict import frames
from rankwise.segmentation.predict.preprocessing import Preprocessing
from rankwise.segmentation.transforms.preprocess import read_truth

# More threads than this cost memory and keep no GPU busier.
MOST_THREADS = 8


def deal(sizes: Sequence[float], hands: int) -> list[list[int]]:
    """Give each index to one hand, largest first to the least loaded, so that all finish at about the same time."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    loads = [0.0] * hands
    for index in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        hand = min(range(hands), key=lambda h: (loads[h], len(dealt[h])))
        dealt[hand].append(index)
        loads[hand] += sizes[index]
    return dealt


def files_of(item: dict[str, Any]) -> list[str]:
    return item["image"] if isinstance(item["image"], list) else [item["image"]]


def name_of(item: dict[str, Any]) -> str:
    return str(item.get("name") or name_from_files(files_of(item)))


def digest_of(item: dict[str, Any]) -> str:
    """Of the content of its files."""
    with suppress(OSError):  # reading the case will name the file
        return fingerprint.of_item(item, "", None)[0]
    return ""


def with_transform(dataset: SharedCacheDataset, transform: Compose) -> SharedCacheDataset:
    """A dataset of the same kind, cases and cache. This one itself, if `transform` has the same steps."""
    if list(transform.transforms) == list(dataset.transform.transforms):
        return dataset
    other = copy.copy(dataset)
    SharedCacheDataset.__init__(other, dataset.data, transform, *dataset.arguments)
    return other


def confirm_surveyed(data: Data, items: Sequence[dict[str, Any]]) -> None:
    """Stop unless the files of `items` still hold what was checked and planned for. All ranks must call this.

    Call it once a dataset is prepared, which from then on notices any change itself.
    """
    names = {data.name_of(item) for item in items}
    cases = [case for case in data.listing.cases if case.name in names]
    for case, now in zip(cases, survey(cases, data.store), strict=True):
        before = data.checked.records[case.name]
        if isinstance(now, str):
            raise UserError(f"The case {case.name} changed while the job was running: {now}")
        if (now.image_digest, now.affine) != (before.image_digest, before.affine):
            raise fingerprint.changed(list(map(str, case.image)))
        if now.label_digest != before.label_digest:
            raise fingerprint.changed([str(case.label)])


def peak_bytes(plan: Plan) -> int:
    return int(plan.data.get("largest_case_values", 0)) * PEAK_BYTES_PER_VALUE


class CaseLoader:
    """This rank's share of the cases, each exactly once over all ranks, read ahead of the network.

    Args:
        keep_going: give a case that cannot be read an `error` instead of raising it.
        data: where the cases were surveyed, if they were. Their files must not change afterwards.
    """

    def __init__(
        self, job: Any, plan: Plan, dataset: SharedCacheDataset, keep_going: bool = False, data: Data | None = None
    ) -> None:
        self.job, self.data = job, data
        self.plan = plan
        self.preprocessing = Preprocessing.around(dataset.transform, plan)
        self.preprocessing.refuse_random()
        self.dataset = with_transform(dataset, self.preprocessing)
        self.keep_going = keep_going
        self.skipped: set[str] = set()  # names; must be the same on all ranks
        self.indices: Sequence[int] | None = None
        self.reads_truth = False  # whether a case also gets `truth`: its label file's indices, on the file's grid
        self.reads_digest = False  # whether it gets `digest`, of the files that it was read from

    @cached_property
    def threads(self) -> int:
        """How many cases may be read at once, and how many scored. On a CPU the network needs the cores."""
        if self.job.device.type == "cpu":
            return 1
        # The plan knows only the training data. A compressed file has about a byte for each value.
        largest = max((_size(self.dataset.data[index]) for index in self.indices or ()), default=0)
        peak = max(peak_bytes(self.plan), largest * PEAK_BYTES_PER_VALUE, 1)
        room = int(0.4 * resources.available_memory_bytes()) // (world.current().local_size * peak)
        return max(1, min(self.job.cores, room, MOST_THREADS))

    @property
    def names(self) -> list[str]:
        return [name_of(item) for item in self.dataset.data]

    def prepare(self) -> None:
        """Deal the cases by size, and cache them. All ranks must call this; later calls do nothing."""
        if self.indices is not None:
            return
        wanted = [index for index, name in enumerate(self.names) if name not in self.skipped]
        sizes = world.from_leader(lambda: [_size(self.dataset.data[index]) for index in wanted])
        self.indices = [wanted[place] for place in deal(sizes, world.current().size)[world.current().rank]]
        own_only = isinstance(self.dataset, PartitionedCacheDataset)
        if own_only or wanted:
            self.dataset.prepare(self.indices if own_only else wanted, peak_bytes(self.plan), "Preprocessing to score")
        if self.data and wanted:
            confirm_surveyed(self.data, [self.dataset.data[index] for index in wanted])

    def _load(self, index: int) -> dict[str, Any]:
        item = self.dataset.data[index]
        known = {"name": name_of(item), "index": index, "source": item}
        if self.reads_digest:
            known["digest"] = digest_of(item)
        try:
            if self.job.options.cine:
                case = {**frames.preprocessed(item, self.preprocessing), **known}
            else:
                case = {**self.dataset.mapped(index, whole=True), **known}
            if self.reads_truth and self.plan.labels:
                case["truth"] = read_truth(case, self.plan.labels)
            self.dataset.confirm(index)
        except (RuntimeError, UserError) as error:
            if self.keep_going and (cause := user_error_in(error)):
                return {**known, "error": str(cause)}
            raise
        return case

    def __iter__(self) -> Iterator[dict[str, Any]]:
        steps = [getattr(step, "transform", step) for step in self.dataset.transform.transforms]
        threads = 1 if any(isinstance(step, ThreadUnsafe) for step in steps) else self.threads
        with ThreadPoolExecutor(threads, "reader") as reader:
            ahead: deque[Future] = deque()
            for index in self.indices or ():
                ahead.append(reader.submit(self._load, index))
                if len(ahead) > threads:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()


def _size(item: dict[str, Any]) -> int:
    with suppress(OSError):
        return sum(os.path.getsize(path) for path in files_of(item))
    return 0
