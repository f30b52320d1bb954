"""MONAI's Swin UNETR with faster window attention, and with the patch merging that older weights need."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from monai.data import MetaTensor
from monai.networks.nets import swin_unetr as stock
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rankwise.errors import UserError
from rankwise.segmentation.networks.window_attention import attend_by_cell, attend_fused

# Two of the eight neighbours appear twice and two never: a slip that all weights from before MONAI 1.5 learnt around.
LEGACY_OFFSETS = ((0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, 1), (0, 1, 0), (0, 0, 1), (1, 1, 1))
# From this many voxels in a batch, training on the CPU spends a little time to keep fewer activations.
LEAN_VOXELS = 64**3


class SwinUNETR(stock.SwinUNETR):
    """Has the state dict, initial weights and results of MONAI's network, so weights move freely between the two.

    Args:
        legacy_merging: merge patches as MONAI did before 1.5. Weights load under either setting, but compute what
            they were trained to only under their own.
        options: any other argument of MONAI's network. 2D and Hyena stages run MONAI's code unchanged.
    """

    def __init__(
        self, in_channels: int, out_channels: int, feature_size: int = 48, legacy_merging: bool = False, **options: Any
    ) -> None:
        check_feature_size(feature_size)
        super().__init__(in_channels=in_channels, out_channels=out_channels, feature_size=feature_size, **options)
        self.legacy_merging = legacy_merging
        upgrade_encoder(self.swinViT, legacy_merging)

    def check_patch_size(self, patch: Sequence[int]) -> None:
        """Raise a `UserError` that offers the nearest sizes, unless the network can take `patch`."""
        check_encoder_patch(self.swinViT, patch)

    def forward(self, x_in: Tensor) -> Tensor:
        # Running a batch norm twice would update its statistics twice.
        if not _is_large_cpu_step(x_in) or list(self.encoder1.buffers()):
            return super().forward(x_in)
        self._check_input_size(x_in.shape[2:])
        hidden = self.swinViT(x_in, self.normalize)
        x = self.decoder5(self.encoder10(hidden[4]), hidden[3])
        x = self.decoder4(x, self.encoder4(hidden[2]))
        x = self.decoder3(x, self.encoder3(hidden[1]))
        x = self.decoder2(x, self.encoder2(hidden[0]))
        # The first block works at full resolution, so it holds a fifth of all activations for little arithmetic.
        return self.out(self.decoder1(x, checkpoint(self.encoder1, x_in, use_reentrant=False)))


def upgrade_encoder(encoder: stock.SwinTransformer, legacy_merging: bool) -> None:
    """Give a stock encoder our forward passes.

    Only classes change. MONAI's constructors have no hook for them, and building the modules anew would draw other
    initial weights.
    """
    if len(encoder.window_size) != 3:
        return
    for stage in encoder.modules():
        if type(stage) is not stock.BasicLayer:
            continue
        if legacy_merging and type(stage.downsample) is stock.PatchMerging:
            stage.downsample.__class__ = _LegacyMerging
        if not stage.use_hyena:
            stage.__class__ = _Stage
            for block in stage.blocks:
                block.__class__ = _Block


def check_feature_size(feature_size: int) -> None:
    if feature_size < 12 or feature_size % 12:
        raise UserError(f"feature_size is {feature_size}, but Swin UNETR needs a multiple of 12, such as 12, 24 or 48.")


def check_encoder_patch(encoder: stock.SwinTransformer, patch: Sequence[int]) -> None:
    """Every side must survive all halvings, and instance norm needs two voxels at the bottom."""
    patch, axes = list(patch), len(encoder.window_size)
    if len(patch) != axes:
        raise UserError(f"patch_size is {patch}, but this Swin network needs {axes} sides, such as {[96] * axes}.")
    unit = math.lcm(encoder.patch_size[0] * 2**encoder.num_layers, encoder.patch_size[0] ** 5)
    below = [max(unit, side // unit * unit) for side in patch]
    above = [max(unit, side + -side % unit) for side in patch]
    for sides in (below, above):
        if max(sides) == unit:
            sides[patch.index(max(patch))] *= 2
    if patch != below:
        nearest = below if below == above else f"{below} or {above}"
        raise UserError(
            f"patch_size is {patch}, but this Swin network needs every side to be a multiple of {unit}, and one of "
            f"them to be at least {2 * unit}. Set patch_size to {nearest}."
        )


@torch.compiler.assume_constant_result  # If traced, `is_exporting` is true under `torch.compile` too, up to torch 2.11.
def _exporting() -> bool:
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


def _is_large_cpu_step(x: Tensor) -> bool:
    return x.is_cpu and torch.is_grad_enabled() and not _exporting() and x.numel() // x.shape[1] >= LEAN_VOXELS


class _Stage(stock.BasicLayer):
    """Builds no attention mask. An export gets MONAI's plain operators, which every runtime knows."""

    def forward(self, x: Tensor) -> Tensor:
        if _exporting():
            return super().forward(x)
        x = x.permute(0, 2, 3, 4, 1).contiguous()
        for block in self.blocks:
            x = block(x, None)
        if self.downsample is not None:
            x = self.downsample(x)
        return x.permute(0, 4, 1, 2, 3)


class _Block(stock.SwinTransformerBlock):
    """Replaces only the attention half, so MONAI's `forward` still applies `use_checkpoint`."""

    attends_by_cell = True  # on a CPU

    def forward_part1(self, x: Tensor, mask_matrix: Tensor | None) -> Tensor:
        if mask_matrix is not None:
            return super().forward_part1(x, mask_matrix)
        window, shift = stock.get_window_size(x.shape[1:4], self.window_size, self.shift_size)
        drops_weights = self.training and self.attn.attn_drop.p > 0
        attend = attend_by_cell if x.is_cpu and self.attends_by_cell and not drops_weights else attend_fused
        # A MetaTensor would copy its metadata in every small step of the loops. The shortcut carries it on.
        x = x.as_tensor() if isinstance(x, MetaTensor) else x
        return self.attn.proj_drop(attend(self.attn, self.norm1(x), window, shift))


class _LegacyMerging(stock.PatchMerging):
    def forward(self, x: Tensor) -> Tensor:
        _, depth, height, width, _ = x.shape
        if depth % 2 or height % 2 or width % 2:
            x = F.pad(x, (0, 0, 0, width % 2, 0, height % 2, 0, depth % 2))
        x = torch.cat([x[:, i::2, j::2, k::2] for i, j, k in LEGACY_OFFSETS], dim=-1)
        return self.reduction(self.norm(x))
