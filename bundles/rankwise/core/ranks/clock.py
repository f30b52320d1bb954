"""Where one rank's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

STEP_PARTS = ("data", "compute", "communication", "waiting", "saving", "other", "halo_exchange")
PARTS = ("start_up", "data", "compute", "communication", "waiting", "validating", "saving", "other", "halo_exchange")


class Clock:
    """Seconds by activity. An inner activity's time is not counted again in the one around it."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._activities: list[str] = []
        self._since = 0.0

    def _settle(self) -> None:
        now = time.perf_counter()
        if self._activities:
            self.seconds[self._activities[-1]] += now - self._since
        self._since = now

    @contextmanager
    def measure(self, activity: str) -> Iterator[None]:
        self._settle()
        self._activities.append(activity)
        try:
            yield
        finally:
            self._settle()
            self._activities.pop()

    def read(self) -> dict[str, float]:
        self._settle()
        return dict(self.seconds)

    def move(self, seconds: float, source: str, target: str) -> None:
        self.seconds[source] -= seconds
        self.seconds[target] += seconds


clock = Clock()  # this rank's


class Mark:
    """A point in the device's own time, which on CUDA lags the host's. Making one does not wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self.time = time.perf_counter()
        self.event: Any = None
        if device.type != "cpu":
            self.event = getattr(torch, device.type).Event(enable_timing=True)
            self.event.record()

    def seconds_until(self, later: "Mark") -> float:
        if self.event is None:
            return later.time - self.time
        later.event.synchronize()
        return float(self.event.elapsed_time(later.event)) / 1000
