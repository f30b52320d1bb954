"""The one trainer of all bundles. It owns the step; everything else is a handler."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import IterationEvents, SupervisedTrainer
from monai.utils import ensure_tuple, get_seed
from torch import Tensor, nn

from rankwise.core.engine.events import TrainingEvents, last, last_step_of
from rankwise.core.engine.gradient import Gradient
from rankwise.core.engine.loader import Loader, SlotLoader
from rankwise.core.engine.metrics import attach_metrics
from rankwise.core.engine.objective import GlobalBatchLoss
from rankwise.core.engine.steps import QueuedStep, Step, settle
from rankwise.core.engine.stock import ByRank, with_state
from rankwise.core.engine.update import Update
from rankwise.core.ranks import heartbeat, world
from rankwise.core.ranks.clock import Mark, clock
from rankwise.core.ranks.devices import precision_of_amp
from rankwise.core.ranks.job import Job
from rankwise.core.ranks.seeds import derive
from rankwise.errors import Stopped, UserError

logger = logging.getLogger(__name__)
# The scaler starts at 2**16 and halves its scale at each overflow, so this many in a row have another cause.
MOST_SKIPPED_IN_A_ROW = 25
EAGER_DEVICES = ("cpu",)  # they have done a step by the time that the host has asked for it


class Trainer(SupervisedTrainer):
    """`SupervisedTrainer` on any number of ranks. The loader's batch is the global one, and ranks share its slots.

    Handlers see the usual events, `TrainingEvents`, and `Events.INTERRUPT` when the job is stopped. The loss in
    `state.output` is that of the global batch. So a handler of `ITERATION_COMPLETED` makes the host wait for the GPU,
    and one of `STEP_KNOWN` does not. On a rank with no slot, `state.output` has only the loss.

    Args:
        job: left out, the open one, or else one that only joins the other ranks.
        seed: of the samples. Left out, that of MONAI's `set_determinism`, or 0.
        max_grad_norm: clip the global gradient's norm to this.
        wrap_loss: put the loss in a `GlobalBatchLoss`, so that any loss means what it does in MONAI.
        ddp: arguments for `DistributedDataParallel`.
        gradient: makes the trainer's `Gradient`.
        monai: the other arguments of `SupervisedTrainer`, but for `iteration_update`.
    """

    def __init__(
        self,
        device: str | torch.device,
        max_epochs: int,
        train_data_loader: Any,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_function: Any,
        epoch_length: int | None = None,
        *,
        train_handlers: Sequence[Any] | None = None,
        key_train_metric: Mapping[str, Any] | None = None,
        additional_metrics: Mapping[str, Any] | None = None,
        compile: bool = False,
        compile_kwargs: dict[str, Any] | None = None,
        job: Job | None = None,
        seed: int | None = None,
        max_grad_norm: float | None = None,
        wrap_loss: bool = False,
        ddp: dict[str, Any] | None = None,
        gradient: Callable[["Trainer"], Gradient] = Gradient,
        **monai: Any,
    ) -> None:
        if monai.get("iteration_update"):
            raise UserError("iteration_update is a step of its own, which rankwise cannot share among ranks.")
        if wrap_loss and not isinstance(loss_function, GlobalBatchLoss):
            loss_function = GlobalBatchLoss(loss_function)
        self.loader: Any = train_data_loader
        if not isinstance(train_data_loader, Loader):
            self.loader = SlotLoader(train_data_loader, (get_seed() or 0) if seed is None else seed, epoch_length)
        elif epoch_length or seed is not None:
            raise UserError(f"{type(train_data_loader).__name__} has its own seed and epoch length. Set those.")
        super().__init__(
            device, max_epochs, train_data_loader, network, optimizer, loss_function, epoch_length, **monai
        )
        self.register_events(*TrainingEvents)
        self.job, self.max_grad_norm, self.ddp = Job.or_default(job, device), max_grad_norm, ddp or {}
        self.compile_kwargs = (compile_kwargs or {}) if compile else None
        self.postprocessing, self.gives_lists = monai.get("postprocessing"), monai.get("decollate", True)
        self.pauses: list[tuple[Callable[[], object], Callable[[], None]]] = []
        kept = {"epoch_is_open": False, "skipped_steps": 0, "skipped_in_a_row": 0, "precision": None}
        vars(self.state).update(kept, is_finished=False, is_resumed=False)
        self.state_dict_user_keys.extend(["epoch", "best_metric", "best_metric_epoch", "recorded", *kept])
        self._queued: QueuedStep | None = None
        self._saved: Mapping[str, Any] = {}
        attach_metrics(self, key_train_metric, additional_metrics)
        # So a checkpoint of an epoch's last step has its metrics, which no later start could compute.
        self._event_handlers[TrainingEvents.STEPS_DONE] = self._event_handlers.pop(Events.EPOCH_COMPLETED, [])
        self.gradient = gradient(self)
        last(self, Events.EPOCH_COMPLETED, self._close_epoch)
        self.handlers = list(ensure_tuple(train_handlers or ()))
        ByRank(self.handlers).attach(self)

    def run(self) -> None:  # type: ignore[override]
        """Train from where `state` stands. ignite's loop cannot resume between an epoch's last step and its end."""
        job = self.job = Job.active or self.job
        state, loader = self.state, self.loader
        with job.open():
            state.rank, state.device, self.should_terminate = world.current().rank, job.device, False
            if state.rank:
                self.logger.setLevel(logging.WARNING)
            loader.start(job)
            self.gradient.start()
            self._connect()  # a fault here must not wait for any cache to be filled
            state.epoch_length = loader.last_step_of(1)
            self.fire_event(Events.STARTED)
            job.step, state.epoch_length = state.iteration, loader.last_step_of(1)
            if state.is_finished:
                return
            job.supervisor.report_running()
            self._set_up()
            try:
                with job.computing(job.threads), clock.measure("other"):
                    self._run_epochs()
                    if self.should_terminate:
                        self.fire_event(Events.TERMINATE)
                    world.share_weights(self.network)
                    self.fire_event(Events.COMPLETED)
            except Stopped:
                self._catch_up()
                self.fire_event(Events.INTERRUPT)
                raise

    def interrupt(self) -> None:
        """Federated learning's way to abort a round."""
        self.terminate()

    def terminate_epoch(self, skip_epoch_completed: bool = False) -> None:
        raise UserError("terminate_epoch cannot work here: the step alone says where a run is. Set epoch_length.")

    def state_dict(self) -> Any:
        """With the states of the trainer's parts and of its handlers, but not of the network or the optimiser."""
        names = ("iteration", "max_epochs", "epoch_length", *self.state_dict_user_keys)
        return {name: getattr(self.state, name) for name in names} | {
            "scaler": self.scaler.state_dict() if self.scaler else {},
            "loader": self.loader.state_dict(),
            "gradient": self.gradient.state_dict(),
            "handlers": {name: holder.state_dict() for name, holder in with_state(self.handlers).items()},
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """`max_epochs` stays. It also takes the state of one of MONAI's trainers."""
        self.state.iteration, self.state.epoch = saved["iteration"], saved["iteration"] // saved["epoch_length"]
        vars(self.state).update({name: saved[name] for name in self.state_dict_user_keys if name in saved})
        self.state.metrics |= {name: value for name, value in saved.get("recorded", {}).items() if value is not None}
        self._saved = saved
        for name in saved.keys() & {"loader", "gradient"}:
            getattr(self, name).load_state_dict(saved[name])
        self._restore_handlers()

    def _restore_handlers(self) -> None:
        for name, holder in with_state(self.handlers).items():
            if name in self._saved.get("handlers", ()):
                holder.load_state_dict(self._saved["handlers"][name])

    def _connect(self) -> Any:
        return world.first_ranks(self.loader.training_ranks) if self.loader.training_ranks > 1 else None

    def _set_up(self) -> None:
        job, loader, state = self.job, self.loader, self.state
        group = self._connect()  # again, since a checkpoint may have changed the batch
        loader.prepare()
        job.divide_cores(trains=bool(loader.slots))
        self.network.train()
        precision = self.gradient.choose_precision(job.precision or precision_of_amp(self))
        if state.precision not in (None, precision):
            logger.warning("The run was in %s and continues in %s.", state.precision, precision)
        state.precision, self.scaler = precision, torch.amp.GradScaler(job.device.type, enabled=precision == "fp16")  # type: ignore[assignment]
        scaler: Any = self.scaler
        if self._saved.get("scaler"):
            scaler.load_state_dict(self._saved["scaler"])
        self._restore_handlers()  # again, since one may reset itself at STARTED
        if loader.slots:
            self.gradient.set_up(scaler, group, self.ddp)
            self.update = Update(self.network, self.optimizer, scaler, self.max_grad_norm, group)
        else:
            self.optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler warns that it never steps

    def _run_epochs(self) -> None:
        state = self.state
        with closing(self.loader.steps(state.iteration, last_step_of(self))) as batches:
            while (state.epoch_is_open or state.epoch < state.max_epochs) and not self._ends():
                self._open_epoch()
                own = [bool(self._event_handlers[Events.ITERATION_COMPLETED]), self.job.device.type in EAGER_DEVICES]
                is_watched, is_eager = map(any, zip(*world.gather(own), strict=True))
                while state.iteration < last_step_of(self, state.epoch):
                    self._run_step(batches, trails=not (is_watched or is_eager))
                    if self._ends() if is_watched else self.should_terminate:
                        return self._catch_up()
                self._catch_up()
                self.fire_event(Events.EPOCH_COMPLETED)
        self._ends()

    def _ends(self) -> bool:
        """A handler on one rank ends the run for all."""
        self.should_terminate = bool(world.gather_numbers([bool(self.should_terminate)]).any())
        return self.should_terminate

    def _open_epoch(self) -> None:
        state, groups = self.state, self.optimizer.param_groups
        is_resumed, rates = state.epoch_is_open and self._saved, [group["lr"] for group in groups]
        if not state.epoch_is_open:
            state.epoch, state.epoch_is_open = state.epoch + 1, True
        self.fire_event(Events.EPOCH_STARTED)
        if is_resumed:  # what that event did to the saved state, it had done before the checkpoint
            self._restore_handlers()
            for group, rate in zip(groups, rates, strict=False):
                group["lr"] = rate
        self._saved = {}

    def _close_epoch(self) -> None:
        self.state.epoch_is_open = False

    def _run_step(self, batches: Iterator[Any], trails: bool) -> None:
        state, device, earlier = self.state, self.job.device, self._queued
        began, asked = earlier.done if earlier else Mark(device), time.perf_counter()
        with clock.measure("data"):
            self.fire_event(Events.GET_BATCH_STARTED)
            state.batch = next(batches)
            self.fire_event(Events.GET_BATCH_COMPLETED)
        fetch_seconds, fetched, filled = time.perf_counter() - asked, Mark(device), self.loader.filled(state.iteration)
        done_in_epoch = state.iteration - last_step_of(self, state.epoch - 1)
        state.iteration += 1
        is_last = state.iteration == last_step_of(self, state.epoch)
        updates = is_last or (done_in_epoch + 1) % self.accumulation_steps == 0
        self.fire_event(Events.ITERATION_STARTED)
        with clock.measure("compute"):
            rate, values = self._step(filled, done_in_epoch % self.accumulation_steps == 0, updates)
            place = state.iteration, state.epoch, rate, filled, values.to("cpu", non_blocking=True)
        queued = QueuedStep(
            *place, began, fetched, Mark(device), fetch_seconds, self.gradient.syncs, self.gradient.halos
        )
        self._queued = queued if trails else None
        due = self._settle(earlier if trails else queued, [updates and bool(asks()) for asks, _ in self.pauses])
        with heartbeat.uninterrupted():
            self.fire_event(Events.ITERATION_COMPLETED)
            if is_last:
                self.fire_event(TrainingEvents.STEPS_DONE)
        for is_due, (_, action) in zip(due, self.pauses, strict=True):
            if is_due:
                self._catch_up()
                action()

    def _step(self, filled: int, resets: bool, updates: bool) -> tuple[float, Tensor]:
        """Return the learning rate, and this rank's share of the loss with the gradient's norm."""
        state, loader, values = self.state, self.loader, torch.zeros(2)
        rate = float(self.optimizer.param_groups[0]["lr"])
        if loader.slots:
            if not self.network.training:
                self.network.train()
            if resets:
                self.network.zero_grad(set_to_none=self.optim_set_to_none)
                self.optimizer.zero_grad(set_to_none=self.optim_set_to_none)
            loss = self.gradient(state.batch, derive(loader.seed, state.iteration), filled)
            self.fire_event(IterationEvents.BACKWARD_COMPLETED)
            rate = float(self.optimizer.param_groups[0]["lr"])
            values = torch.stack([loss, self.update(loss) if updates else loss * 0])
            self.fire_event(IterationEvents.MODEL_COMPLETED)
        # Each sample counts on one rank.
        state.has_samples = bool(loader.slots) and loader.slots.start < filled and not state.rank % loader.team_size
        if not state.has_samples:
            state.batch, state.output = [], [{}] if self.gives_lists else {}
        return rate, values

    def _catch_up(self) -> None:
        queued, self._queued = self._queued, None
        if queued:
            self._settle(queued, [])

    def _settle(self, queued: QueuedStep | None, votes: Sequence[bool]) -> list[bool]:
        step, due = settle(queued, votes, self.loader.training_ranks)
        heartbeat.beat()
        if step:
            self._check(step)
            self.state.last_step, self.job.step = step, step.number
            for output in self.state.output if isinstance(self.state.output, list) else [self.state.output]:
                output["loss"] = step.loss
            self.fire_event(TrainingEvents.STEP_KNOWN)
        return due

    def _check(self, step: Step) -> None:
        state, may_skip = self.state, self.state.precision == "fp16"
        state.skipped_steps += not step.is_finite
        state.skipped_in_a_row = 0 if step.is_finite else state.skipped_in_a_row + 1
        if state.skipped_in_a_row >= (MOST_SKIPPED_IN_A_ROW if may_skip else 1):
            earlier = (
                f" The {state.skipped_in_a_row - 1} steps before it were skipped for the same." if may_skip else ""
            )
            raise UserError(
                f"The {'gradient' if math.isfinite(step.loss) else 'loss'} is not finite at step {step.number}, whose "
                f"batch has the cases {', '.join(self.loader.names(step.number - 1))}.{earlier} Nothing of that "
                "step was saved. Look at those cases, or in a new output_dir lower the learning rate or use "
                "--precision fp32."
            )
