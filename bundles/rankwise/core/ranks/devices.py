"""Computing on a device: without making the host wait for it, and in less than full precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from rankwise.core.ranks.resources import DTYPES


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. A copy from ordinary memory would first wait for all that the device has yet to do."""
    if tensor.is_cpu and device.type != "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def autocast(device: torch.device, precision: str) -> AbstractContextManager:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])


def precision_of_amp(engine: Any) -> str:
    """What `amp` means in MONAI, where it does nothing on a CPU."""
    if not (engine.amp and engine.amp_kwargs.get("enabled", True) and engine.state.device.type == "cuda"):
        return "fp32"
    return "bf16" if engine.amp_kwargs.get("dtype") == torch.bfloat16 else "fp16"


def guard_narrow_maps(network: nn.Module) -> None:
    """Under a CPU's autocast, convolve in fp32 where the map is narrower than the kernel.

    There, oneDNN's bf16 gradient of the weights reads out of bounds, and is now and then garbage.
    """
    for layer in network.modules():
        if isinstance(layer, _ConvNd) and _leave_autocast not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_leave_autocast)
            layer.register_forward_hook(_return_to_autocast, prepend=True, always_call=True)


def _leave_autocast(layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    growth = layer.stride if layer.transposed else [1] * len(layer.stride)
    sides = zip(inputs[0].shape[-len(growth) :], growth, layer.kernel_size, layer.dilation, strict=True)
    is_narrow = any(side * grown <= (kernel - 1) * gap for side, grown, kernel, gap in sides)
    layer.is_in_fp32 = is_narrow and torch.is_autocast_enabled("cpu")
    if not layer.is_in_fp32:
        return inputs
    torch.set_autocast_enabled("cpu", False)
    return inputs[0].float(), *inputs[1:]


def _return_to_autocast(layer: Any, _: Any, output: Tensor | None) -> Tensor | None:
    if not layer.is_in_fp32:
        return output
    torch.set_autocast_enabled("cpu", True)
    return None if output is None else output.to(torch.get_autocast_dtype("cpu"))
