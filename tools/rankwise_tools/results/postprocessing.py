"""nnU-Net's choice of the classes in which only the largest connected component is kept."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.report import scores
from rankwise.segmentation.report.table import Row
from rankwise.segmentation.transforms.restore import FOREGROUND, KeepLargestComponentd
from rankwise_tools.results.masks import Pair, for_each


def keeping_largest(labels: Labels, classes: Sequence[str]) -> Callable[[np.ndarray], np.ndarray]:
    """Exactly what inference does with the option `largest_component`."""
    transform = KeepLargestComponentd(labels, classes)
    return lambda prediction: transform({"pred": prediction})["pred"]


def choose(pairs: Sequence[Pair], labels: Labels) -> list[str]:
    """Try all foreground together, then each class. A step stays if mean Dice rises and no class falls."""
    rounds = [[FOREGROUND]]
    if len(labels.classes) > 1:
        # Classes that cannot overlap do not affect each other, so one pass over the files tries them all.
        rounds += [[name] for name in labels.classes] if labels.paint else [list(labels.classes)]
    chosen: list[str] = []
    for candidates in rounds:
        before, *afters = _try(pairs, labels, chosen, candidates)
        chosen += [name for name, after in zip(candidates, afters, strict=True) if _helps(before, after)]
    return chosen


def _try(pairs: Sequence[Pair], labels: Labels, chosen: Sequence[str], candidates: Sequence[str]) -> list[Any]:
    """The summary with `chosen` alone, and with each of `candidates` after it."""

    def work(pair: Pair) -> list[list[Row]]:
        prediction, truth = (volume.array[0] for volume in pair.read(labels))
        prediction = keeping_largest(labels, chosen)(prediction)
        variants = (keeping_largest(labels, step)(prediction) for step in ([], *([name] for name in candidates)))
        tables = (scores.score_case(pair.name, labels.to_indices(variant), truth, labels) for variant in variants)
        return [scores.leave_out(rows, pair.undrawn) for rows in tables]

    results = for_each("Trying post-processing", work, pairs)
    return [scores.summarise([row for rows in variant for row in rows]) for variant in zip(*results, strict=True)]


def _helps(before: dict[str, Any], after: dict[str, Any]) -> bool:
    changes = [(after["dice"][name] or 0) - (dice or 0) for name, dice in before["dice"].items()]
    return min(changes) >= 0 and max(changes) > 0
