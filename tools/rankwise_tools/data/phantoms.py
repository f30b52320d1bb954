"""Generated datasets, for the demo, the tests and the benchmarks."""

import json
from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np

from rankwise.segmentation.transforms import resample

BRATS_SHAPE = (240, 240, 155)
# Brightness of (healthy brain, necrosis, oedema, enhancing tumour).
BRATS_CONTRASTS = {
    "flair": (400, 520, 760, 600),
    "t1ce": (500, 300, 470, 950),
    "t1": (500, 330, 440, 450),
    "t2": (450, 950, 760, 620),
}
# Brightness of healthy tissue that a model must tell from a tumour: (grey matter, fluid, white matter lesions).
BRATS_HEALTHY = {"flair": (560, 150, 760), "t1ce": (430, 180, 470), "t1": (400, 180, 440), "t2": (620, 1000, 760)}
BRATS_2023_NAMES = {"flair": "t2f", "t1ce": "t1c", "t1": "t1n", "t2": "t2w", "seg": "seg"}
BRATS_VALUES = {"brats2021": (0, 1, 2, 4), "brats2023": (0, 1, 2, 3), "decathlon": (0, 2, 1, 3)}


def save(path: Path, array: np.ndarray, affine: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, affine), path)


def _radius(shape: Sequence[int], centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Distance from `centre` in units of an ellipsoid's `radii`; both are shares of the shape."""
    x, y, z = (
        ((np.arange(n, dtype=np.float32) / n - c) / r) ** 2 for n, c, r in zip(shape, centre, radii, strict=True)
    )
    return np.asarray(np.sqrt(x[:, None, None] + y[:, None] + z))


def organ(seed: int, shape: Sequence[int] = (32, 32, 32)) -> tuple[np.ndarray, np.ndarray]:
    """A noisy image and its label: an organ (1) with a lesion (2) in it."""
    random = np.random.default_rng(seed)
    centre = random.uniform(0.4, 0.6, 3)
    label = (_radius(shape, centre, random.uniform(0.25, 0.35, 3)) < 1).astype(np.uint8)
    label[_radius(shape, centre + random.uniform(-0.08, 0.08, 3), random.uniform(0.12, 0.18, 3)) < 1] = 2
    return (np.array([100, 160, 230])[label] + random.normal(0, 20, shape)).astype(np.int16), label


def write_decathlon(root: Path, cases: int, shape: Sequence[int], vary: int = 4, modality: str = "MRI") -> Path:
    """Organ phantoms in Decathlon's layout. Their sides are up to `vary` voxels longer than `shape`."""
    entries = []
    for index in range(cases):
        image, label = organ(index, (np.random.default_rng(index).integers(0, vary + 1, 3) + shape).tolist())
        entries.append({"image": f"./imagesTr/case_{index:03d}.nii.gz", "label": f"./labelsTr/case_{index:03d}.nii.gz"})
        save(root / entries[-1]["image"], image, np.eye(4))
        save(root / entries[-1]["label"], label, np.eye(4))
    labels = {"0": "background", "1": "organ", "2": "lesion"}
    (root / "dataset.json").write_text(json.dumps({"modality": {"0": modality}, "labels": labels, "training": entries}))
    return root


def _healthy(depth: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A cortex (4), ventricles (5), and around and beside those, patches (6) that are just as bright as oedema."""
    ventricles = _radius(depth.shape, np.full(3, 0.5), np.array([0.06, 0.13, 0.09]))
    blotches = resample.resize(random.normal(size=(20, 20, 13)).astype(np.float32), depth.shape, [resample.LINEAR] * 3)
    places = [depth > 0.9, ventricles < 1, (ventricles < 1.3) | (blotches > 1)]
    return np.select(places, np.array([4, 5, 6], np.uint8), 0)


def brain(seed: int, shape: Sequence[int] = BRATS_SHAPE) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Four int16 modalities that are zero outside the brain, and tissue indices in the order of `BRATS_CONTRASTS`."""
    random = np.random.default_rng(seed)
    depth = _radius(shape, np.full(3, 0.5), np.array([0.29, 0.355, 0.45]) * random.uniform(0.96, 1.04, 3))
    inside = depth < 1
    distance = _radius(shape, random.uniform(0.42, 0.58, 3), np.array([0.12, 0.12, 0.18]) * random.uniform(0.8, 1.2, 3))
    tissue = (np.array([1, 3, 2, 0], np.uint8)[np.digitize(distance, [0.4, 0.68, 1])] * inside).astype(np.uint8)
    kinds, images = np.where(tissue > 0, tissue, _healthy(depth, random))[inside], {}
    for name, contrast in BRATS_CONTRASTS.items():
        images[name] = np.zeros(shape, np.int16)
        values = np.array([*contrast, *BRATS_HEALTHY[name]])[kinds] + random.normal(0, 60, int(inside.sum()))
        images[name][inside] = np.maximum(values * random.uniform(0.7, 1.3), 1)
    return images, tissue


def write_brats(root: Path, cases: int, coding: str = "brats2021", shape: Sequence[int] = BRATS_SHAPE) -> Path:
    """The same brains in the layout and label coding of BraTS 2021, BraTS 2023 or Decathlon task 1."""
    affine, entries = np.diag([-1.0, -1.0, 1.0, 1.0]), []
    for index in range(cases):
        images, tissue = brain(index, shape)
        images["seg"] = np.array(BRATS_VALUES[coding], np.uint8)[tissue]
        if coding == "decathlon":
            entries.append(
                {"image": f"imagesTr/BRATS_{index:03d}.nii.gz", "label": f"labelsTr/BRATS_{index:03d}.nii.gz"}
            )
            save(root / entries[-1]["image"], np.stack([images[m] for m in ("flair", "t1", "t1ce", "t2")], -1), affine)
            save(root / entries[-1]["label"], images["seg"], affine)
            continue
        name = f"BraTS2021_{index:05d}" if coding == "brats2021" else f"BraTS-GLI-{index:05d}-000"
        for kind, array in images.items():
            ending = f"_{kind}" if coding == "brats2021" else f"-{BRATS_2023_NAMES[kind]}"
            save(root / name / f"{name}{ending}.nii.gz", array, affine)
    if entries:
        modality = {"0": "FLAIR", "1": "T1w", "2": "t1gd", "3": "T2w"}
        labels = {"0": "background", "1": "edema", "2": "non-enhancing tumor", "3": "enhancing tumour"}
        (root / "dataset.json").write_text(json.dumps({"modality": modality, "labels": labels, "training": entries}))
    return root
