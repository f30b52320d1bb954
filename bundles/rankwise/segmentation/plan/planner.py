"""Choosing the job's plan: from the data, from a file, or from beside the weights."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rankwise import migrations
from rankwise.errors import UserError
from rankwise.limits import MOST_VALUES
from rankwise.segmentation.data import checks, headers, recipe, seen, volumes
from rankwise.segmentation.data.data import Data, Expected, Inspection
from rankwise.segmentation.data.images import axis_order, read_volume
from rankwise.segmentation.networks.weights import Weights, read_weights
from rankwise.segmentation.options import Options
from rankwise.segmentation.plan import (
    cascade,
    chain,
    finetuning,
    mirroring,
    naming,
    presets,
    quick,
    resuming,
    storage,
    trust,
)
from rankwise.segmentation.plan.plan import Plan

logger = logging.getLogger(__name__)


class Rules(Protocol):
    """What differs between bundles."""

    def from_data(self, found: Inspection) -> Plan: ...

    def without_data(self, weights: Weights | None = None) -> Plan: ...

    def adopt(self, plan: Plan, weights: Weights, source: Plan | None) -> Plan: ...


def checkpoints(options: Options) -> list[str]:
    return list(options.checkpoint or [str(Path(options.bundle_root, "models", "model.pt"))])


def trusts(options: Options, file: str) -> bool:
    """Whether the code that comes with a file may run. That of the running bundle does anyway."""
    root = Path(options.bundle_root)
    return options.trust_code or (root.is_absolute() and trust.folder_of(Path(file)) == root.resolve())


class Planner:
    """`task` is train, evaluate or inference."""

    def __init__(self, options: Options, data: Data, rules: Rules, task: str) -> None:
        self.options = options
        self.data = data
        if not data.expected:  # it was built outside a config
            self.data = Data(data.options, data.kind, data.for_inference, data.given, lambda: self.expected)
        self.rules = rules
        self.task = task
        self.budget: dict[str, Any] | None = None  # set by `minutes`
        self._plan: Plan | None = None
        self._is_stand_in = False
        self._is_prepared = False
        self._is_hosted = False

    @property
    def expected(self) -> Expected:
        """What the model asks of the data. Nothing, while the plan is yet to be made from that."""
        options, is_training = self.options, self.task == "train"
        weights = [options.pretrained] if is_training and not self._is_hosted else checkpoints(options)
        theirs = None if is_training else options.plan  # training may borrow any run's plan
        known = {entry for path in weights if path and self.task != "inference" for entry in seen.by(path, theirs)}
        if self._is_hosted:
            return Expected(self.plan().channels, self.plan().labels, seen=known, dicom=self.plan().dicom)
        if is_training and not options.plan:
            return Expected(seen=known)
        plan, is_stored = self._on_disk
        expected = Expected(plan.channels, plan.labels if is_stored else None, seen=known, dicom=plan.dicom)
        split = Path(checkpoints(options)[0]).parent.parent / "split.json"
        fold = plan.data.get("fold", 0)
        if plan.imported:  # it comes without its split
            fold = plan.imported.get("fold", 0) if options.split else "all"
        return replace(expected, split=split, fold=fold) if self.task == "evaluate" else expected

    def plan(self) -> Plan:
        """The prepared plan. Before that, as when a host application builds the bundle, one that needs no data."""
        if self._plan is None:
            stored = self._stored()
            self._is_stand_in = stored is None
            plan = stored or self.rules.without_data()
            self._plan = plan.with_options(vars(self.options))
            if self.task == "train" and plan.has_weights:
                self._plan = replace(self._plan, patch_size=plan.patch_size)
        return self._plan

    def _stored(self) -> Plan | None:
        first, own = checkpoints(self.options)[0], getattr(self.rules, "bundle", "")
        trusted = trusts(self.options, self.options.plan or first)
        plan = Plan.load(Path(self.options.plan), trusted) if self.options.plan else Plan.beside(first, trusted)
        # A name that is not ours is a user's copy, which may be of any bundle.
        if plan and self.task != "train" and plan.bundle != own and {plan.bundle, own} <= {*chain.BUNDLES}:
            remedy = f"Use the {self.task}.json of {plan.bundle}." if plan.labels else "Fine-tune it with --pretrained."
            raise UserError(f"{first} is a model of the bundle {plan.bundle}, not of {own}. {remedy}")
        if plan and not plan.labels and self.task != "train":
            raise UserError(f"{first} is pre-trained, and segments nothing. Fine-tune it with --pretrained.")
        if plan and not plan.labels and self.data.labelled and self.options.plan and not self.options.pretrained:
            raise UserError(f"{self.options.plan} is a plan of pre-training. Give its run's model as --pretrained.")
        return plan

    def prepare(self) -> None:
        """Read and check the data, and settle the plan. All ranks must call this."""
        if self.task == "train" and self.data.given[0] is not None and self._stored():
            self.plan()  # a host that goes on training the bundle's model, on cases of its own
            self.confirm()
            return
        plan = self._for_training() if self.task == "train" else self._for_prediction()
        self._plan, self._is_prepared = plan, True
        if doubt := storage.doubt_about_model(plan):
            logger.warning("%s", doubt)
        schemes = [rule["scheme"] for rule in plan.normalization]
        summary = "Plan: spacing %s, patch %s, normalisation %s, mirror axes %s."
        logger.info(summary, plan.spacing_text, plan.patch_size, schemes, plan.mirror_axes)
        if plan.cascade:
            logger.info("It is a cascade, which first looks for the anatomy in steps of %s voxels.", plan.cascade)

    def confirm(self) -> None:
        """Check the data against the plan that a host application has built the network from.

        Afterwards `plan` gives one whose `data` describes the host's cases.
        """
        if self._is_prepared:
            return
        if self._is_stand_in:
            raise UserError(
                "The network was built before any data was read, and the bundle has no models/plan.json. "
                "Write a plan with `rankwise check DATA --output plan.json`, and set the option plan to it."
            )
        plan, self._is_hosted = self.plan(), True
        if self.task != "inference":
            theirs, ours = self.data.checked.labels, plan.labels
            if theirs and ours and theirs.classes != ours.classes:
                raise UserError(
                    f"The data's classes have the values {theirs.classes}, but the bundle was built for {ours.classes} "
                    "before any data was read. Recode the labels, or use `python -m monai.bundle run`."
                )
            self._plan = replace(plan, data=self._describe_data(plan))
        self._is_prepared = True

    def _for_training(self) -> Plan:
        options = self.options
        inputs = resuming.inputs_of(options, self.rules, self.data.checked)
        source = Plan.beside(options.pretrained, trusts(options, options.pretrained)) if options.pretrained else None
        for given in filter(None, (source, options.plan and self._stored())):
            given.refuse_cascade("trained")
        may_resume = options.output_dir and options.resume != "never" and self.data.given[0] is None
        saved = resuming.saved_plan(options) if may_resume else None
        if options.plan:
            plan = self._with_pretrained(self._from_file(), source)
        elif saved:
            plan, inputs = saved, resuming.unchanged_inputs(saved, inputs, options.output_dir)
        else:
            plan = self._from_data(self.data.checked)
            if source and source.imported:
                plan = finetuning.follow(plan, source, read_volume(self.data.listing.cases[0].image[0]).axcodes)
            plan = self._with_pretrained(plan, source)
        if source or options.plan:
            presets.check_network(options.preset, plan.network, options.pretrained if source else options.plan)
        plan = plan.with_options(vars(options))
        may_cascade = source.cascade if source else not options.pretrained  # else its weights know no coarse view
        if options.quick_plan and may_cascade and not (options.plan or saved):
            plan = replace(plan, cascade=cascade.steps(plan, list(self.data.checked.records.values())))
        data = {**self._describe_data(plan), "planning": {"inputs": inputs, "network": plan.network}}
        plan = replace(plan, has_weights=source is not None, data=data, dicom=recipe.for_plan(self.data.listing))
        return replace(plan, quick=self._quick(plan, saved), budget=self.budget)

    def _quick(self, plan: Plan, saved: Plan | None) -> dict[str, Any] | None:
        """A run keeps what it began with, however far it is extended."""
        options, batch = self.options, plan.global_batch_size
        is_swin = "feature_size" in plan.network
        if not options.quick_plan or (is_swin and not plan.labels):
            return None
        if is_swin:
            return saved.quick if saved else plan.quick or quick.FOR_SWIN
        if saved:
            return saved.quick or migrations.quick_choices(plan.to_json())
        each = len(self.data.training) if options.steps_per_epoch == "auto" else options.steps_per_epoch * batch
        return plan.quick or quick.choices(plan, list(self.data.checked.records.values()), options.epochs * each)

    def _for_prediction(self) -> Plan:
        plan = self._from_file().with_options(vars(self.options))
        return plan if self.task == "inference" else replace(plan, data=self._describe_data(plan))

    def _from_data(self, found: Inspection) -> Plan:
        plan = self.rules.from_data(found)
        unsafe = mirroring.unsafe_axes(plan.labels, found.records.values()) if plan.labels else {}
        order = axis_order("RAS", plan.orientation)
        for axis in plan.mirror_axes if self.options.mirror_axes == "auto" else ():
            if order[axis] in unsafe:
                message = "Nothing is mirrored %s, since %s. To mirror all the same, pass --mirror_axes 0,1,2."
                logger.info(message, mirroring.DIRECTIONS[order[axis]], unsafe[order[axis]])
        return replace(plan, mirror_axes=[axis for axis in plan.mirror_axes if order[axis] not in unsafe])

    def _with_pretrained(self, plan: Plan, source: Plan | None) -> Plan:
        path = self.options.pretrained
        return self.rules.adopt(plan, read_weights(path), source) if path else plan

    @cached_property
    def _on_disk(self) -> tuple[Plan, bool]:
        """The stored plan, or else the one that published weights imply; and whether it is the first."""
        first = checkpoints(self.options)[0]
        if self.task != "train" and not Path(first).is_file():
            raise UserError(f"The checkpoint {first} is not a file. Pass --checkpoint RUN/models/model.pt.")
        stored = self._stored()
        return stored or self.rules.without_data(read_weights(first)), stored is not None

    def _from_file(self) -> Plan:
        plan, is_stored = self._on_disk
        if self.task == "inference":
            return plan
        labels = self.data.checked.labels  # the model's outputs, in the data's values
        if plan.labels and labels and not is_stored:
            labels = naming.for_bare_weights(plan.labels, labels, self.options)
        return replace(plan, labels=labels)

    def _describe_data(self, plan: Plan) -> dict[str, Any]:
        records = self.data.checked.records
        for record in records.values():
            if (scale := headers.as_trained(record.spacing, record.unit_mm, plan.usual_raw_spacing)) != 1:
                record.spacing, record.unit_mm = [float(f"{side * scale:.6g}") for side in record.spacing], 1.0
        checks.odd_intensities(records, plan.channels, plan.normalization)
        spacings = np.array([record.spacing for record in records.values()])
        order = axis_order("RAS", "RAS" if plan.is_as_stored else plan.orientation)
        shapes = np.array([record.shape for record in records.values()], float)
        growth = np.nanprod(spacings[:, order] / np.array(plan.spacing or [None] * 3, float), axis=1)
        cropped = np.array([np.prod(record.cropped_shape, dtype=float) for record in records.values()])
        values = np.maximum(shapes.prod(axis=1), cropped * growth) * plan.in_channels
        if values.max() > MOST_VALUES:
            name = list(records)[int(values.argmax())]
            raise UserError(
                f"{name} would have {values.max():,.0f} values at the spacing {plan.spacing_text}; the limit is "
                f"{MOST_VALUES:,}. Check its spacing, {records[name].spacing}, or use a plan with a coarser one."
            )
        data: dict[str, Any] = {
            "cases": len(records),
            "fold": self.data.fold,
            "median_shape": np.median(shapes, axis=0)[order].round().astype(int).tolist(),
            "median_spacing": np.median(spacings, axis=0)[order].round(4).tolist(),
            "largest_case_values": int(values.max()),
            "preprocessed_voxels": int((cropped * growth).sum()),
        }
        if labels := plan.labels:
            undrawn = self.data.undrawn(labels)
            sizes = [
                {key: ml for key, ml in record.volumes_ml(labels.classes).items() if key not in undrawn.get(name, ())}
                for name, record in records.items()
            ]
            data["volumes_ml"] = volumes.ranges(sizes)
            if codes := self.data.listing.description.get("codes"):
                data["codes"] = codes
        if self.task == "train":
            data["seen"] = self.data.seen_after_training()
        return data
