"""Planning MONAI's MedNeXt: which of its published sizes, how deep, and what a patch takes of memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rankwise.segmentation.plan.topology import SMALLEST_FEATURE_MAP, Topology

TARGET = "monai.networks.nets.MedNeXt"
WIDTH = 32  # at full resolution; it doubles at each level
FEWEST_LEVELS, MOST_LEVELS = 2, 4  # halvings


@dataclass(frozen=True)
class Size:
    """Blocks and their expansion ratios at each level, from the finest to the bottleneck, and back up."""

    blocks: tuple[int, ...]
    ratios: tuple[int, ...]

    def elements(self, fitted: Topology, classes: int) -> int:
        """Convolution outputs for one sample, as nnU-Net counts them."""
        voxels = fitted.voxels
        maps, levels = voxels * WIDTH * 2 ** np.arange(len(voxels)), len(voxels) - 1
        blocks, ratios = np.array(self.blocks[: levels + 1]), np.array(self.ratios[: levels + 1])
        stages = blocks * (2 + ratios) * maps
        down, up = maps[1:] * (2.5 + ratios[:-1] / 2), maps[:-1] * (4 + 2 * ratios[:-1])
        return int(maps[0] + 2 * stages[:-1].sum() + stages[-1] + down.sum() + up.sum() + classes * voxels[0])

    def network(self, fitted: Topology, in_channels: int, out_channels: int) -> dict[str, Any]:
        levels = len(fitted.strides) - 1
        blocks, ratios = list(self.blocks[:levels]), list(self.ratios[:levels])
        return {
            "_target_": TARGET,
            "in_channels": in_channels,
            "out_channels": out_channels,
            "init_filters": WIDTH,
            "kernel_size": 3,
            "blocks_down": blocks,
            "blocks_bottleneck": self.blocks[levels],
            "blocks_up": blocks[::-1],
            "encoder_expansion_ratio": ratios,
            "bottleneck_expansion_ratio": self.ratios[levels],
            "decoder_expansion_ratio": ratios[::-1],
            "use_residual_connection": True,
            "deep_supervision": True,
        }


# S, B, M and L, by the least memory in GB that leaves each a useful patch.
SIZES = {
    0: Size((2, 2, 2, 2, 2), (2, 2, 2, 2, 2)),
    8: Size((2, 2, 2, 2, 2), (2, 3, 4, 4, 4)),
    16: Size((3, 4, 4, 4, 4), (2, 3, 4, 4, 4)),
    24: Size((3, 4, 8, 8, 8), (3, 4, 8, 8, 8)),
}


def size_for(memory_gb: float) -> Size:
    return SIZES[max(least for least in SIZES if least <= memory_gb)]


def topology(spacing: ArrayLike, patch: ArrayLike) -> Topology:
    """MedNeXt halves all axes together, whatever their spacing. A small patch gets fewer levels."""
    levels = int(np.clip(np.log2(np.max(patch) / SMALLEST_FEATURE_MAP), FEWEST_LEVELS, MOST_LEVELS))
    return Topology.around(patch, [[1, 1, 1]] + [[2, 2, 2]] * levels, [[3, 3, 3]] * (levels + 1))
