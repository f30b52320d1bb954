"""MONAI's and ignite's metrics, over the cases of all ranks."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.handlers import IgniteMetricHandler, from_engine
from monai.metrics import Cumulative, CumulativeIterationMetric

from rankwise.core.ranks import world
from rankwise.errors import UserError

RECORD_FIELDS = {
    *("kind", "step", "epoch", "loss", "lr", "samples_per_second", "data_s", "compute_s", "sync_s"),
    *("mean_dice", "dice", "cases", "key_metric", "score"),
}


def attach_metrics(engine: Engine, key: Mapping[str, Any] | None, additional: Mapping[str, Any] | None) -> list[Any]:
    """Call it before attaching handlers. It returns the metrics' own.

    All ranks must fire the epoch's events, even with no sample.

    After each epoch the values are in `state.metrics`, and in `state.recorded` as JSON can hold them.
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
        metric.attach(engine, name)
    state.key_metric_name, state.recorded = next(iter(key), None), {}  # type: ignore[attr-defined]

    @engine.on(Events.EPOCH_COMPLETED)
    def record(engine: Any) -> None:
        engine.state.recorded = {name: plain(engine.state.metrics.get(name)) for name in metrics}

    return list(metrics.values())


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


def direction(is_better: Callable[[float, float], bool]) -> int:
    """1 if MONAI's `metric_cmp_fn` prefers higher values, -1 if lower."""
    pairs = ((2.0, 1.0), (0.500001, 0.5), (0.1, 0.0), (-1.0, -2.0))
    answers = {(bool(is_better(high, low)), bool(is_better(low, high))) for high, low in pairs}
    if answers not in ({(True, False)}, {(False, True)}):
        raise UserError("metric_cmp_fn must always prefer the higher value, or always the lower: $lambda a, b: a < b.")
    return 1 if answers == {(True, False)} else -1
