"""What inference notes of each mask, so that a correction can be told from it later, and paired with its scan."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rankwise import owned
from rankwise.core.cache import fingerprint
from rankwise.core.cache.boxed import nonzero_box
from rankwise.filenames import SUFFIXES
from rankwise.files import atomic
from rankwise.reading import read_json
from rankwise.segmentation.data import kinship, masks, survey
from rankwise.segmentation.data.images import label_values, read_volume
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.listing import Case
from rankwise.segmentation.data.recipe import Channel

MOST_NEW_VALUES = 16  # a file with more is a scan that has taken the mask's place
# Besides ours, what viewers offer when saving. 3D Slicer may keep the old suffix in front of its own.
ENDINGS = (*SUFFIXES.values(), ".nii", ".nrrd", ".mha", ".nii.seg.nrrd", ".nii.gz.seg.nrrd", ".nii.nii.gz")


@dataclass(frozen=True)
class Draft:
    """`images` has a path or a `_series` for each file, and `order` puts their channels in that of `channels`.

    `files` are all that was read, and `content` is their digest. `predicted` has the digest of each mask that a
    correction may have begun from.
    """

    case: str
    images: list[Any]
    order: list[int] | None
    channels: list[str]
    labels: Labels
    files: list[str]
    content: str
    predicted: list[str]
    patient: str | None
    is_cine: bool


def digest_of_mask(indices: np.ndarray) -> str:
    return survey.digest([indices], nonzero_box([indices]), np.uint8)


def digest_of_files(files: Sequence[str]) -> str:
    return fingerprint.of_item(list(files), "", None)[0]


def files_of(case: Case) -> list[str]:
    parts = (image.files if isinstance(image, Channel) else [image] for image in list[Any](case.image))
    return list(dict.fromkeys(os.path.abspath(path) for part in parts for path in part))


def _series(series: Any) -> dict[str, Any]:
    """One file may hold several volumes, which differ in their first frame."""
    return {"files": [os.path.abspath(path) for path in series.files], "frame": series.slices[0].frame}


def _source(image: Any) -> Any:
    if isinstance(image, Channel):
        return {"series": _series(image.series), "grid": _series(image.grid), "outside": image.outside}
    return os.path.abspath(image)


def read(folder: Path, name: str) -> Draft | None:
    """None also for one that a power failure has cut off."""
    with suppress(ValueError):
        content = read_json(masks.draft_path(folder, name))
        return Draft(**content | {"labels": Labels(**content["labels"])})
    return None


def read_all(folder: Path) -> dict[str, Draft]:
    names = sorted(path.name.removesuffix(masks.DRAFT) for path in (folder / owned.RECEIPTS).glob(f"*{masks.DRAFT}"))
    return {draft.case: draft for name in names if (draft := read(folder, name))}


def masks_of(folder: Path, draft: Draft) -> list[Path]:
    paths = (folder / f"{draft.case}{ending}" for ending in ENDINGS)
    return [
        path
        for path in paths
        if os.path.isfile(path) and os.path.realpath(path) not in map(os.path.realpath, draft.files)
    ]


def saved_by_others(folder: Path, draft: Draft) -> list[Path]:
    return [path for path in masks_of(folder, draft) if not owned.is_ours(path)]


def is_corrected(path: Path, origin: str | None, labels: Labels) -> bool:
    """Whether a prediction has been saved anew. `origin` is None once a viewer has dropped it, and "" if damaged."""
    if origin == "" or not owned.receipt(path) or owned.is_ours(path):
        return False
    return bool(origin) or len(label_values(read_volume(path).array)) <= len(labels.values) + MOST_NEW_VALUES


def is_of_other_scan(folder: Path, case: Case) -> bool:
    """Whether the case's files are no longer those that its mask was predicted from."""
    draft = read(folder, case.name)
    with suppress(OSError):  # reading the case will name the file
        return bool(draft and draft.content != digest_of_files(files_of(case)))
    return False


def write(
    folder: Path, case: Case, result: Mapping[str, Any], channels: Sequence[str], labels: Labels, coding: str
) -> None:
    """`result` has the mask as `pred`, in the values of `labels`. Its NIfTI file has those of `coding`."""
    is_cine, files = "frames" in result, files_of(case)
    draft = Draft(
        case=case.name,
        images=list(map(_source, case.image)),
        order=case.channels,
        channels=list(channels),
        labels=labels if coding == "auto" else Labels.of_brats(coding),
        files=files,
        content=digest_of_files(files),
        predicted=[] if is_cine else [digest_of_mask(labels.to_indices(result["pred"]))],
        patient=case.group and kinship.token(case.group),
        is_cine=is_cine,
    )
    if (earlier := read(folder, case.name)) and saved_by_others(folder, earlier):  # those began from the earlier one
        draft = replace(earlier, predicted=sorted({*earlier.predicted, *draft.predicted}))
    (folder / owned.RECEIPTS).mkdir(exist_ok=True)
    with atomic(masks.draft_path(folder, case.name), durable=False) as file:
        file.write(json.dumps(asdict(draft)).encode())
