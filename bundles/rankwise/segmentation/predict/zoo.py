"""A case's arrays in the form that MONAI's transforms, metrics and handlers expect: channel-first `MetaTensor`s."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from rankwise.errors import UserError
from rankwise.segmentation.data.labels import IGNORED, Labels
from rankwise.segmentation.transforms import grid
from rankwise.segmentation.transforms.preprocess import read_truth

Case = Mapping[str, Any]
# Keys under which post-processing keeps `pred` and `label` as MONAI's transforms left them, by their grid.
LEFT_ON_NETWORK_GRID, LEFT_ON_CASE_GRID = "left_on_network_grid", "left_on_case_grid"


def as_meta(values: Any, case: Case, on_network_grid: bool = False) -> MetaTensor:
    """In float32, with the affine of the case's file or of the network's input."""
    geometry, files = case["geometry"], case.get("source", case).get("image")
    tensor = values.float() if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values, np.float32))
    stored, file = np.array(geometry["affine"]), files[0] if isinstance(files, list) else files
    meta = {"original_affine": stored, "spatial_shape": np.array(geometry["stored_shape"]), "space": "RAS"}
    meta["filename_or_obj"] = file if isinstance(file, str) else case.get("name", "image")
    affine = grid.affine(geometry, tensor.shape[1:]) if on_network_grid else stored
    return MetaTensor(tensor.as_subclass(torch.Tensor), meta={**meta, "affine": torch.tensor(affine)})


def one_hot(indices: np.ndarray, labels: Labels) -> np.ndarray:
    """A mask for each of the network's outputs."""
    groups = labels.class_indices if labels.paint else range(labels.outputs)
    return np.stack([np.isin(indices, members) for members in groups])


def without_undrawn(masks: torch.Tensor, drawn: torch.Tensor, labels: Labels) -> torch.Tensor:
    """Masks for each output, with those that are not `drawn` empty. Under a softmax the background takes them in."""
    if len(masks) != len(drawn):
        raise UserError(f"Partial labels need a mask for each of the {len(drawn)} outputs, but there are {len(masks)}.")
    kept = masks * drawn.view(-1, 1, 1, 1)
    if not labels.paint:
        kept[0] += (masks * ~drawn.view(-1, 1, 1, 1)).sum(0, dtype=masks.dtype)
    return kept


def truth_of(case: Case, labels: Labels) -> np.ndarray | None:
    if "truth" in case or not case.get("source", {}).get("label"):
        return case.get("truth")
    return read_truth(case, labels)


def _unless_ignored(indices: np.ndarray) -> np.ndarray:
    return np.where(indices == IGNORED, 0, indices)


def label_values(case: Case, labels: Labels) -> dict[str, MetaTensor]:
    """`label` as its file holds it, if there is one."""
    truth = truth_of(case, labels)
    return {} if truth is None else {"label": as_meta(labels.to_values(_unless_ignored(truth))[None], case)}


def batch(case: Case, labels: Labels | None) -> dict[str, Any]:
    """The preprocessed case. `label` has indices, or a mask for each region."""
    if "error" in case:
        return dict(case)
    arrays = {key: case[key] for key in ("image", "label") if key in case}
    if labels and "label" in case and case["label"].dtype == np.uint8:
        arrays["label"] = one_hot(case["label"][0], labels) if labels.paint else _unless_ignored(case["label"])
    tensors = {key: as_meta(array, case, on_network_grid=True) for key, array in arrays.items()}
    return {**case, **tensors, "image_meta_dict": tensors["image"].meta}


def output(case: Case, labels: Labels | None) -> dict[str, Any]:
    """`image`, and `pred` and `label` on one grid. Ignored voxels are 0 in all channels, and undrawn classes empty."""
    if "error" in case or labels is None:
        return dict(case.get(LEFT_ON_NETWORK_GRID, {}))
    if tensors := case.get(LEFT_ON_NETWORK_GRID):
        truth = case.get("label")
    else:
        truth = truth_of(case, labels)
        tensors = {"pred": case["pred"][None], **label_values(case, labels), **case.get(LEFT_ON_CASE_GRID, {})}
        for key in [key for key, values in tensors.items() if len(values) == 1]:
            indices = labels.to_indices(np.asarray(tensors[key][0]).astype(np.int32))
            tensors[key] = as_meta(one_hot(indices, labels), case)
    if labels.ignore is not None and truth is not None:
        counts = torch.from_numpy(truth != IGNORED)
        tensors = {key: values * counts.to(values.device) for key, values in tensors.items()}
    if undrawn := case.get("undrawn"):
        drawn = torch.tensor(labels.drawn_outputs(undrawn))
        tensors = {**tensors, "pred": without_undrawn(tensors["pred"], drawn.to(tensors["pred"].device), labels)}
        if labels.paint and "label" in tensors:  # an undrawn region holds the drawn ones inside it
            tensors["label"] = without_undrawn(tensors["label"], drawn.to(tensors["label"].device), labels)
    return {"image": as_meta(case["image"], case, on_network_grid=True), **tensors}
