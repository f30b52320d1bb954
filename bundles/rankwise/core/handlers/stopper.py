"""Stopping a run where it can go on."""

from typing import Any

from rankwise.core.engine.events import on_begin, pause_when
from rankwise.core.ranks import heartbeat, world
from rankwise.errors import Stopped


class Stopper:
    """Stops all ranks after the same step, once the open `Job` of any has had a signal or used its `max_minutes`."""

    def attach(self, engine: Any) -> None:
        on_begin(engine, lambda _: setattr(heartbeat, "has_unsaved_work", True))
        pause_when(engine, lambda: heartbeat.stop_reason, self._stop)

    @staticmethod
    def _stop() -> None:
        raise Stopped(next(filter(None, world.gather(heartbeat.stop_reason))))
