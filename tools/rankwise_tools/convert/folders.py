"""Folders of images with mask files: which files are masks, what they show, and which images they belong to.

For example, `images/p1.nii.gz` pairs with `labels/p1/liver.nii.gz` or `masks/liver/p1.nii.gz`, `p1.nii.gz` with
`p1_liver_mask.nii.gz`, and `scan_007.nii.gz` with `liver_7.nii.gz`. A mask that could belong to two images is an error.
A file that is only called `label`, `seg` or `mask` is a label map, with the classes `label_1`, `label_2` and so on.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwise.errors import UserError
from rankwise.filenames import stem
from rankwise.segmentation.data.images import Image
from rankwise.segmentation.data.kinship import DATE, VISIT_WORD
from rankwise.segmentation.data.listing import composed, name_from_files, numbers_in
from rankwise.segmentation.data.lists import part_in
from rankwise.segmentation.dicom.series import Series
from rankwise_tools.convert import slicer, workers
from rankwise_tools.convert.model import Annotation, Examination, Findings, listed
from rankwise_tools.convert.sides import IMAGE, IMAGE_FOLDER, MASK, MASK_FOLDER, Folder, Sides, plain_folder
from rankwise_tools.convert.volumes import MODALITIES, ImageFile, annotation_at, kind_by_content, modality_in

GAP = r"[-_. ]"
CHANNEL = "|".join(MODALITIES.values())
# At either end of a name. Words such as `gtv` and `segment` only begin like one.
MASK_WORD, IMAGE_WORD = (re.compile(rf"^(?:{w})(?:{GAP}+|$)|{GAP}+(?:{w})$", re.I) for w in (MASK, IMAGE))
CHANNEL_ENDING = re.compile(rf"(?:(?:^|{GAP}+)(?:{CHANNEL}))+$|_000\d$", re.I)
VISIT = re.compile(rf"{VISIT_WORD.pattern}|{DATE}", re.I)
MAP = "/"  # before the name of a file that has several values
NAME_IT = "Add its image's name, or pass a table of the cases."
PUT_IT = "Put the image beside it or above it, or pass a table of the cases."
FILES_IN_BATCH = 8


@dataclass
class Scan:
    """An image, with the folder that it counts as lying in, its name there, and its side, such as CT/."""

    image: Image
    home: Folder
    name: str
    side: str = ""

    @property
    def keys(self) -> list[str]:
        """What a mask's path may call it, from the whole name down to the part that all its channels share."""
        plain = IMAGE_WORD.sub("", self.name)
        names = (self.name, plain, IMAGE_WORD.sub("", CHANNEL_ENDING.sub("", plain)))
        return [name.lower() for name in names if not _is_generic(name)]


def _is_generic(name: str) -> bool:
    return not CHANNEL_ENDING.sub("", IMAGE_WORD.sub("", name))


def _kind(path: Path, root: Path) -> str:
    """`image`, `mask` or `map`. Only where neither its name nor its folders' tell is the file read."""
    folders, name = path.relative_to(root).parts[:-1], stem(path)
    if MASK_WORD.search(name) or any(map(MASK_FOLDER.fullmatch, folders)) or slicer.segmentation_at(path):
        return "mask"
    if IMAGE_WORD.search(name) or any(map(IMAGE_FOLDER.fullmatch, folders[-1:])):
        return "image"
    return "image" if _is_generic(name) else kind_by_content(path)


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
    folders = {plain_folder(mask.parent, root) for mask in masks}
    above_masks = {folder[:depth] for folder in folders for depth in range(len(folder) + 1)}
    for one in series:
        folder = plain_folder(one.files[0].parent, root)
        depth = max(depth for depth in range(len(folder) + 1) if folder[:depth] in above_masks)
        yield Scan(one, folder[:depth], "".join(folder[depth : depth + 1]))


class Home:
    """The images of one folder. They are one case, unless the masks' paths name them one by one."""

    def __init__(self, folder: Folder, scans: Sequence[Scan], is_alone: bool) -> None:
        self.folder, self.scans = folder, scans
        # In a patient's folder, numbers count phases and lesions.
        self.numbers_are_cases = all(map(part_in, folder[-1:])) or (is_alone and not numbers_in("_".join(folder)))
        self.by_key: dict[str, list[Scan]] = defaultdict(list)
        self.by_numbers: dict[tuple[int, ...], list[Scan]] = defaultdict(list)
        for scan in scans:
            for key in dict.fromkeys(scan.keys):
                self.by_key[key].append(scan)
            self.by_numbers[numbers_in(scan.name)].append(scan)
        self.is_one_case = len({scan.keys[-1] for scan in scans if scan.keys}) < 2
        self.masks: dict[str, list[tuple[Path, str]]] = defaultdict(list)

    def key_in(self, parts: Sequence[str]) -> str:
        """`parts` lead from here to a mask."""
        return max((span for part in parts for span in _spans(part) if span in self.by_key), key=len, default="")

    def _key_by_numbers(self, path: Path, parts: Sequence[str]) -> tuple[str, str]:
        """For names that share only their numbers, as scan_07 and truth_7 do. And the words that hold those."""
        for part in parts if self.numbers_are_cases and len(self.by_numbers) > 1 else ():
            if (numbers := numbers_in(part)) and (scans := self.by_numbers.get(numbers)):
                words = {*re.findall(r"[^\W\d_]+", part.lower())}
                shared = [len(words & {*re.findall(r"[^\W\d_]+", scan.name.lower())}) for scan in scans]
                scans = [scan for scan, count in zip(scans, shared, strict=True) if count == max(shared)]
                key = name_from_files([f"{scan.name}.nii" for scan in scans]).lower()
                if not numbers_in(key):
                    raise UserError(f"{path} could belong to any of {listed(s.name for s in scans)}. {NAME_IT}")
                if scans[1:] or key not in self.by_key:
                    self.by_key[key] = scans
                return key, part
        return "", ""

    def add(self, path: Path, parts: Sequence[str], side: str, is_map: bool) -> None:
        key, numbered = (key, "") if (key := self.key_in(parts)) else self._key_by_numbers(path, parts)
        # The top folder's own images are not those of a case below it that has lost its image.
        if not (key or self.folder or len(parts) == 1):
            raise UserError(f"{path} is a mask without an image. {PUT_IT}")
        words = [word for word in re.split(GAP, numbered) if numbers_in(word) or word.lower() in _spans(key)]
        name = _structure([side, *parts], key, *words, *self.folder[-1:])
        self.masks[key].append((path, MAP + name if is_map else name))

    def cases(self, findings: Findings) -> Iterator[tuple[Folder, Sequence[Scan], list[tuple[Path, str]]]]:
        """Each with its place in the source, its images, and its masks with their structures' names."""
        is_whole = not self.named or (self.is_one_case and (self.folder or "" in self.masks))
        if is_whole and len(self.named) < 2:
            yield self.folder, self.scans, [mask for masks in self.masks.values() for mask in masks]
            return
        for path, _ in self.masks.get("", ()):
            findings.fail(_title(self.folder), f"{path} names none of the images beside it. {NAME_IT}")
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
            own = f"{scan.side}_{own}".strip("_") if len({one.side for one in scans}) > 1 else own
            scan.image.description = IMAGE_WORD.sub("", own) or own
            scan.image.modality = modality_in(own) or modality_in(scan.side)
    return [scan.image for scan in scans]


def _patient(place: Folder, repeats: Counter[str]) -> str:
    """A case's folder is its patient, unless it is named like a visit, or as other patients' folders are."""
    while len(place) > 1 and (repeats[place[-1]] > 1 or VISIT.match(f"_{place[-1]}") or VISIT.match(place[-1])):
        if part_in(place[-2]) and not numbers_in(place[-2]):  # train/ and test/ may each count from 1
            break
        place = place[:-1]
    return _title(place)


def add_examinations(
    root: Path, files: Sequence[Path], series: Sequence[Series], processes: int, findings: Findings
) -> None:
    results = workers.in_batches(lambda path: _kind(path, root), files, processes, "Finding masks", FILES_IN_BATCH)
    kinds = {}
    for path, kind in zip(files, results, strict=True):
        if isinstance(kind, UserError):
            findings.fail(_title(plain_folder(path.parent, root)), str(kind))
        else:
            kinds[path] = kind
    if not (masks := [path for path, kind in kinds.items() if kind != "image"]):
        return
    sides, scans = Sides(root, kinds), defaultdict(list)
    for path in (path for path, kind in kinds.items() if kind == "image"):
        home, side = sides.place(path)
        scans[home].append(Scan(ImageFile(path), home, composed(stem(path)), side))
    for scan in _scans_of(series, root, masks):
        scans[scan.home].append(scan)
    homes = {folder: Home(folder, own, len(scans) == 1) for folder, own in sorted(scans.items())}
    for path in masks:
        folder, side = sides.place(path)
        owner = next((homes[folder[:depth]] for depth in range(len(folder), -1, -1) if folder[:depth] in homes), None)
        try:
            if not owner:
                raise UserError(f"{path} is a mask without an image. {PUT_IT}")
            owner.add(path, (*folder[len(owner.folder) :], composed(stem(path))), side, kinds[path] == "map")
        except UserError as error:
            findings.fail(_title(folder), str(error))
    cases = [case for home in homes.values() for case in home.cases(findings)]
    # A label map that has one class in some case is a label map there too.
    maps = {name.removeprefix(MAP) for _, _, own in cases for _, name in own if name.startswith(MAP)}
    wanted = [(path, "" if name.removeprefix(MAP) in maps else name) for _, _, own in cases for path, name in own]
    found = iter(workers.in_batches(lambda mask: annotation_at(*mask), wanted, processes, "Reading names", 50))
    repeats = Counter(place[-1] for place, _, _ in cases if place)
    for place, own_scans, own_masks in cases:
        annotations: list[Annotation] = []
        for result in (next(found) for _ in own_masks):
            if isinstance(result, UserError):
                findings.fail(_title(place), str(result))
            else:
                annotations.append(result)
        images = _name_channels(own_scans, place)
        # In the top folder, images with names of their own are more likely patients than channels.
        are_channels = all(isinstance(image, ImageFile) for image in images) and bool(place or homes[()].is_one_case)
        names = _title(place), "/".join(place) or root.name, _patient(place, repeats)
        findings.examinations.append(Examination(*names, images, annotations, are_channels))
