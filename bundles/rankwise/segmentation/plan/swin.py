"""Planning Swin UNETR: the published preprocessing, with the channels and classes of the data."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rankwise.segmentation.data.data import Inspection
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.survey import Record
from rankwise.segmentation.networks.weights import Weights, is_swin_v2, swin_arguments
from rankwise.segmentation.options import Options
from rankwise.segmentation.plan import presets, quick
from rankwise.segmentation.plan.plan import Plan

logger = logging.getLogger(__name__)

AIR_BELOW_HU = -100  # scans are often clipped, but rarely above this
BTCV_CLASSES = "background spleen rkid lkid gall eso liver sto aorta IVC veins pancreas rad lad".split()  # noqa: SIM905


class SwinRules:
    """The planning rules of the Swin UNETR bundles.

    Args:
        normalization: one rule, for every channel.
        published: the `channels` and `classes` (names, `brats` or `btcv`) of weights that come with no plan.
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
            logger.warning("The data is not CT, so it gets %s and keeps its spacing. Else pass --modality CT.", scheme)
            spacings = zip(*(record.spacing for record in found.records.values()), strict=True)
            spacing = self.spacing and [sorted(axis)[len(axis) // 2] for axis in spacings]
            plan = replace(plan, spacing=spacing, normalization=[{"scheme": scheme} for _ in found.channels])
        elif self.normalization["scheme"] == "window" and all(r.minimum > AIR_BELOW_HU for r in found.records.values()):
            logger.warning("The data gets a CT window, but has no values like air. If it is not CT, pass --modality.")
        if self.options.quick_plan:
            return replace(plan, spacing=self._coarser(plan, list(found.records.values())))
        return plan

    def _coarser(self, plan: Plan, records: list[Record]) -> Sequence[float | None] | None:
        patch = plan.patch_size if self.options.patch_size == "auto" else self.options.patch_size
        axes = ["RLAPSI".index(code) // 2 for code in plan.orientation]
        median, coarse = quick.median_spacing(records)[axes], quick.spacing(records, math.prod(patch))[axes]
        usual = np.array(plan.spacing or median)
        grows = (coarse > np.maximum(median, usual)).any()
        return np.maximum(coarse, usual).round(4).tolist() if grows else plan.spacing

    @staticmethod
    def _looks_like_ct(found: Inspection) -> bool:
        if not found.channels[0].startswith("channel_"):
            return all(name.lower().startswith("ct") for name in found.channels)
        return any(record.minimum < 0 for record in found.records.values())  # air is -1000; MR is never negative

    def without_data(self, weights: Weights | None = None) -> Plan:
        sizes = swin_arguments(weights) if weights else {}
        channels, classes = self.published["channels"], self.published.get("classes")
        if sizes.get("in_channels", len(channels)) != len(channels):
            channels = [f"channel_{index}" for index in range(sizes["in_channels"])]
        labels = None
        if classes == "brats":
            labels = Labels.of_brats("brats2021")
        elif classes:
            classes = BTCV_CLASSES if classes == "btcv" else classes
            outputs = sizes.get("out_channels", len(classes))
            labels = Labels.of_dataset({"labels": classes} if outputs == len(classes) else {}, range(outputs))
        plan = self._plan(channels, labels)
        return self.adopt(plan, weights, None).with_network(feature_size=sizes["feature_size"]) if weights else plan

    def adopt(self, plan: Plan, weights: Weights, source: Plan | None) -> Plan:
        """With the architecture of a run's model; of any weights, the patch merging and whether they are V2's."""
        plan = plan.with_network(legacy_merging=weights.legacy_merging)
        if source and "feature_size" in source.network:
            own = ("_target_", "in_channels", "out_channels")
            ours = {name: value for name, value in plan.network.items() if name != "use_v2"}
            theirs = {name: value for name, value in source.network.items() if name not in own}
            return replace(plan, network=ours | theirs)
        return plan.with_network(use_v2=True) if is_swin_v2(weights) else plan
