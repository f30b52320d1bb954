"""nnU-Net's cascade as one module, so that it has one file of weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rankwise.errors import UserError
from rankwise.segmentation.networks.unet import NnUNet


class Cascade(nn.Module):
    """It computes the `fine` stage, from the image and a last channel that holds the `coarse` stage's label indices.

    `Predictor` supplies that channel, by sliding windows of `coarse_patch_size` over the whole case first.
    """

    def __init__(self, coarse: NnUNet, fine: NnUNet, coarse_patch_size: Sequence[int]) -> None:
        super().__init__()
        self.coarse, self.fine, self.coarse_patch_size = coarse, fine, list(coarse_patch_size)
        self.channels, both = (next(stage.parameters()).shape[1] for stage in (coarse, fine))
        self.classes = both - self.channels

    def check_patch_size(self, patch: Sequence[int]) -> None:
        self.fine.check_patch_size(patch)

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        if x.shape[1] != self.channels + 1:
            raise UserError("A cascade needs its first stage's mask. Use `rankwise predict` or rankwise.Predictor.")
        indices = torch.arange(1, self.classes + 1, device=x.device).view(-1, 1, 1, 1)
        return self.fine(torch.cat([x[:, :-1], (x[:, -1:] == indices).to(x.dtype)], dim=1))
