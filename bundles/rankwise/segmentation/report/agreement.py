"""The parts of a report that say how well predictions agree with their labels: intervals, and volumes.

Volumes are drawn as Bland and Altman do: the bias is the mean difference, and the limits of agreement lie 1.96 standard
deviations to either side.
"""

from collections.abc import Sequence

import numpy as np

from rankwise.segmentation.report import charts, intervals, page, patients, table
from rankwise.segmentation.report.charts import Series
from rankwise.segmentation.report.page import Html, tag
from rankwise.segmentation.report.slices import colour

# Limits of agreement are drawn for no more classes than this, since the lines would hide the cases.
MOST_LIMITS = 3


def scores_by_class(rows: Sequence[table.Row], known: patients.Patients) -> list[Html]:
    """Means with their intervals."""
    if not rows:
        return []
    who, how = patients.find(sorted({row["case"] for row in rows}), known)
    classes, scores = list(dict.fromkeys(row["class"] for row in rows)), table.quality_scores(rows)
    groups = [(name, [at]) for at, name in enumerate(classes)]
    if len(classes) > 1:
        groups.append((table.ALL_CLASSES, list(range(len(classes)))))
    arrays = [intervals.as_array(rows, score, list(who), classes) for score in scores]
    found = intervals.estimates([array[:, columns] for _, columns in groups for array in arrays], list(who.values()))
    body = []
    for at, (name, _) in enumerate(groups):
        own = dict(zip(scores, found[at * len(scores) :], strict=False))
        body.append([name, own["dice"].cases, *(one.text(table.SHOWN[score][1]) for score, one in own.items())])
    note = f"Means, with 95% intervals from a bootstrap of patients. {how}"
    if any(0 < one.patients < intervals.FEW_PATIENTS for one in found):
        note += f" {intervals.TOO_FEW}"
    return [page.table(["class", "cases", *(table.SHOWN[score][0] for score in scores)], body), tag("p", note)]


def volumes(rows: Sequence[table.Row]) -> list[Html]:
    """Predicted against true volumes, of the classes that either mask has."""
    by_class: dict[str, list[tuple[float, float]]] = {row["class"]: [] for row in rows}
    for row in rows:
        if row.get("volume_ml") or row.get("reference_volume_ml"):
            by_class[row["class"]].append((row["reference_volume_ml"], row["volume_ml"]))
    direct, apart, limits, body = [], [], [], []
    for at, (name, pairs) in enumerate(by_class.items()):
        if not pairs:
            continue
        true, predicted = np.transpose(pairs)
        means, errors = (true + predicted) / 2, predicted - true
        direct.append(Series(name, colour(at), true, predicted))
        apart.append(Series(name, colour(at), means, errors))
        body.append([name, len(pairs), f"{true.mean():.2f}", f"{errors.mean():+.2f}", "n/a"])
        if len(pairs) > 1:
            low, high = errors.mean() + np.array([-1.96, 1.96]) * errors.std(ddof=1)
            limits.append(Series(name, colour(at), [means.min(), means.max()], [low, high]))
            body[-1][-1] = f"{low:+.2f} to {high:+.2f}"
    if not body:
        return []
    shown = limits if len(limits) <= MOST_LIMITS else []
    return [
        page.cards(
            charts.points("Volume agreement", direct, "label, ml", "prediction, ml", slope=1),
            charts.points("Bland-Altman", apart, "mean of both, ml", "prediction less label, ml", 0, shown),
            page.table(["class", "cases", "label, ml", "bias", "limits of agreement"], body, "short"),
        )
    ]
