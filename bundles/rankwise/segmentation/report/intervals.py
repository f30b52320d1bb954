"""Intervals and tests that resample patients, since a patient's cases are not independent.

Scores come as an array with a row for each case, a column for each class, and NaN for a gap. The statistic is that of
mean Dice: the mean over classes of each class's mean over cases. Draws are seeded, so a table always gives one result.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from rankwise.segmentation.report.table import Row

LEVEL = 0.95
RESAMPLES = 10_000
# With fewer patients, an interval holds the true mean clearly less often than it claims.
FEW_PATIENTS = 10
TOO_FEW = f"An interval from under {FEW_PATIENTS} patients is too narrow, so trust those less."
VALUES_AT_ONCE = 2**21


@dataclass
class Estimate:
    """`cases` and `patients` count those with a score. One patient gives no interval."""

    mean: float | None
    low: float | None
    high: float | None
    cases: int
    patients: int

    def text(self, form: str = ".4f") -> str:
        if self.mean is None:
            return "n/a"
        return format(self.mean, form) + ("" if self.low is None else f" ({self.low:{form}} to {self.high:{form}})")


def as_array(rows: Sequence[Row], score: str, cases: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    known = {(row["case"], row["class"]): row.get(score) for row in rows}
    values = np.array([[known.get((case, name)) for name in classes] for case in cases], float)
    return values.reshape(len(cases), len(classes))


def by_patient(values: np.ndarray, patients: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Sums and counts, without the patients and the classes that have no score."""
    known = ~np.isnan(values)
    names, index = np.unique(patients, return_inverse=True)
    sums, counts = np.zeros((2, len(names), values.shape[1]))
    np.add.at(sums, index, np.where(known, values, 0))
    np.add.at(counts, index, known)
    kept = np.ix_(counts.any(axis=1), counts.any(axis=0))
    return sums[kept], counts[kept]


def _batches(draws: int, width: int) -> Iterator[int]:
    step = max(VALUES_AT_ONCE // width, 1)
    return (min(step, draws - start) for start in range(0, draws, step))


def _resampled(parts: Sequence[tuple[np.ndarray, np.ndarray]], resamples: int) -> list[np.ndarray]:
    """The statistic in each resample, for sums and counts of equally many patients. They share the costly draws."""
    sums, counts = (np.hstack(side) for side in zip(*parts, strict=True))
    size, means = len(sums), sums.sum(axis=0) / counts.sum(axis=0)
    random, drawn = np.random.RandomState(0), []
    for batch in _batches(resamples, size):
        picks = random.randint(size, size=(batch, size)) + size * np.arange(batch)[:, None]
        weights = np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape).astype(float)
        scored = weights @ counts
        # A class that a resample lacks keeps its mean, since leaving it out would change what is averaged.
        drawn.append(np.where(scored > 0, weights @ sums / np.maximum(scored, 1), means))
    ends = np.cumsum([own.shape[1] for own, _ in parts])
    return [classes.mean(axis=1) for classes in np.split(np.concatenate(drawn), ends[:-1], axis=1)]


def estimates(arrays: Sequence[np.ndarray], patients: Sequence[str], resamples: int = RESAMPLES) -> list[Estimate]:
    """A percentile bootstrap of each, with its percentiles moved outwards by as much as Student's t would widen it."""
    parts = [by_patient(values, patients) for values in arrays]
    found = []
    for values, (sums, counts) in zip(arrays, parts, strict=True):
        mean = float((sums.sum(axis=0) / counts.sum(axis=0)).mean()) if len(sums) else None
        found.append(Estimate(mean, None, None, int((~np.isnan(values)).any(axis=1).sum()), len(sums)))
    for size in {one.patients for one in found} - {0, 1}:
        alike = [at for at, one in enumerate(found) if one.patients == size]
        tail = special.ndtr(math.sqrt(size / (size - 1)) * special.stdtrit(size - 1, (1 - LEVEL) / 2))
        for at, drawn in zip(alike, _resampled([parts[at] for at in alike], resamples), strict=True):
            found[at].low, found[at].high = map(float, np.quantile(drawn, [tail, 1 - tail]))
    return found


def estimate(values: np.ndarray, patients: Sequence[str], resamples: int = RESAMPLES) -> Estimate:
    return estimates([values], patients, resamples)[0]


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Corrected so that the chance of any false finding among them all is no more than the level that is used."""
    order = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected, highest = list(p_values), 0.0
    for place, (p, index) in enumerate(order):
        corrected[index] = highest = max(highest, min(p * (len(order) - place), 1.0))
    return corrected
