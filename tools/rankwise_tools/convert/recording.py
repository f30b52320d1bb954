"""From the series that the labelled cases were made of to the recipe that finds their like in any study."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from rankwise.segmentation.data import choosing
from rankwise.segmentation.data.images import Image
from rankwise.segmentation.data.recipe import MODALITIES, Recipe, Rule, outside_of
from rankwise.segmentation.dicom.series import Series
from rankwise_tools.convert.model import Choice, Examination


def names_a_patient(text: str, patients: Collection[str]) -> bool:
    ids = (re.escape(patient) for patient in patients if len(patient) > 3 and patient.casefold() in text.casefold())
    return any(re.search(rf"(?<![^\W_]){id}(?![^\W_])", text, re.I) for id in ids)


def _common(images: Iterable[tuple[str, Image]]) -> set[str]:
    """The kinds of description that several patients have. One that only one has may say who that is."""
    plain = {(who, choosing.kind_of(image)) for who, image in images if not names_a_patient(image.description, [who])}
    return {kind for kind, count in Counter(kind for _, kind in plain).items() if kind and count > 1}


def _rule(used: Sequence[tuple[Examination, Image]], term: str = "", name: str = "") -> Rule:
    """`used` has each case's image."""
    modalities, patients = {image.modality for _, image in used}, {one.patient for one, _ in used}
    usual = sorted(_common((one.patient, image) for one, image in used))
    offered = _common(
        (one.patient, image) for one, own in used for image in one.images if image.modality == own.modality
    )
    never = sorted(offered - {choosing.kind_of(image) for _, image in used})
    is_text = not (choosing.modality_named(term, {*MODALITIES, *modalities}) or names_a_patient(term, patients))
    modality = modalities.pop() if len(modalities) == 1 else ""
    return Rule(modality, term if is_text else "", usual, outside_of(name), never)


def recipe_of(grids: dict[Choice, Image], terms: Sequence[str], names: Sequence[str]) -> Recipe | None:
    """`grids` has the image that each case's labels are on. None unless all channels are DICOM."""
    if not (grids and all(isinstance(image, Series) for choice in grids for image in choice.channels)):
        return None
    rules = [
        _rule([(choice.examination, choice.channels[index]) for choice in grids], term, name)
        for index, (term, name) in enumerate(zip(terms or [""] * len(names), names, strict=True))
    ]
    places = Counter(choice.channels.index(grid) if grid in choice.channels else None for choice, grid in grids.items())
    if (place := places.most_common(1)[0][0]) is not None:
        return Recipe(rules, place)
    apart = [(choice.examination, grid) for choice, grid in grids.items() if grid not in choice.channels]
    return Recipe(rules, rule if (rule := _rule(apart)).modality else 0)
