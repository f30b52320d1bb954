"""Methods that were scored on the same cases, each against the first.

Where one method predicts a class that is rightly absent from another's mask, it counts in the first one's mean, and in
their difference the other has Dice 1 and HD95 0, if its table has `volume_ml`. A precision or recall that is a share of
no volume is left out, so those two are read together.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from rankwise.errors import UserError
from rankwise.segmentation.data.listing import plain_name
from rankwise.segmentation.report import intervals
from rankwise.segmentation.report.intervals import Estimate
from rankwise.segmentation.report.table import MAY_BE_UNDEFINED, Row, lacks
from rankwise.wording import counted

Methods = Mapping[str, Sequence[Row]]
SIGN_FLIPS = 2**16
# What a class that is rightly absent is worth beside a method that predicts it.
FLAWLESS = {"dice": 1.0, "surface_dice": 1.0, "hd95": 0.0}


@dataclass
class Line:
    """One method in one class, or with `class_name` None in the mean over classes. The first has no `difference`."""

    score: str
    class_name: str | None
    method: str
    own: Estimate
    difference: Estimate | None = None
    p: float | None = None
    p_holm: float | None = None


def spell_classes_alike(methods: Methods) -> None:
    """As the first method that has a class spells it, where only case and punctuation differ."""
    spelt: dict[str, str] = {}
    for rows in methods.values():
        own = dict.fromkeys(row["class"] for row in rows)
        plain = [plain_name(name) for name in own]
        new = {name: spelt.setdefault(key, name) for name, key in zip(own, plain, strict=True) if plain.count(key) == 1}
        for row in rows:
            row["class"] = new.get(row["class"], row["class"])


def shared(methods: Methods, column: str, plural: str) -> list[str]:
    """The cases or classes, which all methods must have: those that one lacks may be the ones that it failed on."""
    own = {name: dict.fromkeys(row[column] for row in rows) for name, rows in methods.items()}
    every = dict.fromkeys(key for keys in own.values() for key in keys)
    if not any(all(key in keys for keys in own.values()) for key in every):
        examples = "; ".join(f"{name} has {', '.join([*keys][:3])}" for name, keys in own.items())
        raise UserError(
            f"No {column} is common to all ({examples}). Score all on the same {plural}, by the same names."
        )
    for name, keys in own.items():
        if missing := [key for key in every if key not in keys]:
            raise UserError(
                f"{name} lacks {len(missing)} of the {counted(len(every), column, plural)}, such as {missing[0]}. "
                f"Score all on the same {plural}. Where a method gave no mask, an empty one counts as a miss."
            )
    return list(every)


def gap(methods: Methods, score: str) -> str | None:
    """Where a method has no score though it should have, in words. Its mean would be over fewer cases."""
    labelled = [
        (row["case"], row["class"])
        for rows in methods.values()
        for row in rows
        if row.get("reference_volume_ml") or (row.get(score) is not None and row.get("dice") != 0)
    ]
    for name, rows in methods.items():
        scored = {(row["case"], row["class"]) for row in rows if row.get(score) is not None}
        if score in MAY_BE_UNDEFINED:
            scored |= {(row["case"], row["class"]) for row in rows if row.get("dice") is not None}
        wanted = {*labelled, *((row["case"], row["class"]) for row in rows if lacks(row, score))}
        if missing := sorted(wanted - scored):
            return (
                f"{name} has no {score} in {counted(len(missing), 'row')}, such as {missing[0][1]} in {missing[0][0]}."
            )
    return None


def p_value(differences: np.ndarray, patients: Sequence[str]) -> float | None:
    """Two-sided, from swapping the two sides in all of a patient's cases at once. Exact for up to 16 patients."""
    sums, counts = intervals.by_patient(differences, patients)
    if len(sums) < 2:
        return None
    parts = (sums / counts.sum(axis=0)).mean(axis=1)
    # All sums from here up count as equal, so that rounding cannot break a tie. SciPy's own margin vanishes near 0.
    least = abs(parts.sum()) - 1e-9 * np.abs(parts).sum()
    test = stats.permutation_test(
        [parts],
        lambda flipped, axis: np.minimum(np.abs(flipped.sum(axis)), least),
        permutation_type="samples",
        alternative="greater",
        n_resamples=SIGN_FLIPS,
        batch=intervals.VALUES_AT_ONCE // len(parts),
        random_state=0,
    )
    return float(test.pvalue)


def compare_all(
    methods: Methods, scores: Sequence[str], classes: Sequence[str], patients: Mapping[str, str]
) -> list[Line]:
    """`patients` has the cases to use. All p-values are corrected together."""
    who, lines = list(patients.values()), []
    groups: dict[str | None, list[int]] = {name: [at] for at, name in enumerate(classes)}
    if len(classes) > 1:
        groups[None] = list(range(len(classes)))
    for score in scores:
        arrays = [intervals.as_array(rows, score, list(patients), classes) for rows in methods.values()]
        absent = [intervals.as_array(rows, "volume_ml", list(patients), classes) == 0 for rows in methods.values()]
        absent = [np.isnan(array) & is_empty for array, is_empty in zip(arrays, absent, strict=True)]
        filled = [np.where(own, FLAWLESS.get(score, np.nan), array) for array, own in zip(arrays, absent, strict=True)]
        for class_name, columns in groups.items():
            for at, (name, array) in enumerate(zip(methods, arrays, strict=True)):
                lines.append(line := Line(score, class_name, name, intervals.estimate(array[:, columns], who)))
                if at:
                    differences: np.ndarray = np.where(absent[at] & absent[0], np.nan, filled[at] - filled[0])[
                        :, columns
                    ]
                    line.difference, line.p = intervals.estimate(differences, who), p_value(differences, who)
    for line, corrected in zip(lines, intervals.holm([line.p for line in lines]), strict=True):
        line.p_holm = corrected
    return lines


def cautions(lines: Sequence[Line]) -> list[str]:
    notes, first = [], {(line.score, line.class_name): line.own for line in reversed(lines)}
    unpaired = [
        line
        for line in lines
        if line.difference and line.difference.cases < max(line.own.cases, first[line.score, line.class_name].cases)
    ]
    if unpaired:
        notes.append(
            f"Some cases have a score from only one method, as in the {unpaired[0].score} of {unpaired[0].class_name}. "
            "They count in its mean, but not in the difference."
        )
    counts = [part.patients for line in lines for part in (line.own, line.difference) if part and part.patients]
    if min(counts, default=intervals.FEW_PATIENTS) < intervals.FEW_PATIENTS:
        notes.append(intervals.TOO_FEW)
    return notes
