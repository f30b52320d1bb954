"""Running the two random stages of transforms, as a pure function of a seed.

An array that a transform adds, such as a weight map, stays in the sample. If it has the image's shape, our transforms
crop, mirror and turn it with the image, and warp it as they do the label. A label that a transform makes soft stays a
float.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rankwise.core.cache.codec import Boxed
from rankwise.core.ranks.seeds import derive
from rankwise.segmentation.transforms.batched import Slot, run
from rankwise.segmentation.transforms.intensity import KeepZerosd
from rankwise.segmentation.transforms.sample import Sample, arrays, member, on_device, plain, stack

CHANCES = ("prob", "rotation_prob", "scale_prob")


def _tidy(sample: Sample) -> Sample:
    return {"name": sample.get("name"), **plain(arrays(sample))}


def _oftener(transform: Any, tries: int) -> Any:
    """Mirroring at even odds is already as varied as it can be."""
    chances = {name: getattr(transform, name, 0) for name in CHANCES}
    changes = {name: 1 - (1 - chance) ** tries for name, chance in chances.items() if 0 < chance < 0.5}
    if isinstance(transform, KeepZerosd):
        changes["transforms"] = [_oftener(inner, tries) for inner in transform.transforms]
    if changes:
        vars(transform := copy.copy(transform)).update(changes)
    return transform


class Stages:
    """`patch` runs in a loader worker on a mapped case; `device` runs where the network is, on float32.

    Each returns the case's `name` and, as tensors, its `image`, `label` and other arrays.
    """

    def __init__(self, patch: Sequence[Callable], device: Sequence[Callable] = ()) -> None:
        self.patch = list(patch)
        self.device = list(device)

    def oftener(self, tries: int) -> "Stages":
        """The same augmentation, in which each step has so many `tries` at its probability."""
        return Stages(*([_oftener(step, tries) for step in stage] for stage in (self.patch, self.device)))

    def cut(self, case: Mapping[str, Any], seed: int, slot: int, global_batch_size: int) -> Sample:
        sample, draws = {**case, "slot": slot, "global_batch_size": global_batch_size}, Slot(seed)
        for transform in self.patch:
            sample = draws.apply(transform, sample)
        sample, stored = _tidy(sample), case.get("label")
        held_indices = isinstance(stored, Boxed) or (isinstance(stored, np.ndarray) and stored.dtype.kind != "f")
        # MONAI's spatial transforms return floats.
        if held_indices and torch.is_tensor(label := sample.get("label")) and label.dtype != torch.uint8:
            sample["label"] = label.byte() if torch.equal(label.byte().to(label.dtype), label) else label
        return sample

    def finish(self, sample: Sample, seed: int, device: torch.device) -> Sample:
        return self.finish_all([sample], [seed], device)[0]

    def finish_all(self, samples: Sequence[Sample], seeds: Sequence[int], device: torch.device) -> list[Sample]:
        """What `finish` gives for each sample, to rounding, computed as one batch."""
        batch = stack([on_device(sample, device) for sample in samples])
        batch = run(self.device, {**batch, "image": batch["image"].float()}, [Slot(derive(seed, 1)) for seed in seeds])
        return [_tidy(member(batch, index)) for index in range(len(samples))]
