"""A DynUNet that takes and labels finer voxels than it has features for."""

from typing import Any

import torch
from monai.networks.nets import DynUNet
from torch import nn


class StridedDynUNet(DynUNet):
    """MONAI's DynUNet with a head that undoes its first stride, so that the logits have the image's size.

    It costs little more than the same network on a coarser image, but learns where in a coarse voxel a border lies.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        weight = self.output_block.weight
        with torch.no_grad():  # the voxels under one feature start alike, or the logits would be a chequerboard
            weight.copy_(torch.randn_like(weight[:, :, :1, :1, :1]) * (2 / len(weight)) ** 0.5)

    def get_output_block(self, idx: int) -> nn.Module:
        if idx:
            return super().get_output_block(idx)  # type: ignore[no-any-return]
        stride: Any = self.strides[0]
        return nn.ConvTranspose3d(self.filters[0], self.out_channels, stride, stride)
