"""The one trainer of all bundles. It owns the step; everything else is a handler."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from ignite.engine import EventEnum, Events
from monai.engines import IterationEvents, SupervisedTrainer
from monai.inferers import Inferer
from torch import Tensor, nn

from rankwise.core.engine.gradient import Gradient
from rankwise.core.engine.metrics import attach_metrics
from rankwise.core.engine.objective import Objective
from rankwise.core.engine.steps import QueuedStep, Step, settle
from rankwise.core.engine.stock import ByRank
from rankwise.core.engine.update import Update, load_optimizer
from rankwise.core.ranks import heartbeat, world
from rankwise.core.ranks.clock import Mark
from rankwise.core.ranks.job import Job
from rankwise.core.ranks.seeds import derive
from rankwise.errors import Stopped, UserError
from rankwise.segmentation.networks.tuned import use_cpu_kernels
from rankwise.segmentation.plan.build import check_patch_size
from rankwise.segmentation.plan.planner import Planner
from rankwise.segmentation.sampling.loaders import PatchLoader
from rankwise.segmentation.training import advice, batch_scale, tuning
from rankwise.segmentation.training.average import WeightAverage
from rankwise.segmentation.training.gentle_start import GentleStart
from rankwise.segmentation.training.predictions import outputs
from rankwise.wording import counted

logger = logging.getLogger(__name__)

# The scaler starts at 2**16 and halves its scale at each overflow, so this many in a row have another cause.
MOST_SKIPPED_IN_A_ROW = 25
EAGER_DEVICES = ("cpu",)  # they have done a step by the time that the host has asked for it
_KEPT_STATE = ("epoch", "epoch_is_open", "scores", "tuning", "skipped_steps", "skipped_in_a_row", "began_in_format_1")


class TrainingEvents(EventEnum):
    READY = "ready"  # after STARTED, if the run is not finished already
    STEP_KNOWN = "step_known"  # `state.last_step` is new. On a GPU, the next step is under way by then
    EPOCH_CLOSED = "epoch_closed"  # all handlers of EPOCH_COMPLETED have run
    CLOSED = "closed"  # and those of COMPLETED


class Trainer(SupervisedTrainer):
    """One iteration is one optimiser step on the global batch.

    Handlers see ignite's usual events, `TrainingEvents`, and `Events.INTERRUPT` when the job is stopped. At
    `ITERATION_COMPLETED`, `state.last_step` is that iteration's `Step` and `state.output` is `[{"loss": ...}]`, as
    MONAI's handlers expect. So any handler of that event makes the host wait for the GPU, and `STEP_KNOWN` does not.

    Args:
        max_grad_norm: clip the global gradient's norm to this.
        ddp: arguments for `DistributedDataParallel`.
        postprocessing: as in MONAI. With it or with metrics, `state.output` has each sample's `pred` and `label`.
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
        postprocessing: Callable | None = None,
        key_train_metric: dict[str, Any] | None = None,
        additional_metrics: dict[str, Any] | None = None,
    ) -> None:
        self.plan, self.preprocessing = train_data_loader.plan, train_data_loader.preprocessing
        self.objective = Objective(loss_function, self.plan.ignores_voxels, network)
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
        self.gentle_start = GentleStart.of(job.options)
        self.state.epoch_is_open = self.state.is_resumed = self.state.is_finished = self.state.began_in_format_1 = False
        self.state.scores = {}  # by epoch
        self.state.summary = None  # of the validation that has just ended
        self.state.extension = None  # the epochs and learning rate of a run that is being extended
        self.state.tuning = {}  # a `Tuning`, with the hardware and the options that it was chosen for
        self.state.skipped_steps = self.state.skipped_in_a_row = 0
        self._queued: QueuedStep | None = None
        self._pauses: list[tuple[Callable[[], object], Callable[[], None]]] = []
        self._postprocessing = postprocessing
        self._metrics = attach_metrics(self, key_train_metric, additional_metrics)
        # What makes this run the run that it is, by role. Handlers add their parts.
        self.recipe: dict[str, Any] = {
            "max_grad_norm": max_grad_norm,
            "network_def": network,
            "loss": loss_function,
            "optimizer": optimizer,
            "patch_transforms": train_data_loader.stages.patch,
            "device_transforms": train_data_loader.stages.device,
            "patches_per_case": train_data_loader.patches_per_case,
        }
        self.average = WeightAverage(network, job.options.ema_decay or 0.0)
        self.handlers = [*train_handlers, self.average]
        ByRank(self.handlers).attach(self)

    def meet_cases(self) -> None:
        """Fit the sampling and the loss to the classes that the cases have. It reads the data."""
        self.loader.learn_classes(self.planner.data)
        if self.loader.annotated is not None:
            self.objective.expect_undrawn()

    def pause_when(self, condition: Callable[[], object], action: Callable[[], None]) -> None:
        """Once `condition` holds on any rank, all call `action` after the same step, with nothing under way."""
        self._pauses.append((condition, action))

    @property
    def batch_scale(self) -> int:
        return self.loader.batch_scale

    def last_step_of(self, epoch: int) -> int:
        """Where `batch_scale` does not divide an epoch's steps, some epochs are a step under `state.epoch_length`."""
        return -(-epoch * self._recipe_steps // self.batch_scale)

    @property
    def total_steps(self) -> int:
        return self.last_step_of(self.state.max_epochs)

    def scaled_values(self) -> dict[str, list[Any]]:
        """All that `batch_scale` has changed, as the recipe's value and the run's."""
        sizes = {
            "global_batch_size": [self.plan.global_batch_size, self.loader.global_batch_size],
            "steps": [self.state.max_epochs * self._recipe_steps, self.total_steps],
        }
        return {**sizes, **self.scaled.changes()} if self.batch_scale > 1 else {}

    def run(self) -> None:  # type: ignore[override]
        """Train from where `state` stands. ignite's loop cannot resume between an epoch's last step and its end."""
        job, state = self.job, self.state
        with job.open():
            self.planner.confirm()
            self.plan = self.loader.plan = replace(self.plan, data=self.planner.plan().data)  # a host's cases
            self.meet_cases()
            self.cases, self.split = self.planner.data.identity(), self.planner.data.checked.split
            check_patch_size(self.network, self.plan.patch_size)
            self._check_split()
            self._use_batch_scale(job.options.batch_scale)
            self.should_terminate = False
            self._use_precision(job.precision)
            self.fire_event(Events.STARTED)
            if state.is_finished:
                return
            job.report_running()
            ranks = self.loader.training_ranks
            group = world.first_ranks(ranks) if ranks > 1 else None  # a fault here must not wait for the caching
            shares = job.options.ranks_per_patch
            team = world.own_team(ranks, shares) if shares > 1 else None
            self._advise()
            self.loader.prepare()
            state.cache_bytes = self.loader.dataset.stored_bytes
            job.divide_cores(trains=bool(self.loader.slots))
            self._set_up(group, team)
            job.step = state.iteration
            self.fire_event(TrainingEvents.READY)
            job.watchdog.has_unsaved_work = True
            try:
                with job.computing(job.threads), job.clock.measure("other"):
                    self._run_epochs()
                    self.fire_event(Events.COMPLETED)
                    self.fire_event(TrainingEvents.CLOSED)
            except Stopped:
                self._catch_up()
                self.fire_event(Events.INTERRUPT)
                raise

    def interrupt(self) -> None:
        """Federated learning's way to abort a round."""
        self.terminate()

    def progress(self) -> dict[str, Any]:
        """All of the trainer that a checkpoint keeps. The tensors are its own, not copies."""
        state = self.state
        return {
            "step": state.iteration,
            "epochs": state.max_epochs,
            "precision": self.job.precision,
            "batch_scale": self.batch_scale,
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.grad_scaler.state_dict(),
            **{name: getattr(state, name) for name in _KEPT_STATE},
        }

    def resume(self, saved: dict[str, Any]) -> None:
        job, state = self.job, self.state
        is_timed = job.options.precision == "auto" and job.device.type in tuning.TIMED_DEVICES
        if is_timed and (job.precision, saved["precision"]) == ("bf16", "fp16"):
            self._use_precision("fp16")  # it was chosen over bf16, or is all that the earlier card had
        self._use_batch_scale(saved["batch_scale"])
        self.network.load_state_dict(saved["network"])
        load_optimizer(self.optimizer, saved["optimizer"])
        if saved["scaler"]:
            self.grad_scaler.load_state_dict(saved["scaler"])
        vars(state).update({name: saved[name] for name in _KEPT_STATE}, iteration=saved["step"], is_resumed=True)
        job.step = saved["step"]
        for loss in self.objective.own_losses:
            loss.as_first_released = state.began_in_format_1
        if saved["epochs"] < state.max_epochs:
            state.extension = saved["epochs"], saved["optimizer"]["param_groups"][0]["lr"]
            state.epoch_is_open = state.iteration < self.last_step_of(state.epoch) or state.epoch_is_open

    def _check_split(self) -> None:
        shares, size = self.job.options.ranks_per_patch, world.current().size
        if shares > size:
            raise UserError(f"ranks_per_patch is {shares}, but the job has {counted(size, 'rank')}. Start {shares}.")
        if shares > 1:
            from rankwise.extras.split.gradient import check

            shape = (self.plan.in_channels, *self.plan.patch_size)
            check(self.network, shape, self.objective, self.inferer, self.job.options)

    def _advise(self) -> None:
        given = {"batch_scale": self.batch_scale, "ranks_per_patch": self.job.options.ranks_per_patch}
        ranks = world.current().size, self.loader.training_ranks
        advice.about_idle_ranks(*ranks, self.plan.global_batch_size, given, advice.can_split(self.plan.bundle))
        advice.about_scale(self.batch_scale, self.scaled_values())
        advice.about_network(self.network)

    def _use_batch_scale(self, scale: Any) -> None:
        steps = self._recipe_steps = self.loader.steps_per_epoch
        if scale == "auto":
            scale = batch_scale.least_to_occupy(self.loader.teams, self.plan.global_batch_size, steps)
        if scale > steps:
            raise UserError(f"batch_scale is {scale}, but an epoch has only {steps} steps. Raise steps_per_epoch.")
        self.loader.batch_scale, self.scaled = scale, batch_scale.Scaled(self.optimizer, scale)
        self.average.decay = (self.job.options.ema_decay or 0.0) ** scale
        self.state.epoch_length = self.last_step_of(1)

    def _use_precision(self, precision: str) -> None:
        self.job.precision = precision
        self.grad_scaler = torch.amp.GradScaler(self.job.device.type, enabled=precision == "fp16")

    def _set_up(self, group: Any, team: Any) -> None:
        job, loader, options = self.job, self.loader, self.job.options
        ranks, batch = loader.training_ranks // options.ranks_per_patch, loader.global_batch_size
        most = math.ceil(batch / ranks)
        micro = most if options.micro_batch_size == "auto" else min(most, options.micro_batch_size)
        logger.info(
            "Batch: global %d, per rank %s, micro %d. %s; %s of %s.",
            *(batch, most if batch % ranks == 0 else f"{most - 1} to {most}", micro),
            counted(len(loader.dataset.data), "training case"),
            *(counted(self.state.max_epochs, "epoch"), counted(self.state.epoch_length, "step")),
        )
        use_cpu_kernels(self.network, job.device, options.cpu_kernels)
        self.objective.to(job.device)
        for module in self.network.modules():
            if options.gradient_checkpointing and hasattr(module, "use_checkpoint"):
                module.use_checkpoint = True  # type: ignore[assignment]
        self.network.train()
        self.gradient: Gradient | None = None
        place = world.current().rank % options.ranks_per_patch
        parts = self.network, self.objective, self.inferer, job.device, loader.slots, batch, micro
        if loader.slots and team is None:
            self.gradient = Gradient(*parts)
        elif loader.slots:
            from rankwise.extras.split.gradient import SplitGradient, Team

            self.gradient = SplitGradient(*parts, team=Team(place, options.ranks_per_patch, team, job.device))
        chosen = self._tune()
        if chosen.precision != job.precision:
            self._use_precision(chosen.precision)
        for metric in () if self.gradient and not place else self._metrics:  # each sample counts on one rank
            if self.has_event_handler(metric.iteration_completed):
                self.remove_event_handler(metric.iteration_completed, Events.ITERATION_COMPLETED)
        if self.gradient:
            self.gradient.keeps_logits = bool(self._metrics or self._postprocessing)
            self.gradient.set_up(chosen, self.grad_scaler, group, self.ddp)
            self.update = Update(self.network, self.optimizer, self.grad_scaler, self.max_grad_norm, group)

    def _tune(self) -> tuning.Tuning:
        job, state = self.job, self.state
        remaining = self.total_steps - state.iteration

        def trial() -> tuning.Trial | None:
            with closing(self.loader.steps(state.iteration, state.iteration + 1)) as batches:
                return self.gradient.trial(next(batches)) if self.gradient else None

        state.tuning = tuning.choose(job, remaining, state.tuning, state.is_resumed, trial)
        return tuning.Tuning(**state.tuning["chosen"])

    def _run_epochs(self) -> None:
        state = self.state
        with closing(self.loader.steps(state.iteration, self.total_steps)) as batches:
            while (state.epoch_is_open or state.epoch < state.max_epochs) and not self.should_terminate:
                state.epoch += not state.epoch_is_open
                state.epoch_is_open = True
                self.fire_event(Events.EPOCH_STARTED)
                is_watched = bool(self._event_handlers[Events.ITERATION_COMPLETED])
                trails = not any(world.gather(is_watched or self.job.device.type in EAGER_DEVICES))
                while state.iteration < self.last_step_of(state.epoch) and not self.should_terminate:
                    self._run_step(batches, trails)
                self._catch_up()
                if self.should_terminate:
                    return
                self.fire_event(Events.EPOCH_COMPLETED)
                state.epoch_is_open = False
                self.fire_event(TrainingEvents.EPOCH_CLOSED)

    def _run_step(self, batches: Iterator[Any], trails: bool) -> None:
        state, clock, device, earlier = self.state, self.job.clock, self.job.device, self._queued
        began, asked = earlier.done if earlier else Mark(device), time.perf_counter()
        with clock.measure("data"):
            state.batch = next(batches)
        fetch_seconds, fetched = time.perf_counter() - asked, Mark(device)
        state.iteration += 1
        self.fire_event(Events.ITERATION_STARTED)
        gently = self.gentle_start.applied(self.optimizer, state.iteration, self.total_steps)
        with clock.measure("compute"), gently, self.scaled.applied():
            rate = float(self.optimizer.param_groups[0]["lr"])
            values = self._step(state.batch).to("cpu", non_blocking=True)
        waits = (self.gradient.syncs, self.gradient.halos) if self.gradient else ([], [])
        queued = QueuedStep(
            state.iteration, state.epoch, rate, values, began, fetched, Mark(device), fetch_seconds, *waits
        )
        self._queued = queued if trails else None
        due = self._settle(earlier if trails else queued, [bool(condition()) for condition, _ in self._pauses])
        if self.gradient and self.gradient.keeps_logits:
            predicted = outputs(state.batch, self.gradient.logits, self._postprocessing, self.plan.labels)
            state.output = predicted if trails else [{**item, "loss": state.last_step.loss} for item in predicted]
        self.fire_event(Events.ITERATION_COMPLETED)
        for is_due, (_, action) in zip(due, self._pauses, strict=True):
            if is_due:
                self._catch_up()
                action()

    def _step(self, samples: Any) -> Tensor:
        if self.gradient is None:
            return torch.zeros(2)
        if not self.network.training:
            self.network.train()
        loss = self.gradient(samples, derive(self.job.options.seed, self.state.iteration))
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        norm = self.update(loss)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return torch.stack([loss, norm])

    def _catch_up(self) -> None:
        queued, self._queued = self._queued, None
        if queued:
            self._settle(queued, [])

    def _settle(self, queued: QueuedStep | None, votes: Sequence[bool]) -> list[bool]:
        step, due = settle(queued, votes, self.loader.training_ranks, self.job.clock)
        heartbeat.beat()
        if step:
            self._check(step)
            self.state.last_step, self.state.output = step, [{"loss": step.loss}]
            self.job.step = step.number
            self.fire_event(TrainingEvents.STEP_KNOWN)
        return due

    def _check(self, step: Step) -> None:
        state, may_skip = self.state, self.grad_scaler.is_enabled()
        state.skipped_steps += not step.is_finite
        state.skipped_in_a_row = 0 if step.is_finite else state.skipped_in_a_row + 1
        if state.skipped_in_a_row >= (MOST_SKIPPED_IN_A_ROW if may_skip else 1):
            earlier = f" The {state.skipped_in_a_row - 1} steps before it were skipped for the same." * may_skip
            raise UserError(
                f"The {'gradient' if math.isfinite(step.loss) else 'loss'} is not finite at step {step.number}, whose "
                f"batch has the cases {', '.join(self.loader.names(step.number - 1))}.{earlier} Nothing of that "
                "step was saved. Look at those cases, or in a new output_dir lower learning_rate or use "
                "--precision fp32."
            )

    def share_weights(self) -> None:
        """Give every rank rank 0's buffers, and its weights if some ranks sit training out."""
        idle = self.loader.training_ranks < world.current().size
        buffers = [buffer for buffer in self.network.buffers() if buffer.is_floating_point()]
        world.tensors_from_leader([*buffers, *(self.network.parameters() if idle else ())])
