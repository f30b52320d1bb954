"""The plan: everything that is derived from the data, as a file that a user can read and edit."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rankwise import migrations, schema
from rankwise.errors import UserError
from rankwise.files import write_text
from rankwise.reading import read_json
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.plan import chain as chains
from rankwise.segmentation.plan import trust

FORMAT_VERSION = 3
# Only an imported model needs format 3 and these fields. Other plans leave them out, and have format 2.
IMPORTED_FIELDS = {"window_placement": "centred", "largest_component": None, "imported": None}
AS_STORED = ("any", "unknown")  # orientations that turn nothing: the training files had several, or nobody has said
WINNING_OPTIONS = ("global_batch_size", "patch_size", "mirror_axes")  # over the fields of their names
LEFT_OUT_IF_EMPTY = ("dicom", "quick", "budget", "cascade")
PRIVATE_DATA = ("planning", "seen")
PLAINLY_QUICK: dict[str, Any] = {
    "filters": [8, 16, 64, 128, 128, 128, 128, 128],
    "optimizer": "torch.optim.AdamW",
    "augmentation": 1,
    "in_plane_degrees": 180,
    "head_bias": 0,
}
NEEDS = {"ct": ("low", "high", "mean", "std"), "window": ("low", "high")}


def is_orientation(text: str) -> bool:
    return len(text) == 3 and all(any(letter in text for letter in pair) for pair in ("RL", "AP", "SI"))


def rounded(value: Any) -> float:
    """So that two machines, whose sums differ in the last bits, make the same plan."""
    return float(f"{value:.6g}")


def plan_text(content: Mapping[str, Any]) -> str:
    spread_out = json.dumps(content, indent=2, ensure_ascii=False)
    return re.sub(r"\[\n[-+\d\s.,e]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), spread_out) + "\n"


@dataclass(frozen=True)
class Plan:
    """Sizes and axes are in the order of `orientation`. `data` describes the training data and changes nothing.

    Plans share their lists and dictionaries, so none is changed in place.
    """

    bundle: str
    channels: list[str]
    labels: Labels | None
    orientation: str
    spacing: Sequence[float | None] | None  # None keeps a case's own
    interpolation: str
    normalization: list[dict[str, Any]]
    patch_size: list[int]
    global_batch_size: int
    network: dict[str, Any]
    batch_dice: bool = False
    mirror_axes: list[int] = field(default_factory=lambda: [0, 1, 2])
    thick_axis: int | None = None
    data: dict[str, Any] = field(default_factory=dict)
    has_weights: bool = field(default=False, compare=False)  # then nothing may change the network; not saved
    chain: chains.Chain | None = None  # of preprocessing; None leaves it to the config
    unitless_spacing: float | None = None  # set if the model was trained without converting units; see `as_trained`
    unitless_nrrd_spacing: float | None = None  # the same, if it converted only those of NIfTI
    window_placement: str = "centred"  # see `SlidingWindow`
    largest_component: list[str] | None = None  # saved post-processing, which the option of this name replaces
    imported: dict[str, Any] | None = None  # where the model came from
    dicom: dict[str, Any] | None = None  # how a study's series become the channels; see `Recipe`
    quick: dict[str, Any] | None = None  # what `quick.json` leaves to the data; see `quick.choices`
    budget: dict[str, Any] | None = None  # what `minutes` has chosen
    cascade: list[int] | None = None  # the coarse stage's step along each axis

    @property
    def filters(self) -> list[int]:
        return list((self.quick or PLAINLY_QUICK)["filters"])

    @property
    def optimizer(self) -> str:
        return str((self.quick or PLAINLY_QUICK)["optimizer"])

    @property
    def augmentation(self) -> float:
        return (self.quick or PLAINLY_QUICK)["augmentation"]

    @property
    def in_plane_degrees(self) -> float:
        return (self.quick or PLAINLY_QUICK)["in_plane_degrees"]

    @property
    def is_as_stored(self) -> bool:
        return self.orientation in AS_STORED

    @property
    def usual_raw_spacing(self) -> float | None:
        return self.unitless_spacing or self.unitless_nrrd_spacing

    @property
    def in_channels(self) -> int:
        return len(self.channels)

    @property
    def out_channels(self) -> int:
        return self.labels.outputs if self.labels else 0

    @property
    def spacing_text(self) -> str:
        return f"[{', '.join(str(side or 'as stored') for side in self.spacing)}]" if self.spacing else "as stored"

    @property
    def sigmoid(self) -> bool:
        return bool(self.labels and self.labels.paint)

    @property
    def ignores_voxels(self) -> bool:
        return bool(self.labels and self.labels.ignore is not None)

    @property
    def masked_channels(self) -> list[int]:
        return [index for index, rule in enumerate(self.normalization) if rule["scheme"] == "masked_zscore"]

    @property
    def preprocessing(self) -> list[Any]:
        """What two models must share to be averaged."""
        outputs = self.labels and (list(self.labels.classes), not self.sigmoid and self.labels.class_indices)
        chain = self.chain or chains.stock(self.bundle)
        grid = [self.orientation, self.spacing, self.interpolation, self.cascade]
        return [self.channels, *grid, self.normalization, outputs, chain]

    def refuse_cascade(self, what: str) -> None:
        if self.network["_target_"] == "rankwise.Cascade":
            raise UserError(f"An imported cascade cannot be {what}. Import its 3d_lowres or 3d_fullres for that.")

    def with_network(self, **arguments: Any) -> "Plan":
        return replace(self, network={**self.network, **arguments})

    def with_options(self, options: Mapping[str, Any]) -> "Plan":
        """With those that win over a plan, where they are given and not `auto`."""
        given = {name: value for name, value in options.items() if value != "auto"}
        plan = replace(self, **{name: given[name] for name in WINNING_OPTIONS if name in given})
        if "legacy_merging" in given and "legacy_merging" in plan.network:
            return plan.with_network(legacy_merging=given["legacy_merging"])
        return plan

    def for_sharing(self) -> "Plan":
        """Without `planning`, which may hold local paths, `seen`, which tells who was trained on, and the budget."""
        data = {name: value for name, value in self.data.items() if name not in PRIVATE_DATA}
        return replace(self, data=data, budget=None)

    def to_json(self) -> dict[str, Any]:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        del content["has_weights"]
        content = {name: value for name, value in content.items() if value or name not in LEFT_OUT_IF_EMPTY}
        if not self.is_as_stored and all(content[name] == usual for name, usual in IMPORTED_FIELDS.items()):
            content = {name: value for name, value in content.items() if name not in IMPORTED_FIELDS}
            content["format_version"] = 2
        return content

    def text(self) -> str:
        return plan_text(self.to_json())

    def save(self, path: Path) -> None:
        write_text(path, self.text())

    @classmethod
    def from_json(cls, content: Any, path: Path) -> "Plan":
        """From the content of the file `path`, with no regard to the code that it names."""
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}, from a newer rankwise. Upgrade rankwise.")
        schema.validate(content, "plan", path)
        if "budget" in content:
            schema.validate(content["budget"], "budget", path)
        if version == 1:
            content = migrations.plan_of_format_1(content, Path(path))
        elif "unitless_nrrd_spacing" not in content:
            content = migrations.plan_without_nrrd_units(content)
        content = {name: value for name, value in content.items() if name != "format_version"}
        content |= {name: migrations.with_todays_names(content.get(name)) for name in ("network", "chain")}
        plan = cls(**{**content, "labels": content["labels"] and Labels(**content["labels"])})
        if fault := plan._inconsistency():
            raise UserError(f"The plan {path} is inconsistent: {fault}.")
        return plan

    @classmethod
    def load(cls, path: str | Path, trust_code: bool = False) -> "Plan":
        """With `trust_code`, the modules that it names are imported, even from its run's folder."""
        plan = cls.from_json(read_json(Path(path)), Path(path))
        if trust_code or any(Path(path).parent.glob("*.pt*")):  # else it is a plan on its own, and no run's
            trust.admit(Path(path), [plan.network, plan.chain], trust_code)
        return plan

    def _inconsistency(self) -> str | None:
        if len(self.normalization) != len(self.channels):
            return "normalization needs one entry for each of the channels"
        for rule in self.normalization:
            if not set(NEEDS.get(rule["scheme"], ())) <= set(rule):
                return f"the scheme {rule['scheme']} needs {', '.join(NEEDS[rule['scheme']])}"
        if not (self.is_as_stored or is_orientation(self.orientation)):
            return "orientation needs one letter each of RL, AP and SI"
        if self.cascade and not self.labels:
            return "a cascade needs labels"
        if self.labels:
            named = {value for members in self.labels.classes.values() for value in members}
            if not named.union(value for _, value in self.labels.paint or ()) <= set(self.labels.values):
                return "labels.classes and labels.paint may use only labels.values"
        return None

    @classmethod
    def beside(cls, weights: str | Path, trust_code: bool = False) -> "Plan | None":
        path = Path(weights).with_name("plan.json")
        if not path.is_file():
            return None
        plan = cls.load(path, trust_code)
        trust.admit(path, [], trust_code)  # whatever the weights are called
        return replace(plan, has_weights=True)


def refuse_other_preprocessing(first: Plan, other: Plan, path: object) -> None:
    theirs, ours = ([plan.channels, plan.labels and plan.labels.output_names] for plan in (other, first))
    if theirs != ours:
        raise UserError(
            f"{path} has the channels and outputs {theirs}, but the first checkpoint has {ours}, so the two cannot be "
            "averaged. Use the folds of one dataset."
        )
    if other.preprocessing != first.preprocessing:
        raise UserError(
            f"{path} was trained with other preprocessing or classes than the first checkpoint, so the two cannot "
            "be averaged. Use the folds of one dataset."
        )


def plan_beside(weights: Path, trust_code: bool) -> Plan:
    if plan := Plan.beside(weights, trust_code):
        return plan
    raise UserError(
        f"{weights} has no plan.json beside it. Copy the run's whole models/ folder. For published weights, use the "
        "bundle's inference.json."
    )
