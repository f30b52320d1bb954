"""The task of a masked autoencoder: to paint in the hidden blocks of a patch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import Randomizable
from torch import Tensor, nn

from rankwise.core.ranks.devices import send
from rankwise.errors import UserError
from rankwise.segmentation.transforms.batched import Batched, Slot
from rankwise.segmentation.transforms.sample import Sample


class RandHideBlocksd(Randomizable, Batched):
    """Zeroes random blocks of `image`, in all channels. `label` becomes the whole image, and then 1 where it is hidden.

    Args:
        blocks: how many lie along each side of the patch. Published: 10, of 16 voxels each.
        share: of the blocks to hide; each sample draws its own from this range.
    """

    def __init__(self, blocks: int = 10, share: Sequence[float] = (0.6, 0.9)) -> None:
        if not isinstance(blocks, int) or blocks < 2:
            raise UserError(f"The mask's blocks is {blocks}; give a whole number of at least 2 for each side.")
        if np.shape(share) != (2,) or not 0 < share[0] <= share[1] < 1:
            raise UserError(f"The mask's share is {share}; give a range inside 0 to 1, such as [0.6, 0.9].")
        self.blocks = blocks
        self.share = share

    def batch(self, batch: Sample, slots: Sequence[Slot]) -> Sample:
        image = batch["image"]
        grid = [min(self.blocks, side) for side in image.shape[2:]]
        drawn = torch.from_numpy(np.stack([self._draw(grid, slot.R) for slot in slots]))
        hidden = F.interpolate(send(drawn, image.device)[:, None], image.shape[2:], mode="nearest-exact")
        return {**batch, "image": image * (1 - hidden), "label": torch.cat([image, hidden], dim=1)}

    def _draw(self, grid: list[int], state: np.random.RandomState) -> np.ndarray:
        count = math.prod(grid)
        hidden = np.clip(round(count * state.uniform(self.share[0], self.share[1])), 1, count - 1)
        return np.asarray(state.permutation(count) < hidden, np.float32).reshape(grid)


class HiddenVoxelLoss(nn.Module):
    """The mean squared error over each sample's hidden voxels, for the label of `RandHideBlocksd`."""

    def forward(self, output: Tensor, label: Tensor) -> Tensor:
        error, hidden = (output - label[:, :-1]).square().mean(1), label[:, -1]
        return ((error * hidden).sum((1, 2, 3)) / hidden.sum((1, 2, 3))).mean()
