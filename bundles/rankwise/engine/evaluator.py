"""Evaluators: each rank goes through its own cases, and all ranks fire the same events, even with no case."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import SupervisedEvaluator
from monai.inferers import Inferer
from monai.networks import eval_mode
from torch import Tensor, nn
from torch.utils.data import default_collate

from rankwise.engine.gradient import autocast
from rankwise.engine.inferer import SlidingWindow
from rankwise.engine.objective import Objective
from rankwise.job import Job
from rankwise.networks.accelerate import accelerate
from rankwise.networks.heads import heads_of
from rankwise.plan.build import check_patch_size
from rankwise.plan.planner import Planner
from rankwise.runtime import pulse, world
from rankwise.runtime.seeds import derive
from rankwise.sampling.cases import CaseLoader
from rankwise.sampling.samples import Stages


class _CaseEvaluator(SupervisedEvaluator):
    """`state.batch` is one case. `state.metrics["score"]` ends up higher for a better model."""

    def __init__(
        self, job: Job, planner: Planner, val_data_loader: CaseLoader, network: nn.Module, val_handlers: Sequence[Any]
    ) -> None:
        super().__init__(job.device, val_data_loader, network, decollate=False)  # type: ignore[arg-type]
        self.job, self.planner, self.loader = job, planner, val_data_loader
        self.other_networks: list[nn.Module] = []  # the rest of an ensemble
        self._register_handlers(val_handlers)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """ignite's own loop returns early from an empty loader, and that rank would then miss the gathers."""
        state = self.state
        with self.job.open():
            self.planner.confirm()
            state.epoch = state.max_epochs = max(global_epoch, 1)
            state.iteration, state.metrics = 0, {}
            self.fire_event(Events.STARTED)
            for network in (self.network, *self.other_networks):
                check_patch_size(network, self.loader.plan.patch_size)
                accelerate(network, self.job.device)
            self.loader.prepare()
            state.epoch_length = len(self.loader.indices or ())
            self.fire_event(Events.EPOCH_STARTED)
            with self.job.computing():
                world.together(self._run_cases)
                self.fire_event(Events.EPOCH_COMPLETED)
            self.fire_event(Events.COMPLETED)

    def _run_cases(self) -> None:
        with eval_mode(self.network, *self.other_networks):
            for case in self.loader:
                pulse.safe_point()
                self.state.batch = case
                self.state.iteration += 1
                self.fire_event(Events.ITERATION_STARTED)
                self.state.output = case if "error" in case else self._evaluate(case)
                self.fire_event(Events.ITERATION_COMPLETED)
        self.state.batch = self.state.output = None

    def _evaluate(self, case: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError


class Evaluator(_CaseEvaluator):
    """Predicts. `state.output` is the case with `pred`, as `postprocessing` leaves it.

    Args:
        mirror_axes: average the logits over all mirrorings along these.
    """

    def __init__(
        self,
        job: Job,
        planner: Planner,
        val_data_loader: CaseLoader,
        network: nn.Module,
        inferer: Inferer,
        postprocessing: Callable,
        mirror_axes: Sequence[int] = (),
        val_handlers: Sequence[Any] = (),
    ) -> None:
        super().__init__(job, planner, val_data_loader, network, val_handlers)
        self.inferer = inferer
        self.restore = postprocessing
        dims = [2 + axis for axis in mirror_axes]
        self.flips = [flip for count in range(len(dims) + 1) for flip in itertools.combinations(dims, count)]

    def _predict(self, windows: Tensor) -> Tensor:
        total: Any = None
        networks = [self.network, *self.other_networks]
        for network, flip in itertools.product(networks, self.flips):
            with autocast(self.job.device, self.job.precision):
                output = network(windows.flip(flip) if flip else windows)
            logits = heads_of(network, output, final_only=True)[0].float()
            logits = logits.flip(flip) if flip else logits
            total = logits if total is None else total.add_(logits)
        count = len(networks) * len(self.flips)
        return total.div_(count) if count > 1 else total

    def _evaluate(self, case: dict[str, Any]) -> dict[str, Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
            image = torch.as_tensor(case["image"])
        if isinstance(self.inferer, SlidingWindow):
            logits: Any = self.inferer.lazily(image, self._predict, self.job.device)
        else:
            logits = self.inferer(image[None].to(self.job.device, torch.float32, copy=True), self._predict)[0]
        return dict(self.restore({**case, "pred": logits}))


class LossEvaluator(_CaseEvaluator):
    """Validates a task with no labels by its loss, on one fixed sample of each case, in batches of the global size."""

    def __init__(
        self,
        job: Job,
        planner: Planner,
        val_data_loader: CaseLoader,
        network: nn.Module,
        loss_function: Any,
        stages: Stages,
        val_handlers: Sequence[Any] = (),
    ) -> None:
        super().__init__(job, planner, val_data_loader, network, ())
        self.objective, self.stages = Objective(loss_function), stages
        self.rows: list[Any] = []
        self.add_event_handler(Events.EPOCH_STARTED, lambda: self.rows.clear())
        self.add_event_handler(Events.EPOCH_COMPLETED, self._score)
        self._register_handlers(val_handlers)

    def _evaluate(self, case: dict[str, Any]) -> dict[str, Any]:
        seed = derive(case["index"])
        sample = self.stages.finish(self.stages.cut(case, seed, 0, 1), seed, self.job.device)
        with autocast(self.job.device, self.job.precision):
            output = self.network(sample["image"][None])
        statistics = self.objective.statistics(output, default_collate([sample["label"]]))
        self.rows.append([case["index"], [[tensor[0].tolist() for tensor in head] for head in statistics]])
        return case

    def _score(self) -> None:
        rows = [row for _, row in sorted(row for part in world.gather(self.rows) for row in part)]
        size, total = self.loader.plan.global_batch_size, 0.0
        for batch in (rows[start : start + size] for start in range(0, len(rows), size)):
            heads = [tuple(map(torch.tensor, zip(*head, strict=True))) for head in zip(*batch, strict=True)]
            total += float(self.objective.reduce(heads)) * len(batch) / len(rows)
        self.state.metrics |= {"score": -total, "val_loss": total}
        self.state.summary = {"loss": total, "cases": len(rows)}
