"""A segmentation bundle's own network as an autoencoder: one output for each channel of the image."""

from dataclasses import replace

import torch
from monai.networks.nets import SwinUNETR
from torch import nn

from rankwise.errors import UserError
from rankwise.segmentation.data.data import Data, Inspection
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.networks.unet import NnUNet
from rankwise.segmentation.networks.weights import AUTOENCODER_MARK
from rankwise.segmentation.options import Options
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.plan.planner import Planner, Rules


class AutoencoderPlanner(Planner):
    """Its network has no deep supervision, and so neither has one that is fine-tuned from it."""

    def __init__(self, options: Options, data: Data, rules: Rules, task: str) -> None:
        if task != "train":
            raise UserError(f"pretrain.json is for training, so leave it out of the config files of {task}.")
        super().__init__(options, data, rules, task)

    def _from_data(self, found: Inspection) -> Plan:
        """Images alone are planned as labelled ones would be, so that fine-tuning sees the like."""
        labels = Labels.of_dataset({}, range(max(len(found.channels), 2)))
        return replace(super()._from_data(replace(found, labels=labels)), labels=None)

    def plan(self) -> Plan:
        plan = replace(super().plan(), labels=None)
        plan = plan.with_network(out_channels=plan.in_channels)
        return plan.with_network(heads=1) if "heads" in plan.network else plan


def as_autoencoder(network: nn.Module) -> nn.Module:
    """Mark `network`, so that its weights say what they are wherever they are copied."""
    if not isinstance(network, NnUNet | SwinUNETR):
        raise UserError(
            f"Only the encoders of rankwise.NnUNet and Swin UNETR can be pre-trained, not {type(network).__name__}'s. "
            "In dynunet_ddp, set preset to resenc_m, resenc_l, resenc_xl or 2d."
        )
    network.register_buffer(AUTOENCODER_MARK, next(network.parameters()).new_ones((), dtype=torch.float32))
    return network
