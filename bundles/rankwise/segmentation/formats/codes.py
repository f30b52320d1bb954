"""What a structure is, in the codes that DICOM and 3D Slicer share.

Each code is `scheme^value^meaning`, as in `SCT^64033007^Kidney`, under one of `ROLES`.
"""

from typing import Any

Codes = dict[str, str]
ROLES = ("category", "type", "modifier", "region", "region_modifier")
# The most general code, which programs give to a structure when they know nothing of it.
TISSUE = "SCT^85756007^Tissue"
SEG_TYPE, RTSTRUCT_TYPE = "SegmentedPropertyTypeCodeSequence", "RTROIIdentificationCodeSequence"
SLICER_CONTEXTS = "Segmentation category and type - DICOM master list", "Anatomic codes - DICOM master list"


def _sequences(of_type: str) -> dict[str, tuple[str, str]]:
    """For each role, the role in whose item its sequence lies, if any, and that sequence."""
    return {
        "category": ("", "SegmentedPropertyCategoryCodeSequence"),
        "type": ("", of_type),
        "modifier": ("type", "SegmentedPropertyTypeModifierCodeSequence"),
        "region": ("", "AnatomicRegionSequence"),
        "region_modifier": ("region", "AnatomicRegionModifierSequence"),
    }


def in_dicom(structure: Any, of_type: str) -> Codes:
    """From a segment's or an observation's item. Older files have a modifier beside what it modifies."""
    holders, codes = {"": structure}, {}
    for role, (parent, sequence) in _sequences(of_type).items():
        if found := holders.get(parent, structure).get(sequence) or structure.get(sequence):
            holders[role] = code = found[0]
            value = code.get("CodeValue") or code.get("LongCodeValue") or code.get("URNCodeValue")
            parts = code.get("CodingSchemeDesignator"), value, code.get("CodeMeaning") or value
            if all(parts):
                codes[role] = "^".join(str(part).strip().replace("^", " ") for part in parts)
    return codes


def as_dicom(codes: Codes, of_type: str) -> Any:
    """The elements for a segment's or an observation's item."""
    from highdicom.sr import CodedConcept
    from pydicom import Dataset

    holders = {"": Dataset()}
    for role, (parent, sequence) in _sequences(of_type).items():
        if role in codes:
            scheme, value, meaning = codes[role].split("^")
            holders[role] = CodedConcept(value, scheme, meaning[:64])
            setattr(holders[parent], sequence, [holders[role]])
    return holders[""]


def in_slicer(tags: str) -> Codes:
    """From a segment's `Tags`."""
    fields = tags.partition("TerminologyEntry:")[2].partition("|")[0].split("~")
    pairs = zip(ROLES, fields[1:4] + fields[5:], strict=False)
    return {role: code for role, code in pairs if code.count("^") == 2 and all(code.split("^"))}


def as_slicer(codes: Codes) -> str:
    """The tag for a segment, or nothing."""
    own = [({"category": TISSUE} | codes).get(role, "^^").replace("~", " ").replace("|", " ") for role in ROLES]
    fields = SLICER_CONTEXTS[0], *own[:3], SLICER_CONTEXTS[1], *own[3:]
    return f"TerminologyEntry:{'~'.join(fields)}|" if codes else ""
