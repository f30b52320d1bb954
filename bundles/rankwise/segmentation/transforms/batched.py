"""Running transforms on a batch, so that each sample gets the random draws that it would get alone."""

import inspect
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable, Transform
from torch import Tensor

from rankwise.core.ranks.seeds import derive, set_seeds
from rankwise.errors import UserError
from rankwise.segmentation.transforms.sample import Sample, arrays, member, plain, stack


class Slot:
    """One sample's random numbers in one stage. Without a `seed`, only `R` is handed on and nothing is reseeded."""

    def __init__(self, seed: int | None, state: Any = None) -> None:
        self.seed = seed
        self.R = state if seed is None else np.random.RandomState(seed)
        self.seeded = itertools.count(1)
        self.restores: list[Callable] = []

    def apply(self, transform: Callable, sample: Any) -> Sample:
        if _is_batched(transform):
            return transform(sample, self)
        if _is_ours(transform):
            return self._call(transform, sample)
        with self._other_generators(transform):
            sample = self._call(transform, _for_others(sample))
        if isinstance(sample, list):
            if len(sample) != 1:
                raise UserError(f"{type(transform).__name__} makes several samples from one. Set its num_samples to 1.")
            (sample,) = sample
        return {**sample, **{key: plain(sample[key]) for key in ("image", "label") if key in sample}}

    def _call(self, transform: Callable, sample: Sample) -> Any:
        if isinstance(transform, Randomizable):
            transform.set_random_state(state=self.R)
        return transform(sample)

    @contextmanager
    def _other_generators(self, transform: Callable) -> Iterator[None]:
        """Seed all that `transform` holds, and let the global generators go on from where this slot left them."""
        if self.seed is None:
            yield
            return
        for reseed in reseeders(transform, set()):
            reseed(derive(self.seed, next(self.seeded), 1))
        if not self.restores:
            set_seeds(derive(self.seed))
            Randomizable.R.seed(derive(self.seed, 0, 1))  # shared by all of MONAI's transforms that nobody has seeded
        for restore in self.restores:
            restore()
        yield
        self.restores = [partial(numpy.set_state, numpy.get_state()) for numpy in (np.random, Randomizable.R)]
        self.restores += [
            partial(random.setstate, random.getstate()),
            partial(torch.set_rng_state, torch.get_rng_state()),
        ]
        if torch.cuda.is_initialized():
            self.restores.append(partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state()))


def reseeders(value: Any, seen: set[int]) -> Iterator[Callable[[int], Any]]:
    """A function for each generator in a transform, at any depth. Wrappers need not pass a seed on."""
    if id(value) in seen or inspect.isclass(value):
        return
    seen.add(id(value))
    inner: Any = ()
    if isinstance(value, np.random.RandomState | random.Random):
        yield value.seed
    elif isinstance(value, np.random.Generator):
        yield lambda seed: setattr(value.bit_generator, "state", type(value.bit_generator)(seed).state)
    elif isinstance(value, torch.Generator):
        yield value.manual_seed
    elif isinstance(value, list | tuple | dict):
        inner = value.values() if isinstance(value, dict) else value
    elif isinstance(value, partial):
        inner = [value.func, value.args, value.keywords]
    elif inspect.ismethod(value):
        inner = [value.__self__]
    elif isinstance(value, Randomizable):
        yield value.set_random_state
        inner = [part for name, part in vars(value).items() if name != "R"]  # the old one may be another slot's
    elif callable(value):
        inner = getattr(value, "__dict__", {}).values()
    for part in inner:
        yield from reseeders(part, seen)


def _is_ours(transform: Callable) -> bool:
    return type(transform).__module__.startswith("rankwise.")


def _is_batched(transform: Callable) -> bool:
    return isinstance(transform, Batched) and _is_ours(transform)


def _for_others(sample: Sample) -> Sample:
    """Other people's transforms expect float32, and may work in place, which on a mapped case is a crash."""
    copies = {
        key: np.array(x) for key, x in arrays(sample).items() if getattr(x, "shape", ()) and not torch.is_tensor(x)
    }
    image: Any = copies.get("image", sample["image"])
    is_array = isinstance(image, np.ndarray)
    return {**sample, **copies, "image": image.astype(np.float32, copy=False) if is_array else image.float()}


class Batched(Transform):
    """A transform of a whole batch. Called as any other, it takes one sample."""

    def batch(self, batch: Sample, slots: Sequence[Slot]) -> Sample:
        raise NotImplementedError

    def __call__(self, data: Mapping[str, Any], slot: Slot | None = None) -> Sample:
        before = stack([data])
        after = self.batch(before, [slot or Slot(None, getattr(self, "R", None))])
        same = {key: x for key, x in data.items() if isinstance(x, Tensor | None) and after.get(key) is before[key]}
        return {**member(after, 0), **same}  # a `MetaTensor` keeps its metadata


def run(transforms: Sequence[Callable], batch: Sample, slots: Sequence[Slot]) -> Sample:
    """Ours take the whole batch, and other people's one sample at a time."""
    for transform in transforms:
        if _is_batched(transform):
            batch = transform.batch(batch, slots)  # type: ignore[attr-defined]
        else:
            batch = stack([slot.apply(transform, member(batch, index)) for index, slot in enumerate(slots)])
    return batch
