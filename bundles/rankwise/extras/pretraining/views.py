"""The two turned and corrupted views of a crop that Swin UNETR's pre-training learns from."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from monai.transforms import Randomizable
from torch import Tensor

from rankwise.core.ranks.devices import send
from rankwise.errors import UserError
from rankwise.segmentation.transforms.batched import Batched, Slot
from rankwise.segmentation.transforms.patch import turned
from rankwise.segmentation.transforms.sample import Sample, on_grid

BLOCK_SIDE = (0.05, 0.25)  # As a share of the crop's side.


class RandViewsd(Randomizable, Batched):
    """Replace `image` (C, D, H, W) with two views (2, C, D, H, W), and set `label` to what they should reveal.

    A view is the crop after 0 to 3 quarter turns, with some blocks replaced by noise and some by other parts of the
    same crop. The published recipe pastes from other members of the batch, which would tie a sample to its batch.
    `label` holds `rotation` (2,), the turns, and `reconstruction`, the views before corruption. Other arrays on the
    image's grid become two turned copies.

    Args:
        axes: the two spatial axes, from 0, that the turns exchange. The crop must be equally long on both.
        max_corruption: each of the two passes covers a share of the crop that is drawn from 0 to this.
    """

    def __init__(self, axes: Sequence[int] = (1, 2), max_corruption: float = 0.3) -> None:
        if len(axes) != 2 or any(axis not in range(-3, 3) for axis in axes) or axes[0] % 3 == axes[1] % 3:
            raise UserError(f"The rotation's axes are {list(axes)}; give two different ones out of 0, 1 and 2.")
        if not 0 <= max_corruption <= 1:
            raise UserError(f"max_corruption is {max_corruption}; give a share from 0 to 1.")
        self.axes = [axis % 3 for axis in axes]
        self.max_corruption = max_corruption

    def batch(self, batch: Sample, slots: Sequence[Slot]) -> Sample:
        image, dims = batch["image"], [axis - 3 for axis in self.axes]
        size = image.shape[2:]
        self.check_patch_size(size)
        turns = torch.from_numpy(np.stack([slot.R.randint(4, size=2) for slot in slots]))
        moving = {key: x for key, x in on_grid(batch, 3).items() if key != "label"}
        pairs = {key: torch.stack([turned(x, own, dims) for own in turns.T.tolist()], 1) for key, x in moving.items()}
        clean = source = pairs["image"]
        if not (image.is_cpu and len(image) == 1):
            # Hundreds of small writes would be as many launches. So the host corrupts a map of voxel numbers, negative
            # to tell them from noise, and the device looks them up.
            exact = torch.float32 if size.numel() <= 2**24 else torch.float64
            source = torch.arange(-size.numel(), 0, dtype=exact).view(size).expand(clean.shape)
        views = source.clone(memory_format=torch.contiguous_format)
        for index, slot in enumerate(slots):
            for side in range(2):
                self._corrupt(views[index, side], source[index, side], slot.R)
        if source is not clean:
            views = send(views, image.device)
            numbers = (views.clamp_max(-1).long() + size.numel()).flatten(3)
            views = torch.where(views < 0, clean.flatten(3).gather(3, numbers).view(clean.shape), views.to(clean.dtype))
        label = {"rotation": send(turns, image.device), "reconstruction": clean}
        return {**batch, **pairs, "image": views, "label": label}

    def check_patch_size(self, patch: Sequence[int]) -> None:
        """Raise a `UserError` unless a quarter turn keeps the shape of `patch`."""
        first, second = self.axes
        if len(patch) != 3 or patch[first] != patch[second]:
            raise UserError(
                f"patch_size is {list(patch)}, but pre-training turns the patch in the plane of axes {first} and "
                f"{second}. Give three sides with those two equal, or set the rotation's axes to two equal sides."
            )

    def _corrupt(self, view: Tensor, clean: Tensor, state: np.random.RandomState) -> None:
        size = clean.shape[1:]
        generator = torch.Generator().manual_seed(int(state.randint(2**31 - 1)))
        for block in self._blocks(size, state):
            noise = torch.randn(len(view), *block, generator=generator)
            # Scaled to 0..1, the range of the recipe's intensities.
            view[_place(block, size, state)] = (noise - noise.min()) / (noise.max() - noise.min() + 1e-8)
        for block in self._blocks(size, state):
            view[_place(block, size, state)] = clean[_place(block, size, state)]

    def _blocks(self, size: Sequence[int], state: np.random.RandomState) -> Iterator[list[int]]:
        """Block shapes, until their volumes add up to a random budget."""
        budget = state.uniform(0, self.max_corruption) * math.prod(size)
        while budget > 0:
            block = [max(1, round(side * state.uniform(*BLOCK_SIDE))) for side in size]
            budget -= math.prod(block)
            yield block


def _place(block: Sequence[int], size: Sequence[int], state: np.random.RandomState) -> tuple[slice, ...]:
    starts = [state.randint(side - length + 1) for side, length in zip(size, block, strict=True)]
    return slice(None), *(slice(start, start + length) for start, length in zip(starts, block, strict=True))
