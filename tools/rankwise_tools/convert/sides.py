"""Folders that only part images from masks, whatever they are called, so that the two trees can be laid together."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from rankwise.filenames import stem
from rankwise.segmentation.data.listing import composed, numbers_in
from rankwise.segmentation.data.lists import part_in

Folder = tuple[str, ...]
MASK = r"label(?:s|map|str)?|masks?|msk|segs?|segmentations?|structs?|structures?|contours?|rois?|annotations?|gt"
IMAGE = r"image(?:s|str)?|imaging|img|scans?|volumes?|nifti|dicom"
MASK_FOLDER, IMAGE_FOLDER = (re.compile(rf"(?:{words})(?:[-_ ]?(?:tr|va|ts|te))?", re.I) for words in (MASK, IMAGE))


def plain_folder(path: Path, root: Path) -> Folder:
    """Without `images/`, `masks/` and their like. Of `imagesTs/`, the part is left, as its names may repeat."""
    kept = []
    for name in map(composed, path.relative_to(root).parts):
        if not (MASK_FOLDER.fullmatch(name) or IMAGE_FOLDER.fullmatch(name)):
            kept.append(name)
        elif (part := part_in(name)) in ("validation", "test"):
            kept.append(part)
    return tuple(kept)


class Sides:
    """Folders of images alone, beside folders of masks alone, are sides if they hold the same names or numbers.

    So are such folders whose own names come again and again, as they do inside each patient's folder.
    A folder with a number, or beside whole cases, is more likely a case that has lost a file.
    """

    def __init__(self, root: Path, kinds: Mapping[Path, str]) -> None:
        self.root = root
        holds: dict[Folder, set[bool]] = defaultdict(set)
        names: dict[Folder, set[object]] = defaultdict(set)
        has_cases = set()
        for path, kind in kinds.items():
            folder = plain_folder(path.parent, root)
            has_cases |= {folder} if kind == "image" else set()
            for depth, name in enumerate((*folder, composed(stem(path)))):
                holds[folder[:depth]].add(kind == "image")
                names[folder[:depth]].add(numbers_in(name) or name.lower())
        has_cases |= {
            folder[:-1] for folder, own in holds.items() if len(own) > 1 and folder and not part_in(folder[-1])
        }
        below: dict[tuple[Folder, bool], list[Folder]] = defaultdict(list)
        for folder, own in holds.items():
            if folder and len(own) == 1 and folder[:-1] not in has_cases and not numbers_in(folder[-1]):
                below[folder[:-1], next(iter(own))].append(folder)
        repeats = Counter(folder[-1] for folders in below.values() for folder in folders)
        self.folders: set[Folder] = set()
        for (parent, is_image), folders in below.items():
            theirs = set().union(*(names[other] for other in below.get((parent, not is_image), ())))
            for folder in folders if theirs else ():
                if names[folder] & theirs or (parent and repeats[folder[-1]] > 1):
                    self.folders.add(folder)

    def place(self, path: Path) -> tuple[Folder, str]:
        """The folder that a file counts as lying in, and the name of its side, if it is on one."""
        folder = plain_folder(path.parent, self.root)
        sides = [depth for depth in range(len(folder)) if folder[: depth + 1] in self.folders]
        return tuple(name for depth, name in enumerate(folder) if depth not in sides), "_".join(
            folder[d] for d in sides
        )
