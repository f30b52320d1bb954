"""The order in which a model's training files stored their voxels, which nnU-Net's usual readers take as it comes.

It is RAS for a reader named `...WithReorient`. Otherwise it comes from `--storage_order`, else from up to 20 validation
masks, else from the dataset in `nnUNet_raw` or `nnUNet_preprocessed`. Files show no order if half of them lie over 25
degrees off their axes, or state no orientation. An image that states none is taken as stored, with a warning.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.data.images import ITK_READERS, read_volume
from rankwise.segmentation.plan.plan import is_orientation
from rankwise.segmentation.plan.storage import is_unoriented
from rankwise_tools.importing import folders

MOST_IMAGES = 20  # that are opened to learn a storage order
# A steeper scan is near two orientations, and its name for them says little about how it was stored.
LEAST_COSINE = 0.9
# nnU-Net's trees beside that of its results, and the folder of each dataset whose files are stored as its images are.
TREES = {"nnUNet_raw": "imagesTr", "nnUNet_preprocessed": "gt_segmentations"}
AS_THEY_COME = "If all your images are stored as those were, --storage_order any takes them as they come."


def stated(given: str) -> str:
    if given.lower() == "any":
        return "any"
    if is_orientation(given.upper()):
        return given.upper()
    if not (path := Path(given).expanduser()).exists():
        raise UserError(f"--storage_order cannot be {given!r}. Give axes such as LPS, a training image, or any.")
    if not (files := _volumes([path / "imagesTr", path]) if path.is_dir() else [path]):
        raise UserError(f"--storage_order {path} holds no images. Give a training image, or their folder.")
    return _commonest(files)


def found(model: Path) -> tuple[str, str]:
    """The order, and what shows it."""
    for where, what in _witnesses(model):
        if files := _volumes(where):
            return _commonest(files), what
    raise UserError(
        "nnU-Net ignores orientation, so this model needs voxels in the order of its training files, and neither "
        "validation masks nor its dataset were found to show that. Pass --storage_order with a training image, their "
        f"folder, or their axes, such as LPS. {AS_THEY_COME}"
    )


def _witnesses(model: Path) -> Iterator[tuple[list[Path], str]]:
    yield [*sorted(model.glob("fold_*/validation")), *folders.cross_validations(model)], "its validation masks"
    name = Path(str(read_json(model / "plans.json").get("dataset_name") or model.parent.name)).name
    for tree, inner in TREES.items():
        for root in filter(None, [model.parent.parent.parent / tree, os.environ.get(tree)]):
            # Other people's datasets have the same names. nnU-Net copies this file beside each model.
            description = Path(root, name, "dataset.json")
            if description.is_file() and read_json(description) == read_json(model / "dataset.json"):
                yield [description.with_name(inner)], f"the files of {description.with_name(inner)}"


def _volumes(places: Sequence[Path]) -> list[Path]:
    endings = (".nii", ".nii.gz", *ITK_READERS)
    files = [path for folder in places for path in sorted(folder.glob("[!.]*")) if path.name.lower().endswith(endings)]
    return files[:: -(-len(files) // MOST_IMAGES) or 1]


def _commonest(files: Sequence[Path]) -> str:
    """A model that has seen several orders has seen this one most."""
    upright = Counter[str]()
    for file in files:
        try:
            volume = read_volume(file)
        except UserError as error:
            raise UserError(f"{error} It was to show the storage order, which --storage_order can state.") from None
        cosine = (np.abs(volume.affine[:3, :3]).max(axis=0) / volume.spacing).min()
        if cosine >= LEAST_COSINE and not is_unoriented(volume):
            upright[volume.axcodes] += 1
    if 2 * upright.total() <= len(files):
        raise UserError(
            f"The scans in {files[-1].parent} are too oblique to show a storage order, or state no orientation. Pass "
            f"--storage_order with the axes to turn every image to, such as {volume.axcodes}. {AS_THEY_COME}"
        )
    return upright.most_common(1)[0][0]
