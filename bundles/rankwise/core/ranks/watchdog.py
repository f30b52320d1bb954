"""A thread that notices signals, a dead launcher, a failed rank and a hang, even while the main thread is blocked."""

import faulthandler
import math
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rankwise.core.ranks import failure, heartbeat, world
from rankwise.core.ranks.heartbeat import STOP_SIGNALS

POLL_SECONDS = 0.25
# How long an orphaned rank may take to save. torchrun gives its ranks 30 seconds.
ORPHAN_SECONDS = 20.0
# How long a stop waits for a safe point while there is nothing to save, as in the middle of a huge case.
UNSAVED_STOP_SECONDS = 15.0
# After this long, a wait at start-up says what it is waiting for.
HINT_SECONDS = 60.0


class Watchdog:
    """`fail` and `stop_now` end the process; they are called from the watchdog's thread."""

    def __init__(
        self, hang_timeout_seconds: float, fail: Callable[[str, bool], None], stop_now: Callable[[str], None]
    ) -> None:
        self.hang_timeout_seconds = hang_timeout_seconds
        self.fail = fail
        self.stop_now = stop_now
        self.deadline = math.inf  # in `time.time()`
        self.closed = threading.Event()
        self.thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        # The shared store never answers if its host freezes, so another thread asks it.
        self.messenger = threading.Thread(target=self._pass_messages, name="messenger", daemon=True)
        self.shared_progress: int | None = None
        self.cause: str | None = None
        self.previous_handlers: dict[signal.Signals, Any] = {}
        self.since: dict[str, float] = {}
        self.seen_beats = self.seen_progress = -1

    def start(self, takes_signals: bool = True) -> None:
        heartbeat.has_unsaved_work = False
        heartbeat.request_stop(None)
        self.launcher = world.launcher_pid()
        self.signals, self.wakeup = socket.socketpair()
        if takes_signals and threading.current_thread() is threading.main_thread():
            self.wakeup.setblocking(False)
            self.previous_wakeup = signal.set_wakeup_fd(self.wakeup.fileno(), warn_on_full_buffer=False)
            for number in STOP_SIGNALS:
                self.previous_handlers[number] = signal.signal(number, lambda n, _: self._on_signal(n))
        self.thread.start()
        self.messenger.start()

    def close(self, restore_signals: bool = True) -> None:
        if not self.closed.is_set():
            self.closed.set()
            self.wakeup.send(b"\0")
            self.thread.join()
            self.messenger.join(ORPHAN_SECONDS)
            if self.previous_handlers:
                signal.set_wakeup_fd(self.previous_wakeup)
            self.signals.close()
            self.wakeup.close()
        while restore_signals and self.previous_handlers:
            signal.signal(*self.previous_handlers.popitem())

    @staticmethod
    def _on_signal(number: int) -> None:
        if number in STOP_SIGNALS:
            heartbeat.request_stop(signal.Signals(number).name)

    def _watch(self) -> None:
        while not self.closed.is_set():
            if select.select([self.signals], [], [], POLL_SECONDS)[0]:
                for number in self.signals.recv(64):
                    self._on_signal(number)
            self.check_deadline()
            orphaned = self.launcher is not None and os.getppid() != self.launcher
            if orphaned:
                heartbeat.request_stop("the launcher died")
            if self.cause:
                self.fail(self.cause, False)
            progress = heartbeat.beats if self.shared_progress is None else self.shared_progress
            stuck, self.seen_progress = progress == self.seen_progress, progress
            if self._lasted("orphaned", orphaned, ORPHAN_SECONDS if heartbeat.has_unsaved_work else 2.0):
                who = "The launcher died" if self.launcher != -1 else "Rank 0, the launcher or the network failed"
                self.fail(f"{who}. Run the same command again to continue.", True)
            if self._lasted(
                "stopping", bool(heartbeat.stop_reason) and not heartbeat.has_unsaved_work, UNSAVED_STOP_SECONDS
            ):
                self.stop_now(str(heartbeat.stop_reason))
            if wait := heartbeat.wait:
                self._check_wait(*wait)
            if self._lasted("stuck", stuck and not wait, self.hang_timeout_seconds):
                self._report_hang()

    def check_deadline(self) -> None:
        if time.time() > self.deadline:
            heartbeat.request_stop("max_minutes")

    def _lasted(self, name: str, holds: bool, seconds: float) -> bool:
        if not holds:
            self.since.pop(name, None)
        return holds and time.monotonic() - self.since.setdefault(name, time.monotonic()) > seconds

    def _check_wait(self, explain: Callable[[], str], began: float, most_seconds: float) -> None:
        limit, waited = min(most_seconds, self.hang_timeout_seconds), time.monotonic() - began
        if waited > limit:
            message = f"Gave up after {limit:g} seconds. {explain()}"
            threading.Thread(target=failure.first_cause, args=(message,), daemon=True).start()
            time.sleep(failure.HEAD_START_SECONDS)  # for the others to read it, as the store may go with us
            self.fail(message, True)
        if waited > HINT_SECONDS and self.since.get("hinted") != began:
            self.since["hinted"] = began
            with suppress(OSError, ValueError):
                print(f"Still waiting, for at most {limit:g} seconds. {explain()}", file=sys.stderr, flush=True)

    def _pass_messages(self) -> None:
        while not self.closed.wait(POLL_SECONDS):
            self.shared_progress = self._talk_to_other_ranks()

    def _talk_to_other_ranks(self) -> int | None:
        """Pass on a stop, learn of a failure, and return a number that changes while any rank makes progress."""
        beats, store = heartbeat.beats, world.shared_store()
        if store is None:
            return None
        self.cause = self.cause or failure.posted_cause()
        try:
            if heartbeat.stop_reason:
                store.set("stop", heartbeat.stop_reason)
            elif store.check(["stop"]):
                heartbeat.request_stop(store.get("stop").decode())
            moved, self.seen_beats = beats != self.seen_beats, beats
            return int(store.add("progress", int(moved)))
        except RuntimeError:
            # The shared store lives in the launcher or on rank 0. While the ranks still hear each other, they can save.
            heartbeat.request_stop("the launcher or rank 0 died")
            self.launcher = -1
            return None

    def _report_hang(self) -> None:
        rank = world.current().rank
        time.sleep(0.05 * min(rank, 20))  # keep the ranks' stacks apart on a shared terminal
        with suppress(OSError, ValueError):
            print(f"\nStacks of rank {rank}:", file=sys.__stderr__, flush=True)
            faulthandler.dump_traceback(2, all_threads=True)
        time.sleep(failure.HEAD_START_SECONDS)
        self.fail(
            f"No rank made progress for {self.hang_timeout_seconds:g} seconds; each rank's stack is above. "
            "If one step or one case really takes that long, raise hang_timeout_seconds.",
            rank == 0,
        )
