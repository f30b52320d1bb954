"""Scans that a model should doubt: an ordinary one made worse or stored wrongly, and those with no anatomy at all."""

from collections.abc import Callable

import nibabel as nib
import numpy as np
from scipy import ndimage

Random = np.random.Generator


def _spread(values: np.ndarray) -> float:
    return float(values[values > values.min()].std())


def noise(values: np.ndarray, spacing: np.ndarray, strength: float, random: Random) -> np.ndarray:
    return values + random.normal(0, 1.5 * strength * _spread(values), values.shape)


def blur(values: np.ndarray, spacing: np.ndarray, strength: float, random: Random) -> np.ndarray:
    return ndimage.gaussian_filter(values, 8 * strength / spacing)


def bias_field(values: np.ndarray, spacing: np.ndarray, strength: float, random: Random) -> np.ndarray:
    field = ndimage.zoom(random.normal(size=(4, 4, 4)), np.divide(values.shape, 4), order=1)
    return (values - values.min()) * np.exp(1.5 * strength * field) + values.min()


def lost_contrast(values: np.ndarray, spacing: np.ndarray, strength: float, random: Random) -> np.ndarray:
    """The brightest voxels saturate. A mere scaling would be undone by normalisation."""
    return np.minimum(values, np.quantile(values[values > values.min()], 1 - 0.6 * strength))


DEGRADATIONS: list[Callable[..., np.ndarray]] = [noise, blur, bias_field, lost_contrast]


def degrade(image: nib.Nifti1Image, how: Callable[..., np.ndarray], random: Random) -> nib.Nifti1Image:
    """By a random strength, from barely visible to severe."""
    values = how(image.get_fdata(), nib.affines.voxel_sizes(image.affine), random.uniform(0.1, 1), random)
    return nib.Nifti1Image(values.astype(np.float32), image.affine)


def mistaken(image: nib.Nifti1Image) -> dict[str, nib.Nifti1Image]:
    values, affine = image.get_fdata(dtype=np.float32), image.affine
    arrays = {
        "inverted": values.max() + values.min() - values,
        "cut": values[: len(values) // 2],
        "flipped": values[:, ::-1, ::-1],
        "axes_swapped": values.swapaxes(0, 1),
    }
    found = {name: nib.Nifti1Image(array, affine) for name, array in arrays.items()}
    return found | {"spacing": nib.Nifti1Image(values, affine @ np.diag([0.5, 0.5, 0.5, 1]))}


def empty(image: nib.Nifti1Image, random: Random) -> dict[str, nib.Nifti1Image]:
    """On the image's grid, and with its range of values."""
    values = image.get_fdata()
    white = random.normal(size=values.shape)
    smooth = ndimage.gaussian_filter(white, 3)
    arrays = {
        "blank": np.zeros_like(values),
        "constant": np.full_like(values, values.mean()),
        "white_noise": values.mean() + values.std() * white,
        "smooth_noise": values.mean() + values.std() * smooth / smooth.std(),
        "shuffled": random.permutation(values.ravel()).reshape(values.shape),
    }
    return {name: nib.Nifti1Image(array.astype(np.float32), image.affine) for name, array in arrays.items()}
