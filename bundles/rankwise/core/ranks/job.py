"""The life of one command: joining the other ranks, holding `output_dir`, and saying how it ended."""

import json
import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch

from rankwise import owned
from rankwise.core.ranks import failure, logs, process, resources, startup, world
from rankwise.core.ranks.heartbeat import EXIT_STOPPED
from rankwise.core.ranks.lease import Lease
from rankwise.core.ranks.watchdog import Watchdog
from rankwise.errors import Stopped, UserError, user_error_in
from rankwise.files import json_bytes, remove_partial_files
from rankwise.wording import counted

logger = logging.getLogger(__name__)


class Job:
    """The process's part in a run: its device, the other ranks, stop signals, and `status.json` and the log.

    Args:
        output_dir: held while the job is open. Left out, the job writes nothing and leaves signals alone.
        precision: auto, fp32, bf16 or fp16. Left out, each engine's `amp` decides, as in MONAI.
        resume: `never` refuses an `output_dir` that holds a run.
        max_minutes: when to ask for a stop.
    """

    active: ClassVar["Job | None"] = None
    task = "train"
    num_workers: int | str | None = None  # for a loader that leaves them to the job

    def __init__(
        self,
        output_dir: str | os.PathLike | None = None,
        device: str | torch.device = "auto",
        backend: str = "auto",
        precision: str | None = None,
        resume: str = "auto",
        max_minutes: float | None = None,
        hang_timeout_seconds: float = 1800,
    ) -> None:
        if precision not in (None, "auto", *resources.DTYPES):
            raise UserError(f"precision cannot be {precision!r}. Set it to auto, fp32, bf16 or fp16.")
        if resume not in ("auto", "never"):
            raise UserError(f"resume cannot be {resume!r}. Set it to auto or never.")
        for name, value in (("max_minutes", max_minutes or 1), ("hang_timeout_seconds", hang_timeout_seconds)):
            if type(value) not in (int, float) or not value > 0:
                raise UserError(f"{name} cannot be {value!r}. Set it to a number above 0.")
        self.output_dir: Any = None if output_dir is None else Path(output_dir)
        self.device_option, self.backend, self.precision_option = device, backend, precision
        self.resume, self.max_minutes, self.hang_timeout_seconds = resume, max_minutes, hang_timeout_seconds
        self.hosted = False  # a host application drives the engine, and owns the weights and the epochs
        self.step = 0
        self.reason = "completed"
        self._reports_status = False
        self._lease: Lease | None = None

    @cached_property
    def device(self) -> torch.device:
        return resources.choose_device(self.device_option)

    @staticmethod
    def or_default(job: "Job | None", device: str | torch.device) -> "Job":
        """The job that an engine runs in."""
        return Job.active or job or Job(device=device, hang_timeout_seconds=math.inf)

    @contextmanager
    def open(self) -> Iterator[None]:
        """Everything that happens inside ends in `status.json`. Inside an open job it does nothing."""
        if Job.active:
            yield
            return
        self.watchdog = Watchdog(self.hang_timeout_seconds, self._fail_now, self._stop_now)
        with ExitStack() as cleanup:
            Job.active = self
            cleanup.callback(setattr, Job, "active", None)
            cleanup.callback(self._release)
            self.watchdog.start(takes_signals=self.output_dir is not None)
            try:
                self._start(cleanup)
                yield
            except Stopped as stop:
                advice = "" if self.hosted else " Run the same command again to continue."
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
                self._leave("finished", self.reason)
            finally:  # a command keeps its handlers, since a second signal must not spoil its exit code
                self.watchdog.close(restore_signals=not process.is_ours)

    def divide_cores(self, trains: bool) -> None:
        """Give the cores of ranks that sit training out to the others, for the steps. All ranks must call this."""
        cores = resources.share(competes=trains).cores
        self.threads, self.workers = resources.divide_cores(cores, self.device, self.num_workers or 0)
        if trains and cores > self.cores:
            logger.info("The ranks that train take over the others' cores, and have %d each.", cores)

    @contextmanager
    def computing(self, threads: int | None = None) -> Iterator[None]:
        """For a stretch of heavy work, on `threads` of torch's. Left out, on all of the rank's cores."""
        if self.device.type == "cpu":
            process.tune_allocator()
        before = torch.get_num_threads()
        torch.set_num_threads(threads or resources.divide_cores(self.cores, self.device, 0)[0])
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def _start(self, cleanup: ExitStack) -> None:
        logs.to_console(cleanup)
        self.started = process.start_time()
        if self.max_minutes:
            self.watchdog.deadline = self.started + 60 * self.max_minutes
            self.watchdog.check_deadline()
        self.device = startup.join(self.device_option, self.backend)
        me = world.current()
        if self.device.type == "cuda":
            cleanup.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = not torch.backends.cudnn.deterministic
        if self.output_dir:
            world.from_leader(lambda: self._claim_output_dir(cleanup))
        self.cores = resources.share().cores
        self.threads, self.workers = resources.divide_cores(self.cores, self.device, self.num_workers or 0)
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self.threads)
        self.precision: Any = self.precision_option and resources.choose_precision(self.precision_option, self.device)
        logger.info(
            "Ranks: %d. Devices: %s. Precision: %s. Per rank: %s%s.",
            *(me.size, ", ".join(world.gather(str(self.device))), self.precision or "as amp says"),
            counted(self.threads, "thread"),
            "" if self.num_workers is None else f", {counted(self.workers, 'loader worker')}",
        )
        if self.precision == "bf16" and not resources.has_native_bf16(self.device):
            logger.warning("This device only emulates bf16, which is slower than fp32. Use --precision auto.")

    def _claim_output_dir(self, cleanup: ExitStack) -> None:
        status_path = self.output_dir / "status.json"
        used = status_path.exists() or any(self.output_dir.glob("checkpoints/*.pt"))
        if self.task == "train" and self.resume == "never" and used:
            raise UserError(
                f"output_dir {self.output_dir} already holds a run, and resume is never. "
                "Choose another output_dir, or pass --resume auto to continue it."
            )
        lost = f"output_dir {self.output_dir} was deleted, or another job took it over while this one was suspended."
        self._lease = Lease(self.output_dir, lambda: failure.die(lost, first=True))
        try:
            self._lease.acquire()
        except OSError as error:
            raise UserError(
                f"Cannot write to output_dir {self.output_dir}: {error.strerror}. Choose another."
            ) from None
        remove_partial_files(self.output_dir)
        remove_partial_files(self.output_dir / owned.RECEIPTS)
        logs.to_file(self.output_dir / f"{self.task}.log", cleanup)
        previous = self._previous_status(status_path)
        # A training run's status stands until training really goes on, whatever else is tried in its folder.
        if previous.get("task") != "train" or (self.task == "train" and previous.get("state") != "finished"):
            self.step = previous.get("step", 0)
            self.report_running()

    def _previous_status(self, path: Path) -> dict[str, Any]:
        """Empty if the file is absent or someone else's."""
        with suppress(OSError, ValueError, RecursionError):
            status = json.loads(path.read_bytes())
            if isinstance(status, dict) and status.keys() == {"state", "step", "reason", "task"}:
                return status
        return {}

    def report_running(self) -> None:
        self._reports_status = world.current().is_leader and self.output_dir is not None
        self._write_status("running", None)

    def _write_status(self, state: str, reason: str | None) -> None:
        if self._reports_status:
            status = {"state": state, "step": self.step, "reason": reason, "task": self.task}
            try:
                owned.write_json(self.output_dir / "status.json", status)
            except OSError:
                if reason is None:
                    raise
                owned.write_in_place(self.output_dir / "status.json", json_bytes({**status, "reason": reason[:500]}))

    def _at_step(self) -> str:
        return f" after step {self.step}" if self.task == "train" else ""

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
                with open(self.output_dir / f"{self.task}.log", "a", errors="backslashreplace") as log:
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
