"""Self-supervised pre-training of Swin UNETR's encoder: rotation, contrast and reconstruction."""

import itertools
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from monai.networks.nets.swin_unetr import SwinTransformer
from torch import Tensor, nn

from rankwise.errors import UserError
from rankwise.segmentation.networks.swin import check_encoder_patch, check_feature_size, upgrade_encoder

EMBEDDING_SIZE = 512


class SwinPretrainer(nn.Module):
    """Swin UNETR's encoder, under the name that it has there, with the three published heads.

    Takes two views of each sample, (B, 2, C, D, H, W), and returns `rotation` (B, 2, 4), `embedding` (B, 2, 512) and
    `reconstruction` (the views' shape).
    """

    def __init__(
        self, in_channels: int, feature_size: int = 48, legacy_merging: bool = False, use_v2: bool = False
    ) -> None:
        super().__init__()
        check_feature_size(feature_size)
        self.legacy_merging = legacy_merging
        self.swinViT = SwinTransformer(
            in_channels,
            feature_size,
            (7, 7, 7),
            patch_size=(2, 2, 2),
            depths=(2, 2, 2, 2),
            num_heads=(3, 6, 12, 24),
            use_v2=use_v2,
        )
        upgrade_encoder(self.swinViT, legacy_merging)
        self.rotation_head = nn.Linear(16 * feature_size, 4)
        self.contrastive_head = nn.Linear(16 * feature_size, EMBEDDING_SIZE)
        # The research script calls this one `conv`. The other name tells our files from its, which merge differently.
        self.reconstruction_head = _decoder(feature_size, in_channels)

    def check_patch_size(self, patch: Sequence[int]) -> None:
        """Raise a `UserError` that offers the nearest sizes, unless the network can take `patch`."""
        check_encoder_patch(self.swinViT, patch)

    def forward(self, views: Tensor) -> dict[str, Tensor]:
        bottleneck = self.swinViT(views.flatten(0, 1))[-1]
        tokens = bottleneck.flatten(2)
        outputs = {
            "rotation": self.rotation_head(tokens[..., 0]),
            "embedding": self.contrastive_head(tokens[..., 1]),
            "reconstruction": self.reconstruction_head(bottleneck),
        }
        return {name: output.unflatten(0, views.shape[:2]) for name, output in outputs.items()}


def _decoder(feature_size: int, out_channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for wide, narrow in itertools.pairwise(feature_size * factor for factor in (16, 8, 4, 2, 1, 1)):
        layers += [
            nn.Conv3d(wide, narrow, kernel_size=3, padding=1),
            nn.InstanceNorm3d(narrow),
            nn.LeakyReLU(),
            nn.Upsample(scale_factor=2, mode="trilinear"),
        ]
    return nn.Sequential(*layers, nn.Conv3d(feature_size, out_channels, kernel_size=1))


class PretrainingLoss(nn.Module):
    """Rotation cross-entropy + NT-Xent + L1 reconstruction, for `SwinPretrainer`'s output and `RandViewsd`'s label.

    The negatives of a view are the views of every other sample in the global batch, so the loss comes in two parts:
    `statistics` of each sample, and `reduce` over the rows gathered from all ranks. A batch of one has no negatives,
    and its contrastive term is 0.
    """

    batch = True

    def __init__(self, temperature: float = 0.5) -> None:
        super().__init__()
        if temperature <= 0:
            raise UserError(f"The contrastive temperature is {temperature}; set it above 0 (published: 0.5).")
        self.temperature = temperature

    def statistics(self, output: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Each sample's rotation loss (B,), reconstruction loss (B,) and unit embeddings (B, 2, 512)."""
        rotation = F.cross_entropy(output["rotation"].float().mT, target["rotation"].long(), reduction="none")
        error = output["reconstruction"].float() - target["reconstruction"].float()
        return rotation.mean(1), error.abs().flatten(1).mean(1), F.normalize(output["embedding"].float(), dim=-1)

    def reduce(self, rotation: Tensor, reconstruction: Tensor, embedding: Tensor) -> Tensor:
        views = embedding.flatten(0, 1)
        rows = torch.arange(len(views), device=views.device)
        with torch.autocast(views.device.type, enabled=False):
            similarity = (views @ views.T / self.temperature).masked_fill(rows[:, None] == rows, -torch.inf)
            contrast = F.cross_entropy(similarity, rows ^ 1)  # A sample's views are rows 2i and 2i + 1.
        return rotation.mean() + contrast + reconstruction.mean()

    def forward(self, output: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> Tensor:
        return self.reduce(*self.statistics(output, target))
