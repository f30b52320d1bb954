"""Folders of images with mask files: which files are masks, what they show, and which images they belong to."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rankwise.errors import UserError
from rankwise.filenames import stem
from rankwise.segmentation.data.images import label_values, read_volume
from rankwise.segmentation.data.kinship import DATE, VISIT_WORD
from rankwise.segmentation.data.listing import composed
from rankwise_tools.convert import slicer, workers
from rankwise_tools.convert.model import Annotation, Examination, Findings, Image
from rankwise_tools.convert.series import Series
from rankwise_tools.convert.volumes import MODALITIES, ImageFile, annotation_at, modality_in

Folder = tuple[str, ...]
GAP = r"[-_. ]"
MASK = r"label(?:s|map|str)?|masks?|msk|segs?|segmentations?|structs?|structures?|contours?|rois?|annotations?|gt"
IMAGE = r"image(?:s|str)?|imaging|img|scans?|volumes?|nifti|dicom"
CHANNEL = "|".join(MODALITIES.values())
# At either end of a name. Words such as `gtv` and `segment` only begin like one.
MASK_WORD, IMAGE_WORD = (re.compile(rf"^(?:{w})(?:{GAP}+|$)|{GAP}+(?:{w})$", re.I) for w in (MASK, IMAGE))
CHANNEL_ENDING = re.compile(rf"(?:(?:^|{GAP}+)(?:{CHANNEL}))+$|_000\d$", re.I)
VISIT = re.compile(rf"{VISIT_WORD.pattern}|{DATE}", re.I)
MOST_MASK_VALUES = 32  # no scan has so few
FILES_IN_BATCH = 8


@dataclass
class Scan:
    """An image, with the folder that it counts as lying in, and its name there."""

    image: Image
    home: Folder
    name: str

    @property
    def keys(self) -> list[str]:
        """What a mask's path may call it, from the whole name down to the part that all its channels share."""
        plain = IMAGE_WORD.sub("", self.name)
        names = (self.name, plain, IMAGE_WORD.sub("", CHANNEL_ENDING.sub("", plain)))
        return [name.lower() for name in names if not _is_generic(name)]


def _is_generic(name: str) -> bool:
    return not CHANNEL_ENDING.sub("", IMAGE_WORD.sub("", name))


def _folder(path: Path, root: Path) -> Folder:
    """Without `images/`, `masks/` and their like, so that the two trees meet."""
    parts = map(composed, path.relative_to(root).parts)
    return tuple(part for part in parts if not re.fullmatch(f"{MASK}|{IMAGE}", part, re.I))


def _kind(path: Path, root: Path) -> str:
    """`image`, `mask` or `map`. Only where neither its name nor its folders' tell is the file read."""
    folders, name = path.relative_to(root).parts[:-1], stem(path)
    if MASK_WORD.search(name) or any(re.fullmatch(MASK, part, re.I) for part in folders):
        return "mask"
    if slicer.segmentation_at(path):
        return "mask"
    if _is_generic(name) or IMAGE_WORD.search(name) or any(re.fullmatch(IMAGE, part, re.I) for part in folders[-1:]):
        return "image"
    array = read_volume(path).array
    if len(np.unique(array[:, ::4, ::4, ::2])) > MOST_MASK_VALUES:
        return "image"
    values = label_values(array)
    if len(values) > MOST_MASK_VALUES or not all(value >= 0 and float(value).is_integer() for value in values):
        return "image"
    return "map" if len(values) > 2 else "mask"


def _without(name: str, *words: str) -> str:
    for word in filter(None, words):
        name = re.sub(rf"(?:^|{GAP}+){re.escape(word)}(?={GAP}|$)", "", name, flags=re.I).strip("-_. ")
    return name


def _spans(name: str) -> Iterator[str]:
    """Every run of whole words."""
    words = list(re.finditer(r"[^-_. ]+", name))
    for index, first in enumerate(words):
        yield from (name[first.start() : last.end()].lower() for last in words[index:])


def _structure(parts: Sequence[str], *case: str) -> str:
    """The file's name, or else its folder's, less the case's name and words such as `mask`. Empty for a label map."""
    for part in reversed(parts):
        plain = MASK_WORD.sub("", _without(MASK_WORD.sub("", part), *case))
        if plain.isdigit():
            return _without(part, *case)
        if not _is_generic(plain):
            return plain
    return ""


def _scans_of(series: Sequence[Series], root: Path, masks: Sequence[Path]) -> Iterator[Scan]:
    """A series counts as a file in the nearest folder that has masks below it, named after the way down to it."""
    folders = {_folder(mask.parent, root) for mask in masks}
    above_masks = {folder[:depth] for folder in folders for depth in range(len(folder) + 1)}
    for one in series:
        folder = _folder(one.files[0].parent, root)
        depth = max(depth for depth in range(len(folder) + 1) if folder[:depth] in above_masks)
        yield Scan(one, folder[:depth], "".join(folder[depth : depth + 1]))


class Home:
    """The images of one folder. They are one case, unless the masks' paths name them one by one."""

    def __init__(self, folder: Folder, scans: Sequence[Scan]) -> None:
        self.folder, self.scans = folder, scans
        self.by_key: dict[str, list[Scan]] = defaultdict(list)
        for scan in scans:
            for key in dict.fromkeys(scan.keys):
                self.by_key[key].append(scan)
        self.is_one_case = len({scan.keys[-1] for scan in scans if scan.keys}) < 2
        self.masks: dict[str, list[tuple[Path, str]]] = defaultdict(list)

    def key_in(self, parts: Sequence[str]) -> str:
        """`parts` lead from here to a mask."""
        return max((span for part in parts for span in _spans(part) if span in self.by_key), key=len, default="")

    def add(self, path: Path, parts: Sequence[str], is_map: bool) -> None:
        key = self.key_in(parts)
        name = "" if is_map else _structure(parts, key, *self.folder[-1:])
        self.masks[key].append((path, name))

    def cases(self, findings: Findings) -> Iterator[tuple[Folder, Sequence[Scan], list[tuple[Path, str]]]]:
        """Each with its place in the source, its images, and its masks with their structures' names."""
        is_whole = not self.named or (self.is_one_case and (self.folder or "" in self.masks))
        if is_whole and len(self.named) < 2:
            yield self.folder, self.scans, [mask for masks in self.masks.values() for mask in masks]
            return
        for path, _ in self.masks.get("", ()):
            findings.fail(_title(self.folder), f"{path} names none of the images beside it. Add its image's name.")
        for key in sorted(self.named):
            yield (*self.folder, key), self.by_key[key], self.masks[key]
        used = {id(scan) for key in self.named for scan in self.by_key[key]}
        for scan in (scan for scan in self.scans if id(scan) not in used):
            yield (*self.folder, scan.name), [scan], []

    @property
    def named(self) -> list[str]:
        return [key for key in self.masks if key]


def _title(folder: Folder) -> str:
    return "/".join(folder) or "."


def _name_channels(scans: Sequence[Scan], place: Folder) -> list[Image]:
    for scan in scans:
        if isinstance(scan.image, ImageFile):
            own = _without(scan.name, *place[-1:], *place[-2:-1])
            scan.image.description = IMAGE_WORD.sub("", own) or own
            scan.image.modality = modality_in(own)
    return [scan.image for scan in scans]


def _patient(place: Folder, repeats: Counter[str]) -> str:
    """A case's folder is its patient, unless it is named like a visit, or as other patients' folders are."""
    while len(place) > 1 and (repeats[place[-1]] > 1 or VISIT.match(f"_{place[-1]}") or VISIT.match(place[-1])):
        place = place[:-1]
    return _title(place)


def add_examinations(
    root: Path, files: Sequence[Path], series: Sequence[Series], processes: int, findings: Findings
) -> None:
    kinds = workers.in_batches(lambda path: _kind(path, root), files, processes, "Finding masks", FILES_IN_BATCH)
    scans, masks = defaultdict(list), {}
    for path, kind in zip(files, kinds, strict=True):
        if isinstance(kind, UserError):
            findings.fail(_title(_folder(path.parent, root)), str(kind))
        elif kind == "image":
            home = _folder(path.parent, root)
            scans[home].append(Scan(ImageFile(path), home, composed(stem(path))))
        else:
            masks[path] = kind
    if not masks:
        return
    for scan in _scans_of(series, root, list(masks)):
        scans[scan.home].append(scan)
    homes = {folder: Home(folder, own) for folder, own in sorted(scans.items())}
    for path, kind in masks.items():
        folder = _folder(path.parent, root)
        owner = next((homes[folder[:depth]] for depth in range(len(folder), -1, -1) if folder[:depth] in homes), None)
        parts = (*folder[len(owner.folder) :], composed(stem(path))) if owner else ()
        # The top folder's own images are not those of a case below it that has lost its image.
        if owner and (owner.folder or not folder or owner.key_in(parts)):
            owner.add(path, parts, kind == "map")
        else:
            findings.fail(_title(folder), f"{path} is a mask without an image. Put the image beside it or above it.")
    cases = [case for home in homes.values() for case in home.cases(findings)]
    wanted = [mask for _, _, own in cases for mask in own]
    results = iter(workers.in_batches(lambda mask: annotation_at(*mask), wanted, processes, "Reading names", 50))
    repeats = Counter(place[-1] for place, _, _ in cases if place)
    for place, own_scans, own_masks in cases:
        annotations: list[Annotation] = []
        for result in (next(results) for _ in own_masks):
            if isinstance(result, UserError):
                findings.fail(_title(place), str(result))
            else:
                annotations.append(result)
        images = _name_channels(own_scans, place)
        # In the top folder, images with names of their own are more likely patients than channels.
        are_channels = all(isinstance(image, ImageFile) for image in images) and bool(place or homes[()].is_one_case)
        names = _title(place), "/".join(place) or root.name, _patient(place, repeats)
        findings.examinations.append(Examination(*names, images, annotations, are_channels))
