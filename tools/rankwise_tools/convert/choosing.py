"""Which of an examination's series and structures make its case. What could be meant in two ways is an error."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankwise.errors import UserError
from rankwise.segmentation.data.choosing import beside, described, kind_of, modality_named, only
from rankwise.segmentation.data.images import Image
from rankwise.segmentation.data.recipe import Recipe
from rankwise.segmentation.dicom.series import Series
from rankwise_tools.convert.classes import Classes
from rankwise_tools.convert.model import Annotation, Choice, Examination, Findings, listed


class LeftOut(Exception):
    """The examination has nothing of what was asked for."""


def _identity(examination: Examination, series: Series) -> dict[str, Any]:
    """Of the case that one of a study's phases makes."""
    name = f"{series.uid} {series.description}"
    return {"identity": f"{examination.identity} {name}", "title": f"{examination.title}, {series}"}


def _names(images: Sequence[Image]) -> tuple[str, ...]:
    return tuple(image.description.casefold() for image in images)


class Chooser:
    """`series` has a term for each channel. `annotations` is part of the path or description of the files to use."""

    def __init__(
        self, findings: Findings, root: Path, series: Sequence[str], annotations: str, classes: Classes
    ) -> None:
        self.findings, self.root, self.series, self.classes = findings, root, series, classes
        self.annotations = annotations.casefold()
        self.left_out: dict[Examination, str] = {}
        examinations = findings.examinations
        self.modalities = {image.modality for one in examinations for image in one.images} - {""}
        sets = [_names(one.images) for one in examinations if one.are_channels and one.annotations]
        counts = Counter(names if names[1:] else ("",) for names in sets)  # a lone image may be called anything
        self.usual = max(counts, key=lambda names: (counts[names], len(names)), default=())
        if self.usual == ("",):
            self.usual = Counter(names for names in sets if len(names) == 1).most_common(1)[0][0]

    def _matching(self, term: str, images: Sequence[Image]) -> list[Image]:
        modality = modality_named(term, self.modalities)
        return [image for image in images if image.modality == modality] if modality else described(term, images)

    def _wanted(self, examination: Examination) -> list[Annotation]:
        if not (found := [one for one in examination.annotations if one.names]):
            raise LeftOut("it has no structures")
        if self.annotations:
            texts = (f"{str(one.path).removeprefix(str(self.root))}\n{one.description}" for one in found)
            found = [one for one, text in zip(found, texts, strict=True) if self.annotations in text.casefold()]
            if not found:
                raise LeftOut("--annotations matches none of its files")
        if not (found := [one for one in found if any(map(self.classes.wants, one.names))]):
            raise LeftOut("it has none of the classes")
        return found

    def _channel(self, term: str, examination: Examination, labelled: Image | None) -> Image:
        found = self._matching(term, examination.images)
        if labelled in found:
            return labelled
        others = self._matching(term, examination.elsewhere)
        if not (found or others):
            raise UserError(f"no series matches {term!r}. It has {listed(examination.images)}.")
        return beside(labelled, found, others, f"--series {term}") if labelled else only(found, f"--series {term}")

    def _usual_channels(self, examination: Examination) -> list[Image]:
        """Those that most cases have."""
        images = examination.images
        if not examination.are_channels or (len(self.usual) == 1 and len(images) == 1):
            return [only(images, "its image")]
        if (names := _names(images)) == self.usual:
            return images
        if any(names.count(name) != 1 for name in self.usual):
            raise UserError(f"it has {listed(images)}, where most cases have {listed(self.usual)}. See --series.")
        return [images[names.index(name)] for name in self.usual]

    def _classes_of(self, annotations: Sequence[Annotation]) -> set[int]:
        return {self.classes.value(name) for one in annotations for name in one.names if self.classes.wants(name)}

    def _drawn_on(self, examination: Examination) -> list[Image]:
        """The series that have wanted structures: of them, those of the first term of `--series` that has any."""
        drawn_on = list(dict.fromkeys(image for one in self._wanted(examination) for image in one.on))
        matches = [self._matching(term, examination.images) for term in self.series]
        if self.series and not any(matches):
            raise LeftOut(f"--series matches none of {listed(examination.images)}")
        return next(filter(None, ([image for image in images if image in drawn_on] for images in matches)), drawn_on)

    def _phases(self, examination: Examination) -> list[Examination]:
        """One for each phase or time point that has structures of its own. MR's sequences are no phases."""
        try:
            phases = [one for one in self._drawn_on(examination) if isinstance(one, Series)]
        except LeftOut:
            return [examination]
        kinds = {(one.modality, one.modality == "MR" and kind_of(one)) for one in phases}
        is_shared = any(len({*one.on} & {*phases}) > 1 for one in self._wanted(examination))
        if len(phases) < 2 or len(kinds) > 1 or is_shared:
            return [examination]
        parts = []
        for phase in phases:
            others = {*phases} - {phase}
            images = [one for one in examination.images if one not in others]
            drawn = [one for one in examination.annotations if not others & {*one.on}]
            parts.append(replace(examination, images=images, annotations=drawn, **_identity(examination, phase)))
        return parts

    def _choose(self, examination: Examination) -> Choice:
        annotations, drawn_on = self._wanted(examination), self._drawn_on(examination)
        labelled = only(drawn_on, "the labelled series") if drawn_on else None
        if self.series:
            channels = [self._channel(term, examination, labelled) for term in self.series]
        else:
            channels = [labelled] if labelled else self._usual_channels(examination)
        if len(set(channels)) < len(channels):
            raise UserError(f"--series picks one series twice: {listed(channels)}. Make its terms more exact.")
        own = [one for one in annotations if not one.on or labelled in one.on]
        if self.classes.asked:  # a class that only another channel has is taken from there
            have = self._classes_of(own)
            own += [one for one in annotations if {*one.on} & {*channels} and not self._classes_of([one]) & have]
        if labelled and labelled not in channels:
            message = f"its structures are drawn on {labelled}, which gives the grid but is no channel."
            self.findings.warn(examination.title, message)
        return Choice(examination, channels, own, labelled)

    def choices(self) -> list[Choice]:
        """Those that can be made. What becomes of the other examinations is added to the findings."""
        found = []
        self.findings.examinations = [part for one in self.findings.examinations for part in self._phases(one)]
        for examination in self.findings.examinations:
            try:
                found.append(self._choose(examination))
            except LeftOut as reason:
                self.left_out[examination] = str(reason)
            except UserError as error:
                self.findings.fail(examination.title, str(error))
        return found

    def unlabelled(self, recipe: Recipe | None, labelled: Sequence[Choice]) -> list[Choice]:
        """The studies and phases that nothing is drawn on, as prediction would take them. Says what is left out."""
        failed = {problem.case for problem in self.findings.problems if problem.is_error}
        used = {image for choice in labelled for image in (*choice.channels, choice.labelled)}
        used |= {image for one in self.findings.examinations for drawn in one.annotations for image in drawn.on}
        found, cases = [], {choice.examination: choice.labelled for choice in labelled}
        for examination in list(self.findings.examinations):
            title, why, own = examination.title, self.left_out.get(examination), cases.get(examination)
            if not examination.annotations and failed & {title, examination.patient}:
                continue  # its structures may be what failed
            if recipe and self.findings.layout.startswith("DICOM") and (own or not examination.annotations):
                images = [
                    one for one in examination.images if one not in used or (own and one.modality != own.modality)
                ]
                try:
                    phases: Any = recipe.cases(images, examination.elsewhere)
                except UserError as error:
                    phases, why = [], why and f"{why}, and {str(error).rstrip('.')}"
                for grid, channels in phases:
                    if grid in used or (own and (grid.modality, kind_of(grid)) != (own.modality, kind_of(own))):
                        continue
                    part = replace(examination, annotations=[], fold="test")
                    if own or phases[1:]:
                        part = replace(part, images=channels, **_identity(examination, grid))
                    else:
                        self.findings.examinations.remove(examination)
                    self.findings.examinations.append(part)
                    found.append(Choice(part, channels, [], grid))
                    used, why = used | {grid}, None
            if why:
                self.findings.warn(title, f"left out: {why}.")
        return found


def channel_names(choices: Sequence[Choice], series: Sequence[str], given: Sequence[str]) -> list[str]:
    """A CT must be called so, or it is normalised as MR is. A lone image's own name may be its patient's."""
    names = []
    for index, images in enumerate(zip(*(choice.channels for choice in choices), strict=True)):
        kinds = Counter(image.modality for image in images if image.modality)
        if len(kinds) > 1 and not given:
            found = listed(f"{count} {kind}" for kind, count in kinds.items())
            raise UserError(f"The cases differ in modality: {found}. Choose one with --series.")
        kind, is_alone = next(iter(kinds), ""), len(choices[0].channels) == 1
        if kind in ("CT", "PT") or is_alone:
            names.append(kind or "image")
        else:
            names.append(series[index] if series else images[0].description or f"channel_{index}")
    if given and len(given) != len(names):
        raise UserError(f"--modality has {len(given)} names, but the channels are {listed(names)}. Name each one.")
    return list(given or names)
