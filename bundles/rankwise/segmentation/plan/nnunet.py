"""Planning a U-Net from the data, by nnU-Net's rules."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rankwise.errors import UserError
from rankwise.segmentation.data.data import Inspection
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.survey import QUANTILE_LEVELS, Record
from rankwise.segmentation.networks.weights import Weights
from rankwise.segmentation.options import Options
from rankwise.segmentation.plan import presets, quick
from rankwise.segmentation.plan import topology as rules
from rankwise.segmentation.plan.plan import Plan, rounded
from rankwise.segmentation.plan.planner import trusts

# nnU-Net's special channel names.
SCHEMES = {"ct": "ct", "nonorm": "none", "rescale_to_0_1": "rescale", "rgb_to_0_1": "rgb"}


def pooled_intensity(channel: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Statistics of one channel's foreground over all cases, each with the same weight."""
    means = np.array([case["mean"] for case in channel])
    variance = np.mean([case["variance"] for case in channel]) + means.var()
    quantiles = np.array([case["quantiles"] for case in channel])
    grid = np.unique(np.quantile(quantiles, np.linspace(0, 1, 4001)))
    share_below = sum(np.interp(grid, case, QUANTILE_LEVELS, left=0) for case in quantiles) / len(quantiles)
    low, high = np.interp([0.005, 0.995], share_below, grid)
    found = {"low": low, "high": high, "mean": means.mean(), "std": max(variance**0.5, 1e-8)}
    return {name: rounded(value) for name, value in found.items()}


def normalization(channels: Sequence[str], records: Sequence[Record]) -> list[dict[str, Any]]:
    mostly_zero = np.median([np.prod(np.divide(r.cropped_shape, r.shape)) for r in records]) < 0.75
    with_foreground = [record for record in records if record.has_foreground] or records
    chosen: list[dict[str, Any]] = []
    for index, name in enumerate(channels):
        scheme = SCHEMES.get(name.lower(), "masked_zscore" if mostly_zero else "zscore")
        statistics = pooled_intensity([r.intensity[index] for r in with_foreground]) if scheme == "ct" else {}
        chosen.append({"scheme": scheme, **statistics})
    return chosen


class NnUNetRules:
    """The planning rules of `dynunet_ddp`."""

    def __init__(self, options: Options, bundle: str) -> None:
        self.options = options
        self.bundle = bundle
        presets.check_name(options.preset, bundle, presets.MEMORY_GB)

    def _preset(self) -> tuple[str | None, int | None]:
        """Its name, and for `2d` the axis across the slices, unless that is left to the data."""
        name, path, patch = self.options.preset, self.options.pretrained, self.options.patch_size
        if path and (source := Plan.beside(path, trusts(self.options, path))):
            fitting = presets.names_for(source.network)
            name = name if name in fitting else next((one for one in fitting if one in presets.MEMORY_GB), None)
            return name, source.network.get("slice_axis")
        return name, patch.index(1) if name == "2d" and patch != "auto" and patch.count(1) == 1 else None

    def from_data(self, found: Inspection) -> Plan:
        records = list(found.records.values())
        if not self.options.quick_plan:
            return self._plan(found, records)
        records = quick.without_blanks(records)
        fine = self._plan(found, records)
        voxels = math.prod(fine.patch_size)
        plan = self._plan(found, records, quick.spacing(records, voxels, fine.network.get("slice_axis")))
        if self._preset()[0]:
            return plan
        plan = plan.with_network(res_block=True)  # it learns more in a short schedule, at little cost
        plan = replace(plan, batch_dice=plan.batch_dice or quick.are_sparse(records))  # then many patches are empty
        return quick.strided(plan, records) if self._may_stride() else plan

    def _may_stride(self) -> bool:
        """A patch of the user's counts in the data's voxels, and pretrained weights bring their own network."""
        options = self.options
        if path := options.pretrained:
            source = Plan.beside(path, trusts(options, path))
            return bool(options.patch_size == "auto" and source and source.network["_target_"] == quick.STRIDED)
        return bool(options.patch_size == "auto" and options.strided)

    def _plan(self, found: Inspection, records: list[Record], target: np.ndarray | None = None) -> Plan:
        assert found.labels is not None
        memory_gb = self.options.gpu_memory_gb
        # nnU-Net sees arrays as (z, y, x), and then moves the coarsest axis to the front.
        spacings = np.array([record.spacing[::-1] for record in records])
        shapes = np.array([record.cropped_shape[::-1] for record in records])
        spacing = rules.target_spacing(spacings, shapes) if target is None else target[::-1]
        name, slice_axis = self._preset()
        first = int(np.argmax(spacing)) if slice_axis is None else 2 - slice_axis
        order = [first, *(axis for axis in range(3) if axis != first)]
        shape = np.maximum(np.median(np.round(shapes * spacings / spacing), axis=0), 1)[order]
        spacing, ras_axes = spacing[order], [2 - axis for axis in order]

        def in_ras(values: Any) -> list[Any]:
            return [values[ras_axes.index(axis)] for axis in range(3)]

        classes = len(found.labels.classes) + (1 if found.labels.ignore is None else 2)
        preset, is_2d = presets.find(name, memory_gb), name == "2d"
        budget, seen = preset.budget, slice(1 if is_2d else 0, None)  # the axes that the network convolves along
        if self.options.patch_size == "auto":
            thickness, fitted = 1, rules.fit_patch(spacing[seen], shape[seen], classes, memory_gb, budget)
        else:
            asked = [self.options.patch_size[axis] for axis in ras_axes]
            thickness, fitted = asked[0], budget.layout(spacing[seen], asked[seen])
        is_flat = is_2d or max(fitted.patch) / fitted.patch[0] > rules.ANISOTROPY
        if in_plane := is_flat and not is_2d and self.options.quick_plan:
            fitted = budget.layout(spacing * [quick.SLICES_TAKEN_THICKER, 1, 1], fitted.patch)
        fitted, slice_axis = (fitted.in_slices(thickness), ras_axes[0]) if is_2d else (fitted, None)
        patch, strides, kernels = fitted.patch, [*map(in_ras, fitted.strides)], [*map(in_ras, fitted.kernels)]
        turned = rules.Topology(in_ras(patch), strides, kernels, slice_axis)
        return Plan(
            bundle=self.bundle,
            channels=found.channels,
            labels=found.labels,
            orientation="RAS",
            spacing=[None if axis == slice_axis else rounded(length) for axis, length in enumerate(in_ras(spacing))],
            interpolation="cubic",
            normalization=normalization(found.channels, list(found.records.values())),
            patch_size=turned.patch,
            global_batch_size=rules.batch_size(fitted, shape, len(records), classes, memory_gb, budget),
            batch_dice=is_2d or in_plane or rules.uses_batch_dice(spacing, shape, patch, classes, memory_gb, budget),
            mirror_axes=[axis for axis in range(3) if axis != slice_axis],
            thick_axis=ras_axes[0] if is_flat else None,
            network=preset.network(turned, len(found.channels), found.labels.outputs),
        )

    def without_data(self, weights: Weights | None = None) -> Plan:
        """A stand-in, so that MONAI's tools can build a bundle that has not been trained."""
        if weights is not None:
            raise UserError("The checkpoint has no plan.json beside it. Copy the run's whole models/ folder.")
        record = Record([64] * 3, [64] * 3, [1.0] * 3, [], True, 0, "")
        return self.from_data(Inspection({"": record}, [], ["image"], Labels([0, 1], {"foreground": [1]})))

    def adopt(self, plan: Plan, weights: Weights, source: Plan | None) -> Plan:
        """With the architecture of the model that is being fine-tuned."""
        if source is None:
            return plan
        sizes = {"in_channels": plan.in_channels, "out_channels": plan.out_channels}
        network = {name: sizes.get(name, value) for name, value in source.network.items()}
        if self.options.patch_size != "auto":
            return replace(plan, network=network)
        if (divisors := presets.patch_divisors(network)) is None:
            return replace(plan, network=network, patch_size=source.patch_size)
        fewest = np.where(np.arange(3) == network.get("slice_axis"), 1, 2)  # voxels at the bottom
        doubled = np.maximum(plan.patch_size, fewest * divisors)
        return replace(plan, network=network, patch_size=(-(-doubled // divisors) * divisors).tolist())
