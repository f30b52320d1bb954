"""The names of image files, and which files belong together."""

import re
from pathlib import Path

SUFFIX = re.compile(r"\.(nii|hdr|img)(\.gz)?$|\.(nrrd|nhdr|mha|mhd|tiff?|png)$", re.I)
PAIR_SUFFIX = re.compile(r"\.(hdr|img)(\.gz)?$", re.I)
# Of masks, by their `output_format`.
SUFFIXES = {"nifti": ".nii.gz", "seg.nrrd": ".seg.nrrd", "dicom_seg": ".seg.dcm", "rtstruct": ".rtstruct.dcm"}


def stem(path: str | Path) -> str:
    return SUFFIX.sub("", Path(path).name)


def companions(path: Path) -> list[Path]:
    """All the files that hold this image: both halves of a pair, or the slices of a DICOM folder."""
    if path.is_dir():
        return sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
    if PAIR_SUFFIX.search(path.name):
        endings = [f".{half}{packed}" for half in ("hdr", "img") for packed in ("", ".gz")]
        names = [stem(path) + spelt for ending in endings for spelt in (ending, ending.upper(), ending.title())]
        return [path.with_name(name) for name in names if path.with_name(name).exists()]
    if path.suffix.lower() in (".mhd", ".nhdr") and path.is_file():
        named = re.search(r"^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", path.read_text("latin1"), re.M)
        if named and (path.parent / named[1]).is_file():
            return [path, path.parent / named[1]]
    if path.suffix.lower() in (".tif", ".tiff"):  # nnU-Net has a file with the spacing, for all of a case's channels
        return [path, *filter(Path.is_file, [path.with_name(re.sub(r"_\d{4}$", "", stem(path)) + ".json")])]
    return [path]
