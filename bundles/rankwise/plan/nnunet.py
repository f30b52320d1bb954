"""Planning DynUNet from the data, by nnU-Net's rules."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rankwise.data.data import Inspection
from rankwise.data.labels import Labels
from rankwise.data.survey import QUANTILE_LEVELS, Record
from rankwise.errors import UserError
from rankwise.networks.weights import Weights
from rankwise.plan import topology as rules
from rankwise.plan.plan import Plan
from rankwise.runtime.options import Options

# nnU-Net's special channel names.
SCHEMES = {"ct": "ct", "nonorm": "none", "rescale_to_0_1": "rescale", "rgb_to_0_1": "rgb"}
FEWEST_STAGES = 3  # DynUNet's own limit


def _rounded(value: Any) -> float:
    """So that two machines, whose sums differ in the last bits, make the same plan."""
    return float(f"{value:.6g}")


def pooled_intensity(channel: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Statistics of one channel's foreground over all cases, each with the same weight."""
    means = np.array([case["mean"] for case in channel])
    variance = np.mean([case["variance"] for case in channel]) + means.var()
    quantiles = np.array([case["quantiles"] for case in channel])
    grid = np.unique(np.quantile(quantiles, np.linspace(0, 1, 4001)))
    share_below = sum(np.interp(grid, case, QUANTILE_LEVELS, left=0) for case in quantiles) / len(quantiles)
    low, high = np.interp([0.005, 0.995], share_below, grid)
    found = {"low": low, "high": high, "mean": means.mean(), "std": max(variance**0.5, 1e-8)}
    return {name: _rounded(value) for name, value in found.items()}


def normalization(channels: Sequence[str], records: Sequence[Record]) -> list[dict[str, Any]]:
    mostly_zero = np.median([np.prod(np.divide(r.cropped_shape, r.shape)) for r in records]) < 0.75
    with_foreground = [record for record in records if record.has_foreground] or records
    chosen: list[dict[str, Any]] = []
    for index, name in enumerate(channels):
        scheme = SCHEMES.get(name.lower(), "masked_zscore" if mostly_zero else "zscore")
        statistics = pooled_intensity([r.intensity[index] for r in with_foreground]) if scheme == "ct" else {}
        chosen.append({"scheme": scheme, **statistics})
    return chosen


def dynunet(fitted: rules.Topology, in_channels: int, out_channels: int) -> dict[str, Any]:
    missing = max(0, FEWEST_STAGES - len(fitted.strides))
    fitted = rules.Topology(
        fitted.patch, fitted.strides + [[1, 1, 1]] * missing, fitted.kernels + [[3, 3, 3]] * missing
    )
    # nnU-Net gives its coarsest output no weight, so that head is not built.
    heads = len(fitted.strides) - 3
    return {
        "_target_": "monai.networks.nets.DynUNet",
        "spatial_dims": 3,
        "in_channels": in_channels,
        "out_channels": out_channels,
        "kernel_size": fitted.kernels,
        "strides": fitted.strides,
        "upsample_kernel_size": fitted.strides[1:],
        "filters": fitted.filters,
        "trans_bias": True,
        "deep_supervision": heads > 0,
        "deep_supr_num": max(heads, 1),
        "deep_supr_output": "list",
    }


class NnUNetRules:
    """The planning rules of `dynunet_ddp`."""

    def __init__(self, options: Options, bundle: str) -> None:
        self.options = options
        self.bundle = bundle

    def from_data(self, found: Inspection) -> Plan:
        assert found.labels is not None
        records, memory_gb = list(found.records.values()), self.options.gpu_memory_gb
        # nnU-Net sees arrays as (z, y, x), and then moves the coarsest axis to the front.
        spacings = np.array([record.spacing[::-1] for record in records])
        shapes = np.array([record.cropped_shape[::-1] for record in records])
        spacing = rules.target_spacing(spacings, shapes)
        order = sorted(range(3), key=lambda axis: axis != np.argmax(spacing))
        shape = np.maximum(np.median(np.round(shapes * spacings / spacing), axis=0), 1)[order]
        spacing, ras_axes = spacing[order], [2 - axis for axis in order]

        def in_ras(values: Any) -> list[Any]:
            return [values[ras_axes.index(axis)] for axis in range(3)]

        classes = len(found.labels.classes) + 1 + (found.labels.ignore is not None)
        if self.options.patch_size == "auto":
            fitted = rules.fit_patch(spacing, shape, classes, memory_gb)
        else:
            fitted = rules.topology(spacing, [self.options.patch_size[axis] for axis in ras_axes])
        patch = fitted.patch
        turned = rules.Topology(in_ras(patch), [*map(in_ras, fitted.strides)], [*map(in_ras, fitted.kernels)])
        return Plan(
            bundle=self.bundle,
            channels=found.channels,
            labels=found.labels,
            orientation="RAS",
            spacing=in_ras([_rounded(length) for length in spacing]),
            interpolation="cubic",
            normalization=normalization(found.channels, records),
            patch_size=turned.patch,
            global_batch_size=rules.batch_size(fitted, shape, len(records), classes, memory_gb),
            batch_dice=rules.uses_batch_dice(spacing, shape, patch, classes, memory_gb),
            thick_axis=ras_axes[0] if max(patch) / patch[0] > rules.ANISOTROPY else None,
            network=dynunet(turned, len(found.channels), found.labels.outputs),
        )

    def without_data(self, weights: Weights | None = None) -> Plan:
        """A stand-in, so that MONAI's tools can build a bundle that has not been trained."""
        if weights is not None:
            raise UserError("The checkpoint has no plan.json beside it. Copy the run's whole models/ folder.")
        record = Record([64] * 3, [64] * 3, [1.0] * 3, [], True, 0, "")
        return self.from_data(Inspection({"": record}, [], ["image"], Labels([0, 1], {"foreground": [1]})))

    def adopt(self, plan: Plan, weights: Weights, source: Plan | None) -> None:
        """Take the architecture of the model that is being fine-tuned."""
        if source is None:
            return
        sizes = {"in_channels": plan.in_channels, "out_channels": plan.out_channels}
        plan.network = {**source.network, **{name: size for name, size in sizes.items() if name in source.network}}
        if self.options.patch_size == "auto":
            divisors = patch_divisors(plan.network)
            doubled = np.maximum(plan.patch_size, 2 * divisors) if divisors is not None else None
            plan.patch_size = source.patch_size if doubled is None else (-(-doubled // divisors) * divisors).tolist()


def patch_divisors(network: dict[str, Any]) -> Any:
    """What a DynUNet's patch must be a multiple of, on each axis. None for other networks."""
    if not network["_target_"].endswith("DynUNet"):
        return None
    return np.prod([np.broadcast_to(stride, 3) for stride in network["strides"]], axis=0)
