"""The life of one command: joining the other ranks, holding `output_dir`, and saying how it ended."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from rankwise import owned
from rankwise.core.ranks import failure, logs, process, resources, startup, world
from rankwise.core.ranks.clock import Clock
from rankwise.core.ranks.heartbeat import EXIT_STOPPED
from rankwise.core.ranks.lease import Lease
from rankwise.core.ranks.watchdog import Watchdog
from rankwise.errors import Stopped, UserError, user_error_in
from rankwise.files import json_bytes, remove_partial_files
from rankwise.reading import read_json
from rankwise.segmentation.options import Options
from rankwise.wording import counted

logger = logging.getLogger(__name__)

RUN_FILES: tuple[str, ...] = ("run.json", "split.json", "metrics.jsonl", "diagnosis.json", "validation.json")
RUN_FILES += ("validation_best.json", "report.html", "mlflow.json")
MODEL_FILES = ("model.pt", "model_final.pt", "plan.json")


class Job:
    """What all components of a run share. `task` is train, evaluate or inference."""

    def __init__(self, options: Options, task: str, backend: str = "auto") -> None:
        self.options = options
        self.task = task
        self.backend = backend
        self.output_dir = Path(options.output_dir)
        root = Path(options.bundle_root)
        self.models_dir = (root if self.output_dir == root / "eval" else self.output_dir) / "models"
        self.hosted = True  # a host application drives the engine, and owns the weights and the epochs
        self.provenance: dict[str, Any] = {}  # for `run.json`
        self.tracking: dict[str, Any] = {}  # what `--tracking` has added to the config
        self.step = 0
        self.clock = Clock()
        self.is_open = False
        self.reason = "completed"
        self._reports_status = False
        self._lease: Lease | None = None

    @cached_property
    def device(self) -> torch.device:
        return resources.choose_device(self.options.device)

    @contextmanager
    def open(self) -> Iterator[None]:
        """Everything that happens inside ends in `status.json`. Opening an open job does nothing."""
        if self.is_open:
            yield
            return
        self.watchdog = Watchdog(self.options.hang_timeout_seconds, self._fail_now, self._stop_now)
        with ExitStack() as cleanup:
            self.is_open = True
            cleanup.callback(setattr, self, "is_open", False)
            cleanup.callback(self._release)
            self.watchdog.start()
            try:
                self._start(cleanup)
                yield
            except Stopped as stop:
                advice = "" if self.hosted else " Run the same command again to continue."
                logger.info("Stopped%s (%s).%s", self._at_step(), stop, advice)
                self._leave("stopped", str(stop))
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
        self.threads, self.workers = resources.divide_cores(cores, self.device, self.options.num_workers)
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

    def describe(self, component: object) -> Any:
        """The config that built `component`, or that of an id, as `rankwise.described` has it, or None."""
        return None

    def _start(self, cleanup: ExitStack) -> None:
        options = self.options
        logs.to_console(cleanup)
        self.started = process.start_time()
        if options.max_minutes:
            self.watchdog.deadline = self.started + 60 * options.max_minutes
        self.device = startup.join(options.device, self.backend)
        me = world.current()
        if self.device.type == "cuda":
            cleanup.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = not torch.backends.cudnn.deterministic
        world.from_leader(lambda: self._claim_output_dir(cleanup))
        self.cores = resources.share().cores
        self.threads, self.workers = resources.divide_cores(self.cores, self.device, options.num_workers)
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self.threads)
        self.precision = resources.choose_precision(options.precision, self.device)
        logger.info(
            "Ranks: %d. Devices: %s. Precision: %s. Per rank: %s, %s.",
            *(me.size, ", ".join(world.gather(str(self.device))), self.precision),
            *(counted(self.threads, "thread"), counted(self.workers, "loader worker")),
        )
        if self.precision == "bf16" and not resources.has_native_bf16(self.device):
            logger.warning("This device only emulates bf16, which is slower than fp32. Use --precision auto.")

    def _claim_output_dir(self, cleanup: ExitStack) -> None:
        status_path = self.output_dir / "status.json"
        used = status_path.exists() or any(self.output_dir.glob("checkpoints/*.pt"))
        if self.task == "train" and self.options.resume == "never" and used:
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
        try:
            status = read_json(path)
        except UserError:
            return {}
        if not (isinstance(status, dict) and status.keys() == {"state", "step", "reason", "task"}):
            return {}
        if not owned.receipt(path):
            run = [*map(self.output_dir.joinpath, RUN_FILES), *map(self.models_dir.joinpath, MODEL_FILES)]
            owned.inherit([*(run if status["task"] == "train" else ()), path])
            logger.info("The files here have no receipts, so any that is replaced is kept in %s/.", owned.RECEIPTS)
        return status

    def report_running(self) -> None:
        self._reports_status = world.current().is_leader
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
