"""Running the two random stages of transforms, as a pure function of a seed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable

from rankwise.cache.boxed import Boxed
from rankwise.errors import UserError
from rankwise.runtime.seeds import derive, set_seeds

Sample = dict[str, Any]
TENSORS = ("image", "label")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    return torch.as_tensor(value).as_subclass(torch.Tensor)


def _is_ours(transform: Callable) -> bool:
    return type(transform).__module__.startswith("rankwise.")


def _for_others(sample: Sample) -> Sample:
    """Other people's transforms expect float32, and may work in place, which on a mapped case is a crash."""
    copies = {key: np.array(sample[key]) for key in TENSORS if isinstance(sample.get(key), np.ndarray | Boxed)}
    image: Any = copies.get("image", sample["image"])
    is_array = isinstance(image, np.ndarray)
    return {**sample, **copies, "image": image.astype(np.float32, copy=False) if is_array else image.float()}


def _apply(transforms: Sequence[Callable], sample: Any, seed: int) -> Sample:
    state = np.random.RandomState(seed)
    if not all(map(_is_ours, transforms)):
        set_seeds(derive(seed))  # other people's transforms may draw from the global generators
    for transform in transforms:
        if isinstance(transform, Randomizable):
            transform.set_random_state(state=state)
        if _is_ours(transform):
            sample = transform(sample)
            continue
        sample = transform(_for_others(sample))
        if isinstance(sample, list):
            if len(sample) != 1:
                raise UserError(f"{type(transform).__name__} makes several samples from one. Set its num_samples to 1.")
            (sample,) = sample
        sample = {**sample, **{key: _plain(sample[key]) for key in TENSORS if key in sample}}
    return {"name": sample.get("name"), **{key: sample[key] for key in TENSORS if key in sample}}


class Stages:
    """`patch` runs in a loader worker on a mapped case; `device` runs where the network is, on float32."""

    def __init__(self, patch: Sequence[Callable], device: Sequence[Callable] = ()) -> None:
        self.patch = list(patch)
        self.device = list(device)

    def cut(self, case: Mapping[str, Any], seed: int, slot: int, global_batch_size: int) -> Sample:
        sample = _apply(self.patch, {**case, "slot": slot, "global_batch_size": global_batch_size}, seed)
        if "label" in sample and isinstance(case.get("label"), np.ndarray | Boxed):
            sample["label"] = sample["label"].to(torch.uint8)  # MONAI's spatial transforms return floats
        return sample

    def finish(self, sample: Sample, seed: int, device: torch.device) -> Sample:
        moved = {key: sample[key].to(device, non_blocking=True) for key in TENSORS if key in sample}
        return _apply(self.device, {**sample, **moved, "image": moved["image"].float()}, derive(seed, 1))
