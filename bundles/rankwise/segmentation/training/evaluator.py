"""Evaluators: each rank goes through its own cases, and all ranks fire the same events, even with no case."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from ignite.engine import EventEnum, Events
from monai.engines import SupervisedEvaluator
from monai.engines.utils import default_metric_cmp_fn
from monai.handlers import PostProcessing
from monai.inferers import Inferer
from monai.networks import eval_mode
from monai.utils import ensure_tuple, is_scalar
from torch import nn

from rankwise.core.engine.metrics import attach_metrics, direction, plain
from rankwise.core.engine.stock import ByRank
from rankwise.core.ranks import heartbeat, world
from rankwise.core.ranks.job import Job
from rankwise.core.ranks.spread import Progress
from rankwise.errors import UserError
from rankwise.segmentation.data.listing import Problem
from rankwise.segmentation.plan.planner import Planner
from rankwise.segmentation.predict import zoo
from rankwise.segmentation.predict.predictor import Predictor
from rankwise.segmentation.sampling.cases import CaseLoader
from rankwise.segmentation.training.case_list import CaseList

logger = logging.getLogger(__name__)

Metrics = Mapping[str, Any] | None


class EvaluationEvents(EventEnum):
    """For work that others build on, wherever its handler stands in the list."""

    LOADING = "loading"  # before STARTED
    READY = "evaluator_ready"  # after STARTED: the weights are loaded, and no case is dealt yet
    CASES_DONE = "cases_done"  # before EPOCH_COMPLETED


class CaseEvaluator(SupervisedEvaluator):
    """`state.batch` and `state.output` are one case, as a `CaseList`.

    At the end, `state.summary` is the validation's record, and `state.metrics["score"]` is higher for a better model.
    """

    def __init__(
        self,
        job: Job,
        planner: Planner,
        val_data_loader: CaseLoader,
        network: nn.Module,
        key_val_metric: Metrics,
        additional_metrics: Metrics,
        metric_cmp_fn: Callable | None,
    ) -> None:
        super().__init__(job.device, val_data_loader, network, event_names=[EvaluationEvents], decollate=False)  # type: ignore[arg-type]
        self.job, self.planner, self.loader, self.plan = job, planner, val_data_loader, val_data_loader.plan
        self.other_networks: list[nn.Module] = []  # the rest of an ensemble
        attach_metrics(self, key_val_metric, additional_metrics)
        self.key, self.metric_cmp_fn = self.state.key_metric_name, metric_cmp_fn or default_metric_cmp_fn
        self.sign, self.best_score = direction(self.metric_cmp_fn), -math.inf
        if self.sign < 0 and not self.key:
            raise UserError("metric_cmp_fn prefers lower values, but there is no key_metric. Set validate#key_metric.")
        self.loader.reads_truth = bool(key_val_metric or additional_metrics)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._summarise)

    def _register_handlers(self, handlers: Any) -> None:
        self.handlers = list(ensure_tuple(handlers or ()))
        if any(isinstance(handler, PostProcessing) for handler in self.handlers):
            raise UserError("MONAI's PostProcessing handler would change no mask. Put its steps in postprocessing.")
        ByRank(self.handlers).attach(self)

    @property
    def listing_problems(self) -> list[Problem]:
        """What was found wrong with the data before any image was opened."""
        return self.planner.data.listing.problems

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """ignite's own loop returns early from an empty loader, and that rank would then miss the gathers."""
        state = self.state
        with self.job.open():
            self.planner.confirm()
            state.epoch = state.max_epochs = max(global_epoch, 1)
            state.iteration, state.metrics = 0, {}
            self.fire_event(EvaluationEvents.LOADING)
            self.fire_event(Events.STARTED)
            self._set_up()
            self.fire_event(EvaluationEvents.READY)
            self.loader.prepare()
            state.epoch_length = len(self.loader.indices or ())
            self.fire_event(Events.EPOCH_STARTED)
            title = "Validating" if self.job.task == "train" else "Predicting"
            self.progress = Progress(title, sum(name not in self.loader.skipped for name in self.loader.names))
            with self.job.computing(), closing(self.progress):
                state.summary = {"cases": sum(world.together(self._run_cases))}
                self.fire_event(EvaluationEvents.CASES_DONE)
            self.fire_event(Events.EPOCH_COMPLETED)
            self.fire_event(Events.COMPLETED)

    def _run_cases(self) -> int:
        state, labels = self.state, self.plan.labels
        data = self.planner.data
        undrawn = data.undrawn(labels)
        with eval_mode(self.network, *self.other_networks):
            for case in self.loader:
                heartbeat.safe_point()
                if undrawn and (names := undrawn.get(data.name_of(case["source"]) or "")):
                    case["undrawn"] = names
                state.batch = CaseList(case, partial(zoo.batch, labels=labels))
                state.iteration += 1
                self.fire_event(Events.ITERATION_STARTED)
                result = case if "error" in case else self._evaluate(case)
                state.output = CaseList(result, partial(zoo.output, labels=labels))
                self.fire_event(Events.ITERATION_COMPLETED)
                self.progress.advance()
        state.batch = state.output = None
        return int(state.iteration)

    def _summarise(self) -> None:
        state = self.state
        state.summary |= state.recorded
        if self.key:
            if not is_scalar(value := state.metrics.get(self.key)):
                raise UserError(
                    f"The key metric {self.key} is {plain(value)}, not one number. Set its reduction to mean."
                )
            state.metrics["score"] = -math.inf if math.isnan(value) else self.sign * float(value)
            state.summary |= {"key_metric": self.key, "score": plain(state.metrics["score"])}
        if state.key_metric_name and (state.best_metric_epoch < 0 or state.metrics["score"] > self.best_score):
            self.best_score = state.metrics["score"]
            state.best_metric, state.best_metric_epoch = state.metrics[state.key_metric_name], state.epoch

    def _set_up(self) -> None:
        raise NotImplementedError

    def _evaluate(self, case: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError


class Evaluator(CaseEvaluator):
    """Predicts with its `predictor`. `state.output["pred"]` is the mask, and `state.output[0]` has it one-hot.

    Args:
        mirror_axes: average the logits over all mirrorings along these.
        key_val_metric: as in MONAI; it chooses the best weights in place of mean Dice.
    """

    def __init__(
        self,
        job: Job,
        planner: Planner,
        val_data_loader: CaseLoader,
        network: nn.Module,
        inferer: Inferer,
        postprocessing: Callable | None,
        mirror_axes: Sequence[int] = (),
        val_handlers: Sequence[Any] = (),
        key_val_metric: Metrics = None,
        additional_metrics: Metrics = None,
        metric_cmp_fn: Callable | None = None,
    ) -> None:
        super().__init__(job, planner, val_data_loader, network, key_val_metric, additional_metrics, metric_cmp_fn)
        self.inferer, self.restore, self.mirror_axes = inferer, postprocessing, mirror_axes
        self._register_handlers(val_handlers)
        are_stock = all(type(handler).__module__.startswith(("monai.", "ignite.")) for handler in self.handlers)
        if are_stock and job.task == "train" and not self.key:
            raise UserError(
                'Nothing would score the validation. Keep {"_target_": "rankwise.Scorer"} in validate#handlers '
                "(the key +validate#handlers appends to them), or set validate#key_metric."
            )

    def _set_up(self) -> None:
        job, networks = self.job, [self.network, *self.other_networks]
        loads = any("CheckpointLoader" in type(handler).__name__ for handler in self.handlers)
        if not (loads or job.hosted or job.task == "train"):
            logger.warning("No handler is a CheckpointLoader, so the option checkpoint gives the network no weights.")
        self.predictor = Predictor(
            *(self.plan, networks, self.loader.preprocessing, self.inferer, self.restore, job.device, job.precision),
            *(self.mirror_axes, job.options.output_coding, job.options.cpu_kernels),
        )

    def _evaluate(self, case: dict[str, Any]) -> dict[str, Any]:
        return self.predictor.segment(case, self.job.options.save_probabilities)
