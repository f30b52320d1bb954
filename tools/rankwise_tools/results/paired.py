"""Methods that were scored on the same cases, each against the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from rankwise.errors import UserError
from rankwise.segmentation.report import intervals
from rankwise.segmentation.report.intervals import Estimate
from rankwise.segmentation.report.table import Row
from rankwise.wording import counted, plain_name

Methods = Mapping[str, Sequence[Row]]
SIGN_FLIPS = 2**16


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


def shared(methods: Methods, column: str, plural: str) -> tuple[list[str], list[str]]:
    """The cases or classes that all methods have, and notes on the others."""
    own = {name: dict.fromkeys(row[column] for row in rows) for name, rows in methods.items()}
    common = [key for key in next(iter(own.values())) if all(key in keys for keys in own.values())]
    if not common:
        examples = "; ".join(f"{name} has {', '.join([*keys][:3])}" for name, keys in own.items())
        raise UserError(
            f"No {column} is common to all ({examples}). Score all on the same {plural}, by the same names."
        )
    left = {name: sorted(keys.keys() - {*common}) for name, keys in own.items()}
    return common, [
        f"Left out, since not all have them: {counted(len(keys), column, plural)} of {name}, such as {keys[0]}."
        for name, keys in left.items()
        if keys
    ]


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
        for class_name, columns in groups.items():
            for name, array in zip(methods, arrays, strict=True):
                lines.append(line := Line(score, class_name, name, intervals.estimate(array[:, columns], who)))
                if array is not arrays[0]:
                    differences: np.ndarray = (array - arrays[0])[:, columns]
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
