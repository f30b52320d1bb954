"""The switch for the tuned CPU kernels."""

import torch
from torch import nn


def use_cpu_kernels(network: nn.Module, device: torch.device, enabled: bool = True) -> None:
    for module in network.modules():
        if hasattr(module, "attends_by_cell"):
            module.attends_by_cell = enabled  # type: ignore[assignment]
    if enabled and device.type == "cpu":
        from rankwise.extras.kernels.accelerate import accelerate

        accelerate(network, device)
