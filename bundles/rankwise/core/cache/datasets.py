"""Replacements for MONAI's `CacheDataset` that keep one memory-mapped copy of each case on a node."""

import copy
import inspect
import logging
import os
import shutil
import uuid
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import CacheDataset, Dataset, MetaTensor, get_track_meta
from monai.transforms import Compose, OneOf, Randomizable, RandomizableTrait, RandomOrder, SomeOf, Transform
from torch.utils._pytree import tree_map

from rankwise.core.cache import codec, fingerprint
from rankwise.core.cache.entries import Store, prefetch
from rankwise.core.ranks import world
from rankwise.core.ranks.seeds import generator_states
from rankwise.core.ranks.spread import spread
from rankwise.errors import UserError
from rankwise.files import size_text
from rankwise.wording import counted

logger = logging.getLogger(__name__)

# They tune how `CacheDataset` fills memory and change no item, so a config may keep them.
CACHE_DATASET_ARGUMENTS = set(inspect.signature(CacheDataset.__init__).parameters)


def is_random(transform: Any) -> bool:
    """A plain callable may be random for all we know, so it ends the cached part, as it does in MONAI."""
    if type(transform) is Compose:
        return any(map(is_random, transform.transforms))
    return isinstance(transform, RandomizableTrait) or not isinstance(transform, Transform)


def _remove_folder(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class SharedCacheDataset(Dataset):
    """Caches each item, after the deterministic start of `transform`, in a store that all processes map.

    An item is preprocessed when some process first needs it; `prepare` does all of them ahead, in parallel.

    Args:
        cache_dir: left out, `$RANKWISE_CACHE` or the user's cache folder.
        enabled: False stores nothing and transforms an item every time.
        if_deterministic: store nothing if a step draws random numbers without being `Randomizable`. MONAI's caches
            keep its first draw for good, and its plain `Dataset` does not.
        unused: `CacheDataset`'s other arguments, such as `cache_rate`, are accepted and have no effect.
    """

    def __init__(
        self,
        data: Sequence,
        transform: Sequence[Callable] | Callable | None = None,
        cache_dir: str | os.PathLike | None = None,
        enabled: bool = True,
        if_deterministic: bool = False,
        **unused: Any,
    ) -> None:
        if unknown := sorted(set(unused) - CACHE_DATASET_ARGUMENTS):
            raise UserError(f"{type(self).__name__} has no argument {unknown[0]}. It takes data, transform, cache_dir.")
        is_choice = isinstance(transform, OneOf | SomeOf | RandomOrder)  # a `Compose` that cannot be run in parts
        super().__init__(data, Compose([transform]) if is_choice else transform)  # type: ignore[list-item]
        self.if_deterministic = if_deterministic
        steps, self.arguments = self.transform.transforms, (cache_dir, enabled, if_deterministic)
        self.cached_steps = next((index for index, step in enumerate(steps) if is_random(step)), len(steps))
        self.store = Store(cache_dir)
        self.enabled = self._by_content = enabled and self.cached_steps > 0
        self.keys: dict[int, tuple[str, list[str]]] = {}
        self.stored_bytes = 0
        self.run_token: str | None = None
        self.recipe = "for one run"
        if not self.enabled:
            return
        try:
            settings = [self.transform.map_items, self.transform.unpack_items, self.transform.lazy]
            settings += [get_track_meta(), torch.get_default_dtype()]
            self.recipe = fingerprint.of_transforms([steps[: self.cached_steps], settings, self.transform.overrides])
        except fingerprint.NoFingerprint as error:
            if self.if_deterministic:  # it may hold a generator of its own
                return self._give_up(f"a transform has no fingerprint ({error})")
            warnings.warn(f"A transform has no fingerprint ({error}), so it is cached for this run only.", stacklevel=2)
            self._use_run_folder(uuid.uuid4().hex)

    def _use_run_folder(self, token: str) -> None:
        base = self.store.cache_dir if self.run_token else self.store.folder
        self.run_token, self.store = token, Store(base)
        self.store.folder = base / f"run-{token}"
        weakref.finalize(self, _remove_folder, self.store.folder, os.getpid())

    def set_data(self, data: Sequence) -> None:
        self.data, self.keys = data, {}

    def _key(self, index: int) -> tuple[str, list[str]]:
        if index not in self.keys:
            self.keys[index] = fingerprint.of_item(self.data[index], self.recipe, self.store, self._by_content)
        return self.keys[index]

    def _note_files(self, indices: Sequence[int]) -> None:
        """From here on, this process and its workers get these items as they are now, or an error."""
        for index in indices:
            with suppress(OSError, fingerprint.NoFingerprint):  # reading the item will say so
                self._key(index)

    def confirm(self, index: int) -> None:
        """For after reading an item's files: stop unless they are still those that the job began with."""
        if index in self.keys:
            key, paths = self.keys[index]
            if fingerprint.of_item(self.data[index], self.recipe, self.store, self._by_content)[0] != key:
                raise fingerprint.changed(paths)

    def _preprocess(self, index: int) -> Any:
        item = self.transform(copy.deepcopy(self.data[index]), end=self.cached_steps)
        self.confirm(index)
        return item

    def _ensure(self, index: int) -> bool:
        """See that the store has the item. Return whether it had to be preprocessed."""
        key, paths = self._key(index)
        if self.store.is_sound(key):
            return False
        with self.store.building(key):
            if self.store.is_sound(key):
                return False
            before = generator_states(Randomizable.R)
            item = self._preprocess(index)
            if self.if_deterministic and generator_states(Randomizable.R) != before:
                raise codec.NotStorable("the work of a transform that draws random numbers, but is not Randomizable")
            self.store.write(key, *codec.encode(item, paths))
        return True

    def mapped(self, index: int, whole: bool = False) -> Any:
        """The cached part of an item of `data`, with NumPy arrays as read-only views of the store.

        Unless the caller will read it `whole`, nothing is fetched ahead, and a sparse `label` is a `Boxed`.
        """
        try:
            while self.enabled:
                key, paths = self._key(index)
                if entry := self.store.read(key):
                    for array in entry[1] if whole else ():
                        prefetch(array)
                    return codec.decode(*entry, paths, boxes=not whole)
                self._ensure(index)
        except (codec.NotStorable, fingerprint.NoFingerprint) as error:
            self._give_up(error)
        return self._preprocess(index)

    def _give_up(self, cause: object) -> None:
        warnings.warn(f"Items are not cached, because one cannot be stored safely: {cause}.", stacklevel=3)
        self.enabled = False

    def _transform(self, index: int) -> Any:
        item = self.mapped(range(len(self.data))[index], whole=True)
        return self.transform(writable(item), start=self.cached_steps)

    def prepare(self, indices: Sequence[int] | None = None, peak_bytes: int = 0, title: str = "Preprocessing") -> None:
        """Fill the store, splitting the work among the ranks that see it. All ranks must call this, or none.

        `indices` are the items that this rank will read. `peak_bytes` is what preprocessing one may take.
        """
        wanted = range(len(self.data)) if indices is None else indices
        if not self.enabled:
            return self._note_files(wanted)
        if self.run_token:
            self._use_run_folder(world.gather(self.run_token)[0])
        world.together(self.store.announce)

        def work(index: int) -> Any:
            try:
                built = self._ensure(index)
            except (codec.NotStorable, fingerprint.NoFingerprint) as error:
                return str(error)
            return built, self._key(index)[0], self.store.verified.get(self._key(index)[0], (0, 0, 0))

        steps = self.transform.transforms[: self.cached_steps]
        uses_gpu = any("cuda" in str(getattr(getattr(step, "converter", step), "device", "")) for step in steps)
        results = spread(title, work, wanted, self.store.mark(), peak_bytes, forks=not uses_gpu)
        self._note_files(wanted)
        if causes := [result for result in results.values() if isinstance(result, str)]:
            return self._give_up(causes[0])
        for _, key, identity in results.values():
            self.store.verified.setdefault(key, tuple(identity))
        self.stored_bytes = sum(identity[1] for _, _, identity in results.values())
        built = sum(result[0] for result in results.values())
        if results:
            logger.info(
                "Cache: %s, %s, in %s (%d preprocessed now, %d reused).",
                *(counted(len(results), "case"), size_text(self.stored_bytes), self.store.cache_dir),
                *(built, len(results) - built),
            )


def writable(value: Any) -> Any:
    """Copy the views of the store, since MONAI's transforms may work in place."""
    if isinstance(value, MetaTensor):
        value.meta, value.applied_operations = writable(value.meta), writable(value.applied_operations)
    elif type(value) in (dict, list, tuple):
        return tree_map(writable, value)
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value
