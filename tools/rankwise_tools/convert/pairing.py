"""What applies to mask files however they were paired with their images: copies among them, splits, and the report."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rankwise.errors import UserError
from rankwise.filenames import stem
from rankwise.segmentation.data import beside
from rankwise.segmentation.data.grids import as_stored
from rankwise.segmentation.data.images import label_values, read_label
from rankwise.segmentation.data.listing import Case, Listing
from rankwise.wording import counted
from rankwise_tools.convert import workers
from rankwise_tools.convert.model import Examination, Findings, listed
from rankwise_tools.convert.volumes import LabelMap, MaskFile

MOST_FORMS, MOST_FILES = 5, 3


def _suspect(examination: Examination) -> int | None:
    """The one file that may be a label map among masks: it is one, or is alone in being called so."""
    files = examination.annotations
    if len(files) < 2 or not all(isinstance(one, MaskFile) for one in files):
        return None
    maps = [index for index, one in enumerate(files) if isinstance(one, LabelMap)]
    maps = maps or [index for index, one in enumerate(files) if re.search("label|mask|seg|gt", stem(one.path), re.I)]
    return maps[0] if len(maps) == 1 else None


def _repeats_the_masks(examination: Examination) -> bool:
    """Whether each value of that file lies in one mask, and those masks have no voxel that it lacks."""
    paths = [one.path for one in examination.annotations]
    whole = read_label(paths.pop(_suspect(examination) or 0))
    label = whole.array[0]
    values, counts = np.unique(label[label != 0], return_counts=True)
    left = dict(zip(values.tolist(), counts.tolist(), strict=True))
    for path in paths:
        if (mask := as_stored(read_label(path), whole)) is not None and (under := label[mask != 0]).size:
            for value in label_values(under) if under.all() else ():
                if left.get(value) == np.count_nonzero(under == value):
                    del left[value]
    return bool(len(values)) and not left


def drop_repeated_maps(findings: Findings, processes: int) -> None:
    """Some datasets have each organ as a mask, and all of them once more as a label map, which names none."""
    doubted = [one for one in findings.examinations if _suspect(one) is not None]
    results = workers.in_batches(_repeats_the_masks, doubted, processes, "Comparing masks", 1)
    for examination, result in zip(doubted, results, strict=True):
        if result is True:  # a file that cannot be read fails its case later
            path = examination.annotations.pop(_suspect(examination) or 0).path
            findings.warn(examination.title, f"{path.name} only repeats the masks beside it, and is not used.")


def follow_split(root: Path, findings: Findings) -> None:
    """Cases get new names, so a split that is not carried over now is lost."""
    labelled = {one.title: one for one in findings.examinations if one.annotations and one.images}
    cases = [Case(title, [str(one.images[0].files[0])], group=one.patient) for title, one in labelled.items()]
    said = beside.Said(Listing(findings.layout, cases), root, by_folder=True, has_nnunets=False)
    if not (cases and (said.sources or said.faults)):
        return
    try:
        folds = said.folds()
    except UserError as error:
        raise UserError(f"{error} Mend the file, move it out of {root}, or pass a table of the cases.") from error
    for title, examination in labelled.items():
        examination.fold = folds.get(title, "test")
    findings.layout += f", split by {listed(said.sources)}"


def _shown(paths: Sequence[Path], root: Path) -> str:
    names = [str(path.relative_to(root) if path.is_relative_to(root) else path) for path in paths]
    return listed(names[:MOST_FILES]) + (f" and {len(names) - MOST_FILES} more" if names[MOST_FILES:] else "")


def described(root: Path, examinations: Sequence[Examination]) -> str:
    """The first case of each form of path, with its images and its masks."""
    forms: dict[str, list[Examination]] = {}
    for one in (one for one in examinations if one.annotations and one.images):
        paths = f"{one.images[0].files[0]} {len(one.images)} {one.annotations[0].path.parent}"
        forms.setdefault(re.sub(r"\d+", "", paths.replace(one.title, "")), []).append(one)
    lines = []
    for first, *others in list(forms.values())[:MOST_FORMS]:
        images = _shown([image.files[0] for image in first.images], root)
        masks = _shown([one.path for one in first.annotations], root)
        alike = f"; {counted(len(others), 'other case')} alike" if others else ""
        lines.append(f"\nPaired: {images} with {masks}{alike}")
    return "".join(lines) + ("\nOther cases are paired in further ways." if len(forms) > MOST_FORMS else "")
