"""Training's own patches, each beside the same crop without augmentation."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rankwise.errors import UserError
from rankwise.segmentation.data.images import Volume
from rankwise.segmentation.data.labels import IGNORED, Labels
from rankwise.segmentation.sampling.loaders import PatchLoader
from rankwise.segmentation.sampling.samples import Stages
from rankwise.segmentation.transforms import grid
from rankwise.segmentation.transforms.patch import RandPatchd
from rankwise.segmentation.transforms.sample import Sample


@dataclass
class Patch:
    """Turned to RAS. `image` has each view's channels, and `label` holds indices."""

    image: np.ndarray
    label: np.ndarray | None
    spacing: np.ndarray


@dataclass
class Pair:
    """`step` and `slot` count from 0."""

    case: str
    step: int
    slot: int
    before: Patch
    after: Patch


class _OnlyCrop(Stages):
    """The patch stage up to the transform that crops, which draws the place that it draws in training."""

    def __init__(self, stages: Stages) -> None:
        super().__init__([_unturned(transform) for transform in stages.patch])

    def cut(self, case: Mapping[str, Any], *place: int) -> Sample:  # type: ignore[override]
        self.affine = grid.affine(case["geometry"], case["image"].shape[1:])
        whole = super().cut(case, *place)
        shorter = (Stages(self.patch[:count]).cut(case, *place) for count in range(1, len(self.patch)))
        return next((one for one in shorter if one["image"].shape == whole["image"].shape), whole)


def _unturned(transform: Callable) -> Callable:
    if isinstance(transform, RandPatchd):
        transform = copy.copy(transform)
        transform.rotation_prob, transform.scale_prob, transform.mirror_axes = 0, 0, ()
    return transform


def _indices(label: Any, labels: Labels | None, shape: torch.Size) -> np.ndarray | None:
    """From indices, or from a channel for each region or each value. Pre-training's targets are none of them."""
    if labels is None or not torch.is_tensor(label) or label.shape[1:] != shape:
        return None
    if len(label) == 1:
        return label[0].round().byte().numpy()
    if len(label) == labels.outputs:
        return labels.decide(label.float().masked_fill(label == IGNORED, 0) - 0.5).numpy()
    if len(label) == len(labels.values):
        return label.float().argmax(0).byte().numpy()
    raise UserError(f"A patch's label has {len(label)} channels, but the network has {labels.outputs} outputs.")


def _patch(sample: Sample, affine: np.ndarray, labels: Labels | None) -> Patch:
    shape = sample["image"].shape[-3:]
    image = Volume(sample["image"].float().reshape(-1, *shape).numpy(), affine).oriented("RAS")
    if (label := _indices(sample.get("label"), labels, shape)) is not None:
        label = Volume(label[None], affine).oriented("RAS").array[0]
    return Patch(image.array, label, np.array(image.spacing))


def pairs(loader: PatchLoader, count: int) -> Iterator[Pair]:
    """One from each of the first steps. Two in three are from the last slot, which is where a class is aimed at."""
    plain = copy.copy(loader)
    plain.stages = cropping = _OnlyCrop(loader.stages)
    for step in range(count):
        slot = 0 if step % 3 == 2 else loader.global_batch_size - 1
        samples = [one.sample(step, slot) for one in (plain, loader)]
        before, after = (_patch(sample, cropping.affine, loader.plan.labels) for sample in samples)
        yield Pair(loader.names(step)[slot], step, slot, before, after)
