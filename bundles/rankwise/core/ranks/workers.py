"""Worker processes that serve one rank: deaf to the job's stop signals, and never outliving the rank."""

import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils import signal_handling

from rankwise.core.ranks import world
from rankwise.core.ranks.heartbeat import STOP_SIGNALS


class _Calls(Dataset):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, argument: Any) -> Any:
        return self.function(argument)


def _obey_only(parent: int) -> None:
    while os.getppid() == parent:
        received = signal.sigtimedwait(STOP_SIGNALS, 1.0)
        if received and received.si_pid == parent:
            break
    os._exit(0)


def _start_worker(rank: world.World, parent: int, _: int) -> None:
    world.inherit(rank)
    signal.set_wakeup_fd(-1)
    # Launchers signal a rank's whole process group. A worker that died of it would fail the rank before it could save.
    if hasattr(signal, "sigtimedwait"):
        threading.Thread(target=_obey_only, args=(parent,), daemon=True).start()


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Children inherit the mask, so there is no moment at which a signal could kill them."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def in_workers(
    function: Callable[[Any], Any], arguments: Iterable[Any], workers: int, prefetch: int = 2, pin_memory: bool = False
) -> Generator[Any, None, None]:
    """`map`, in order, with `prefetch` results a worker made ahead. With no workers it runs in this process."""
    if workers == 0:
        yield from map(function, arguments)
        return
    on_child = signal.getsignal(signal.SIGCHLD)
    with _stop_signals_blocked(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        results: Any = iter(
            DataLoader(
                _Calls(function),
                batch_size=None,
                sampler=arguments,
                num_workers=workers,
                collate_fn=lambda result: result,
                prefetch_factor=prefetch,
                pin_memory=pin_memory,
                multiprocessing_context="fork",
                worker_init_fn=partial(_start_worker, world.current(), os.getpid()),
            )
        )
    try:
        for result in results:  # noqa: UP028  (`yield from` would look for a `close` that the iterator lacks)
            yield result
    except (OSError, EOFError) as error:  # a worker that dies while handing a sample over shows as a broken socket
        time.sleep(0.5)
        if dead := [worker.pid for worker in results._workers if not worker.is_alive()]:
            raise RuntimeError(f"DataLoader worker (pid {dead[0]}) exited unexpectedly.") from error
        raise
    finally:
        results._shutdown_workers()
        if signal.getsignal(signal.SIGCHLD) is not on_child and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGCHLD, on_child)  # torch sets its own with the first loader, and leaves it
            signal_handling._SIGCHLD_handler_set = False
