"""Scoring masks that are files, on all cores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankwise.core.ranks.spread import spread
from rankwise.errors import UserError
from rankwise.segmentation.data import images
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.volumes import voxel_ml
from rankwise.segmentation.report import scores
from rankwise.segmentation.report.table import Row
from rankwise.segmentation.transforms.preprocess import read_label_indices
from rankwise.wording import counted

# Two masks, their connected components and their distance maps.
PEAK_BYTES_PER_VOXEL = 40


@dataclass
class Pair:
    name: str
    prediction: str
    label: str
    recode: Callable[[np.ndarray], np.ndarray] | None = None  # from the prediction's values to the label's
    undrawn: Sequence[str] = ()  # classes

    def read(self, labels: Labels) -> tuple[images.Volume, images.Volume]:
        """The prediction's values, and the label's indices on the same grid."""
        predicted = images.read_label(self.prediction)
        array = self.recode(predicted.array) if self.recode else predicted.array
        if message := labels.unknown(images.label_values(array), self.prediction):
            raise UserError(message)
        truth = read_label_indices(self.label, labels, predicted, self.prediction)
        return images.Volume(array, predicted.affine), images.Volume(truth, predicted.affine)


def for_each(title: str, work: Callable[[Pair], Any], pairs: Sequence[Pair]) -> list[Any]:
    """The JSON-like results, in order. All faulty files are named at once."""

    def attempt(index: int) -> list[Any]:
        try:
            return [work(pairs[index]), None]
        except UserError as error:
            return [None, f"{pairs[index].name}: {error}"]

    voxels = images.read_volume(pairs[0].label, header_only=True).array.size
    found = spread(title, attempt, range(len(pairs)), peak_bytes=voxels * PEAK_BYTES_PER_VOXEL)
    if faults := [fault for _, (_, fault) in sorted(found.items()) if fault]:
        title = f"{len(faults)} of {counted(len(pairs), 'case')} cannot be scored:"
        raise UserError("\n".join([title, *faults[:10]]))
    return [found[index][0] for index in range(len(pairs))]


def score_pairs(
    pairs: Sequence[Pair],
    labels: Labels,
    change: Callable[[np.ndarray], np.ndarray] = lambda prediction: prediction,
    tolerance_mm: float = scores.SURFACE_TOLERANCE_MM,
    lesions: bool | str = False,
) -> list[Row]:
    """The table of an evaluation, after `change` to each prediction."""

    def work(pair: Pair) -> list[Row]:
        prediction, truth = pair.read(labels)
        predicted = labels.to_indices(change(prediction.array[0]))
        how = truth.spacing, tolerance_mm, voxel_ml(truth.affine), lesions
        return scores.leave_out(scores.score_case(pair.name, predicted, truth.array[0], labels, *how), pair.undrawn)

    return [row for rows in for_each("Scoring", work, pairs) for row in rows]
