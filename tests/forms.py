"""Writing the same cases in every layout and file form that is read."""

import csv
import gzip
import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from nibabel import orientations
from scipy.spatial.transform import Rotation

from rankwise_tools.data import phantoms

LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
ORIENTATIONS = ["LPS", "ASL", "IRP", "RAS", "PIR", "SLA"]


def turned(array, affine, axcodes):
    """The same anatomy, stored in another axis order."""
    turn = orientations.ornt_transform(orientations.io_orientation(affine), orientations.axcodes2ornt(axcodes))
    return orientations.apply_orientation(array, turn), affine @ orientations.inv_ornt_aff(turn, array.shape[:3])


def tilted(affine, degrees=(12, -9, 17)):
    rotation = np.eye(4)
    rotation[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return rotation @ affine


def _nifti(ending, kind=nib.Nifti1Image, change=lambda array, affine, index: (array, affine)):
    def write(base, array, affine, index=0):
        nib.save(kind(*change(array, affine, index)), f"{base}{ending}")
        return Path(f"{base}{ending}")

    return write


def _big_endian(base, array, affine, index=0):
    header = nib.Nifti1Header(endianness=">")
    header.set_data_dtype(np.float32)
    nib.save(nib.Nifti1Image(array.astype(">f4"), affine, header), f"{base}.nii")
    return Path(f"{base}.nii")


def _scaled(base, array, affine, index=0):
    image = nib.Nifti1Image(array * 4.0 - 8, affine)
    image.header.set_slope_inter(0.25, 2)
    nib.save(image, f"{base}.nii")
    return Path(f"{base}.nii")


def _renamed(ending, pack):
    def write(base, array, affine, index=0):
        Path(f"{base}{ending}").write_bytes(pack(nib.Nifti1Image(array, affine).to_bytes()))
        return Path(f"{base}{ending}")

    return write


def _with_nan(array, affine, index):
    is_label = array.max() < 3
    return np.where((array == 0) & ~is_label, np.nan, array).astype(np.float32), affine


def _itk(ending, compress=False):
    def write(base, array, affine, index=0):
        sitk = pytest.importorskip("SimpleITK")
        image, affine = sitk.GetImageFromArray(array.transpose(2, 1, 0, *range(3, array.ndim))), LPS @ affine
        spacing = np.linalg.norm(affine[:3, :3], axis=0)
        image.SetSpacing(spacing.tolist())
        image.SetOrigin(affine[:3, 3].tolist())
        image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
        sitk.WriteImage(image, f"{base}{ending}", compress)
        return Path(f"{base}{ending}")

    return write


FILES = {
    "nii.gz": _nifti(".nii.gz"),
    "nii": _nifti(".nii"),
    "nifti2": _nifti(".nii.gz", nib.Nifti2Image),
    "pair": _nifti(".hdr", nib.Nifti1Pair),
    "nifti2 pair gz": _nifti(".img.gz", nib.Nifti2Pair),
    "big endian": _big_endian,
    "scaled": _scaled,
    "nan and float labels": _nifti(".nii", change=_with_nan),
    "trailing axis": _nifti(".nii", change=lambda array, affine, index: (array[..., None], affine)),
    "capitals": _renamed(".NII.Gz", gzip.compress),
    "unpacked by a browser": _renamed(".nii.gz", bytes),
    "mixed orientations": _nifti(".nii", change=lambda array, affine, i: turned(array, affine, ORIENTATIONS[i % 6])),
    "oblique": _nifti(".nii", change=lambda array, affine, index: (array, tilted(affine))),
    "nrrd": _itk(".nrrd", compress=True),
    "nhdr": _itk(".nhdr", compress=True),
    "mha": _itk(".mha", compress=True),
    "mhd": _itk(".mhd"),
}


def write_dicom(folder, array, affine, series="1.2.826.0.1.3680043.8.498.1", leave_out=()):
    """A CT series of whole numbers, in files whose names say nothing of their order."""
    pydicom = pytest.importorskip("pydicom")
    folder.mkdir(parents=True, exist_ok=True)
    affine = LPS @ affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    for z in set(range(array.shape[2])) - set(leave_out):
        part = pydicom.Dataset()
        part.SOPClassUID, part.Modality, part.SeriesInstanceUID = pydicom.uid.CTImageStorage, "CT", series
        part.set_pixel_data((array[:, :, z].T + 1024).astype(np.uint16), "MONOCHROME2", 16)
        part.RescaleSlope, part.RescaleIntercept = 1, -1024
        part.PixelSpacing = [f"{spacing[1]:.6f}", f"{spacing[0]:.6f}"]
        part.ImageOrientationPatient = [f"{value:.8f}" for value in (affine[:3, :2] / spacing[:2]).T.ravel()]
        part.ImagePositionPatient = [f"{value:.6f}" for value in (affine @ [0, 0, z, 1])[:3]]
        part.save_as(folder / f"{series[-1]}IM{z * 7919 % 1009}", enforce_file_format=True)
    return folder


def organs(count, shape=(14, 18, 14)):
    return {f"case_{index:03d}": (*phantoms.organ(index, shape), np.eye(4)) for index in range(count)}


def write_files(root, cases, form="nii.gz", folders=("images", "labels"), channel=""):
    """`cases` maps a name to its image, label and affine. Returns entries with paths relative to `root`."""
    entries = []
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
    for index, (name, (image, label, affine)) in enumerate(cases.items()):
        paths = (
            FILES[form](root / folders[0] / f"{name}{channel}", image, affine, index),
            FILES[form](root / folders[1] / name, label, affine, index + 1),
        )
        entries.append({key: str(path.relative_to(root)) for key, path in zip(("image", "label"), paths, strict=True)})
    return entries


def _fold_of(split, name):
    return next(number for number, fold in enumerate(split) if name in fold["val"])


def decathlon(root, cases, split=None, form="nii.gz", labels=("background", "a", "b")):
    entries = write_files(root, cases, form, ("imagesTr", "labelsTr"))
    names = dict(enumerate(labels)) if isinstance(labels, tuple) else labels
    content = {"modality": {"0": "MRI"}, "labels": names, "training": entries[::-1], "test": ["imagesTs/absent.nii.gz"]}
    (root / "dataset.json").write_text(json.dumps(content))
    return {}


def nnunet(root, cases, split=None, **description):
    write_files(root, cases, folders=("imagesTr", "labelsTr"), channel="_0000")
    content = {"channel_names": {"0": "MRI"}, "labels": {"background": 0, "a": 1, "b": 2}, "file_ending": ".nii.gz"}
    (root / "dataset.json").write_text(json.dumps(content | description))
    if split:
        (root / "splits_final.json").write_text(json.dumps(split))
    return {}


def monai_folds(root, cases, split):
    entries = [{**entry, "fold": _fold_of(split, n)} for entry, n in zip(write_files(root, cases), cases, strict=True)]
    (root / "folds.json").write_text(json.dumps({"training": entries}), "utf-8-sig")
    return {"datalist": root / "folds.json", "modality": "MRI"}


def monai_sections(root, cases, split):
    sections = {"training": [], "validation": []}
    for entry, name in zip(write_files(root, cases), cases, strict=True):
        sections["training" if _fold_of(split, name) else "validation"].append(
            {k: str(root / v) for k, v in entry.items()}
        )
    (root / "list.json").write_text(json.dumps(sections))
    return {"modality": "MRI"}


def _table(name, encoding, spell, **dialect):
    def write(root, cases, split):
        entries = write_files(root, cases, folders=("снимки #1", "разметка 2"))
        with open(root / name, "w", newline="", encoding=encoding) as file:
            rows = [
                [spell(e["image"]), spell(e["label"]), _fold_of(split, n)] for e, n in zip(entries, cases, strict=True)
            ]
            csv.writer(file, **dialect).writerows([["Image", "Label", "Fold"], *rows, ["", "", ""]])
        return {"datalist": root / name, "modality": "MRI"}

    return write


def folders(root, cases, split=None):
    write_files(root, cases)
    for junk in ("images/.DS_Store", f"images/._{next(iter(cases))}.nii.gz", f"labels/._{next(iter(cases))}.nii.gz"):
        (root / junk).write_bytes(b"\0\5\26\7")
    return {"modality": "MRI"}


# Each writes a dataset, and returns the options that it needs.
LAYOUTS = {
    "nnU-Net": nnunet,
    "MONAI folds": monai_folds,
    "MONAI sections": monai_sections,
    "Excel CSV": _table("cases.csv", "utf-8-sig", lambda path: "D:\\study\\" + path.replace("/", "\\"), delimiter=";"),
    "Notepad TSV": _table("cases.tsv", "utf-16", lambda path: ".\\" + path.replace("/", "\\"), delimiter="\t"),
    "folders": folders,
}
