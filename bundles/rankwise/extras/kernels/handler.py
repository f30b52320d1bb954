"""The tuned kernels as a handler, which imports them only on a CPU."""

from typing import Any

from ignite.engine import Events


class CpuKernels:
    def __init__(self, network: Any) -> None:
        self.network = network

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.STARTED, self._use)

    def _use(self, engine: Any) -> None:
        if engine.state.device.type == "cpu":
            from rankwise.extras.kernels.accelerate import accelerate

            accelerate(self.network, engine.state.device)
