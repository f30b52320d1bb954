"""The cases to predict in folders of DICOM: one for each study, or for each of its phases.

A case is named after the folder that holds its study; where that is not enough, the patient's id, the date or the
series is added. A study with none of the channels only gets a warning if another of its patient's is predicted.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rankwise.core.ranks import heartbeat
from rankwise.errors import UserError
from rankwise.filenames import SUFFIX, companions, stem
from rankwise.segmentation.data.images import is_dicom
from rankwise.segmentation.data.listing import Case, Listing, Problem, composed, image_files, tell_apart, visible
from rankwise.segmentation.data.recipe import Recipe, Rule
from rankwise.wording import counted


@dataclass
class Study(Case):
    """Its `image` is a list of `Channel`s. `marks` may tell it from others of its name, the plainest first."""

    marks: list[str] = field(default_factory=list)

    def item(self) -> dict[str, Any]:
        """With all its files, by which a prediction is known to be up to date."""
        channels: list[Any] = self.image
        files = dict.fromkeys(str(path) for channel in channels for path in channel.files)
        return super().item() | {"files": list(files), "series": [str(channel.series) for channel in channels]}


def _files_below(root: Path, problems: list[Problem], seen: set[Path]) -> Iterator[Path]:
    if not root.is_dir():
        yield root
    elif root.resolve() not in seen:
        seen.add(root.resolve())
        if not os.access(root, os.R_OK | os.X_OK):
            problems.append(Problem(root.name, f"{root} may not be read. Correct its permissions."))
            return
        for path in filter(os.path.exists, visible(root)):
            yield from _files_below(path, problems, seen) if path.is_dir() or path.is_file() else ()


def _patients(files: Sequence[Path], problems: list[Problem]) -> list[Any]:
    from rankwise.segmentation.dicom import index

    headers = []
    for path in files:
        headers.append(index.read_header(path))
        heartbeat.beat()
    patients = index.patients_in(
        list(filter(None, headers)), lambda header, _: problems.append(Problem(header.path.parent.name, header.fault))
    )
    for patient in patients:
        for path in patient.flat.values():
            problems.append(Problem(path.parent.name, f"the study of {path} has {index.NO_VOLUME}", not patient.series))
    return patients


def _folder_of(series: Sequence[Any]) -> Path:
    return Path(os.path.commonpath([os.path.abspath(path.parent) for one in series for path in one.files]))


def _cases(patients: Sequence[Any], recipe: Recipe, problems: list[Problem], name: str = "") -> list[Case]:
    """Named `name`, or after the folder that holds all of the study."""
    studies = [
        (patient, [one for one in patient.series if one.study == study])
        for patient in patients
        for study in sorted({one.study for one in patient.series})
    ]
    named = [Case(name or composed(path.name), [str(path)]) for path in (_folder_of(own) for _, own in studies)]
    tell_apart(named)
    cases: list[Study] = []
    faults: list[tuple[Study, str, list[Any]]] = []
    for (patient, own), case in zip(studies, named, strict=True):
        study = Study(case.name, [], marks=[patient.name, own[0].date, own[0].study, "", "", ""])
        try:
            found = recipe.cases(own, [one for one in patient.series if one not in own])
        except UserError as error:
            faults.append((study, str(error), []))
            continue
        if not found:
            wanted = " and ".join(map(str, recipe.channels))
            faults.append(
                (study, f"the model takes {wanted}, but it has {', '.join(map(str, own))}. See --series.", own)
            )
        for grid, channels in found:
            lead = grid if grid in channels else channels[0]
            marks = [*study.marks[:3], lead.description, lead.number, lead.uid]
            cases.append(replace(study, image=recipe.on_grid(grid, channels), marks=marks))
    _mark([*cases, *(study for study, _, _ in faults)])
    used = {channel.series for case in cases for channel in case.image}  # type: ignore[attr-defined]
    served = {case.marks[0] for case in cases}
    for study, message, own in faults:  # one with nothing of use may be just another examination of a patient
        is_error = not (own and study.marks[0] in served) or any(rule.among(own) for rule in recipe.channels)
        problems += [] if used & {*own} else [Problem(study.name, message, is_error)]
    return list(cases)


def _mark(studies: Sequence[Study]) -> None:
    for level in range(len(studies[0].marks)) if studies else ():
        words = [re.sub(r"[^\w.-]+", "_", study.marks[level]).strip("_")[:64] for study in studies]
        kinds = Counter(name for name, _ in {*zip((study.name for study in studies), words, strict=True)})
        for study, word in zip(studies, words, strict=True):
            study.name += f"_{word}" if word and kinds[study.name] > 1 else ""


def find(root: Path, recipe: Recipe) -> Listing | None:
    """The studies anywhere below `root`. None if it is a dataset, or holds no DICOM scan."""
    if not (find_spec("pydicom") and root.exists()) or (root / "dataset.json").exists():
        return None
    listing = Listing("DICOM studies", [])
    files = list(_files_below(root, listing.problems, set()))
    volumes = {path for path in files if SUFFIX.search(path.name) and path.suffix.lower() != ".img"}
    patients = _patients([path for path in files if path not in volumes], listing.problems)
    if not (series := [one for patient in patients for one in patient.series]):
        return None
    if len(series) == len(recipe.channels) == 1:  # it was picked by hand, whatever it is called
        recipe = replace(recipe, channels=[replace(recipe.channels[0], series="", usual=[], never=[])])
    listing.cases = _cases(patients, recipe, listing.problems, "" if root.is_dir() else composed(root.name))
    loose = [path for path in image_files(root) if path in volumes] if root.is_dir() and not recipe.channels[1:] else []
    listing.cases += [Case(composed(stem(path)), [str(path)]) for path in loose]
    if unused := sorted(volumes - {part for path in loose for part in companions(path)}):
        message = f"{counted(len(unused), 'file')} in other formats, such as {unused[0]}, will not be predicted."
        listing.problems.append(Problem("dataset", message, is_error=False))
    return listing


def divide(listing: Listing, channels: Sequence[str]) -> None:
    """For a model without a recipe: a case that is a DICOM folder becomes one for each patient and phase in it."""
    cases: list[Case] = []
    for case in listing.cases:
        path, problems = Path(case.image[0]), list[Problem]()
        is_scan = len(case.image) == 1 and is_dicom(path) and find_spec("pydicom")
        patients = _patients(companions(path), problems) if is_scan else []
        if not any(patient.series for patient in patients):
            cases.append(case)  # reading it will say what is wrong, if anything
        elif len(channels) > 1:
            message = f"the model takes {list(channels)}, and does not say which series. Name them with --series."
            listing.problems.append(Problem(case.name, message))
        else:
            cases += _cases(patients, Recipe([Rule()]), problems, case.name)
            listing.problems += problems
    listing.cases = cases
