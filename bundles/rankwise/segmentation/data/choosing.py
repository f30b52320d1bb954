"""Which scans are a case's channels. What could be meant in two ways is an error."""

import re
from collections.abc import Collection, Sequence
from typing import TypeVar

from rankwise.errors import UserError
from rankwise.segmentation.data.images import Image

SYNONYMS = {"PET": "PT", "MRI": "MR", "SPECT": "NM"}
Scan = TypeVar("Scan", bound=Image)


def _listed(images: Sequence[Image]) -> str:
    return ", ".join(map(str, images))


def modality_named(term: str, modalities: Collection[str]) -> str:
    """Empty if the term is part of a description instead."""
    return modality if (modality := SYNONYMS.get(term.upper(), term.upper())) in modalities else ""


def described(term: str, images: Sequence[Scan]) -> list[Scan]:
    whole = [image for image in images if term.casefold() in map(str.casefold, image.spellings)]
    return whole or [image for image in images if term.casefold() in image.description.casefold()]


def kind_of(image: Image) -> str:
    """What the phases and time points of a scan share: its description, but for numbers that name no contrast."""
    text = re.sub(r" \[(time|phase|acquisition|delay|at|sweep) [^]]*\]", "", image.description.casefold())
    return " ".join(re.sub(r"((?<![a-z])(?:t[12]|(?:b|te|echo|plane|stack)\W?[\d.]+))|[\d.]+", r"\1", text).split())


def only(images: Sequence[Scan], what: str) -> Scan:
    if len(images) > 1:
        raise UserError(f"{what} is ambiguous: {_listed(images)}. Choose with --series, by modality or description.")
    return images[0]


def beside(grid: Image, own: Sequence[Scan], others: Sequence[Scan], what: str) -> Scan:
    """The one image in the grid's frame of reference: of its `own` study, or else of the patient's `others`."""
    shared = [[one for one in part if one.frame == grid.frame != ""] for part in (own, others)]
    if not any(shared):
        raise UserError(
            f"{_listed(own or others)} is in another frame of reference than {grid}, so positions cannot be "
            "compared. Register it first, or choose another with --series."
        )
    return only(shared[0] or shared[1], what)
