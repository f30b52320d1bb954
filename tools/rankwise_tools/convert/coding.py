"""Telling structures apart, and together, by their codes as well as their names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pydicom.sr.coding import snomed_mapping

from rankwise.segmentation.formats.codes import ROLES, TISSUE, Codes
from rankwise_tools.convert.classes import Classes, folded
from rankwise_tools.convert.model import Annotation, Choice, Examination, Findings, listed

TELLING = ROLES[1:]  # a category adds nothing to a type
PLACEHOLDER = re.compile(r"(segment|structure)[ _]?\d+", re.I)


def _concept(code: str) -> tuple[str, str]:
    """SNOMED's older designators have other values for the same things."""
    scheme, value, _ = code.split("^")
    today = snomed_mapping["SRT"].get(value) if scheme in ("SRT", "SNM3", "99SDM") else None
    return ("SCT", today) if today else (scheme, value)


def _meaning(code: str) -> str:
    return code.split("^")[2]


def _telling(annotation: Annotation, index: int) -> Codes:
    codes = annotation.codes.get(index, {})
    return {role: codes[role] for role in TELLING if role in codes and _concept(codes[role]) != _concept(TISSUE)}


def _differ(codes: Iterable[str]) -> bool:
    """Across schemes only the words can tell, and those may be synonyms, but left is never right."""
    concepts = {_concept(code): folded(_meaning(code)) for code in codes}
    schemes = [scheme for scheme, _ in concepts]
    return len({*schemes}) < len(schemes) or all(any(s in m for m in concepts.values()) for s in ("left", "right"))


def _structures(examinations: Sequence[Examination]) -> Iterator[tuple[Examination, Annotation, int]]:
    for examination in examinations:
        for annotation in examination.annotations:
            yield from ((examination, annotation, index) for index in range(len(annotation.names)))


def tell_apart(findings: Findings) -> None:
    """Where one name has different codes, add their meanings to it. A name such as Segment_1 gives way to them."""
    by_name: dict[str, dict[tuple[Annotation, int], Codes]] = defaultdict(dict)
    for _, annotation, index in _structures(findings.examinations):
        codes = _telling(annotation, index)
        if "type" in codes and PLACEHOLDER.fullmatch(annotation.names[index]):
            annotation.names[index] = " ".join(map(_meaning, codes.values()))
        by_name[folded(annotation.names[index])][annotation, index] = codes
    for same in by_name.values():
        words: dict[tuple[str, str], str] = {}
        for role in TELLING:
            coded = {place: codes[role] for place, codes in same.items() if role in codes}
            # In one file, Kidney without a side is not the Kidney that has one.
            is_mixed = {one for one, _ in coded} & {one for one, _ in same.keys() - coded.keys()}
            if is_mixed or _differ(coded.values()):
                for (annotation, index), code in coded.items():
                    name, concept = annotation.names[index], _concept(code)
                    if concept not in words:
                        is_taken = folded(_meaning(code)) in map(folded, words.values())
                        words[concept] = f"{_meaning(code)} {concept[1]}" if is_taken else _meaning(code)
                    if folded(words[concept]) != folded(name):
                        annotation.names[index] = f"{name} {words[concept]}"
        if len(names := dict.fromkeys(annotation.names[index] for annotation, index in same)) > 1 and words:
            message = f"structures of one name have different codes, so they are {listed(names)}. --aliases joins them."
            findings.warn("source", message)


def synonyms(examinations: Sequence[Examination]) -> list[list[str]]:
    """Groups of names for one coded structure. Names such as GTV and CTV share a code too, so it must be exact.

    It is, if it has a side or is itself one of the names, and no examination has two of those names.
    """
    names: dict[tuple, dict[str, str]] = defaultdict(dict)
    seen: dict[tuple[Examination, tuple], str] = {}
    exact, vague = set(), set()
    for examination, annotation, index in _structures(examinations):
        if "type" in (codes := _telling(annotation, index)):
            key, name = tuple((role, _concept(code)) for role, code in codes.items()), annotation.names[index]
            names[key].setdefault(folded(name), name)
            if "modifier" in codes or folded(name) == folded(_meaning(codes["type"])):
                exact.add(key)
            if seen.setdefault((examination, key), folded(name)) != folded(name):
                vague.add(key)
            if annotation.codes[index].get("category", "").endswith("Altered Structure"):  # lesions are many
                vague.add(key)
    return [list(own.values()) for key, own in names.items() if len(own) > 1 and key in exact - vague]


def of_classes(choices: Sequence[Choice], classes: Classes) -> dict[str, Codes]:
    """For each class, the codes on which all its coded structures agree."""
    found: dict[str, list[Codes]] = defaultdict(list)
    for annotation in (annotation for choice in choices for annotation in choice.annotations):
        for index, name in enumerate(annotation.names):
            if classes.wants(name) and "type" in annotation.codes.get(index, {}) and _telling(annotation, index):
                found[classes.names[classes.value(name) - 1]].append(annotation.codes[index])
    agreed = {}
    for name, own in found.items():
        given = {role: [codes[role] for codes in own if role in codes] for role in ROLES}
        codes = {role: all_[0] for role, all_ in given.items() if all_ and not _differ(all_)}
        if "type" in codes:
            agreed[name] = {
                role: code for role, code in codes.items() if role != "region_modifier" or "region" in codes
            }
    return agreed
