"""Evaluators of whole cases."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ignite.engine import EventEnum, Events
from monai.engines.utils import default_metric_cmp_fn
from monai.handlers import PostProcessing
from monai.inferers import Inferer
from monai.networks import eval_mode
from monai.utils import ensure_tuple, is_scalar
from torch import nn

from rankwise.core.engine.evaluator import Evaluator
from rankwise.core.engine.metrics import plain
from rankwise.core.ranks import world
from rankwise.errors import UserError
from rankwise.segmentation.data.listing import Problem
from rankwise.segmentation.networks.weights import read_weights
from rankwise.segmentation.plan.planner import Planner, checkpoints
from rankwise.segmentation.predict import calibration, zoo
from rankwise.segmentation.predict.predictor import Predictor
from rankwise.segmentation.report.scores import SUMMARY_FIELDS
from rankwise.segmentation.sampling.cases import CaseLoader
from rankwise.segmentation.training.case_list import CaseList

Metrics = Mapping[str, Any] | None


def direction(is_better: Callable[[float, float], bool]) -> int:
    """1 if MONAI's `metric_cmp_fn` prefers higher values, -1 if lower."""
    pairs = ((2.0, 1.0), (0.500001, 0.5), (0.1, 0.0), (-1.0, -2.0))
    answers = {(bool(is_better(high, low)), bool(is_better(low, high))) for high, low in pairs}
    if answers not in ({(True, False)}, {(False, True)}):
        raise UserError("metric_cmp_fn must always prefer the higher value, or always the lower: $lambda a, b: a < b.")
    return 1 if answers == {(True, False)} else -1


def _refuse_other_weights(network: nn.Module, paths: Sequence[str]) -> None:
    theirs, ours = read_weights(paths[0]).tensors, network.state_dict()
    if paths[1:] or not all(name in theirs and theirs[name].equal(value.cpu()) for name, value in ours.items()):
        raise UserError(
            f"The network does not have the weights of {', '.join(paths)}, since no handler has loaded them. "
            'Keep {"_target_": "rankwise.CheckpointLoader"} among the handlers (a key that starts with + appends).'
        )


class EvaluationEvents(EventEnum):
    """For work that others build on, wherever its handler stands in the list."""

    LOADING = "loading"  # before STARTED
    READY = "evaluator_ready"  # after STARTED: the weights are loaded, and no case is dealt yet
    CASES_DONE = "cases_done"  # before EPOCH_COMPLETED


class CaseEvaluator(Evaluator):
    """`state.batch` and `state.output` are one case, as a `CaseList`.

    At the end, `state.summary` is the validation's record, and `state.metrics["score"]` is higher for a better model.
    """

    def __init__(
        self,
        job: Any,
        planner: Planner,
        val_data_loader: CaseLoader,
        network: nn.Module,
        key_val_metric: Metrics,
        additional_metrics: Metrics,
        metric_cmp_fn: Callable | None,
    ) -> None:
        metrics = {"key_val_metric": key_val_metric, "additional_metrics": additional_metrics}
        super().__init__(job.device, val_data_loader, network, job=job, event_names=[EvaluationEvents], **metrics)  # type: ignore[arg-type]
        if taken := sorted(self.state.recorded.keys() & SUMMARY_FIELDS):
            raise UserError(f"The name {taken[0]!r} is taken in metrics.jsonl. Rename the metric.")
        self.job: Any = job
        self.planner, self.loader, self.plan = planner, val_data_loader, val_data_loader.plan
        self.other_networks: list[nn.Module] = []  # the rest of an ensemble
        self.key, self.metric_cmp_fn = self.state.key_metric_name, metric_cmp_fn or default_metric_cmp_fn
        self.sign, self.best_score = direction(self.metric_cmp_fn), -math.inf
        if self.sign < 0 and not self.key:
            raise UserError("metric_cmp_fn prefers lower values, but there is no key_metric. Set validate#key_metric.")
        self.loader.reads_truth = bool(key_val_metric or additional_metrics)

    def _register_handlers(self, handlers: Any) -> None:
        if any(isinstance(handler, PostProcessing) for handler in ensure_tuple(handlers or ())):
            raise UserError("MONAI's PostProcessing handler would change no mask. Put its steps in postprocessing.")
        super()._register_handlers(handlers)

    @property
    def listing_problems(self) -> list[Problem]:
        """What was found wrong with the data before any image was opened."""
        return self.planner.data.listing.problems

    def _start(self) -> tuple[str, int]:
        self.planner.confirm()
        self.fire_event(EvaluationEvents.LOADING)
        self.fire_event(Events.STARTED)
        world.share_weights(self.network)
        self._set_up()
        self.fire_event(EvaluationEvents.READY)
        self.loader.prepare()
        self.state.epoch_length = len(self.loader.indices or ())
        title = "Validating" if self.job.task == "train" else "Predicting"
        return title, sum(name not in self.loader.skipped for name in self.loader.names)

    def _load(self) -> Iterator[tuple[CaseList, int]]:
        data = self.planner.data
        undrawn = data.unscored(self.plan.labels)
        with eval_mode(self.network, *self.other_networks):
            for case in self.loader:
                if undrawn and (names := undrawn.get(data.name_of(case["source"]) or "")):
                    case["undrawn"] = names
                yield CaseList(case, partial(zoo.batch, labels=self.plan.labels)), 1

    def _iteration(self, engine: Any, batchdata: Any) -> Any:
        result = batchdata.case if "error" in batchdata else self._evaluate(batchdata.case)
        return CaseList(result, partial(zoo.output, labels=self.plan.labels))

    def _after_cases(self) -> None:
        self.state.batch = self.state.output = None
        self.fire_event(EvaluationEvents.CASES_DONE)

    def _summarise(self) -> None:
        state = self.state
        super()._summarise()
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


class MaskEvaluator(CaseEvaluator):
    """Predicts with its `predictor`. `state.output["pred"]` is the mask, and `state.output[0]` has it one-hot.

    Args:
        mirror_axes: average the logits over all mirrorings along these.
        key_val_metric: as in MONAI; it chooses the best weights in place of mean Dice.
    """

    def __init__(
        self,
        job: Any,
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
            _refuse_other_weights(self.network, checkpoints(job.options))
        records = [] if job.task == "train" else calibration.beside(checkpoints(job.options), networks)
        self.predictor = Predictor(
            *(self.plan, networks, self.loader.preprocessing, self.inferer, self.restore, job.device, job.precision),
            *(self.mirror_axes, job.options.output_coding, job.options.cpu_kernels),
            records=records,
        )

    def _evaluate(self, case: dict[str, Any]) -> dict[str, Any]:
        return self.predictor.segment(case, self.job.options.save_probabilities)
