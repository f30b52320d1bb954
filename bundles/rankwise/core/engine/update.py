"""From a gradient to new weights, with no question put to the device."""

from typing import Any

import torch
from torch import Tensor, nn

from rankwise.core.ranks import world


class Update:
    """Clips and steps. Under an enabled `scaler`, all of `group` skip a step that is not finite on any rank."""

    def __init__(
        self,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
        max_grad_norm: float | None,
        group: Any,
    ) -> None:
        self.network, self.optimizer, self.scaler = network, optimizer, scaler
        self.max_grad_norm, self.group = max_grad_norm, group
        self.buffers = [b for b in network.buffers() if b.is_floating_point() and scaler.is_enabled()]
        self.sound_buffers = [buffer.clone() for buffer in self.buffers]
        for parameter, state in optimizer.state.items():
            for key, value in state.items():
                # Fused kernels walk raw memory, so a moment must lie in memory as its parameter does.
                if isinstance(value, Tensor) and value.shape == parameter.shape and value.ndim > 1:
                    state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        # Fused SGD allocates its momentum unset, and leaves it so when the scaler skips the first step, as is usual.
        for part in optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) and scaler.is_enabled() else ():
            for parameter in part["params"] if part["momentum"] and part["fused"] else ():
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))

    def __call__(self, loss: Tensor) -> Tensor:
        """`loss` is this rank's share. Returns the norm that the gradient had."""
        parameters = [parameter for parameter in self.network.parameters() if parameter.grad is not None]
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        if self.scaler.is_enabled():
            fault = loss * 0  # NaN unless the loss is finite
            world.sum_over(self.group, fault)
            gradients[0].add_(fault)  # the scaler looks only at gradients
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm(gradients)
        if self.max_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.max_grad_norm, norm)
        self.scaler.step(self.optimizer)
        if self.scaler.is_enabled():
            self._adapt_scale(fault == 0)
        return norm

    def _adapt_scale(self, loss_is_finite: Tensor) -> None:
        """A forward pass that overflowed says nothing of the scale, which one bad case would else wear down to zero."""
        one = torch.ones((), device=loss_is_finite.device)
        before = self.scaler.scale(one)
        self.scaler.update()
        self.scaler.update(torch.where(loss_is_finite, self.scaler.scale(one), before))
        for buffer, sound in zip(self.buffers, self.sound_buffers, strict=True):  # BatchNorm has taken that pass in
            buffer.copy_(sound.copy_(torch.where(loss_is_finite, buffer, sound)))
