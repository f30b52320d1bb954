"""Which of an examination's series and structures make its case. What could be meant in two ways is an error."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rankwise.errors import UserError
from rankwise_tools.convert.classes import Classes
from rankwise_tools.convert.model import Annotation, Choice, Examination, Findings, Image, listed

SYNONYMS = {"PET": "PT", "MRI": "MR"}


class LeftOut(Exception):
    """The examination has nothing of what was asked for."""


def _only(images: Sequence[Image], what: str) -> Image:
    if len(images) > 1:
        raise UserError(f"{what} is ambiguous: {listed(images)}. Choose with --series, by modality or description.")
    return images[0]


def _names(images: Sequence[Image]) -> tuple[str, ...]:
    return tuple(image.description.casefold() for image in images)


class Chooser:
    """`series` has a term for each channel. `annotations` is part of the path or description of the files to use."""

    def __init__(
        self, findings: Findings, root: Path, series: Sequence[str], annotations: str, classes: Classes
    ) -> None:
        self.findings, self.root, self.series, self.classes = findings, root, series, classes
        self.annotations = annotations.casefold()
        examinations = findings.examinations
        self.modalities = {image.modality for one in examinations for image in one.images} - {""}
        sets = [_names(one.images) for one in examinations if one.are_channels and one.annotations]
        counts = Counter(names if names[1:] else ("",) for names in sets)  # a lone image may be called anything
        self.usual = max(counts, key=lambda names: (counts[names], len(names)), default=())
        if self.usual == ("",):
            self.usual = Counter(names for names in sets if len(names) == 1).most_common(1)[0][0]

    def _matching(self, term: str, images: Sequence[Image]) -> list[Image]:
        if (modality := SYNONYMS.get(term.upper(), term.upper())) in self.modalities:
            return [image for image in images if image.modality == modality]
        whole = [image for image in images if term.casefold() in map(str.casefold, image.spellings)]
        return whole or [image for image in images if term.casefold() in image.description.casefold()]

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
        if labelled:
            shared = [[one for one in part if one.frame == labelled.frame != ""] for part in (found, others)]
            if not any(shared):
                raise UserError(
                    f"{listed(found or others)} is in another frame of reference than the labelled {labelled}, so "
                    "positions cannot be compared. Register it first, or leave it out of --series."
                )
            found = shared[0] or shared[1]
        return _only(found, f"--series {term}")

    def _usual_channels(self, examination: Examination) -> list[Image]:
        """Those that most cases have."""
        images = examination.images
        if not examination.are_channels or (len(self.usual) == 1 and len(images) == 1):
            return [_only(images, "its image")]
        if (names := _names(images)) == self.usual:
            return images
        if any(names.count(name) != 1 for name in self.usual):
            raise UserError(f"it has {listed(images)}, where most cases have {listed(self.usual)}. See --series.")
        return [images[names.index(name)] for name in self.usual]

    def _classes_of(self, annotations: Sequence[Annotation]) -> set[int]:
        return {self.classes.value(name) for one in annotations for name in one.names if self.classes.wants(name)}

    def _choose(self, examination: Examination) -> Choice:
        annotations = self._wanted(examination)
        matches = [self._matching(term, examination.images) for term in self.series]
        if self.series and not any(matches):
            raise LeftOut(f"--series matches none of {listed(examination.images)}")
        labelled = None
        if drawn_on := list(dict.fromkeys(image for one in annotations for image in one.on)):
            chosen = ([image for image in images if image in drawn_on] for images in matches)
            labelled = _only(next(filter(None, chosen), drawn_on), "the labelled series")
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
        found, left_out = [], []
        for examination in self.findings.examinations:
            try:
                found.append(self._choose(examination))
            except LeftOut as reason:
                left_out.append((examination, reason))
            except UserError as error:
                self.findings.fail(examination.title, str(error))
        failed = {problem.case for problem in self.findings.problems if problem.is_error}
        for examination, why in left_out:
            if examination.annotations or not failed & {examination.title, examination.patient}:
                self.findings.warn(examination.title, f"left out: {why}.")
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
