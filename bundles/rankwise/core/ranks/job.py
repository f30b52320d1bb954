"""What the components of one run share."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch

from rankwise.core.ranks import process, resources, world
from rankwise.errors import UserError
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
        self.step, self.started = 0, 0.0
        self.reason = "completed"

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
        from rankwise.core.ranks.supervisor import Supervisor  # a host that only builds the engines needs none of it

        self.supervisor, Job.active = Supervisor(self), self
        try:
            with self.supervisor.watching():
                yield
        finally:
            Job.active = None

    def join(self) -> None:
        """Settle the cores and the precision with the other ranks."""
        self.cores = resources.share().cores
        self.threads, self.workers = resources.divide_cores(self.cores, self.device, self.num_workers or 0)
        self.precision: Any = self.precision_option and resources.choose_precision(self.precision_option, self.device)
        logger.info(
            "Ranks: %d. Devices: %s. Precision: %s. Per rank: %s%s.",
            *(world.current().size, ", ".join(world.gather(str(self.device))), self.precision or "as amp says"),
            counted(self.threads, "thread"),
            "" if self.num_workers is None else f", {counted(self.workers, 'loader worker')}",
        )
        if self.precision == "bf16" and not resources.has_native_bf16(self.device):
            logger.warning("This device only emulates bf16, which is slower than fp32. Use --precision auto.")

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

    def found_run(self, status: Path, task: str) -> None:
        """Called on rank 0 if `output_dir` has been used before."""
