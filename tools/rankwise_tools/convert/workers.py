"""A process for each piece of work, so that a decoder that crashes, or memory that runs out, costs only that piece."""

import multiprocessing
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from tqdm import tqdm

from rankwise.errors import UserError


def _serve(function: Callable[[Any], Any], item: Any, pipe: Connection, ours: Sequence[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    for other in ours:  # or a parent that is killed would leave us waiting for a reader
        other.close()
    try:
        result = function(item)
    except UserError as error:
        result = UserError(str(error))
    except OSError as error:
        result = UserError(f"Cannot use {error.filename}: {error.strerror}. Mend that, and run this again.")
    except MemoryError:
        result = UserError("it is too large for the memory that is free. Lower --num_workers, or ask for more.")
    except Exception as error:
        traceback.print_exc()
        result = UserError(f"convert failed on it, with {error!r}. Please report that, with the lines above.")
    with suppress(BrokenPipeError):  # the parent was killed
        pipe.send(result)


def _result(pipe: Connection, process: Any) -> Any:
    try:
        return pipe.recv()
    except (EOFError, OSError):
        process.join()
        if process.exitcode == -signal.SIGKILL:
            return UserError("its process was killed, as when memory runs out. Lower --num_workers, or ask for more.")
        return UserError(f"its process crashed (status {process.exitcode}), as a damaged file can make a decoder do.")
    finally:
        process.join()
        pipe.close()


def each(
    function: Callable[[Any], Any], items: Sequence[Any], workers: int, doing: str, weights: Sequence[int] = ()
) -> list[Any]:
    """`map`, with progress. Where an item fails, its result is the `UserError` that says why."""
    results: list[Any] = [None] * len(items)
    weights = weights or [1] * len(items)
    with tqdm(desc=doing, total=sum(weights), disable=not items, mininterval=0.2 if sys.stderr.isatty() else 10) as bar:
        for index, result in _unordered(function, items, workers):
            results[index] = result
            bar.update(weights[index])
    return results


def _unordered(function: Callable[[Any], Any], items: Sequence[Any], workers: int) -> Iterator[tuple[int, Any]]:
    context, started = multiprocessing.get_context("fork"), 0
    running: dict[Any, tuple[int, Any]] = {}
    try:
        while running or started < len(items):
            while len(running) < workers and started < len(items):
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(target=_serve, args=(function, items[started], theirs, [ours, *running]))
                process.start()
                theirs.close()
                running[ours] = started, process
                started += 1
            for pipe in wait(list(running)):
                index, process = running.pop(pipe)
                yield index, _result(pipe, process)  # type: ignore[arg-type]
    finally:
        for _, process in running.values():
            process.kill()
            process.join()


def in_batches(function: Callable[[Any], Any], items: Sequence[Any], workers: int, doing: str, size: int) -> list[Any]:
    """`each`, for work that is too small for a process of its own. A batch that fails is done again item by item.

    With no `workers` it is done here, and quietly.
    """

    def attempt(item: Any) -> Any:
        try:
            return function(item)
        except UserError as error:
            return UserError(str(error))

    if not workers:
        return list(map(attempt, items))
    batches = [items[start : start + size] for start in range(0, len(items), size)]
    done = each(lambda batch: list(map(attempt, batch)), batches, workers, doing, list(map(len, batches)))
    return [
        result
        for batch, results in zip(batches, done, strict=True)
        for result in (each(function, batch, workers, doing) if isinstance(results, UserError) else results)
    ]
