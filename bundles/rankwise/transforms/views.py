"""The two turned and corrupted views of a crop that Swin UNETR's pre-training learns from."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from monai.transforms import Randomizable, Transform
from torch import Tensor

from rankwise.errors import UserError

BLOCK_SIDE = (0.05, 0.25)  # As a share of the crop's side.


class RandViewsd(Randomizable, Transform):
    """Replace `image` (C, D, H, W) with two views (2, C, D, H, W), and set `label` to what they should reveal.

    A view is the crop after 0 to 3 quarter turns, with some blocks replaced by noise and some by other parts of the
    same crop. The published recipe pastes from other members of the batch, which would tie a sample to its batch.
    `label` holds `rotation` (2,), the turns, and `reconstruction`, the views before corruption.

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

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        image = data["image"]
        self.check_patch_size(image.shape[1:])
        turns = self.R.randint(4, size=2).tolist()
        clean = torch.stack([image.rot90(turn, [axis + 1 for axis in self.axes]) for turn in turns])
        views = torch.stack([self._corrupt(view) for view in clean])
        label = {"rotation": torch.tensor(turns, device=image.device), "reconstruction": clean}
        return {**data, "image": views, "label": label}

    def check_patch_size(self, patch: Sequence[int]) -> None:
        """Raise a `UserError` unless a quarter turn keeps the shape of `patch`."""
        first, second = self.axes
        if len(patch) != 3 or patch[first] != patch[second]:
            raise UserError(
                f"patch_size is {list(patch)}, but pre-training turns the patch in the plane of axes {first} and "
                f"{second}. Give three sides with those two equal, or set the rotation's axes to two equal sides."
            )

    def _corrupt(self, clean: Tensor) -> Tensor:
        view, size = clean.clone(), clean.shape[1:]
        # Noise is drawn on the CPU, so that a sample is the same on every device.
        generator = torch.Generator().manual_seed(int(self.R.randint(2**31 - 1)))
        for block in self._blocks(size):
            noise = torch.randn(len(view), *block, generator=generator)
            # Scaled to 0..1, the range of the recipe's intensities.
            view[self._place(block, size)] = ((noise - noise.min()) / (noise.max() - noise.min() + 1e-8)).to(view)
        for block in self._blocks(size):
            view[self._place(block, size)] = clean[self._place(block, size)]
        return view

    def _blocks(self, size: Sequence[int]) -> Iterator[list[int]]:
        """Block shapes, until their volumes add up to a random budget."""
        budget = self.R.uniform(0, self.max_corruption) * math.prod(size)
        while budget > 0:
            block = [max(1, round(side * self.R.uniform(*BLOCK_SIDE))) for side in size]
            budget -= math.prod(block)
            yield block

    def _place(self, block: Sequence[int], size: Sequence[int]) -> tuple[slice, ...]:
        starts = [self.R.randint(side - length + 1) for side, length in zip(size, block, strict=True)]
        return slice(None), *(slice(start, start + length) for start, length in zip(starts, block, strict=True))
