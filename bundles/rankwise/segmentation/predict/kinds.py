"""Other libraries' images, as nibabel's on the way in and in their own kind on the way out."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import nibabel as nib
import numpy as np
import torch
from monai.data import MetaTensor

from rankwise.errors import UserError
from rankwise.segmentation.data.images import FROM_LPS

Answer = Callable[[nib.Nifti1Image], Any]


def taken(image: Any, affine: Any, channels: int, cine: bool) -> tuple[Any, Answer]:
    """What `item_of` understands, and the way from a result to the kind of the image, or of its first channel."""
    is_list = isinstance(image, list | tuple)
    if is_list and len(image) == 2 and affine is None and getattr(image[1], "shape", None) == (4, 4):
        return taken(image[0], image[1], channels, cine)
    if not (is_list and image):
        return _taken(image, affine, channels, cine)
    parts, answers = zip(*(_taken(part, affine, channels // len(image), cine) for part in image), strict=True)
    return parts, answers[0]


def _taken(image: Any, affine: Any, channels: int, cine: bool) -> tuple[Any, Answer]:
    if isinstance(image, np.ndarray | torch.Tensor) and not isinstance(image, MetaTensor):
        if affine is None:
            raise UserError(f"Cannot predict from this {type(image).__name__} alone. Give its affine as well.")
        is_first = not cine and image.ndim == 4 and image.shape[0] == channels != image.shape[-1]
        return _nifti(image, affine, is_first), partial(_as_array, image)
    if affine is not None:
        raise UserError(f"This {type(image).__name__} has an affine of its own. Give one only with a bare array.")
    if isinstance(image, MetaTensor):
        return _of_meta(image, channels, cine)
    if (sitk := sys.modules.get("SimpleITK")) and isinstance(image, sitk.Image):
        return _of_itk(image), partial(_as_itk, image, 4 if cine and image.GetDimension() == 4 else 3)
    return image, lambda result: result


def _nifti(values: Any, affine: Any, has_channels_first: bool = False) -> nib.Nifti1Image:
    values = values.as_subclass(torch.Tensor) if isinstance(values, torch.Tensor) else values
    if values.is_complex() if isinstance(values, torch.Tensor) else values.dtype.kind not in "biuf":
        raise UserError(f"The image is not a volume of real numbers: it is {values.dtype}. Convert it.")
    array = values.float().numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values, np.float32)
    matrix = affine.numpy(force=True) if isinstance(affine, torch.Tensor) else np.asarray(affine, float)
    if matrix.shape != (4, 4) or not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix[:3, :3]) < 3:
        raise UserError(f"The affine {matrix.tolist()} places no 3D volume. Give the 4 x 4 one from indices to RAS mm.")
    return nib.Nifti1Image(np.moveaxis(array, 0, -1) if has_channels_first else array, matrix)


def _as_array(given: Any, result: nib.Nifti1Image) -> Any:
    array = np.ascontiguousarray(result.dataobj)
    return torch.from_numpy(array).to(given.device) if isinstance(given, torch.Tensor) else array


def _of_meta(image: MetaTensor, channels: int, cine: bool) -> tuple[nib.Nifti1Image, Answer]:
    """Its channels come first, unless only the last axis fits, as `LoadImage` leaves them."""
    if cine and image.ndim == 4:
        raise UserError("A MetaTensor does not say which axis is time. Give an array with time last, and its affine.")
    if image.pending_operations:
        raise UserError("This MetaTensor has lazy operations pending. Apply them first, with ApplyPending.")
    is_first = image.ndim == 4 and not image.shape[-1] == channels != image.shape[0]
    nifti = _nifti(image, image.affine, is_first)
    if image.meta.get("space") == "LPS":
        nifti = _nifti(nifti.dataobj, FROM_LPS @ nifti.affine)
    nifti.header["xyzt_units"] = int(image.meta.get("xyzt_units", 0))

    def answer(result: nib.Nifti1Image) -> MetaTensor:
        values, meta = _as_array(image, result), copy.deepcopy(image.meta)
        if values.ndim == 4 or not is_first:
            meta["original_channel_dim"] = -1 if values.ndim == 4 else float("nan")
        values = values[None] if is_first and values.ndim == 3 else values
        return MetaTensor(values, meta=meta, applied_operations=copy.deepcopy(image.applied_operations))

    return nifti, answer


def _of_itk(image: Any) -> nib.Nifti1Image:
    import SimpleITK as sitk

    array, axes, affine = sitk.GetArrayFromImage(image), image.GetDimension(), np.eye(4)
    if axes < 3:
        raise UserError(f"The image is not a 3D volume: its size is {image.GetSize()}. Join its slices.")
    affine[:3, :3] = (np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing())[:3, :3]
    affine[:3, 3] = image.GetOrigin()[:3]
    return _nifti(np.moveaxis(array, range(axes), range(axes)[::-1]), FROM_LPS @ affine)


def _as_itk(given: Any, axes: int, result: nib.Nifti1Image) -> Any:
    import SimpleITK as sitk

    array = np.asarray(result.dataobj)
    axes = axes if axes == 3 or given.GetSize()[3] > 1 else 3  # a scan of one frame is an ordinary case
    image = sitk.GetImageFromArray(np.moveaxis(array, range(axes), range(axes)[::-1]), isVector=array.ndim > axes)
    image.SetSpacing(given.GetSpacing()[:axes])
    image.SetOrigin(given.GetOrigin()[:axes])
    image.SetDirection(np.reshape(given.GetDirection(), (given.GetDimension(), -1))[:axes, :axes].ravel().tolist())
    return image
