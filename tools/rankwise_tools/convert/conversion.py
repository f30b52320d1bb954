"""The course of a conversion: find, choose, write each case, describe the whole."""

import importlib
import shlex
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import rankwise.segmentation.dicom  # noqa: F401  (before anything imports pydicom)
from rankwise.errors import UserError
from rankwise.segmentation.data.images import ITK_READERS, Image
from rankwise_tools import leftovers
from rankwise_tools.convert import coding, credit, recording, sources, summary, workers
from rankwise_tools.convert.choosing import Chooser, channel_names
from rankwise_tools.convert.classes import Classes, read_aliases
from rankwise_tools.convert.dataset import KEY, Dataset, images_of
from rankwise_tools.convert.model import Choice, listed

NOTHING = (
    "Found no labelled images in {}. convert reads DICOM with RTSTRUCT or SEG, a mask file for each structure, "
    "Slicer's .seg.nrrd, and BIDS with masks under derivatives/. Unpack archives first."
)


@dataclass
class Request:
    """The command's arguments."""

    source: Path
    output_dir: Path | None
    series: list[str]
    classes: list[str]
    aliases: str
    annotations: str
    unite: bool
    modality: list[str]
    group_pattern: str
    workers: int


class Conversion:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.root = request.source if request.source.is_dir() else request.source.parent
        self.classes = Classes(request.classes, read_aliases(Path(request.aliases)) if request.aliases else {})
        self.dataset = Dataset(request.output_dir, request.source)
        if request.output_dir:
            self.dataset.refuse_foreign()
        self.findings = sources.find(request.source, request.workers)
        if not (self.findings.examinations or self.findings.problems):
            raise UserError(NOTHING.format(request.source))
        self.classes.join(coding.synonyms(self.findings.examinations))
        self.choices: list[Choice] = []
        self.unlabelled: list[Choice] = []

    def choose(self) -> None:
        request, findings = self.request, self.findings
        sources.group(findings, request.group_pattern or None)
        if found := [name for one in findings.examinations for drawn in one.annotations for name in drawn.names]:
            self.classes.require_among(found)
        chooser = Chooser(findings, self.root, request.series, request.annotations, self.classes)
        self.choices = chooser.choices()
        self.dataset.number(self.choices)
        if not self.choices:
            chooser.unlabelled(None, [])
            has_cause = found or any(problem.is_error for problem in findings.problems)
            raise UserError("No case can be converted." if has_cause else NOTHING.format(request.source))
        used = [name for choice in self.choices for one in choice.annotations for name in one.names]
        self.spellings = self.classes.settle(used)
        self.channels = channel_names(self.choices, request.series, request.modality)
        self._check_patients()
        grids = {choice: choice.labelled for choice in self.choices if choice.labelled}
        self.unlabelled = chooser.unlabelled(recording.recipe_of(grids, request.series, self.channels), self.choices)
        self.dataset.number([*self.choices, *self.unlabelled])

    def _check_patients(self) -> None:
        for name in (*self.classes.names, *self.channels):
            if recording.names_a_patient(name, {choice.examination.patient for choice in self.choices}):
                raise UserError(
                    f"The name {name!r} holds a patient's id, which would get into dataset.json. Rename it with "
                    "--aliases or --modality, or leave it out with --classes."
                )

    def drawn(self, choice: Choice) -> list[str]:
        names = [name for one in choice.annotations for name in one.names if self.classes.wants(name)]
        return [self.classes.names[self.classes.value(name) - 1] for name in names]

    def report_problems(self) -> None:
        if self.findings.problems:
            sys.stdout.flush()
            print(summary.problems(self.findings.problems), file=sys.stderr)


def show(request: Request) -> None:
    """What is found, also where it cannot be converted as asked: that is what the table is for."""
    job, is_sound = Conversion(request), True
    try:
        job.choose()
    except UserError as error:
        job.findings.fail("source", str(error))
        is_sound = False
    print(f"Layout: {job.findings.layout}\n\n{summary.inventory(job.findings, job.dataset.names)}\n")
    if is_sound:
        print(summary.classes(job.spellings, job.classes.names, list(map(job.drawn, job.choices))), end="\n\n")
        print(
            f"This would make {summary.cases(job.choices + job.unlabelled)}, with the channels {listed(job.channels)}."
        )
    job.report_problems()
    print("Nothing was written. Damaged pixels, missing slices and overlaps show only when the cases are converted.")


def _import_readers(choices: list[Choice]) -> None:
    """Once, and not in every case's process."""
    files = [image.files[0] for choice in choices for image in choice.channels]
    files += [one.path for choice in choices for one in choice.annotations]
    if {path.suffix.lower() for path in files} & ITK_READERS.keys():
        with suppress(ImportError):  # each case that needs it says so
            importlib.import_module("SimpleITK")


def run(request: Request) -> None:
    job = Conversion(request)
    try:
        job.choose()
    except UserError:
        job.report_problems()
        raise
    with leftovers.tidied(job.dataset.tidy):
        _write(job)


def _write(job: Conversion) -> None:
    dataset, findings, request = job.dataset, job.findings, job.request
    dataset.begin()
    terms = credit.carry_over(job.root, dataset.folder)
    _import_readers(job.choices)
    results = workers.each(
        lambda choice: dataset.write_case(choice, job.classes, job.channels, request.unite),
        *(job.choices + job.unlabelled, request.workers, "Converting"),
    )
    outcomes, grids, kept = {}, dict[Choice, Image](), 0
    for choice, result in zip(job.choices + job.unlabelled, results, strict=True):
        if isinstance(result, UserError):
            findings.fail(choice.examination.title, str(result))
            continue
        outcomes[choice], place, was_there = result
        grids |= {choice: images_of(choice)[place]} if choice.annotations else {}
        kept += was_there
        for note in outcomes[choice].notes:
            findings.warn(choice.examination.title, note)
    if not grids:
        job.report_problems()
        raise UserError("No case could be converted.")
    for folder in dataset.set_aside_all_but(list(outcomes)):
        findings.warn("dataset", f"files of an earlier run that no longer belong to it are kept in {folder}.")
    dataset.finish(outcomes, job.classes, job.channels, terms, recording.recipe_of(grids, request.series, job.channels))
    print(f"Layout: {findings.layout}\nChannels: {listed(job.channels)}\n")
    drawn = [list(outcome.voxels) for choice, outcome in outcomes.items() if choice.annotations]
    print(summary.classes(job.spellings, job.classes.names, drawn), end="\n\n")
    print(summary.overlaps({choice.examination.title: outcome for choice, outcome in outcomes.items()}), end="\n\n")
    job.report_problems()
    errors = len({problem for problem in findings.problems if problem.is_error})
    print(f"{dataset.folder} has {summary.cases(list(outcomes))}; {kept} were there already. Errors: {errors}.")
    print(f"{dataset.folder / KEY} leads back to the patients. Do not pass it on.")
    print(f"Next: rankwise check {shlex.quote(str(dataset.folder))}")
    if errors:
        sys.exit(1)
