"""The one trainer of all bundles. It owns the step; everything else is a handler."""

import importlib.util
import logging
import math
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from ignite.engine import EventEnum, Events
from monai.engines import IterationEvents, SupervisedTrainer
from monai.inferers import Inferer
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from rankwise.engine.gradient import Gradient
from rankwise.engine.objective import Objective
from rankwise.errors import Stopped, UserError
from rankwise.job import Job
from rankwise.networks.accelerate import accelerate
from rankwise.plan.build import check_patch_size
from rankwise.plan.planner import Planner
from rankwise.runtime import pulse, world
from rankwise.runtime.allocator import tune_process
from rankwise.runtime.seeds import derive
from rankwise.sampling.loaders import PatchLoader

logger = logging.getLogger(__name__)

# Compiling takes a minute or two on a GPU, which a few percent of this many steps repay.
STEPS_TO_REPAY_COMPILING = 10_000


class TrainingEvents(EventEnum):
    READY = "ready"  # after STARTED, if the run is not finished already


@dataclass
class Step:
    """A finished step, the same on all ranks. The lists have an entry for each rank that trains."""

    loss: float
    seconds: float
    data_seconds: list[float]
    compute_seconds: list[float]
    sync_seconds: list[float]


def _start_momentum_at_zero(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD allocates its momentum unset, and leaves it so when the scaler skips the first step, as is usual."""
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) else ():
        for parameter in group["params"] if group["momentum"] and group["fused"] else ():
            optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


class Trainer(SupervisedTrainer):
    """One iteration is one optimiser step on the global batch.

    Handlers see ignite's usual events, and `Events.INTERRUPT` when the job is stopped. After a step, `state.last_step`
    is its `Step`, and `state.output` is `[{"loss": ...}]`, as MONAI's handlers expect.

    Args:
        max_grad_norm: clip the global gradient's norm to this.
        ddp: arguments for `DistributedDataParallel`.
    """

    def __init__(
        self,
        job: Job,
        planner: Planner,
        max_epochs: int,
        train_data_loader: PatchLoader,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_function: Any,
        inferer: Inferer | None = None,
        train_handlers: Sequence[Any] = (),
        max_grad_norm: float | None = None,
        ddp: dict[str, Any] | None = None,
    ) -> None:
        self.objective = Objective(loss_function, train_data_loader.plan.ignores_voxels, network)
        super().__init__(
            job.device,
            max_epochs,
            train_data_loader,  # type: ignore[arg-type]
            network,
            optimizer,
            self.objective,
            inferer=inferer,
            event_names=[TrainingEvents],
            decollate=False,
        )
        self.job, self.planner, self.loader = job, planner, train_data_loader
        self.max_grad_norm = max_grad_norm
        self.ddp = ddp or {}
        self.state.epoch_is_open = self.state.is_resumed = self.state.is_finished = False
        self.state.scores = {}  # by epoch
        self.state.summary = None  # of the validation that has just ended
        self.state.extension = None  # the epochs and learning rate of a run that is being extended
        self._register_handlers(train_handlers)

    def run(self) -> None:  # type: ignore[override]
        """Train from where `state` stands. ignite's loop cannot resume between an epoch's last step and its end."""
        job, state = self.job, self.state
        with job.open():
            self.planner.confirm()
            check_patch_size(self.network, self.loader.plan.patch_size)
            state.epoch_length = self.loader.steps_per_epoch
            self.should_terminate = False
            self.grad_scaler = torch.amp.GradScaler(job.device.type, enabled=job.precision == "fp16")
            self.fire_event(Events.STARTED)
            if state.is_finished:
                return
            job.report_running()
            if self.loader.training_ranks > 1:
                world.first_ranks(self.loader.training_ranks)  # a fault in connecting must not wait for the caching
            self.loader.prepare()
            self._set_up()
            self.fire_event(TrainingEvents.READY)
            if job.device.type == "cpu":
                tune_process()
            job.watchdog.has_unsaved_work = True
            try:
                with job.clock.measure("other"):
                    self._run_epochs()
                    self.fire_event(Events.COMPLETED)
            except Stopped:
                self.fire_event(Events.INTERRUPT)
                raise

    def interrupt(self) -> None:
        """Federated learning's way to abort a round."""
        self.terminate()

    def _set_up(self) -> None:
        job, loader, options = self.job, self.loader, self.job.options
        ranks, batch = loader.training_ranks, loader.global_batch_size
        most = math.ceil(batch / ranks)
        micro = most if options.micro_batch_size == "auto" else min(most, options.micro_batch_size)
        logger.info(
            "Batch: global %d, per rank %s, micro %d. %d training cases; %d epochs of %d steps.",
            *(batch, most if batch % ranks == 0 else f"{most - 1} to {most}", micro, len(loader.dataset.data)),
            *(self.state.max_epochs, self.state.epoch_length),
        )
        self._warn(ranks)
        accelerate(self.network, job.device)
        self.objective.to(job.device)
        if self.grad_scaler.is_enabled():
            _start_momentum_at_zero(self.optimizer)
        for module in self.network.modules():
            if options.gradient_checkpointing and hasattr(module, "use_checkpoint"):
                module.use_checkpoint = True  # type: ignore[assignment]
        group = world.first_ranks(ranks) if ranks > 1 else None
        self.gradient = None
        if loader.slots:
            self.gradient = Gradient(
                *(self.network, self.objective, self.inferer, self.grad_scaler),
                device=job.device,
                precision=job.precision,
                slots=loader.slots,
                global_batch_size=batch,
                micro_batch_size=micro,
                group=group,
                ddp=self.ddp,
                compile=self._should_compile(),
            )

    def _warn(self, training_ranks: int) -> None:
        size = world.current().size
        if training_ranks < size:
            logger.warning(
                "The global batch of %d leaves %d of %d ranks out of training; they only cache and validate. "
                "Set global_batch_size to %d, or start %d ranks.",
                *(training_ranks, size - training_ranks, size, size, training_ranks),
            )
        if any(
            isinstance(module, _BatchNorm)
            or (isinstance(module, _DropoutNd) and module.p > 0)
            or getattr(module, "drop_prob", 0)
            for module in self.network.modules()
        ):
            logger.warning(
                "The network has BatchNorm or dropout, so results depend on the number of ranks and on "
                "micro_batch_size. Instance or group norm does not."
            )

    def _should_compile(self) -> bool:
        if self.job.options.compile != "auto":
            return bool(self.job.options.compile)
        remaining = self.state.max_epochs * self.state.epoch_length - self.state.iteration
        can = self.job.device.type == "cuda" and importlib.util.find_spec("triton") is not None
        has_compiler = bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))  # Triton needs one
        return can and has_compiler and remaining >= STEPS_TO_REPAY_COMPILING

    def _run_epochs(self) -> None:
        state = self.state
        with closing(self.loader.steps(state.iteration, state.max_epochs * state.epoch_length)) as batches:
            while (state.epoch_is_open or state.epoch < state.max_epochs) and not self.should_terminate:
                state.epoch += not state.epoch_is_open
                state.epoch_is_open = True
                self.fire_event(Events.EPOCH_STARTED)
                while state.iteration < state.epoch * state.epoch_length:
                    self._run_step(batches)
                    if self.should_terminate:
                        return
                self.fire_event(Events.EPOCH_COMPLETED)
                state.epoch_is_open = False

    def _run_step(self, batches: Iterator[Any]) -> None:
        state, clock = self.state, self.job.clock
        began = time.perf_counter()
        with clock.measure("data"):
            state.batch = next(batches)
        fetched = time.perf_counter()
        state.iteration += 1
        self.fire_event(Events.ITERATION_STARTED)
        with clock.measure("compute"):
            loss, gradient_is_finite = self._step(state.batch)
            sync = self.gradient.sync_seconds() if self.gradient else 0.0
        compute = time.perf_counter() - fetched - sync
        with clock.measure("waiting"):
            rows = world.gather_numbers([loss, gradient_is_finite, fetched - began, compute, sync])
        losses, finite, *times = rows[: self.loader.training_ranks].T.tolist()
        if not (math.isfinite(sum(losses)) and all(finite)):
            raise UserError(
                f"The {'gradient' if math.isfinite(sum(losses)) else 'loss'} is not finite at step {state.iteration}, "
                f"whose batch has the cases {', '.join(self.loader.names(state.iteration - 1))}. Nothing of that step "
                "was saved. Look at those cases, or in a new output_dir lower learning_rate or use --precision fp32."
            )
        # The last rank to reach a collective waits for nobody, so its time there is communication alone.
        communication = min(*times[2], sync)
        clock.move(communication, "compute", "communication")
        clock.move(sync - communication, "compute", "waiting")
        state.last_step = Step(sum(losses), time.perf_counter() - began, *times)
        state.output = [{"loss": state.last_step.loss}]
        self.job.step = state.iteration
        pulse.beat()
        self.fire_event(Events.ITERATION_COMPLETED)

    def _step(self, samples: Any) -> tuple[float, bool]:
        if self.gradient is None:
            return 0.0, True
        if not self.network.training:
            self.network.train()
        loss = self.gradient(samples, derive(self.job.options.seed, self.state.iteration))
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        self.grad_scaler.unscale_(self.optimizer)
        parameters = [parameter for parameter in self.network.parameters() if parameter.grad is not None]
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters], foreach=True)  # type: ignore[misc]
        if self.max_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.max_grad_norm, norm, foreach=True)
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        value, size = torch.stack([loss, norm]).tolist()  # the step's only wait for the device
        return value, math.isfinite(size) or self.grad_scaler.is_enabled()  # the scaler skips such steps itself

    def share_weights(self) -> None:
        """Give every rank rank 0's buffers, and its weights if some ranks sit training out."""
        idle = self.loader.training_ranks < world.current().size
        buffers = [buffer for buffer in self.network.buffers() if buffer.is_floating_point()]
        world.tensors_from_leader([*buffers, *(self.network.parameters() if idle else ())])
