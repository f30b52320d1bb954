"""The life of an open job: joining the other ranks, holding `output_dir`, and saying how it ended."""

import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from rankwise import owned
from rankwise.core.ranks import failure, logs, process, startup, world
from rankwise.core.ranks.heartbeat import EXIT_STOPPED
from rankwise.core.ranks.lease import Lease
from rankwise.core.ranks.watchdog import Watchdog
from rankwise.errors import Stopped, UserError, user_error_in
from rankwise.files import json_bytes, remove_partial_files

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, job: Any) -> None:
        self.job, self.folder = job, job.output_dir
        self._reports_status = False
        self._lease: Lease | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.watchdog = Watchdog(self.job.hang_timeout_seconds, self._fail_now, self._stop_now)
        with ExitStack() as cleanup:
            cleanup.callback(self._release)
            self.watchdog.start(takes_signals=self.folder is not None)
            try:
                self._start(cleanup)
                yield
            except Stopped as stop:
                advice = "" if self.job.hosted else " Run the same command again to continue."
                logger.info("Stopped%s (%s).%s", self._at_step(), stop, advice)
                self._leave("stopped", str(stop))
                stop.code = self.stopped_exit_code()
                raise
            except Exception as error:
                # The launcher answers a failure with SIGTERM, which must not cut off the message that explains it.
                self.watchdog.close(restore_signals=False)
                self._record_failure(failure.first_cause(failure.describe(error))[0])
                if cause := user_error_in(error):
                    raise cause from cause.__cause__
                raise
            else:
                self._leave("finished", self.job.reason)
            finally:  # a command keeps its handlers, since a second signal must not spoil its exit code
                self.watchdog.close(restore_signals=not process.is_ours)

    def _start(self, cleanup: ExitStack) -> None:
        logs.to_console(cleanup)
        # A queue's clock starts with the process, but a host may be far older than its run.
        self.job.started = psutil.Process().create_time() if process.is_ours else time.time()
        if self.job.max_minutes:
            self.watchdog.deadline = self.job.started + 60 * self.job.max_minutes
            self.watchdog.check_deadline()
        self.job.device = startup.join(self.job.device_option, self.job.backend)
        if self.job.device.type == "cuda":
            cleanup.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = not torch.backends.cudnn.deterministic
        if self.folder:
            world.from_leader(lambda: self._claim_output_dir(cleanup))
        self.job.join()
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self.job.threads)

    def _claim_output_dir(self, cleanup: ExitStack) -> None:
        status_path = self.folder / "status.json"
        used = status_path.exists() or any(self.folder.glob("checkpoints/*.pt"))
        if self.job.task == "train" and self.job.resume == "never" and used:
            raise UserError(
                f"output_dir {self.folder} already holds a run, and resume is never. "
                "Choose another output_dir, or pass --resume auto to continue it."
            )
        lost = f"output_dir {self.folder} was deleted, or another job took it over while this one was suspended."
        self._lease = Lease(self.folder, lambda: failure.die(lost, first=True))
        try:
            self._lease.acquire()
        except OSError as error:
            raise UserError(f"Cannot write to output_dir {self.folder}: {error.strerror}. Choose another.") from None
        remove_partial_files(self.folder)
        remove_partial_files(self.folder / owned.RECEIPTS)
        logs.to_file(self.folder / f"{self.job.task}.log", cleanup)
        if previous := self._previous_status(status_path):
            self.job.found_run(status_path, previous["task"])
        # A training run's status stands until training really goes on, whatever else is tried in its folder.
        if previous.get("task") != "train" or (self.job.task == "train" and previous.get("state") != "finished"):
            self.job.step = previous.get("step", 0)
            self.report_running()

    def _previous_status(self, path: Path) -> dict[str, Any]:
        """Empty if the file is absent or someone else's."""
        with suppress(OSError, ValueError, RecursionError):
            status = json.loads(path.read_bytes())
            if isinstance(status, dict) and status.keys() == {"state", "step", "reason", "task"}:
                return status
        return {}

    def report_running(self) -> None:
        self._reports_status = world.current().is_leader and self.folder is not None
        self._write_status("running", None)

    def _write_status(self, state: str, reason: str | None) -> None:
        if self._reports_status:
            status = {"state": state, "step": self.job.step, "reason": reason, "task": self.job.task}
            try:
                owned.write_json(self.folder / "status.json", status)
            except OSError:
                if reason is None:
                    raise
                owned.write_in_place(self.folder / "status.json", json_bytes({**status, "reason": reason[:500]}))

    def _at_step(self) -> str:
        return f" after step {self.job.step}" if self.job.task == "train" else ""

    def _leave(self, state: str, reason: str) -> None:
        self._write_status(state, reason)
        self.watchdog.close(restore_signals=False)
        self._release()
        world.disconnect()

    def _release(self) -> None:
        if self._lease:
            self._lease.release()

    def _record_failure(self, message: str) -> None:
        with suppress(OSError):  # the cause may be a full disk
            if self._reports_status:
                with open(self.folder / f"{self.job.task}.log", "a", errors="backslashreplace") as log:
                    print(time.strftime("%Y-%m-%d %H:%M:%S"), "ERROR", message, file=log)
        with suppress(OSError):
            self._write_status("failed", message)

    def _fail_now(self, message: str, first: bool) -> None:
        self._record_failure(message)
        self._release()
        failure.die(message, first=first)

    def _stop_now(self, reason: str) -> None:
        self._write_status("stopped", reason)
        self._release()
        os._exit(self.stopped_exit_code())

    @staticmethod
    def stopped_exit_code() -> int:
        """torchrun and spawn take any other status for a failure, and torchrun would restart the job."""
        return 0 if world.current().launcher in ("torchrun", "spawn") else EXIT_STOPPED
