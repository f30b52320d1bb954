"""The folder that is written: its cases' files, how far it has got, its description, and the key to the source."""

import gzip
import hashlib
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import rankwise
from rankwise import owned
from rankwise.errors import UserError
from rankwise.filenames import companions
from rankwise.files import json_bytes, remove_partial_files, write_json
from rankwise.reading import read_json
from rankwise.segmentation.data import headers, kinship, splits
from rankwise.segmentation.data.images import Image
from rankwise.segmentation.data.listing import Case
from rankwise.segmentation.data.recipe import Recipe
from rankwise.segmentation.data.unconverted import UNFINISHED
from rankwise.segmentation.dicom.series import Series
from rankwise_tools.convert import coding, grids
from rankwise_tools.convert.classes import Classes
from rankwise_tools.convert.merging import Merger, Outcome
from rankwise_tools.convert.model import Choice

KEY, RECORDS, SPLIT = "private/key.json", f"{owned.RECEIPTS}/converted", "splits_final.json"
FOLDERS = ("imagesTr", "labelsTr", "imagesTs", "labelsTs")
OUR_FILE = re.compile(r"case_\d{5,}(_\d{4})?\.nii\.gz")
REVISION = 3  # of how cases are read and written; those of another are converted again


def write_volume(path: Path, array: np.ndarray, affine: np.ndarray) -> None:
    """With a new header, so that nothing but the grid comes along."""
    if array.dtype.itemsize > 4:
        is_exact = np.array_equal(array, narrow := array.astype(np.float32), equal_nan=True)
        array = narrow if is_exact else array.astype(np.float64, copy=False)
    image = headers.to_nifti(array, affine)
    if grids.is_sheared(affine):  # which a qform cannot hold
        image.set_qform(None)
    owned.write(path, gzip.compress(image.to_bytes(), compresslevel=1, mtime=0), durable=False, private=True)


def images_of(choice: Choice) -> list[Image]:
    """Its channels, and whatever else may give it its grid."""
    return [*choice.channels, *([choice.labelled] if choice.labelled else choice.examination.images)]


class Dataset:
    """Cases and patients are numbered as they first come, and the key keeps their numbers from run to run."""

    def __init__(self, folder: Path | None, source: Path) -> None:
        self.folder, self.source = folder or Path(), source
        known = read_json(folder / KEY) if folder and (folder / KEY).exists() else {"cases": {}, "patients": {}}
        try:
            self.entries: dict[str, dict[str, Any]] = dict(known["cases"])
            self.cases = {entry["identity"]: name for name, entry in self.entries.items()}
            self.patients = {patient: name for name, patient in known["patients"].items()}
        except (KeyError, TypeError, ValueError, AttributeError):
            raise UserError(f"{self.folder / KEY} is not as convert wrote it. Restore it, or move it away.") from None
        self.earlier_source = known.get("source")
        self.names: dict[Choice, str] = {}

    def refuse_foreign(self) -> None:
        folder, source = self.folder.resolve(), self.source.resolve()
        if folder.is_relative_to(source):
            raise UserError(f"--output_dir {self.folder} lies in the source, which is never changed. Choose another.")
        used = [name for name in (*FOLDERS, "dataset.json") if (folder / name).exists()]
        if used and not (folder / RECORDS).is_dir():
            raise UserError(f"{self.folder} has a {used[0]} that convert did not write. Choose another --output_dir.")

    def number(self, choices: Sequence[Choice]) -> None:
        is_moved = self.earlier_source not in (None, str(self.source))
        if is_moved and choices and not any(choice.examination.identity in self.cases for choice in choices):
            raise UserError(
                f"{self.folder} holds other cases, from {self.earlier_source}. Choose another --output_dir."
            )
        last_case, last_patient = (
            max((int(name.rpartition("_")[2]) for name in names.values()), default=0)
            for names in (self.cases, self.patients)
        )
        for choice in choices:
            examination = choice.examination
            if examination.identity not in self.cases:
                self.cases[examination.identity] = f"case_{(last_case := last_case + 1):05d}"
            if examination.patient not in self.patients:
                self.patients[examination.patient] = f"patient_{(last_patient := last_patient + 1):05d}"
            self.names[choice] = name = self.cases[examination.identity]
            self.entries[name] = {
                "identity": examination.identity,
                "title": examination.title,
                "patient": examination.patient,
                "images": [{"series": str(image), "file": str(image.files[0])} for image in choice.channels],
                "structures": [str(annotation.path) for annotation in choice.annotations],
            }

    def begin(self) -> None:
        """Until `finish`, the folder is marked, and nothing trains on it."""
        (self.folder / RECORDS).mkdir(parents=True, exist_ok=True)
        (self.folder / UNFINISHED).touch()
        (self.folder / KEY).parent.mkdir(mode=0o700, exist_ok=True)
        patients = {name: patient for patient, name in self.patients.items()}
        key = {"source": str(self.source), "cases": self.entries, "patients": patients}
        owned.write(self.folder / KEY, json_bytes(key), private=True)

    def tidy(self) -> None:
        for name in ("", *FOLDERS, Path(KEY).parent, RECORDS):
            remove_partial_files(self.folder / name)
            remove_partial_files(self.folder / name / owned.RECEIPTS)

    def _paths(self, choice: Choice) -> list[Path]:
        """The channels' files, and last the label's, if it has one."""
        name, part = self.names[choice], "Ts" if choice.examination.fold == "test" else "Tr"
        images = [self.folder / f"images{part}" / f"{name}_{index:04d}.nii.gz" for index in range(len(choice.channels))]
        return [*images, self.folder / f"labels{part}" / f"{name}.nii.gz"] if choice.annotations else images

    @staticmethod
    def _stamp(choice: Choice, classes: Classes, channels: Sequence[str], unite: bool) -> str:
        """A digest of all that the case's files follow from. Source files count by their size and time of change."""
        files = [path for image in images_of(choice) for path in image.files]
        files += [path for one in choice.annotations for path in companions(one.path)]
        states = [(str(p), (s := p.stat()).st_size, s.st_mtime_ns) if p.exists() else None for p in files]
        drawn = [
            [
                (name, value := classes.value(name), classes.names[value - 1])
                for name in filter(classes.wants, one.names)
            ]
            for one in choice.annotations
        ]
        parts = rankwise.__version__, REVISION, states, drawn, list(map(str, choice.channels)), list(channels), unite
        return hashlib.sha256(ascii((parts, bool(classes.asked))).encode()).hexdigest()

    def write_case(
        self, choice: Choice, classes: Classes, channels: Sequence[str], unite: bool
    ) -> tuple[Outcome, int, bool]:
        """The outcome, which of `images_of` gave the grid, and whether the case was there already."""
        paths, record = self._paths(choice), self.folder / RECORDS / f"{self.names[choice]}.json"
        stamp = self._stamp(choice, classes, channels, unite)
        if record.exists() and all(path.exists() and owned.is_ours(path) for path in paths):
            earlier = read_json(record)
            if earlier["stamp"] == stamp and not any(getattr(image, "fault", "") for image in choice.channels):
                return Outcome(**earlier["outcome"]), earlier["grid"], True
        record.unlink(missing_ok=True)
        merger = Merger(choice, classes, channels, unite)
        labels, grid = [merger.label()] if choice.annotations else [], images_of(choice).index(merger.labelled)
        for path, array in zip(paths, [*map(merger.channel, range(len(channels))), *labels], strict=True):
            path.parent.mkdir(exist_ok=True)
            write_volume(path, array, merger.grid.affine)
        if any(isinstance(one, Series) and not one.is_even for one in (*choice.channels, merger.labelled)):
            merger.outcome.notes.append("its slices are unevenly spaced, and are resampled to the finest spacing.")
        write_json(record, {"stamp": stamp, "outcome": asdict(merger.outcome), "grid": grid})
        return merger.outcome, grid, False

    def set_aside_all_but(self, choices: Sequence[Choice]) -> list[Path]:
        """Files of earlier runs whose cases have failed or are gone. Their labels may have other values."""
        kept, folders = {path for choice in choices for path in self._paths(choice)}, []
        for name in FOLDERS:
            found = sorted((self.folder / name).glob("case_*"))
            if stale := [path for path in found if OUR_FILE.fullmatch(path.name) and path not in kept]:
                folders.append(owned.set_aside(stale))
        return folders

    def split(self, choices: Sequence[Choice]) -> splits.Split:
        """A table's own folds, or else nnU-Net's, over patients. Cases of an earlier conversion keep theirs."""
        cases = [
            Case(self.names[choice], [], fold=choice.examination.fold, group=self.patients[choice.examination.patient])
            for choice in sorted(choices, key=self.names.__getitem__)
            if choice.examination.fold != "test"
        ]
        return splits.listed_split(cases) or self._earlier_split(cases) or splits.nnunet_split(cases)

    def _earlier_split(self, cases: Sequence[Case]) -> splits.Split:
        """With the new cases too. Empty if it has too few folds, or parts what is now one patient."""
        path, families = self.folder / SPLIT, kinship.families(cases, {})
        split = splits.read_split(path) if path.exists() and owned.is_ours(path) else []
        split = splits.without(split, splits.names_in(split) - families.keys())
        if sum(bool(fold["val"]) for fold in split) < splits.FOLDS or splits.parted(split, families):
            return []
        return splits.extended(split, sorted(families.keys() - splits.names_in(split)), families)

    def finish(
        self,
        outcomes: dict[Choice, Outcome],
        classes: Classes,
        channels: Sequence[str],
        credit: dict,
        recipe: Recipe | None,
    ) -> None:
        choices = sorted((choice for choice in outcomes if choice.annotations), key=self.names.__getitem__)
        description = {
            **credit,
            "channel_names": {str(index): name for index, name in enumerate(channels)},
            "labels": {"background": 0, **{name: value for value, name in enumerate(classes.names, start=1)}},
            "numTraining": sum(choice.examination.fold != "test" for choice in choices),
            "file_ending": ".nii.gz",
            **({"codes": codes} if (codes := coding.of_classes(choices, classes)) else {}),
            "annotated": {self.names[choice]: list(outcomes[choice].voxels) for choice in choices},
            "patients": {self.names[choice]: self.patients[choice.examination.patient] for choice in choices},
        }
        if unlabelled := sorted(self.names[choice] for choice in outcomes if not choice.annotations):
            description["unlabelled"] = unlabelled
        if recipe:
            description["dicom"] = asdict(recipe)
        owned.write_json(self.folder / SPLIT, self.split(choices))
        owned.write_json(self.folder / "dataset.json", description)
        (self.folder / UNFINISHED).unlink()
