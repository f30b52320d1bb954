"""Muon (Jordan et al. 2024), scaled to take AdamW's rate (Liu et al. 2025). torch's own takes no convolutions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

NARROWEST = 16  # channels, in and out; the first layer and the heads have fewer
POLYNOMIAL, ITERATIONS = (3.4445, -4.775, 2.0315), 5
ADAMW_RMS = 0.2  # of a typical step, in units of the rate


def orthogonalised(matrices: Sequence[Tensor]) -> list[Tensor]:
    """The same singular vectors, with singular values near 1. Those under a 500th of the norm stay small.

    Newton and Schulz's iteration runs on the Gram matrix, which for a 3D kernel is 27 times smaller. The matrices'
    shorter sides must be equal: they go through it as one batch, since a GPU would else wait for each small product.
    """
    are_tall = [matrix.shape[0] > matrix.shape[1] for matrix in matrices]
    grams = [
        matrix.T @ matrix if is_tall else matrix @ matrix.T for matrix, is_tall in zip(matrices, are_tall, strict=True)
    ]
    gram = torch.stack(grams).double()  # the iteration magnifies rounding, which TF32 would not survive
    squared_norms = gram.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-24)[:, None, None]
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    product, gram = identity * squared_norms.rsqrt(), gram / squared_norms
    constant, linear, square = POLYNOMIAL
    for _ in range(ITERATIONS):
        factor = torch.baddbmm(gram, gram, gram, beta=linear, alpha=square).add_(identity, alpha=constant)
        product, gram = factor.bmm(product), factor.bmm(gram).bmm(factor)
    parts = zip(matrices, product.to(matrices[0].dtype), are_tall, strict=True)
    return [matrix @ own.T if is_tall else own @ matrix for matrix, own, is_tall in parts]


class Muon(torch.optim.AdamW):
    """AdamW, but a wide layer's weights follow their orthogonalised Nesterov momentum, which decays by `betas[0]`."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        gradients = {}
        for group in self.param_groups:
            by_side: dict[int, list[Tensor]] = {}
            for weight in group["params"]:
                if weight.grad is not None and weight.ndim > 1 and min(weight.shape[:2]) >= NARROWEST:
                    by_side.setdefault(min(len(weight), weight.shape[1:].numel()), []).append(weight)
            for weights in by_side.values():
                self._move(group, weights)
                for weight in weights:
                    gradients[weight], weight.grad = weight.grad, None  # so that AdamW passes it over
        super().step()
        for weight, gradient in gradients.items():
            weight.grad = gradient
        return loss

    @torch.no_grad()
    def _move(self, group: dict[str, Any], weights: list[Any]) -> None:
        # A gradient scaler leaves unscaling and skipping to a fused optimiser, so that the host need not wait.
        scale, overflowed = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        is_sound, beta, matrices = None if overflowed is None else overflowed == 0, group["betas"][0], []
        for weight in weights:
            if not (state := self.state[weight]):  # AdamW loads no state that lacks a step
                state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
            gradient, momentum = weight.grad if scale is None else weight.grad / scale, state["exp_avg"]
            if is_sound is not None:
                gradient = torch.where(is_sound, gradient, momentum)
            matrices.append(gradient.lerp(momentum.lerp_(gradient, 1 - beta), beta).flatten(1))
        for weight, matrix in zip(weights, orthogonalised(matrices), strict=True):
            size = ADAMW_RMS * max(matrix.shape) ** 0.5 * (-1 if group["maximize"] else 1)
            change = matrix.reshape_as(weight).mul_(size).add_(weight, alpha=group["weight_decay"])
            weight.sub_(change if is_sound is None else change * is_sound, alpha=float(group["lr"]))
