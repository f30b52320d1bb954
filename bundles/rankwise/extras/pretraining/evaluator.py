"""Validation by the loss."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from ignite.engine import Events
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.data import default_collate

from rankwise.core.ranks import world
from rankwise.core.ranks.devices import autocast
from rankwise.core.ranks.seeds import derive
from rankwise.segmentation.networks.tuned import use_cpu_kernels
from rankwise.segmentation.plan.build import check_patch_size
from rankwise.segmentation.plan.planner import Planner
from rankwise.segmentation.predict import zoo
from rankwise.segmentation.sampling.cases import CaseLoader
from rankwise.segmentation.sampling.samples import Stages
from rankwise.segmentation.training.evaluator import CaseEvaluator, EvaluationEvents, Metrics
from rankwise.segmentation.training.supervision import DeepSupervision


class LossEvaluator(CaseEvaluator):
    """Validates a task with no labels by its loss, on one fixed sample of each case, in batches of the global size."""

    def __init__(
        self,
        job: Any,
        planner: Planner,
        val_data_loader: CaseLoader,
        network: nn.Module,
        loss_function: Any,
        stages: Stages,
        val_handlers: Sequence[Any] = (),
        key_val_metric: Metrics = None,
        additional_metrics: Metrics = None,
        metric_cmp_fn: Callable | None = None,
    ) -> None:
        super().__init__(job, planner, val_data_loader, network, key_val_metric, additional_metrics, metric_cmp_fn)
        self.objective, self.stages = DeepSupervision(loss_function), stages
        self.rows: list[Any] = []
        self.add_event_handler(Events.EPOCH_STARTED, lambda: self.rows.clear())
        self.add_event_handler(EvaluationEvents.CASES_DONE, self._score)
        self._register_handlers(val_handlers)

    def _set_up(self) -> None:
        check_patch_size(self.network, self.plan.patch_size)
        use_cpu_kernels(self.network, self.job.device, self.job.options.cpu_kernels)

    def _evaluate(self, case: dict[str, Any]) -> dict[str, Any]:
        seed = derive(case["index"])
        sample = self.stages.finish(self.stages.cut(case, seed, 0, 1), seed, self.job.device)
        with autocast(self.job.device, self.job.precision):
            output = self.network(sample["image"][None])
        statistics = self.objective.statistics(output, default_collate([sample["label"]]))
        self.rows.append([case["index"], [[tensor[0].tolist() for tensor in head] for head in statistics]])
        pred = tree_map(lambda part: part[0], output)
        return {**case, zoo.LEFT_ON_NETWORK_GRID: {"image": sample["image"], "label": sample["label"], "pred": pred}}

    def _score(self) -> None:
        rows = [row for _, row in sorted(row for part in world.gather(self.rows) for row in part)]
        size, total = self.plan.global_batch_size, 0.0
        for batch in (rows[start : start + size] for start in range(0, len(rows), size)):
            heads = [tuple(map(torch.tensor, zip(*head, strict=True))) for head in zip(*batch, strict=True)]
            total += float(self.objective.reduce(heads)) * len(batch) / len(rows)
        self.state.metrics |= {"score": -total, "val_loss": total}
        self.state.key_metric_name = self.key or "val_loss"
        self.state.summary = {"loss": total, "cases": len(rows)}
