"""Validation: each rank goes through its own cases, and all ranks fire the same events, even with no case."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import SupervisedEvaluator
from monai.utils import ensure_tuple
from torch import nn

from rankwise.core.engine.gradient import with_meta, without_meta
from rankwise.core.engine.loader import Items
from rankwise.core.engine.metrics import attach_metrics
from rankwise.core.engine.stock import ByRank
from rankwise.core.ranks import heartbeat, world
from rankwise.core.ranks.clock import clock
from rankwise.core.ranks.devices import autocast
from rankwise.core.ranks.job import Job
from rankwise.core.ranks.seeds import derive, set_seeds
from rankwise.core.ranks.spread import Progress
from rankwise.errors import UserError


class Evaluator(SupervisedEvaluator):
    """`SupervisedEvaluator` on any number of ranks. Each case counts once, and the metrics are those of all cases.

    At the end, `state.summary` has the number of `cases` and each metric by its name.

    Args:
        job: left out, the open one, or else one that only joins the other ranks.
        monai: the other arguments of `SupervisedEvaluator`.
    """

    def __init__(
        self,
        device: Any,
        val_data_loader: Any,
        network: nn.Module,
        *,
        val_handlers: Sequence[Any] | None = None,
        key_val_metric: Mapping[str, Any] | None = None,
        additional_metrics: Mapping[str, Any] | None = None,
        job: Job | None = None,
        **monai: Any,
    ) -> None:
        super().__init__(device, val_data_loader, network, **monai)
        self.job, self.most_batches = Job.or_default(job, device), monai.get("epoch_length")
        self.items: Any = None
        attach_metrics(self, key_val_metric, additional_metrics)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._summarise)
        self._register_handlers(val_handlers)

    def _register_handlers(self, handlers: Any) -> None:
        self.handlers = list(ensure_tuple(handlers or ()))
        ByRank(self.handlers).attach(self)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """ignite's own loop returns early from an empty loader, and that rank would then miss the gathers."""
        self.job, state = Job.active or self.job, self.state
        with self.job.open(), clock.measure("validating"):
            state.epoch, state.max_epochs = global_epoch, max(global_epoch, 1)
            state.rank, state.iteration, state.metrics = world.current().rank, 0, {}
            if state.rank:
                self.logger.setLevel(logging.WARNING)
            title, total = self._start()
            self.fire_event(Events.EPOCH_STARTED)
            with self.job.computing(), closing(Progress(title, total)) as self.progress:
                state.summary = {"cases": sum(world.together(self._run_cases))}
                self._after_cases()
            self.fire_event(Events.EPOCH_COMPLETED)
            self.fire_event(Events.COMPLETED)

    def _start(self) -> tuple[str, int]:
        """Fire `STARTED` and deal the cases. Return what to call the work, and the number of cases on all ranks."""
        self.fire_event(Events.STARTED)
        world.share_weights(self.network)
        self.items = self.items or Items(self.data_loader)  # type: ignore[arg-type]
        batches, me = self.items.batches(0, 0)[: self.most_batches], world.current()
        if not batches:
            raise UserError("The validation set has no case. Check its path, or leave the validation out.")
        self.items.prepare()
        # In blocks, so that what MONAI's handlers gather is in the order of the list.
        cases, size = [case for batch in batches for case in batch], len(batches[0])
        own = cases[-(-me.rank * len(cases) // me.size) : -(-(me.rank + 1) * len(cases) // me.size)]
        self.batches = [own[start : start + size] for start in range(0, len(own), size)]
        self.state.epoch_length = len(self.batches)
        return "Validating", len(cases)

    def _run_cases(self) -> int:
        state = self.state
        with closing(self._load()) as batches:  # type: ignore[type-var]
            for state.batch, cases in batches:
                heartbeat.safe_point()
                state.iteration += 1
                self.fire_event(Events.ITERATION_STARTED)
                state.output = self._process_function(self, state.batch)
                self.fire_event(Events.ITERATION_COMPLETED)
                self.progress.advance(cases)
        return self.progress.own

    def _load(self) -> Iterator[tuple[Any, int]]:
        """This rank's batches, each with its number of cases."""
        drawn = ([(case, derive(case)) for case in batch] for batch in self.batches)
        with closing(self.items.load(drawn, self.job)) as batches:
            for cases, batch in zip(self.batches, batches, strict=True):
                set_seeds(derive(cases[0], 1))
                yield batch, len(cases)

    def _iteration(self, engine: Any, batchdata: Any) -> dict:
        inferer, amp, precision = self.inferer, self.amp, self.job.precision

        def infer(inputs: Any, *args: Any, **kwargs: Any) -> Any:
            with autocast(self.state.device, precision or "fp32"):
                output = inferer(without_meta(inputs), *args, **kwargs)
            return with_meta(output.float() if precision and torch.is_tensor(output) else output, inputs)

        self.inferer, self.amp = infer, amp and not precision  # type: ignore[assignment]
        try:
            return super()._iteration(engine, batchdata)
        finally:
            self.inferer, self.amp = inferer, amp

    def _after_cases(self) -> None:
        pass

    def _summarise(self) -> None:
        self.state.summary |= self.state.recorded
