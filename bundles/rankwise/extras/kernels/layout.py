"""What the faster CPU kernels share: when they apply, and their layout."""

from collections.abc import Callable

import torch
from torch import Tensor


def is_eager_cpu_batch(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return type(x) is Tensor and x.is_cpu and x.ndim == 5 and x.numel() > 0


def channels_last(x: Tensor) -> Tensor:
    """(B, C, ...) as a contiguous (B, ..., C), which is free when `x` already lies that way in memory."""
    return x.movedim(1, -1).contiguous()


def needs_fp32(x: Tensor, weight: Tensor) -> bool:
    """On a map narrower than the kernel, oneDNN's bf16 gradient of the weights reads and writes out of bounds."""
    return x.is_cpu and any(side < kernel for side, kernel in zip(x.shape[2:], weight.shape[2:], strict=True))


def in_fp32(convolve: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Under autocast, with the type of result that it would give."""
    with torch.autocast("cpu", enabled=False):
        return convolve(x.float(), weight, bias).to(torch.get_autocast_dtype("cpu"))
