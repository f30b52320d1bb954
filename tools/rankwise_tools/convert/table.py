"""A table with a row for each case, and a `label_<name>` column for each structure."""

from collections import Counter
from pathlib import Path
from typing import Any

from rankwise.errors import UserError
from rankwise.filenames import SUFFIX
from rankwise.segmentation.data import lists
from rankwise.segmentation.data.images import Image
from rankwise.segmentation.data.listing import Case, locate
from rankwise_tools.convert import dicom_index, tree, workers
from rankwise_tools.convert.model import Annotation, Examination, Findings, listed
from rankwise_tools.convert.volumes import ImageFile, annotation_at, modality_in


def _image(path: Path, name: str, findings: Findings) -> Image:
    if not path.exists():
        raise UserError(f"{path} does not exist. Restore it, or correct the table.")
    if SUFFIX.search(path.name) and not path.is_dir():
        return ImageFile(path, name, modality_in(name) or modality_in(path.name))
    patients = dicom_index.index(tree.files_below(path) if path.is_dir() else [path], 0, findings)
    if len(found := [series for patient in patients for series in patient.series]) != 1:
        raise UserError(f"{path} must hold one DICOM series, but has: {listed(found)}. Name a folder that has one.")
    found[0].description = name
    return found[0]


def _annotation(path: Path, name: str) -> Annotation:
    if not SUFFIX.search(path.name):
        raise UserError(f"{path} is no NIfTI, NRRD or MetaImage file. For RTSTRUCT and SEG, convert their folder.")
    return annotation_at(path, name)


def _row(entry: dict[str, Any], case: Case, folder: Path) -> Findings:
    findings = Findings("")
    images = [_image(Path(path), title, findings) for path, title in zip(case.image, entry["titles"], strict=True)]
    masks = [*([("", entry["label"])] if "label" in entry else []), *entry.get("structures", ())]
    annotations = [_annotation(Path(locate(text, [folder])), name) for name, text in masks]
    patient = case.group or case.name
    findings.examinations.append(Examination(case.name, case.name, patient, images, annotations, True, case.fold))
    return findings


def add_examinations(path: Path, processes: int, findings: Findings) -> None:
    entries = lists.read_table(path)
    cases = lists.listing_of(entries, [path.parent], False, path).cases
    if twice := [name for name, count in Counter(case.name for case in cases).items() if count > 1]:
        raise UserError(f"{path} has the case {twice[0]} twice. Give each row its own name, in a column called case.")
    for entry in entries:
        entry.setdefault("titles", ["image"])
    rows = list(zip(entries, cases, strict=True))
    results = workers.in_batches(lambda row: _row(row[0], row[1], path.parent), rows, processes, "Reading names", 8)
    for case, result in zip(cases, results, strict=True):
        if isinstance(result, UserError):
            findings.fail(case.name, str(result))
        else:
            findings.examinations += result.examinations
            findings.problems += result.problems
