"""BIDS: a session's images, and the masks for it under `derivatives/`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwise.errors import UserError
from rankwise.filenames import stem
from rankwise.reading import read_text
from rankwise.segmentation.data.grids import as_stored
from rankwise.segmentation.data.images import Image, read_volume
from rankwise_tools.convert import workers
from rankwise_tools.convert.model import Annotation, Examination, Findings, listed
from rankwise_tools.convert.volumes import ImageFile, annotation_at, kind_by_content, modality_in

# Beside the standard's own, the suffixes of ISLES and of the spinal cord datasets.
MASK_SUFFIX = re.compile(r"(mask|msk|dseg|seg|roi|(?P<name>lesion|tumou?r))(-\w+)?", re.I)
NO_SCANS = {"sourcedata", "code", "stimuli", "func", "fmap", "perf"}
# A mask is for the images that agree with it in these, and in any other entity that both have.
SCAN = ("sub", "ses", "acq", "run", "chunk")
OWN = ("space", "desc", "label", "seg", "res")  # these tell of a derived file itself
REPEATS = ("run", "split", "chunk")  # images that differ only in these are several scans, and no channels
NATIVE = ("", "orig", "native", "individual")


@dataclass
class File:
    path: Path
    entities: dict[str, str]
    suffix: str
    is_derived: bool
    is_mask: bool

    @property
    def space(self) -> str:
        space = self.entities.get("space", "")
        return "" if space in NATIVE or modality_in(space) else space  # space-T1w is that image's own

    def scan(self, images: Sequence["File"]) -> tuple[tuple[str, str], ...]:
        shared = sorted({key for image in images for key, value in image.entities.items() if value} - {*SCAN, *OWN})
        return tuple((key, self.entities[key]) for key in (*SCAN, *shared) if key in self.entities)


def files_among(root: Path, paths: Sequence[Path], processes: int) -> list[File]:
    """Where no derived file has a mask's suffix, their voxels tell which are masks."""
    found = []
    for path in paths:
        *words, suffix = stem(path).split("_")
        folders = path.relative_to(root).parts[:-1]
        if words and words[0].startswith("sub-") and words[0] in folders and not NO_SCANS & {*folders}:
            entities = {key: value for key, _, value in (word.partition("-") for word in words)}
            is_derived = "derivatives" in folders
            found.append(File(path, entities, suffix, is_derived, is_derived and bool(MASK_SUFFIX.fullmatch(suffix))))
    derived = [] if any(file.is_mask for file in found) else [file for file in found if file.is_derived]
    kinds = workers.in_batches(lambda file: kind_by_content(file.path), derived, processes, "Finding masks", 8)
    for file, kind in zip(derived, kinds, strict=True):
        file.is_mask = kind != "image"  # one that cannot be read then fails its case
    return found


def _value_names(file: File, root: Path) -> dict[int, str]:
    """From the nearest table that applies to this label map: its own, or one that it inherits."""
    own = {*stem(file.path).split("_")}
    for folder in (folder for folder in file.path.parents if folder.is_relative_to(root)):
        tables = [path for path in sorted(folder.glob(f"*{file.suffix}.tsv")) if {*path.stem.split("_")} <= own]
        if tables:
            table = max(tables, key=lambda path: len(path.name))
            head, *rows = [line.split("\t") for line in read_text(table).splitlines() if line.strip()] or [[]]
            try:
                return {int(row[head.index("index")]): row[head.index("name")].strip() for row in rows}
            except (ValueError, IndexError):
                raise UserError(f"{table} needs the columns index and name, with a tab between them.") from None
    return {}


def _annotation(file: File, root: Path) -> Annotation:
    word = MASK_SUFFIX.fullmatch(file.suffix)
    name = file.entities.get("label") or (word and word["name"]) or ""
    if file.suffix == "dseg":
        names = _value_names(file, root)
        return annotation_at(file.path, "" if names else name, names)
    return annotation_at(file.path, name or file.entities.get("desc", ""))


def _image(file: File, scan: dict[str, str]) -> Image:
    unsaid = (*scan, *REPEATS, "ses", "space")
    words = [f"{key}-{value}".rstrip("-") for key, value in file.entities.items() if key not in unsaid]
    return ImageFile(file.path, "_".join([*words, file.suffix]), modality_in(file.suffix) or "MR")


def _is_one_volume(file: File) -> bool:
    try:
        return len(read_volume(file.path, header_only=True).array) == 1
    except UserError:  # which fails its case, once that is read
        return True


def _without_other_scans(images: Sequence[File], mask: Path) -> list[File]:
    """Of an image's several runs or parts, the one on the mask's grid."""
    alike = defaultdict(list)
    for file in images:
        alike[file.suffix, tuple(pair for pair in file.entities.items() if pair[0] not in REPEATS)].append(file)
    kept = []
    for files in alike.values():
        if len(fitting := files) > 1:
            grid = read_volume(mask)
            fitting = [file for file in files if as_stored(read_volume(file.path), grid) is not None]
        if len(fitting) != 1:
            names = listed(file.path.name for file in files)
            raise UserError(f"{mask} could belong to any of {names}. Add that one's entities to its name.")
        kept += fitting
    return kept


def add_examinations(root: Path, files: Sequence[File], processes: int, findings: Findings) -> None:
    masks, by_subject, by_scan = [file for file in files if file.is_mask], defaultdict(list), defaultdict(list)
    for file in files:
        if not (file.is_mask or MASK_SUFFIX.fullmatch(file.suffix) or file.suffix == "probseg"):
            by_subject[file.entities["sub"]].append(file)
    results = workers.in_batches(lambda file: _annotation(file, root), masks, processes, "Reading names", 8)
    for file, result in zip(masks, results, strict=True):
        by_scan[file.scan(by_subject[file.entities["sub"]])].append((file, result))
    for pairs, drawn in sorted(by_scan.items()):
        scan, title = dict(pairs), "_".join(map("-".join, pairs))
        own = [one for one in by_subject[scan["sub"]] if all(one.entities.get(k, v) == v for k, v in pairs)]
        spaces = sorted({file.space for file, _ in drawn} & {file.space for file in own})
        own = [file for file in own if file.space in spaces[:1]]
        own = list(filter(_is_one_volume, [file for file in own if not file.is_derived] or own))
        if not own:
            findings.fail(title, f"{drawn[0][0].path} has no 3D image of its session and space. Add one.")
        elif len({file.entities.get("ses") for file in own} - {None}) > 1:
            findings.fail(title, f"{drawn[0][0].path} names none of the subject's sessions. Add ses- to its name.")
        else:
            try:
                own = _without_other_scans(own, drawn[0][0].path)
            except UserError as error:
                findings.fail(title, str(error))
                continue
            annotations = []
            for file, result in drawn:
                if file.space != spaces[0]:
                    findings.warn(title, f"{file.path} is left out: it is in another space than the images.")
                elif isinstance(result, UserError):
                    findings.fail(title, str(result))
                else:
                    annotations.append(result)
            images = sorted((_image(file, scan) for file in own), key=lambda image: image.description.lower())
            findings.examinations.append(Examination(title, title, f"sub-{scan['sub']}", images, annotations, True))
    for subject in sorted(by_subject.keys() - {file.entities["sub"] for file in masks}):
        findings.warn(f"sub-{subject}", "left out: it has no mask under derivatives/.")
