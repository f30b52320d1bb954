"""Folders of predictions as inference leaves them, with masks that the test chooses."""

import numpy as np

from rankwise.bundle.options import read_options
from rankwise.segmentation.data import drafts, images
from rankwise.segmentation.data.data import Data, Expected
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.report.predictions import write_prediction

LABELS = Labels([0, 1, 2], {"a": [1], "b": [2]})


def data_of(root, kind="labelled", expected=None, **options):
    options = read_options(dataset_dir=root, cache_mode="off", **options)
    return Data(options, kind, expected=expected and (lambda: expected))


def predict(scans, folder, labels=LABELS, channels=("channel_0",), kind="labelled", **options):
    """Each mask is a box of the first class, with a voxel of each other in it. Returns them, and their affines."""
    options, masks = read_options(dataset_dir=scans, **options), {}
    folder.mkdir(exist_ok=True)
    for case in Data(options, kind, True, expected=lambda: Expected(list(channels))).listing.cases:
        grid = images.read_channels(case.image, case.channels)[0][0]
        mask = np.zeros(grid.shape, np.uint8)
        mask[2:9, 3:8, 4:10] = labels.values[1]
        mask[3, 4, 5 : 3 + len(labels.values)] = labels.values[2:]
        write_prediction(folder / f"{case.name}.nii.gz", mask, grid.affine, "origin", grid.header, labels)
        drafts.write(folder, case, {"pred": mask}, channels, labels, "auto")
        masks[case.name] = mask, grid.affine
    return masks


def edited(mask):
    mask = mask.copy()
    mask[9, 3:8, 4:6] = mask[2, 3, 4]
    return mask
