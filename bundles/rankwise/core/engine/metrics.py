"""MONAI's and ignite's metrics, over the cases of all ranks."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from ignite.engine import Events
from monai.engines.workflow import Workflow
from monai.handlers import IgniteMetricHandler, from_engine
from monai.metrics import Cumulative, CumulativeIterationMetric

from rankwise.core.ranks import world
from rankwise.errors import UserError

RECORD_FIELDS = {"kind", "step", "epoch", "cases"}


def attach_metrics(engine: Any, key: Mapping[str, Any] | None, additional: Mapping[str, Any] | None) -> None:
    """Call it before attaching handlers. All ranks must fire the epoch's events, even with no sample.

    After each epoch the values are in `state.metrics`, and in `state.recorded` as JSON can hold them. While
    `state.has_samples` is False, an iteration counts for nothing.
    """
    for id, group in (("key_metric", key), ("additional_metrics", additional)):
        if group is not None and not isinstance(group, Mapping):
            raise UserError(f'{id} needs a name for each metric: {{"val_iou": {{"_target_": "MeanIoUHandler", ...}}}}.')
    key, additional = (
        {name: metric for name, metric in (group or {}).items() if metric is not None} for group in (key, additional)
    )
    metrics, state = key | additional, engine.state
    if taken := sorted(metrics.keys() & RECORD_FIELDS | key.keys() & additional.keys()):
        raise UserError(f"The name {taken[0]!r} is taken, in metrics.jsonl or by another metric. Rename the metric.")
    for name, metric in metrics.items():
        if isinstance(metric, CumulativeIterationMetric):  # `MeanIoU` in a config is this, and not its handler
            metrics[name] = metric = IgniteMetricHandler(metric, output_transform=from_engine(["pred", "label"]))
        if not hasattr(metric, "attach"):
            raise UserError(f"The metric {name} is no handler. Use one of monai.handlers, such as MeanDice.")
        if isinstance(inner := getattr(metric, "metric_fn", None), Cumulative):
            engine.add_event_handler(Events.EPOCH_COMPLETED, _gather, inner)
    state.recorded, state.has_samples = dict.fromkeys(metrics), True
    if not metrics:
        return
    updates = engine._event_handlers[Events.ITERATION_COMPLETED]
    known = len(updates)
    Workflow._register_metrics(engine, metrics)
    state.key_metric_name = next(iter(key), None)
    updates[known:] = [(partial(_if_sampled, state, update), *given) for update, *given in updates[known:]]

    @engine.on(Events.EPOCH_COMPLETED)
    def record() -> None:
        state.recorded = {name: plain(state.metrics.get(name)) for name in metrics}
        ranks = world.gather(state.recorded)
        if differing := [name for name in metrics if any(rank[name] != ranks[0][name] for rank in ranks)]:
            raise UserError(
                f"The metric {differing[0]} sees only its own rank's cases. Give its compute ignite's sync_all_reduce, "
                "or derive it from MONAI's CumulativeIterationMetric."
            )


def _if_sampled(state: Any, update: Callable, *args: Any, **kwargs: Any) -> None:
    if state.has_samples:
        update(*args, **kwargs)


def _gather(metric: Cumulative) -> None:
    """In place of MONAI's own gather, which a rank with no case skips, so that the others wait for ever."""
    mine = [[str(rows[0].dtype), [row.tolist() for row in rows]] for rows in metric._buffers or ()]
    buffers = [
        torch.tensor([row for _, rows in parts for row in rows], dtype=getattr(torch, parts[0][0].partition(".")[2]))
        for parts in zip(*filter(None, world.gather(mine)), strict=True)
    ]
    metric._synced_tensors, metric._synced = list(buffers) or None, True


def plain(value: Any) -> Any:
    """A metric's value for JSON, which has no NaN or infinity."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(name): plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
