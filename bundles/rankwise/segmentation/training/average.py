"""The option `ema_decay`: an average of the weights over the steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import IterationEvents
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel


class _OnHost(Tensor):
    """`AveragedModel` copies its count to the device in each step, which would make the host wait."""

    def to(self, *_: Any) -> Tensor:  # type: ignore[override]
        return self


class WeightAverage:
    """Keeps the mean of the weights after all steps so far, each `decay` times as heavy as the next.

    The initial weights have no part in it. Batch norm's statistics are averaged too. With no `decay` it does nothing.
    """

    def __init__(self, network: nn.Module, decay: float | None) -> None:
        self.network, self.decay = network, decay
        self.total = 0.0  # of the steps' shares, where the last has 1

    def attach(self, engine: Any) -> None:
        if self.decay:
            engine.add_event_handler(Events.STARTED, self._reset)  # a host may have loaded other weights
            engine.add_event_handler(IterationEvents.MODEL_COMPLETED, self._add)

    def _reset(self) -> None:
        self.total = 0.0

    def _copy_network(self, count: int) -> None:
        buffers = [x for name, x in self.network.named_buffers() if name.endswith(("running_mean", "running_var"))]
        weights = (*self.network.parameters(), *(nn.Parameter(x, requires_grad=False) for x in buffers))
        self.weights = nn.ParameterList(weight for weight in weights if weight.is_floating_point())
        self.average = AveragedModel(self.weights, multi_avg_fn=self._mix)
        self.average.n_averaged = torch.tensor(count).as_subclass(_OnHost)

    def _mix(self, means: Any, weights: Any, _: Any) -> None:
        torch._foreach_lerp_(means, weights, 1 / self.total)

    def _add(self, engine: Any) -> None:
        if not self.total:
            self._copy_network(0)
        self.total = self.total * self.decay ** getattr(engine.data_loader, "batch_scale", 1) + 1  # type: ignore[operator]
        self.average.update_parameters(self.weights)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the network has the average. A rank that sits training out keeps what it has."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for own, mean in zip(self.weights, self.average.parameters(), strict=True) if self.total else ():
            kept = own.detach().clone()
            own.detach().copy_(mean)
            mean.detach().copy_(kept)

    def state_dict(self) -> dict[str, Any]:
        return {"total": self.total, "means": list(self.average.parameters()) if self.total else []}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total = state["total"]
        if self.total:
            self._copy_network(1)
            for mean, saved in zip(self.average.parameters(), state["means"], strict=True):
                mean.detach().copy_(saved)
