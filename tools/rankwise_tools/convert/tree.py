"""The files of a source."""

from pathlib import Path

from rankwise.filenames import SUFFIX
from rankwise.segmentation.data.listing import image_files, visible


def files_below(root: Path, unreadable: list[Path] | None = None) -> list[Path]:
    """In order, without hidden files, and with a .hdr/.img pair as its header. Links are followed, each folder once.

    With `unreadable`, folders that may not be listed are added to it instead of being an error.
    """
    files, seen, folders = [], set(), [root]
    while folders:
        folder = folders.pop()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        try:
            entries, images = visible(folder), set(image_files(folder))
        except PermissionError:
            if unreadable is None or folder == root:
                raise
            unreadable.append(folder)
            continue
        below = {path for path in entries if path.is_dir()}
        folders += sorted(below, reverse=True)
        own = [path for path in entries if path not in below and (path.is_file() or not path.exists())]
        files += [path for path in own if path in images or not SUFFIX.search(path.name)]
    return files


def is_volume(path: Path) -> bool:
    """Some scanners call their DICOM slices .img too. One that has a header beside it is listed by that."""
    return bool(SUFFIX.search(path.name)) and path.suffix.lower() not in (".img", ".png")
