"""Computing on a device without making the host wait for it."""

from contextlib import AbstractContextManager, nullcontext

import torch

from rankwise.core.ranks.resources import DTYPES


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor.to(device)`. A copy from ordinary memory would first wait for all that the device has yet to do."""
    if tensor.is_cpu and device.type != "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def autocast(device: torch.device, precision: str) -> AbstractContextManager:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])
