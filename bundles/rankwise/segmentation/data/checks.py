"""What can be wrong with a dataset as a whole, once each case has been read.

Cases that merely stand out get a warning: a spacing over 3 times off the median, a blank channel, or, unless each case
is normalised by itself, intensities over 20 times off the median, or for CT 500 HU.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rankwise.errors import UserError
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.listing import Case, Problem
from rankwise.segmentation.data.survey import Record
from rankwise.wording import counted

logger = logging.getLogger(__name__)

# Slices of one protocol differ severalfold in thickness; a wrong unit or a lost header differs by more.
SPACING_FACTOR = 3.0
INTENSITY_FACTOR = 20.0
CT_SHIFT_HU = 500.0
RARE_ONE_IN = 5
MOST_LISTED = 20
SCALE_FREE_SCHEMES = ("zscore", "masked_zscore", "nonzero_zscore", "rescale")


def repeated_names(cases: Sequence[Case]) -> Iterator[Problem]:
    seen: dict[str, Case] = {}
    for case in cases:
        if (first := seen.setdefault(case.name, case)) is not case:
            files = f"{first.image[0]} and {case.image[0]}"
            yield Problem(case.name, f"this name is used twice, by {files}. Remove or rename one.")
        elif re.search(r"[/\0]", case.name) or not case.name.strip("."):
            yield Problem(case.name, "a case's name must be usable as a file name. Rename it.")


def channel_counts(records: dict[str, Record], expected: int) -> Iterator[Problem]:
    for name, record in records.items():
        if len(record.intensity) != expected:
            channels = counted(len(record.intensity), "channel")
            yield Problem(name, f"it has {channels} instead of {expected}. Give it the same ones.")


def usual_channel_count(records: dict[str, Record]) -> int:
    return Counter(len(record.intensity) for record in records.values()).most_common(1)[0][0]


def label_values(cases: Sequence[Case], records: dict[str, Record], labels: Labels) -> Iterator[Problem]:
    found: set[int] = set()
    for case in cases:
        if case.name in records:
            values = set(records[case.name].label_values or ())
            found |= values
            if message := labels.unknown(values, case.label):
                yield Problem(case.name, message)
    for name, members in labels.classes.items():
        if not found & set(members):
            yield Problem("dataset", f"no case has the class {name}, so it cannot be learned. Check the labels.", False)


def stray_values(records: dict[str, Record]) -> Iterator[Problem]:
    """Where nothing lists the classes, a slip in one label file would pass for a class of its own."""
    counts = Counter(value for record in records.values() for value in record.label_values or ())
    for name, record in records.items():
        rare = [value for value in record.label_values or () if value and counts[value] * RARE_ONE_IN <= len(records)]
        if stray := [value for value in rare if counts[value] <= 2]:
            remedy = "If that is a slip, correct it; else list the labels in a dataset.json."
            yield Problem(name, f"it has the label values {stray[:10]}, which hardly any other has. {remedy}", False)


def unnamed_ct(records: dict[str, Record]) -> Iterator[Problem]:
    if np.median([record.minimum for record in records.values()]) < -CT_SHIFT_HU:
        message = "it has values like air in CT, but no modality. If it is CT, pass --modality CT."
        yield Problem("dataset", message, is_error=False)


def far_off_spacing(spacing: Sequence[float], usual: Sequence[float]) -> bool:
    return bool(np.abs(np.log(np.divide(sorted(spacing), sorted(usual)))).max() > np.log(SPACING_FACTOR))


def outliers(records: dict[str, Record], channels: Sequence[str]) -> Iterator[Problem]:
    records = {name: record for name, record in records.items() if len(record.intensity) == len(channels)}
    if not records:
        return
    spacing = np.median([sorted(record.spacing) for record in records.values()], axis=0).round(3).tolist()
    for name, record in records.items():
        if far_off_spacing(record.spacing, spacing):
            message = f"its spacing {record.spacing} mm is far from the usual {spacing}. Check its header."
            yield Problem(name, message, is_error=False)
        yield from (Problem(name, doubt, False) for doubt in record.doubts)
        if record.not_finite:
            voxels = counted(record.not_finite, "voxel is", "voxels are")
            yield Problem(name, f"{voxels} NaN or infinite, and read as 0. Check why.", False)


def odd_intensities(
    records: dict[str, Record], channels: Sequence[str], normalization: Sequence[Mapping[str, Any]]
) -> list[Problem]:
    """Log and return the cases whose intensities will still differ from the others' after a plan's `normalization`."""
    means = np.array([[channel["mean"] for channel in record.intensity] for record in records.values()])
    spreads = np.sqrt([[channel["variance"] for channel in record.intensity] for record in records.values()])
    levels, problems = np.hypot(means, spreads), []
    usual_means, usual_levels = np.median(means, axis=0), np.median(levels, axis=0)
    for row, (name, record) in enumerate(records.items()):
        for column, (channel, rule) in enumerate(zip(channels, normalization, strict=True)):
            level, usual = levels[row, column], usual_levels[column]
            if rule["scheme"] in SCALE_FREE_SCHEMES:
                odd = level == 0 < usual  # no scaling mends a blank image
            elif channel.lower() == "ct":
                odd = record.has_foreground and abs(means[row, column] - usual_means[column]) > CT_SHIFT_HU
            else:
                odd = not usual / INTENSITY_FACTOR <= level <= usual * INTENSITY_FACTOR
            if odd:
                message = f"its {channel} intensity (mean {means[row, column]:.4g}) is far from the usual"
                problems.append(Problem(name, f"{message} {usual_means[column]:.4g}. Check its scaling.", False))
    if problems:
        logger.warning("Doubts about the intensities:\n%s", listed(problems, most=5))
    return problems


def listed(problems: Sequence[Problem], most: int = MOST_LISTED) -> str:
    lines = [f"  {problem}" for problem in problems[:most]]
    if len(problems) > most:
        lines.append(f"  and {len(problems) - most} more, which `rankwise check` lists.")
    return "\n".join(lines)


def raise_errors(problems: Sequence[Problem]) -> None:
    errors = [problem for problem in problems if problem.is_error]
    if errors:
        raise UserError(str(errors[0]) if len(errors) == 1 else f"The data has {len(errors)} errors:\n{listed(errors)}")
