"""A job's data: found, read, checked and split."""

import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rankwise import migrations
from rankwise.core.cache.entries import Store
from rankwise.errors import UserError
from rankwise.segmentation.data import (
    accepted,
    annotated,
    brats,
    checks,
    held_out,
    kinship,
    layouts,
    masks,
    recipe,
    seen,
    splits,
    studies,
    unlabelled,
)
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.listing import Case, Listing, Problem, check_count
from rankwise.segmentation.data.lists import listing_of
from rankwise.segmentation.data.survey import Record, survey
from rankwise.segmentation.options import Options, models_dir
from rankwise.wording import counted

logger = logging.getLogger(__name__)


@dataclass
class Inspection:
    """All that was learned by reading the data. `records` has the cases that could be read."""

    records: dict[str, Record]
    problems: list[Problem]
    channels: list[str] = field(default_factory=list)
    labels: Labels | None = None
    split: splits.Split = field(default_factory=list)
    drawn: dict[str, annotated.Drawn] = field(default_factory=dict)  # for the cases of which the data says so
    tested: set[str] = field(default_factory=set)  # test cases, which nothing trains on
    families: dict[str, str] = field(default_factory=dict)  # see `kinship.families`


def _files_of(item: Mapping[str, Any]) -> tuple[str, ...]:
    image = item["image"][0] if isinstance(item["image"], list | tuple) else item["image"]
    return tuple(os.path.realpath(str(path)) for path in (image, item.get("label")))


class LazyItems(Sequence):
    """A list that is made when first used, so that a dataset can be built with no data at hand."""

    def __init__(self, make: Callable[[], Sequence[Case]]) -> None:
        self.make = make

    @cached_property
    def items(self) -> list[dict[str, Any]]:
        return [case.item() for case in self.make()]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        return self.items[index]


@dataclass(frozen=True)
class Expected:
    """What a trained model asks of the data. `split` is the file of its run, and `fold` the one that it trained on.

    `seen` is what the weights at hand were trained on; see the module of that name.
    """

    channels: list[str] | None = None
    labels: Labels | None = None
    split: Path | None = None
    fold: int | str = 0
    dicom: dict[str, Any] | None = None
    seen: Collection[str] = ()


class Data:
    """`kind` is labelled, brats, unlabelled or unlabelled_brats. For inference, only BraTS data differs from the rest.

    Args:
        given: the training and the validation cases, if a host application supplies them.
        expected: called when the data is first read.
    """

    def __init__(
        self,
        options: Options,
        kind: str = "labelled",
        for_inference: bool = False,
        given: Sequence[list[Any] | None] = (None, None),
        expected: Callable[[], Expected] | None = None,
    ) -> None:
        self.options = options
        self.kind = kind
        self.for_inference = for_inference
        self.labelled = not kind.startswith("unlabelled") and not for_inference
        self.given, self.expected = given, expected
        self.training = LazyItems(lambda: self.part("train"))
        self.validation = LazyItems(self._cases_to_validate)
        self.evaluation = LazyItems(self._cases_to_score)
        self.everything = LazyItems(lambda: self.listing.cases)

    @cached_property
    def model(self) -> Expected:
        return self.expected() if self.expected else Expected()

    @cached_property
    def fold(self) -> Any:
        return self.model.fold if self.options.fold == "auto" else self.options.fold

    @cached_property
    def listing(self) -> Listing:
        options = self.options
        if self.for_inference and self.given[0] is None and options.dataset_dir and not options.datalist:
            rules = recipe.for_prediction(self.model.dicom, self.model.channels or [], options.series)
            if rules and (listing := studies.find(Path(options.dataset_dir), rules)):
                listing.problems += checks.repeated_names(listing.cases)
                logger.info("Data: %s from %s.", counted(len(listing.cases), "case"), listing.source)
                return listing
        if self.given[0] is not None:  # a host application has put its own cases in the datasets
            parts = zip(self.given, ("training", "validation"), strict=True)
            entries = [{**entry, "fold": fold} for part, fold in parts for entry in part or ()]
            listing = listing_of(entries, [Path(options.dataset_dir or ".")], self.labelled, "of the host application")
        else:
            with masks.hidden_in(Path(options.output_dir) if self.for_inference and options.output_dir else None):
                where = options.dataset_dir, options.datalist
                listing = layouts.discover(*where, self.labelled, self.for_inference, bool(options.split), self._begun)
        check_count(len(listing.cases), "The data")
        if options.modality:
            listing.description = {**listing.description, "channel_names": options.modality}
        if listing.columns and not self._began_without_names():
            brats.follow_columns(listing)
        if isinstance(spare := listing.description.get("unlabelled"), list):  # in imagesTs, but no test cases
            listing.tests = [case for case in listing.tests if case.name not in spare]
        tests = replace(listing, cases=listing.tests, problems=[])
        self._order_channels(listing)
        if self.for_inference:
            studies.divide(listing, self.model.channels or [])
        if tests.cases:
            with suppress(UserError):
                self._order_channels(tests)
                listing.tests = tests.cases
        self._find_patients(listing)
        if self.labelled and self.given[0] is None:
            channels = self.model.channels or listing.channels
            accepted.add(listing, self._accepted_cases(listing), channels, options.group_pattern)
        if labelled := self._with_labels:
            held_out.follow(listing, labelled.listing, bool(self._begun_with))
        if listing.tests and not self.labelled and (tested := held_out.by_file(listing) - self._begun_with):
            listing.cases = [case for case in listing.cases if case.name not in tested]
            if not listing.cases:
                raise UserError(f"All cases in {listing.source} are for testing. Give others, or their own folder.")
        listing.problems += checks.repeated_names(listing.cases)
        if self.for_inference:
            logger.info("Data: %s from %s.", counted(len(listing.cases), "case"), listing.source)
        return listing

    @property
    def root(self) -> Path:
        """The folder that holds the dataset, or else its list."""
        path = Path(self.options.dataset_dir or self.options.datalist)
        return path if path.is_dir() else path.parent

    def _accepted_cases(self, listing: Listing) -> list[accepted.Accepted]:
        """A list that is given for scoring means its own cases, unless it is the one that the model trained on."""
        cases = accepted.cases_in(self.root)
        is_listed = self.options.datalist or not Path(self.options.dataset_dir).is_dir()
        if cases and self.model.split and is_listed:
            trained = splits.names_in(splits.read_split(self.model.split)) if self.model.split.is_file() else set()
            return cases if trained and trained <= {case.name for case in (*listing.cases, *cases)} else []
        return cases

    @cached_property
    def _with_labels(self) -> "Data | None":
        """For pre-training on a dataset that has labels, or on its folder of images: what fine-tuning will read."""
        options, root = self.options, Path(self.options.dataset_dir or "")
        is_found = self.given[0] is None and options.dataset_dir and not options.datalist and root.is_dir()
        if self.labelled or self.for_inference or not is_found:
            return None
        root = root.parent if root.name.lower() in layouts.IMAGE_FOLDERS else root
        data = Data(Options(**vars(options) | {"dataset_dir": str(root), "output_dir": None}))
        with suppress(UserError):  # it has no labels
            return data if data.listing.cases else None
        return None

    def _find_patients(self, listing: Listing) -> None:
        pattern, names = self.options.group_pattern, {case.name for case in listing.cases}
        # Test cases that repeat the training cases' names are numbered on their own.
        are_alike = not pattern and names.isdisjoint(case.name for case in listing.tests)
        kinship.assign_patients([*listing.cases, *listing.tests] if are_alike else listing.cases, pattern)
        for case in () if are_alike else listing.tests:
            with suppress(UserError):  # a pattern need not fit the test cases
                kinship.assign_patients([case], pattern)

    def _order_channels(self, listing: Listing) -> None:
        if self.kind == "unlabelled" or (self.for_inference and len(self.model.channels or ()) == 1):
            layouts.split_numbered_cases(listing)
        if self.kind in ("brats", "unlabelled_brats"):
            brats.order_modalities(listing, self.model.channels or brats.MODALITIES)
        elif self.model.channels:
            brats.match_channels(listing, self.model.channels)

    @cached_property
    def _begun_with(self) -> set[str]:
        """The training cases of the run that is being continued."""
        return migrations.training_cases(Path(self.options.output_dir)) if self._may_resume else set()

    @property
    def _begun(self) -> Path | None:
        """The split of the run that is being continued or evaluated."""
        path = Path(self.options.output_dir, "split.json") if self._begun_with else self.model.split
        return path if path and path.is_file() else None

    @property
    def _may_resume(self) -> bool:
        return bool(self.options.output_dir) and self.options.resume != "never"

    def _began_without_names(self) -> bool:
        if self.model.channels or not self._may_resume:
            return False
        return migrations.has_unnamed_channels(Path(self.options.output_dir), models_dir(self.options))

    @property
    def store(self) -> Store | None:
        return None if self.options.cache_mode == "off" else Store(self.options.cache_dir)

    @cached_property
    def inspection(self) -> Inspection:
        """Read and check everything, and collect the problems instead of stopping at one. All ranks must ask."""
        listing = self.listing
        store = self.store
        results = dict(zip((case.name for case in listing.cases), survey(listing.cases, store), strict=True))
        records = {name: result for name, result in results.items() if isinstance(result, Record)}
        unreadable = [Problem(name, result) for name, result in results.items() if isinstance(result, str)]
        found = Inspection(records, [*listing.problems, *unreadable])
        if not records:
            return found
        count = checks.usual_channel_count(records)
        by_columns = listing.channels == listing.columns
        named = None if by_columns and count > len(listing.columns) else listing.channels  # a file may hold several
        found.channels = self.model.channels or named or [f"channel_{index}" for index in range(count)]
        found.problems += checks.channel_counts(records, len(found.channels))
        found.problems += checks.outliers(records, found.channels)
        if not self.model.channels and (not named or (by_columns and "ct" not in map(str.lower, named))):
            found.problems += checks.unnamed_ct(records)
        for step in (self._find_labels, self._find_drawn, self._find_split):
            try:
                step(found)
            except UserError as error:
                found.problems.append(Problem("dataset", str(error)))
        if listing.tests and not self.model.split:  # an evaluation trains on nothing
            tested = held_out.among(listing, records, tests := held_out.read(listing, store))
            tested -= {case.name for case in accepted.among(listing.cases) if case.entries[0].was_test}
            found.problems += held_out.unreadable(tests, bool(self._begun_with))
            found.problems[:0] = held_out.problems(tested, tested & self._begun_with, listing.cases)
            found.tested = tested - self._begun_with
            found.split = [
                fold | {"train": [n for n in fold["train"] if n not in found.tested]} for fold in found.split
            ]
        return found

    def _find_labels(self, found: Inspection) -> None:
        if not self.labelled:
            return
        values = [set(record.label_values) for record in found.records.values() if record.label_values]
        if self.kind == "brats":
            coding = self.options.label_coding
            if coding == "auto":
                coding = brats.recognise_coding(self.listing, values, getattr(self.model.labels, "coding", None))
            found.labels = Labels.of_brats(coding, cavity=any(brats.CAVITY in case for case in values))
        elif self.model.labels and self.listing.description.get("labels"):
            theirs = Labels.of_dataset(self.listing.description, ())
            found.labels = self.model.labels.matched(theirs, set().union(*values))
        else:
            found.labels = self.model.labels or Labels.of_dataset(self.listing.description, set().union(*values))
            if not (self.model.labels or self.listing.description.get("labels")):
                found.problems += checks.stray_values(found.records)
        found.problems += checks.label_values(self.listing.cases, found.records, found.labels)

    def _find_drawn(self, found: Inspection) -> None:
        if not found.labels:
            return
        beside = [Path(self.options.dataset_dir, "dataset.json")] if self.options.dataset_dir else []
        drawn, problems = annotated.find(self.listing, beside)
        found.problems += problems
        for name, record in found.records.items():
            if name in drawn:
                faults = list(annotated.faults(name, drawn[name], found.labels, record.label_values or ()))
                found.problems += faults
                found.drawn |= {} if faults else {name: drawn[name]}

    def undrawn(self, labels: Labels | None) -> dict[str, list[str]]:
        """By case, those of the classes of `labels` that were not drawn. Cases with all of them are left out."""
        drawn = self.checked.drawn if labels and self.labelled else {}
        return {name: names for name, own in drawn.items() if labels and (names := own.undrawn(labels))}

    def unscored(self, labels: Labels | None) -> dict[str, list[str]]:
        """The `undrawn`, and a model's classes that the data does not name or, if it names none, that no label has."""
        if not (labels and self.labelled):
            return {}
        records, description = self.checked.records, self.listing.description
        values = {value for record in records.values() for value in record.label_values or ()}
        if description.get("labels") and not labels.coding:
            values.update(Labels.of_dataset(description, ()).values)
        lacking = labels.lacking(values)
        return {name: lacking for name in records if lacking and name not in self.checked.drawn} | self.undrawn(labels)

    def name_of(self, item: Mapping[str, Any]) -> str | None:
        """Which case a dataset's item is. A host application's items need have no name."""
        if item.get("name") in self.checked.records:
            return str(item["name"])
        return self._names_by_files.get(_files_of(item))

    @cached_property
    def _names_by_files(self) -> dict[tuple[str, ...], str]:
        return {_files_of(case.item()): case.name for case in self.listing.cases}

    def listed_split(self) -> splits.Split:
        """The split, found without opening an image."""
        found = Inspection({}, [])
        self._find_split(found)
        return found.split

    def _find_split(self, found: Inspection) -> None:
        cases, images = self.listing.cases, {name: record.identity for name, record in found.records.items()}
        found.families = kinship.families(cases, images)
        if self.options.split:
            found.split = splits.read_split(Path(self.options.split), cases)
        elif listed := splits.listed_split(self._first_cases):
            found.split = listed
            self.fold = 0 if self.options.fold == "auto" and len(listed) == 1 else self.fold
        elif (reused := self._split_of_model(found)) is not None:
            found.split = reused
        elif self.listing.split_file:
            found.split = splits.read_split(self.listing.split_file, cases)
        elif self.given[0] is None:
            kept = self._split_begun_with() or self._split_of_labelled(found)
            found.split = kept or splits.nnunet_split(self._first_cases, kinship.families(self._first_cases, images))
        found.split = self._with_new_cases(found)
        found.problems += splits.left_out(found.split, cases)
        if not (self.model.split or self.options.score_seen):  # an evaluation says what it leaves out
            found.problems[:0] = splits.parted(found.split, found.families)  # first, since a log shows only a few

    @property
    def _first_cases(self) -> list[Case]:
        """The dataset's own. They are split as if nothing had been accepted, so they keep their folds."""
        return [case for case in self.listing.cases if not isinstance(case, accepted.Accepted)]

    def _with_new_cases(self, found: Inspection) -> splits.Split:
        """Those that were accepted, or added since the run whose split is reused. No uncorrected mask validates."""
        added, uncorrected = accepted.among(self.listing.cases), self._uncorrected
        moved = sorted({name for fold in found.split for name in uncorrected & {*fold["val"]}})
        if moved:
            message = f"the labels of {moved[:5]} are uncorrected predictions, so they are only trained on."
            found.problems.append(Problem("dataset", message, is_error=False))
        new = [case.name for case in added]
        if self.options.split and splits.has_all_of_its_run(Path(self.options.split)):
            begun = splits.names_in(splits.read_split(self._begun)) if self._begun else None
            new[:0] = [case.name for case in self._first_cases if begun is None or case.name in begun]
        placed = splits.names_in(split := splits.without(found.split, moved))
        new = [name for name in dict.fromkeys([*moved, *new]) if name not in placed]
        train_only = uncorrected | {case.name for case in added if case.entries[0].mask == accepted.UNCHANGED}
        return splits.extended(split, new, found.families, train_only)

    @cached_property
    def _uncorrected(self) -> set[str]:
        return set(accepted.uncorrected(self.listing.cases))

    def _split_begun_with(self) -> splits.Split:
        split = migrations.drawn_split(Path(self.options.output_dir or "."), self.options.group_pattern)
        added = {case.name for case in accepted.among(self.listing.cases)}
        return split if splits.names_in(split) - added == {case.name for case in self._first_cases} else []

    def _split_of_labelled(self, found: Inspection) -> splits.Split:
        """Pre-training holds out what each fold of fine-tuning validates on, so that it may be scored."""
        if not (labelled := self._with_labels):
            return []
        own = held_out.same_files(labelled.listing, self.listing)
        records = {name: found.records[one.name] for name in own for one in own[name] if one.name in found.records}
        labelled._find_split(theirs := Inspection(records, []))
        folds = [{case.name for name in fold["val"] for case in own[name]} for fold in theirs.split]
        return splits.holding_out(self.listing.cases, found.families, folds)

    def _is_own(self, found: Inspection) -> bool:
        """Whether this is the data of the model's run: it has all its cases' names, and images that it has seen."""
        if not (self.model.split and self.model.split.is_file()):
            return False
        has_names = splits.names_in(splits.read_split(self.model.split)) <= found.records.keys()
        return has_names and bool(seen.among(self.model.seen, found.records))

    def _split_of_model(self, found: Inspection) -> splits.Split | None:
        """The model's own split if this is its data. Other data is scored whole, unless a fold is asked for."""
        if self.model.split and self._is_own(found):
            return splits.read_split(self.model.split)
        return [] if self.model.split and self.model.seen and self.options.fold == "auto" else None

    @cached_property
    def checked(self) -> Inspection:
        """The inspection of data that is fit to use, with its findings logged."""
        found = self.inspection
        checks.raise_errors(found.problems)
        logger.info(
            "Data: %s from %s; channels %s.", counted(len(found.records), "case"), self.listing.source, found.channels
        )
        if tied := [(eldest, name) for name, eldest in found.families.items() if name != eldest]:
            message = "Cases of one patient or one image, such as %s and %s, stay together, in %d groups."
            logger.info(message, *min(tied), len({*found.families.values()}))
        if (labels := found.labels) and labels.coding:
            logger.info("Label coding: %s (necrosis %d, oedema %d, enhancing %d).", labels.coding, *labels.values[1:4])
        if found.problems:
            logger.warning("Doubts about the data:\n%s", checks.listed(found.problems, most=5))
        return found

    def overlook_errors(self) -> bool:
        """Go on with the sound cases alone, to show what the plan would be. Return whether that is possible."""
        found = self.inspection
        faulty = {problem.case for problem in found.problems if problem.is_error}
        records = {name: record for name, record in found.records.items() if name not in faulty}
        self.listing.cases = [case for case in self.listing.cases if case.name in records]
        self.checked = replace(found, records=records, problems=[])
        return bool(records) and (found.labels is not None or not self.labelled)

    @cached_property
    def _seen_cases(self) -> set[str]:
        """Those that the weights at hand were trained on."""
        known, found, cases = self.model.seen, self.checked, self._first_cases
        if not known:
            return set()
        file = Path(self.options.split) if self.options.split else self.listing.split_file
        theirs = splits.read_split(file) if file else splits.nnunet_split(cases, {c.name: c.name for c in cases})
        is_said = self.model.split and self.options.split  # that this is an imported model's data
        dataset = None if is_said else Path(self.options.dataset_dir or "").resolve().name
        return seen.among(known, found.records) | (seen.by_nnunet(known, dataset, theirs) & found.records.keys())

    def unseen(self, names: Sequence[str], trained: Sequence[str]) -> list[str]:
        """Those of `names` that may be scored once the weights at hand have also been trained on `trained`."""
        families = self.checked.families
        taken = () if self.options.score_seen else {families[name] for name in (*trained, *self._seen_cases)}
        return [name for name in names if families[name] not in taken]

    def _only_unseen(self, cases: list[Case], trained: list[Case], may_be_none: bool = False) -> list[Case]:
        names = {*self.unseen([case.name for case in cases], [case.name for case in trained])}
        if left_out := [case.name for case in cases if case.name not in names]:
            why = "the weights are trained on their images or their patients"
            if not (names or may_be_none):
                other = (
                    "Give other data" if self.model.split else "Use another split, or --fold all to validate on none"
                )
                raise UserError(
                    f"No case is left to score: {why}, as with {left_out[0]}. {other}. "
                    "To score them all the same, pass --score_seen true."
                )
            message = "Left out %d of %d cases, such as %s: %s. --score_seen true scores them too."
            logger.warning(message, len(left_out), len(cases), left_out[0], why)
        return [case for case in cases if case.name in names]

    def _cases_to_validate(self) -> list[Case]:
        return self._only_unseen(self.part("val"), self.part("train"), may_be_none=bool(self._begun_with))

    @property
    def scores_seen(self) -> bool:
        """Whether the options ask to score cases that the weights were trained on."""
        return self.options.score_seen or (self.options.fold == "all" and self._is_own(self.checked))

    def _cases_to_score(self) -> list[Case]:
        if not (everything := [case for case in self.listing.cases if case.name not in self._uncorrected]):
            raise UserError(
                "All labels are uncorrected predictions. To compare two models' masks, use `rankwise score`."
            )
        cases = self.part("val")
        if not self.model.seen:
            logger.info("These weights do not say what they were trained on. Give only cases that they have not seen.")
        elif self.options.fold == "all" and self._is_own(self.checked):
            logger.warning("As fold all asks, the cases that the weights were trained on are scored too.")
            return everything
        trained = self.part("train") if cases and not self.model.seen else []
        return self._only_unseen(cases or everything, trained)

    @cached_property
    def unlabelled(self) -> unlabelled.Unlabelled:
        """The scans of that option, which are found as for prediction. All ranks must ask."""
        if not (path := self.options.unlabelled):
            return unlabelled.Unlabelled([], {}, None)
        if not self.labelled:
            raise UserError(
                "Pre-training has no labels to spread. Leave out unlabelled, and give its scans as the data."
            )
        if not os.path.exists(path):
            raise UserError(f"unlabelled is {path}, which does not exist. Pass the folder that holds the scans.")
        source = "datalist" if Path(path).suffix.lower() in (".json", ".csv", ".tsv") else "dataset_dir"
        options = Options(
            **vars(self.options) | dict.fromkeys(("dataset_dir", "datalist", "output_dir")) | {source: path}
        )
        model = Expected(self.checked.channels, dicom=recipe.for_plan(self.listing))
        scans = Data(options, self.kind, for_inference=True, expected=lambda: model)
        labelled = self.listing, self.checked.records, self.part("val")
        return unlabelled.choose(scans.listing, *labelled, self.options.group_pattern, self.store)

    def seen_after_training(self) -> list[str]:
        records = [*(self.checked.records[case.name] for case in self.part("train")), *self.unlabelled.records.values()]
        return sorted({*self.model.seen, *(record.identity for record in records)} - {""})

    def identity(self) -> dict[str, Any]:
        """The fold, each case's content, grid, side of the split and undrawn classes: what a resume must find."""
        content = {name: [r.image_digest, r.label_digest] for name, r in self.checked.records.items()}
        sides = {case.name: side for side in ("train", "val") for case in self.part(side)}
        grids = {name: record.affine for name, record in self.checked.records.items()}
        undrawn = self.undrawn(self.checked.labels)
        return {"fold": self.fold, "data": content, "grids": grids, "split": sides, "undrawn": undrawn}

    def part(self, side: str) -> list[Case]:
        """The `train` or `val` cases of the job's fold."""
        split = self.checked.split
        if self.fold == "all" or not split:
            return [case for case in self.listing.cases if side == "train" and case.name not in self.checked.tested]
        names = set(splits.select(split, self.fold)[side])
        return [case for case in self.listing.cases if case.name in names]
