"""The switches for the tuned kernels."""

import torch
from torch import nn


def use_cpu_kernels(network: nn.Module, device: torch.device, enabled: bool = True) -> None:
    for module in network.modules():
        if hasattr(module, "attends_by_cell"):
            module.attends_by_cell = enabled  # type: ignore[assignment]
    if enabled and device.type == "cpu":
        from rankwise.extras.kernels.accelerate import accelerate

        accelerate(network, device)


def use_gpu_kernels(network: nn.Module, device: torch.device, channels_last: bool) -> None:
    """Only classes change, so the weights and their names stay."""
    if device.type == "cpu":
        return
    from rankwise.extras.kernels.gpu_norm import GpuInstanceNorm3d

    for layer in network.modules():
        if type(layer) in (nn.InstanceNorm3d, GpuInstanceNorm3d):
            layer.__class__ = GpuInstanceNorm3d if channels_last else nn.InstanceNorm3d
