"""MONAI's own handlers on several ranks."""

from collections.abc import Iterator, Sequence
from typing import Any

from ignite.engine import Engine

from rankwise.core.ranks import world

# MetricsSaver and EarlyStopHandler are not among them: the other ranks would wait for ever.
WRITERS = ("StatsHandler", "TensorBoardHandler", "MLFlowHandler", "CheckpointSaver", "LogfileHandler")


def every_handler(handlers: Sequence[Any]) -> Iterator[Any]:
    """With those that they hold in turn, as `handlers`."""
    for handler in handlers:
        yield handler
        if isinstance(inner := getattr(handler, "handlers", None), list | tuple):
            yield from every_handler(inner)


class ByRank:
    """Attaches the handlers that only write on rank 0, and all others on every rank, wherever they stand in the list.

    Args:
        writers: names of further classes that only write. Subclasses count too.
    """

    def __init__(self, handlers: Sequence[Any], writers: Sequence[str] = ()) -> None:
        self.handlers = handlers
        self.writers = {*WRITERS, *writers}

    def attach(self, engine: Engine) -> None:
        for handler in self.handlers:
            only_writes = any(kind.__name__ in self.writers for kind in type(handler).__mro__)
            if world.current().is_leader or not only_writes:
                handler.attach(engine)
