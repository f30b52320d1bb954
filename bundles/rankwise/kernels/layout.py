"""What the faster CPU kernels share: when they apply, and their layout."""

import torch
from torch import Tensor


def is_eager_cpu_batch(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return type(x) is Tensor and x.is_cpu and x.ndim == 5 and x.numel() > 0


def channels_last(x: Tensor) -> Tensor:
    """(B, C, ...) as a contiguous (B, ..., C), which is free when `x` already lies that way in memory."""
    return x.movedim(1, -1).contiguous()
