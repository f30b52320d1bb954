"""MONAI's own handlers on several ranks, and across a resume."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from ignite.handlers import Checkpoint
from ignite.handlers.checkpoint import BaseSaveHandler
from monai import handlers as stock

from rankwise.core.engine.events import on_begin
from rankwise.core.ranks import world
from rankwise.files import atomic, serialise

# MetricsSaver and EarlyStopHandler are not among them: the other ranks would wait for ever.
WRITERS = ("StatsHandler", "TensorBoardHandler", "MLFlowHandler", "CheckpointSaver", "LogfileHandler")


def every_handler(handlers: Sequence[Any]) -> Iterator[Any]:
    """With those that they hold in turn, as `handlers` or in their `validator`."""
    for handler in handlers:
        yield handler
        holder = handler.validator if isinstance(handler, stock.ValidationHandler) else handler
        if isinstance(inner := getattr(holder, "handlers", None), list | tuple):
            yield from every_handler(inner)


def _attributes(owner: Any, *names: str) -> Any:
    def load(state: dict[str, Any]) -> None:
        for name, value in state.items():
            if isinstance(held := getattr(owner, name), dict):  # it may be a defaultdict
                held.clear()
                held.update({key: list(values) for key, values in value.items()})
            else:
                setattr(owner, name, list(value) if isinstance(value, list) else value)

    return SimpleNamespace(state_dict=lambda: {name: getattr(owner, name) for name in names}, load_state_dict=load)


def _holder(handler: Any) -> Any:
    """MONAI's handlers have no `state_dict`, or one that only a pickle can hold."""
    match handler:
        case stock.EarlyStopHandler():
            return handler._handler
        case stock.LrScheduleHandler():
            return handler.lr_scheduler
        case stock.CheckpointSaver():
            return handler._key_metric_checkpoint
        case stock.ValidationHandler(validator=validator) if validator:
            return _attributes(validator.state, "best_metric", "best_metric_epoch")
        case stock.MetricLogger():
            return _attributes(handler, "loss", "metrics", "iteration")
    return handler


def with_state(handlers: Sequence[Any]) -> dict[str, Any]:
    """What holds the handlers' states, by class and count, so that other handlers may come and go around them."""
    found: dict[str, Any] = {}
    for handler in every_handler(handlers):
        if hasattr(holder := _holder(handler), "state_dict") and hasattr(holder, "load_state_dict"):
            names = (f"{type(handler).__name__} {count}" for count in itertools.count(1))
            found[next(name for name in names if name not in found)] = holder
    return found


class _WholeFiles(BaseSaveHandler):
    """For `CheckpointSaver`, whose own saver deletes the best weights first and then writes in place."""

    def __init__(self, saver: Any) -> None:
        self.dirname, self.filename = saver.dirname, saver.filename

    def __call__(self, checkpoint: Any, filename: str, metadata: Any = None) -> None:
        with atomic(self.dirname / (self.filename or filename)) as file:
            file.write(serialise(checkpoint))

    def remove(self, filename: str) -> None:
        if not self.filename:  # a resumed run may remove one again
            (self.dirname / filename).unlink(missing_ok=True)


class ByRank:
    """Attaches the handlers that only write on rank 0, and all others on every rank, wherever they stand in the list.

    Args:
        writers: names of further classes that only write. Subclasses count too, as does any with a `SummaryWriter`.
    """

    def __init__(self, handlers: Sequence[Any], writers: Sequence[str] = ()) -> None:
        self.handlers = handlers
        self.writers = {*WRITERS, *writers}

    def attach(self, engine: Any) -> None:
        for handler in self.handlers:
            parts = list(getattr(handler, "__dict__", {}).values())
            boards = [part for part in parts if type(part).__name__ == "SummaryWriter"]
            only_writes = boards or any(kind.__name__ in self.writers for kind in type(handler).__mro__)
            if only_writes and not world.current().is_leader:
                for board in boards:
                    _discard(board)
                continue
            for part in parts if isinstance(handler, stock.CheckpointSaver) else ():
                if isinstance(part, Checkpoint):
                    part.save_handler = _WholeFiles(part.save_handler)  # type: ignore[assignment]
            if isinstance(handler, stock.ValidationHandler) and handler.exec_at_start:
                handler.exec_at_start = False  # a resumed run must not do that again
                on_begin(engine, lambda engine, own=handler: engine.state.iteration or own.validator.run(0))  # type: ignore[misc]
            handler.attach(engine)


def _discard(board: Any) -> None:
    """A `SummaryWriter` makes its file as soon as it is built."""
    with suppress(AttributeError, FileNotFoundError):
        path = board.file_writer.event_writer._file_name
        board.close()
        os.remove(path)
