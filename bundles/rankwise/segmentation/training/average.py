"""The option `ema_decay`: an average of the weights over the steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import IterationEvents
from torch import Tensor, nn


class WeightAverage:
    """A handler that keeps the mean of the weights after all steps so far, each `decay` times as heavy as the next.

    The initial weights have no part in it, as they would for thousands of steps in torch's `AveragedModel`. Batch
    norm's statistics are averaged too. With `decay` 0 it does nothing.
    """

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.network, self.decay = network, decay
        self._reset()

    def attach(self, trainer: Any) -> None:
        if self.decay:
            trainer.add_event_handler(Events.STARTED, self._reset)  # a host may have loaded other weights
            trainer.add_event_handler(IterationEvents.MODEL_COMPLETED, self._add)

    def _reset(self) -> None:
        self.total = 0.0  # of the steps' shares, where the last has 1
        self.means: list[Tensor] = []

    def _weights(self) -> list[Tensor]:
        statistics = [x for name, x in self.network.named_buffers() if name.endswith(("running_mean", "running_var"))]
        return [weight.detach() for weight in (*self.network.parameters(), *statistics) if weight.is_floating_point()]

    def _add(self) -> None:
        self.total = self.total * self.decay + 1
        if self.means:
            torch._foreach_lerp_(self.means, self._weights(), 1 / self.total)
        else:
            self.means = [weight.clone() for weight in self._weights()]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the network has the average. A rank that sits training out has none, and keeps what it has."""
        weights = self._weights() if self.means else []
        own = [weight.clone() for weight in weights]
        try:
            _copy(weights, self.means)
            yield
        finally:
            _copy(weights, own)

    def state_dict(self) -> dict[str, Any]:
        return {"total": self.total, "means": self.means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total = state["total"]
        self.means = [torch.empty_like(weight) for weight in self._weights()] if state["means"] else []
        _copy(self.means, state["means"])


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
