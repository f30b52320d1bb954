"""From what a caller hands over to one case, with its channels in the model's order."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nibabel.spatialimages import SpatialImage

from rankwise.errors import UserError
from rankwise.segmentation.data import brats, choosing, layouts, recipe, studies
from rankwise.segmentation.data.images import InMemory, is_dicom, require_pydicom
from rankwise.segmentation.data.listing import Case, Listing
from rankwise.segmentation.plan.plan import Plan

logger = logging.getLogger(__name__)


def _picked(paths: Sequence[Path], rules: recipe.Recipe) -> list[Any]:
    """A series for each channel, on the grid that the model was trained on."""
    require_pydicom(paths[0])
    from rankwise.segmentation.dicom.index import series_at

    series = list(map(series_at, paths))
    if any(rule.modality not in ("", one.modality) for rule, one in zip(rules.channels, series, strict=True)):
        raise UserError(f"The model takes {', '.join(map(str, rules.channels))}, in that order, and not {series}.")
    grid = series[rules.grid if isinstance(rules.grid, int) else 0]
    return rules.on_grid(grid, [one if one is grid else choosing.beside(grid, [one], [], "") for one in series])


def item_of(
    image: Any, plan: Plan, modality: list[str] | None = None, series: Sequence[str] | str | None = None
) -> dict[str, Any]:
    """A file or folder is understood as the command understands it. A list is in order, unless names say otherwise."""
    is_list = isinstance(image, list | tuple)
    parts = list(image) if is_list else [image]
    if not parts or not all(isinstance(part, str | os.PathLike | SpatialImage) for part in parts):
        kind = type(parts[0] if parts else image).__name__
        raise UserError(f"Cannot predict from this {kind}. Give a path, an image, or a list of its channels.")
    sources = [InMemory(part) if isinstance(part, SpatialImage) else os.path.expanduser(part) for part in parts]
    names = [(part.image.get_filename() or "image") if isinstance(part, InMemory) else part for part in sources]
    rules = recipe.for_prediction(plan.dicom, plan.channels, series.split(",") if isinstance(series, str) else series)
    paths = [Path(source) for source in sources if isinstance(source, str)]
    if rules and len(paths) == len(parts) == plan.in_channels > 1 and all(map(is_dicom, paths)):
        return {"name": "The image", "image": _picked(paths, rules)}
    if len(parts) > 1:
        have, want = [brats.modality_of_file(name) for name in names], list(map(brats.modality, plan.channels))
        if all(have) and all(want) and sorted(map(str, have)) != sorted(map(str, want)):
            raise UserError(f"The files are named as {have}, but the model takes {plan.channels}. Give one of each.")
        is_named = all(have) and len(set(have)) == len(have) and set(have) == set(want)
        return {"name": "The image", "image": [sources[have.index(name)] for name in want] if is_named else sources}
    in_memory = isinstance(sources[0], InMemory)
    if not (in_memory or os.path.exists(names[0])):
        raise UserError(f"{names[0]} does not exist. Give the path of an image or of a case's folder.")
    if rules and paths and (listing := studies.find(paths[0].absolute(), rules)):
        return _only_item(listing, names[0], plan)
    if in_memory and not (parts[0].get_filename() and Path(names[0]).is_file()):
        listing = Listing("one image", [Case("The image", names)])
    else:
        listing = layouts.discover(os.path.abspath(names[0]), None, labelled=False, for_inference=True)
    if modality:
        listing.description = {**listing.description, "channel_names": modality}
    if plan.in_channels == 1:
        layouts.split_numbered_cases(listing)
    if plan.labels and plan.labels.coding:
        brats.order_modalities(listing, plan.channels)
    else:
        brats.match_channels(listing, plan.channels)
    studies.divide(listing, plan.channels)
    return _only_item(listing, names[0], plan) | ({"image": sources} if in_memory else {})


def _only_item(listing: Listing, path: str, plan: Plan) -> dict[str, Any]:
    for problem in listing.problems:
        if problem.is_error:
            raise UserError(str(problem))
        logger.warning("%s", problem.message)
    if len(listing.cases) != 1:
        names = ", ".join(case.name for case in listing.cases[:5])
        raise UserError(f"{path} holds {len(listing.cases)} cases: {names}. Give one at a time, or use inference.json.")
    return listing.cases[0].item()
