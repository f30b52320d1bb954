"""Planning Swin UNETR: the published preprocessing, with the channels and classes of the data."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rankwise.errors import UserError
from rankwise.segmentation.data.data import Inspection
from rankwise.segmentation.data.labels import BACKGROUND, Labels
from rankwise.segmentation.data.survey import Record
from rankwise.segmentation.networks.weights import Weights, is_swin_v2, swin_arguments
from rankwise.segmentation.options import Options
from rankwise.segmentation.plan import naming, presets, quick
from rankwise.segmentation.plan.plan import Plan

logger = logging.getLogger(__name__)

AIR_BELOW_HU = -100  # scans are often clipped, but rarely above this
LEAST_SHARE_OF_WINDOW = 0.05  # that tissue in Hounsfield units spans, noise included


class SwinRules:
    """The planning rules of the Swin UNETR bundles.

    Args:
        normalization: one rule, for every channel.
        published: the `channels` and `classes` (names, `brats` or `btcv`) of the published scripts' models.
    """

    def __init__(
        self,
        options: Options,
        bundle: str,
        architecture: str,
        orientation: str,
        spacing: list[float] | None,
        normalization: dict[str, Any],
        patch_size: list[int],
        published: dict[str, Any],
    ) -> None:
        self.options = options
        self.bundle = bundle
        self.architecture = architecture
        self.orientation = orientation
        self.spacing = spacing
        self.normalization = normalization
        self.patch_size = patch_size
        self.published = published
        presets.check_name(options.preset, bundle, ["v2"])

    def _plan(self, channels: list[str], labels: Labels | None) -> Plan:
        network = {"_target_": self.architecture, "in_channels": len(channels)}
        network |= {"out_channels": labels.outputs} if labels else {}
        network |= {"feature_size": self.options.feature_size, "legacy_merging": False}
        network |= {"use_v2": True} if self.options.preset == "v2" else {}
        return Plan(
            bundle=self.bundle,
            channels=channels,
            labels=labels,
            orientation=self.orientation,
            spacing=self.spacing,
            interpolation="linear",
            normalization=[dict(self.normalization) for _ in channels],
            patch_size=self.patch_size,
            global_batch_size=1,
            network=network,
        )

    def from_data(self, found: Inspection) -> Plan:
        plan = self._plan(found.channels, found.labels)
        if self.normalization["scheme"] == "window" and not self._looks_like_ct(found):
            # A Hounsfield window would flatten MR, and CT spacing would blur small structures.
            scheme = "zscore" if found.labels else "rescale"  # pre-training corrupts with noise from 0 to 1
            logger.warning("The data is not CT in Hounsfield units, so it gets %s and keeps its spacing.", scheme)
            spacings = zip(*(record.spacing for record in found.records.values()), strict=True)
            spacing = self.spacing and [sorted(axis)[len(axis) // 2] for axis in spacings]
            plan = replace(plan, spacing=spacing, normalization=[{"scheme": scheme} for _ in found.channels])
        if self.options.quick_plan:
            return replace(plan, spacing=self._coarser(plan, list(found.records.values())))
        return plan

    def _coarser(self, plan: Plan, records: list[Record]) -> Sequence[float | None] | None:
        patch = plan.patch_size if self.options.patch_size == "auto" else self.options.patch_size
        if plan.normalization[0]["scheme"] == "window":  # it makes blank margins zero, and they are cut off
            records = quick.without_blanks(records)
        axes = ["RLAPSI".index(code) // 2 for code in plan.orientation]
        median, coarse = quick.median_spacing(records)[axes], quick.spacing(records, math.prod(patch))[axes]
        usual = np.array(plan.spacing or median)
        grows = (coarse > np.maximum(median, usual)).any()
        return np.maximum(coarse, usual).round(4).tolist() if grows else plan.spacing

    def _looks_like_ct(self, found: Inspection) -> bool:
        """Without air, it must be named so, and its foreground must lie in the window: it may be shifted or scaled."""
        records, is_named = found.records.values(), not found.channels[0].startswith("channel_")
        if is_named and not all(name.lower().startswith("ct") for name in found.channels):
            return False
        if any(record.minimum <= AIR_BELOW_HU for record in records):
            return True
        least, most = (np.median([record.intensity[0]["quantiles"][at] for record in records]) for at in (0, -1))
        low, high = self.normalization["low"], self.normalization["high"]
        return bool(is_named and min(most, high) - max(least, low) > LEAST_SHARE_OF_WINDOW * (high - low))

    def without_data(self, weights: Weights | None = None) -> Plan:
        channels, classes = self.published["channels"], self.published.get("classes")
        labels = Labels.of_brats("brats2021") if classes == "brats" else None
        if classes and not labels:
            labels = Labels.of_dataset({"labels": naming.BTCV_CLASSES if classes == "btcv" else classes}, ())
        if not weights:
            return self._plan(channels, labels)
        sizes = swin_arguments(weights)
        if labels and "out_channels" in sizes and not weights.is_autoencoder:  # else loading them says what they lack
            channels, labels = self._named(weights, channels, labels)
        plan = self.adopt(self._plan(channels, labels), weights, None)
        return plan.with_network(feature_size=sizes["feature_size"])

    def _named(self, weights: Weights, channels: list[str], labels: Labels) -> tuple[list[str], Labels]:
        """The inputs and outputs of weights that have no plan: those that are stated, or the published ones."""
        inputs, outputs = (swin_arguments(weights)[name] for name in ("in_channels", "out_channels"))
        is_published = weights.is_from_scripts and (inputs, outputs) == (len(channels), labels.outputs)
        is_known = is_published or inputs == len(channels) == 1
        stated = naming.stated_channels(self.options, inputs) or (channels if is_known else None)
        names = naming.stated_outputs(self.options, outputs) or (labels.output_names if is_published else None)
        example = channels if inputs == len(channels) else [f"channel_{index}" for index in range(inputs)]
        needs = {
            f"its inputs, in order, such as {naming.flag('weights_channels', example)}": not stated,
            f"its outputs, in order, such as {naming.flag('weights_classes', labels.output_names)}": (
                labels.coding and not names
            ),
            "--legacy_merging true if it was trained before MONAI 1.5, and else false": (
                not weights.is_from_scripts and self.options.legacy_merging == "auto"
            ),
        }
        if labels.coding and (inputs, outputs) != (len(channels), labels.outputs):
            raise UserError(f"{weights.source} has {inputs} inputs and {outputs} outputs, so it is no model of BraTS.")
        if missing := [need for need, is_missing in needs.items() if is_missing]:
            raise UserError(f"{weights.source} has no plan.json beside it. Copy that, or state {'; '.join(missing)}.")
        assert stated is not None
        if not names:
            return stated, Labels.of_dataset({}, range(outputs))
        if labels.coding and None not in (order := naming.positions(labels.output_names, names)):
            return stated, labels.in_order([labels.output_names[at or 0] for at in order])
        if labels.coding or names[0] != BACKGROUND:
            remedy = f"Put {labels.output_names} in order" if labels.coding else "Leave one for the background"
            raise UserError(f"weights_classes cannot be {names} here. {remedy}, or pass a --plan with these regions.")
        return stated, Labels.of_dataset({"labels": names}, ())

    def adopt(self, plan: Plan, weights: Weights, source: Plan | None) -> Plan:
        """With the architecture of a run's model; of any weights, the patch merging and whether they are V2's."""
        plan = plan.with_network(legacy_merging=weights.legacy_merging)
        if source and "feature_size" in source.network:
            own = ("_target_", "in_channels", "out_channels")
            ours = {name: value for name, value in plan.network.items() if name != "use_v2"}
            theirs = {name: value for name, value in source.network.items() if name not in own}
            return replace(plan, network=ours | theirs)
        return plan.with_network(use_v2=True) if is_swin_v2(weights) else plan
