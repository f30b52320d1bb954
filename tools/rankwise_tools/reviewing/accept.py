"""`rankwise accept`: corrected predictions become training cases.

A case that was accepted before takes its new mask, and the old one stays on disk, but an uncorrected mask never
replaces a corrected one. A scan whose name another has is added as `<case>_round<N>`, and taken for that scan's
patient. In a dataset that `convert` has made, a DICOM scan is added as `accepted_<number>`, since its own name may tell
who it is; `private/round_<N>.json` has that. A class that the model lacks counts as not drawn.
"""

import json
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np

from rankwise import owned, schema
from rankwise.bundle.options import read_options
from rankwise.core.cache.entries import Store
from rankwise.errors import UserError
from rankwise.files import json_bytes
from rankwise.reading import read_json
from rankwise.segmentation.data import accepted, brats, checks, drafts, held_out, kinship, layouts, seen
from rankwise.segmentation.data.accepted import CORRECTED, UNCHANGED, Accepted, Entry
from rankwise.segmentation.data.data import Data
from rankwise.segmentation.data.images import label_values, read_label
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.listing import Case, Listing, Problem, composed, plain_name, visible
from rankwise.segmentation.data.survey import Record, measure
from rankwise.wording import counted
from rankwise_tools.convert.dataset import KEY, write_volume
from rankwise_tools.reviewing.corrections import Mask, Predicted, folder_of, painted
from rankwise_tools.terminal import close, typed

MASK_FILE = re.compile(r"\.(nii|nii\.gz|nrrd|mha|dcm)$", re.I)


@dataclass
class Round:
    """What `accept` did, by the cases' names in the dataset. `folder` is None if nothing was new."""

    folder: Path | None = None
    corrected: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    already_there: list[str] = field(default_factory=list)


def in_values_of(dataset: Labels, mask: Mask) -> tuple[np.ndarray, list[str] | None]:
    """The mask as a label of the dataset, and the classes that it has drawn, unless that is all of them."""
    own, found = mask.labels, label_values(mask.array)
    values = {value: value for value in (*dataset.values, dataset.ignore) if value is not None}
    drawn = [name for name, members in dataset.classes.items() if {*members} <= {*own.values}]
    if own.are_named and dataset.are_named and own.classes != dataset.classes:
        own.matched(dataset, ())  # refuses regions that are not the same
        theirs = {plain_name(name): value for name, value in painted(dataset).items()}
        shared = {value: theirs[plain_name(name)] for name, value in painted(own).items() if plain_name(name) in theirs}
        values = {value: value for value in values if value not in (*painted(own).values(), *shared.values())} | shared
        drawn = [name for name, value in painted(dataset).items() if value in shared.values()]
    if strange := [value for value in found if value not in values]:
        raise UserError(
            f"{mask.path} holds the values {strange[:10]}, which are no class of the dataset. The model's are "
            f"{own.classes}, and the dataset's {dataset.classes}. Correct the mask, or the labels in dataset.json."
        )
    new = [values[value] for value in found]
    drawn += [name for name, value in painted(dataset).items() if value in new and name not in drawn]
    if not drawn:
        raise UserError(f"none of the model's classes, {list(own.classes)}, is among {list(dataset.classes)}.")
    kind = np.result_type(*map(np.min_scalar_type, new))
    label = np.array(new, kind)[np.searchsorted(found, mask.array)]
    return label, drawn if len(drawn) < len(dataset.classes) else None


class Intake:
    """Checks cases against the dataset as training reads it, and writes them into `folder`."""

    def __init__(self, data: Data, number: int, folder: Path) -> None:
        self.data, self.number, self.folder = data, number, folder
        self.listing, self.found = data.listing, data.checked
        self.cases = {case.name: case for case in self.listing.cases}
        self.taken = {name.casefold() for name in self.cases}
        self.tests = held_out.read(self.listing, Store(data.options.cache_dir))
        self.key = read_json(data.root / KEY) if (data.root / KEY).is_file() else {"cases": {}, "patients": {}}
        self.entries: list[Entry] = []
        self.already_there: list[str] = []
        self.hidden: dict[str, str] = {}  # the names under which cases were predicted, by their pseudonyms

    def take(self, predicted: Predicted, is_named: bool) -> None:
        labels, draft = self.found.labels, predicted.draft
        assert labels is not None
        mask = predicted.mask(labels)
        if not (mask.is_corrected or is_named):
            return
        self._check_channels(draft.channels, draft.case)
        label, annotated = in_values_of(labels, mask)
        state, digest = CORRECTED if mask.is_corrected else UNCHANGED, drafts.digest_of_mask(labels.to_indices(label))
        entry = Entry(draft.case, state, draft.case, draft.channels, digest, annotated, self._patients(predicted))
        record = measure(Case(draft.case, predicted.sources, channels=draft.order))
        is_hidden = bool(self.key["cases"] and predicted.patient_id)
        if twin := self._twin(record, draft.case, label):
            if not isinstance(twin, Accepted):
                self.already_there.append(twin.name)
                return
            if any(earlier.digest == digest for earlier in twin.entries):
                if mask.is_corrected and twin.entries[-1].digest != digest:
                    raise UserError(
                        f"this correction was accepted once, and {twin.label} has replaced it. To go back to it, "
                        "put it in that file's place yourself."
                    )
                self.already_there.append(twin.name)
                return
            if twin.is_corrected and not mask.is_corrected:
                raise UserError(f"the dataset has a corrected mask of its scan, {twin.label}. Leave it out of --cases.")
            entry.case = twin.name
        elif is_hidden:
            numbered = (f"accepted_{number:05d}" for number in count(1))
            entry.case = next(name for name in numbered if name not in self.taken)
        else:
            renamed = (f"{draft.case}_round{self.number}{'_' * extra}" for extra in count())
            entry.case = next(name for name in chain([draft.case], renamed) if name.casefold() not in self.taken)
        entry.was_test = not twin and self._is_tested(entry, predicted, record)
        if is_hidden:
            self.hidden[entry.case], entry.predicted_as = draft.case, entry.case
        images, path = entry.paths(self.folder)
        for target, array in zip([*images, path], [*(one.array[0] for one in predicted.channels), label], strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            write_volume(target, array, predicted.channels[0].affine)
        self.taken.add(entry.case.casefold())
        self.entries.append(entry)

    def _check_channels(self, channels: Sequence[str], name: str) -> None:
        if len(channels) != len(theirs := self.found.channels):
            raise UserError(f"it has the channels {channels}, but the dataset has {theirs}. Choose another dataset.")
        brats.match_channels(Listing("", [], {"channel_names": list(channels)}), theirs)
        accepted.channel_order(channels, self.listing.channels, name)

    def _patients(self, predicted: Predicted) -> list[str]:
        """Its patient's ids, with what `convert` has called that patient."""
        converted = self.key["cases"].get(predicted.draft.case, {}) if self._lies_inside(predicted) else {}
        ids = {*filter(None, (predicted.patient_id, converted.get("patient")))}
        ids |= {name for name, patient in self.key["patients"].items() if patient in ids}
        return sorted({*map(kinship.token, ids), *filter(None, [predicted.draft.patient])})

    def _lies_inside(self, predicted: Predicted) -> bool:
        return Path(predicted.sources[0]).resolve().is_relative_to(self.data.root.resolve())

    def _twin(self, record: Record, name: str, label: np.ndarray) -> Case | None:
        """The case that was accepted with this scan before, or the dataset's own if it has this very label."""
        same = seen.among({record.identity, record.image_digest}, self.found.records)
        twins = [self.cases[other] for other in sorted(same)]
        if own := next((case for case in twins if not isinstance(case, Accepted)), None):
            if own.label and np.array_equal(read_label(own.label).array[0], label):
                return own
            raise UserError(
                f"the dataset has this scan already, as {own.name}, and its label {own.label} is not overwritten. "
                "To use the mask, put it in that file's place yourself."
            )
        return min(accepted.among(twins), key=lambda case: case.entries[0].predicted_as != name, default=None)

    def _is_tested(self, entry: Entry, predicted: Predicted, record: Record) -> bool:
        """Images in imagesTs/ that have no labels test nothing, and are what a first model is run on."""
        case = Accepted(entry.case, predicted.sources, round=self.number, entries=[entry])
        listing = replace(self.listing, cases=list(map(replace, self.listing.cases)))
        listing.tests = list(map(replace, listing.tests))
        accepted.find_patients([case], listing, self.data.options.group_pattern)
        if not held_out.among(replace(listing, cases=[case]), {case.name: record}, self.tests):
            return False
        if not layouts.are_unlabelled(listing.tests):
            raise UserError("it has the image or the patient of a test case. To train on it, take that out of those.")
        return True


def _named(cases: Any, known: Sequence[str], folder: Path) -> set[str]:
    if cases is True:
        raise UserError("--cases needs names, such as --cases case_a,case_b.")
    words = [cases] if isinstance(cases, str) and cases in known else cases or ()
    words = words.split(",") if isinstance(words, str) else words
    names = {composed(str(word).strip()) for word in words} - {""}
    if unknown := sorted(names - {*known}):
        raise UserError(f"{folder} has no predicted case {unknown[0]!r}.{schema.did_you_mean(unknown[0], known)}")
    return names


def _strays(folder: Path, known: Sequence[drafts.Draft]) -> list[str]:
    """Files that may be corrections, but are not named after a case."""
    used = {os.path.realpath(str(path)) for one in known for path in (*drafts.masks_of(folder, one), *one.files)}
    files = (path for path in visible(folder) if MASK_FILE.search(path.name) and path.is_file())
    return [path.name for path in files if os.path.realpath(path) not in used and not owned.is_ours(path)]


def _tell(done: Round, intake: Intake, strays: Sequence[str]) -> None:
    for entry in (entries := intake.entries):
        name = intake.hidden.get(entry.case, entry.predicted_as)
        notes = [f", under the name {entry.case}"] if entry.case != name else []
        notes += [", and no longer a test case"] if entry.was_test else []
        print(f"  {name}: {entry.mask}{''.join(notes)}")
    if done.folder:
        kinds = f"{len(done.corrected)} corrected, and {len(done.unchanged)} unchanged and so never validated on"
        print(f"Added {counted(len(entries), 'case')} in {done.folder}: {kinds}.")
    if done.already_there:
        print(f"{counted(len(done.already_there), 'case was', 'cases were')} there already.")
    if strays:
        files = counted(len(strays), "file is", "files are")
        print(f"Warning: {files} named after no case and not used, such as {strays[:5]}. Give a mask its case's name.")


def accept(
    predictions: Any,
    dataset_dir: Any,
    cases: Any = None,
    images: Any = None,
    datalist: Any = None,
    modality: Any = None,
    label_coding: Any = None,
    group_pattern: Any = None,
    cache_dir: Any = None,
) -> Round:
    """Add the masks that you have corrected to a dataset, with their scans. No file that it has is changed.

    It is for new scans. For a scan that the dataset has already, replace its label file yourself.

    Args:
        predictions: the output_dir of an inference, with each correction saved under its case's name.
        dataset_dir: the dataset's folder.
        cases: also add these, such as A,B, whose masks are right as they are. They are never validated on.
        images: the folder of the scans, if they have moved since they were predicted.
        datalist: as for training, if the dataset needs it.
        modality: as for training.
        label_coding: as for training.
        group_pattern: as for training.
        cache_dir: as for training, whose record of the dataset saves reading it again.
    """
    folder = folder_of(predictions)
    if not (known := drafts.read_all(folder)):
        raise UserError(f"{folder} does not say what its masks were predicted from. Run inference into it again.")
    named = _named(cases, list(known), folder)
    kind = "brats" if any(draft.labels.coding for draft in known.values()) else "labelled"
    given = {"datalist": datalist, "modality": modality, "label_coding": label_coding, "cache_dir": cache_dir}
    given |= {"dataset_dir": dataset_dir, "group_pattern": group_pattern}
    data = Data(read_options(**{name: value for name, value in given.items() if value is not None}), kind)
    _ = data.checked
    number = max((number for number, _ in accepted.rounds(data.root)), default=0) + 1
    target, failures = data.root / accepted.FOLDER / f"round_{number}", []
    places = [folder_of(images)] if images else []
    with tempfile.TemporaryDirectory(".partial", ".accepting", data.root) as scratch:
        intake = Intake(data, number, Path(scratch, target.name))
        for name, draft in known.items():
            predicted = Predicted(folder, draft, places)
            try:
                if name in named or predicted.saved:
                    intake.take(predicted, name in named)
            except UserError as error:
                failures.append(Problem(name, str(error)))
        if entries := intake.entries:
            record = {"format_version": 1, "predictions": str(folder), "cases": list(map(asdict, entries))}
            text = json.dumps(record, indent=2, ensure_ascii=False) + "\n"
            owned.write(intake.folder / accepted.RECORD, text.encode(errors="backslashreplace"), private=True)
            if intake.hidden:
                owned.write((data.root / KEY).with_name(f"{target.name}.json"), json_bytes(intake.hidden), private=True)
            target.parent.mkdir(exist_ok=True)
            intake.folder.rename(target)  # a round is there whole, or not at all
    names = ([entry.case for entry in entries if entry.mask == state] for state in (CORRECTED, UNCHANGED))
    done = Round(target if entries else None, next(names), next(names), intake.already_there)
    _tell(done, intake, _strays(folder, list(known.values())))
    if failures:
        lines = checks.listed(failures, most=len(failures))
        raise UserError(f"{counted(len(failures), 'case was', 'cases were')} not added:\n{lines}")
    if not (entries or done.already_there):
        print("No mask was corrected. Save corrections in the predictions' place, and name right ones with --cases.")
    elif entries:
        close(
            "Train again, in a new output_dir.",
            {},
            [typed("train", data.root, "--minutes", 20, "--output_dir", "NEW_RUN")],
        )
    return done
