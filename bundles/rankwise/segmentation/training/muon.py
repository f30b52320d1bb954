"""Muon (Jordan et al. 2024), scaled to take AdamW's rate (Liu et al. 2025). torch's own takes no convolutions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

NARROWEST = 16  # channels, in and out; the first layer and the heads have fewer
POLYNOMIAL, ITERATIONS = (3.4445, -4.775, 2.0315), 5
ADAMW_RMS = 0.2  # of a typical step, in units of the rate


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1. Those under a 500th of the norm stay small.

    Newton and Schulz's iteration runs on the Gram matrix, which for a 3D kernel is 27 times smaller.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    gram = (matrix @ matrix.T).double()  # the iteration magnifies rounding, which TF32 would not survive
    product = identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    constant, linear, square = POLYNOMIAL
    for _ in range(ITERATIONS):
        factor = torch.addmm(gram, gram, gram, beta=linear, alpha=square).add_(identity, alpha=constant)
        product, gram = factor @ product, factor @ gram @ factor
    return product.to(matrix.dtype) @ matrix


class Muon(torch.optim.AdamW):
    """AdamW, but a wide layer's weights follow their orthogonalised Nesterov momentum, which decays by `betas[0]`."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        wide = [
            (group, weight, weight.grad)
            for group in self.param_groups
            for weight in group["params"]
            if weight.grad is not None and weight.ndim > 1 and min(weight.shape[:2]) >= NARROWEST
        ]
        for group, weight, gradient in wide:
            self._move(group, weight, gradient)
            weight.grad = None  # so that AdamW passes it over
        super().step()
        for _, weight, gradient in wide:
            weight.grad = gradient
        return loss

    @torch.no_grad()
    def _move(self, group: dict[str, Any], weight: Tensor, gradient: Tensor) -> None:
        state = self.state[weight]
        if not state:  # AdamW loads no state that lacks a step
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        momentum, beta = state["exp_avg"], group["betas"][0]
        # A gradient scaler leaves unscaling and skipping to a fused optimiser, so that the host need not wait.
        scale, overflowed = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if scale is not None:
            gradient = gradient / scale
        if overflowed is not None:
            gradient = torch.where(overflowed > 0, momentum, gradient)
        matrix = gradient.lerp(momentum.lerp_(gradient, 1 - beta), beta).flatten(1)
        size = ADAMW_RMS * max(matrix.shape) ** 0.5 * (-1 if group["maximize"] else 1)
        change = orthogonalised(matrix).reshape_as(weight).mul_(size).add_(weight, alpha=group["weight_decay"])
        weight.sub_(change if overflowed is None else change * (overflowed == 0), alpha=float(group["lr"]))
