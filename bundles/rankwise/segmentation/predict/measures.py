"""A predicted case's volumes and estimated Dice, and the reasons to look at its mask."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from rankwise.segmentation.data import checks, volumes
from rankwise.segmentation.plan import storage
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.predict import calibration
from rankwise.segmentation.predict.calibration import Record
from rankwise.segmentation.predict.evidence import Evidence
from rankwise.wording import counted

Row = dict[str, Any]
# An estimate is low under this, since a mask of Dice 0.5 must not pass, or this far under the model's usual Dice.
LOW_DICE, FAR_UNDER = 0.6, 0.12
# Up to this share of the limit, a scan looks like the validation cases, whose calibration then holds as it is.
FAMILIAR = 0.7
UNCALIBRATED = (
    "The estimated Dice is uncalibrated, and scans are not compared with the training data's, since the plan has no "
    f"record of these weights on {calibration.FEWEST_CASES} or more unseen cases. Evaluating them on as many adds one."
)
LOW = "the estimated Dice is low"
UNLIKE = {
    "appearance": "the scan looks unlike the training data, in its anatomy, contrast, channels or field of view",
    "layout": "the classes lie to one another as they did in no validation case, as under a wrong orientation",
}


@dataclass
class Review:
    """How far to trust a mask. `estimated_dice` is the mean over classes, and `flags` is empty if nothing is amiss.

    `rows` are those of `volumes.csv`. `doubtful_voxel` has the most doubtful slice along each of the mask's axes.
    """

    estimated_dice: float
    flags: list[str]
    calibrated: bool
    rows: list[Row]
    doubtful_voxel: list[int]
    doubtful_frame: int | None = None
    mask: Any = None

    @property
    def by_class(self) -> dict[str, float | None]:
        """The estimated Dice; None for a class that is absent and may well be."""
        names = dict.fromkeys(row["class"] for row in self.rows)
        return {name: _mean([row for row in self.rows if row["class"] == name]) for name in names}


def _mean(rows: Sequence[Row]) -> float | None:
    known = [row["estimated_dice"] for row in rows if row["estimated_dice"] is not None]
    return fmean(known) if known else None


def doubt_of(flags: Sequence[str]) -> str:
    return f"{'; '.join(flags)}. Look at its mask."


def doubt_about_header(geometry: Mapping[str, Any], plan: Plan) -> str | None:
    usual: Any = plan.data.get("median_spacing") or plan.spacing
    if usual and all(usual) and checks.far_off_spacing(geometry["spacing"], usual):
        return f"its spacing {geometry['spacing']} mm is far from the training data's {usual}"
    return (storage.doubt_about_case(plan, geometry) or "").removesuffix(".") or None


def measure(case: Mapping[str, Any], plan: Plan) -> list[Row]:
    """For each class: `voxels`, `volume_ml`, and a `warning` or None."""
    assert plan.labels is not None
    counts, voxel_ml, rows = volumes.count(case["pred"]), volumes.voxel_ml(case["geometry"]["affine"]), []
    for name, voxels in volumes.by_class(counts, volumes.classes_in(counts, plan.labels)).items():
        doubts = (
            volumes.doubt_about_removal(case.get("removed", {}).get(name, 0)),
            volumes.doubt_about_size(voxels * voxel_ml, plan.data.get("volumes_ml", {}).get(name)),
        )
        warning = ", and ".join(filter(None, doubts)) or None
        rows.append({"class": name, "volume_ml": voxels * voxel_ml, "voxels": voxels, "warning": warning})
    return rows


def review(case: Mapping[str, Any], plan: Plan, records: Sequence[Record | None]) -> Review:
    """`records` has one for each network."""
    frames = [_review(frame, plan, records) for frame in case.get("frames", [case])]
    flags = [*filter(None, [doubt_about_header(case["geometry"], plan)])]
    worst = min(range(len(frames)), key=lambda index: frames[index].estimated_dice)
    if "frames" not in case:
        return replace(frames[0], flags=flags + frames[0].flags)
    if doubtful := [index for index, frame in enumerate(frames) if frame.flags]:
        worst = worst if worst in doubtful else doubtful[0]
        flags += [f"in frame {worst}, {flag}" for flag in frames[worst].flags]
        flags += [f"{counted(len(doubtful) - 1, 'more frame is', 'more frames are')} doubtful"] * (len(doubtful) > 1)
    rows = [row | {"frame": index} for index, frame in enumerate(frames) for row in frame.rows]
    estimate = fmean(frame.estimated_dice for frame in frames)
    return replace(frames[worst], estimated_dice=estimate, flags=flags, rows=rows, doubtful_frame=worst)


def _review(case: Mapping[str, Any], plan: Plan, records: Sequence[Record | None]) -> Review:
    evidence, known = case["evidence"], [record for record in records if record]
    distances = {kind: fmean([*_distances(evidence, plan, records, kind)] or [0]) for kind in UNLIKE}
    rows = measure(case, plan)
    for row in rows:
        row["estimated_dice"] = _estimate(row, evidence, plan, known, distances["appearance"])
    if (estimate := _mean(rows)) is None:
        estimate = fmean([record["rightly_empty"] for record in known] or [0])
    usual = [record["usual_dice"] - max(FAR_UNDER, 2 * record["dice_deviation"]) for record in known]
    flags = ["the scan is blank"] * evidence.is_blank + [text for kind, text in UNLIKE.items() if distances[kind] > 1]
    if estimate < max(LOW_DICE, fmean(usual or [0])):
        flags.append(LOW if any(row["voxels"] for row in rows) else "nothing was found")
    flags += [f"{row['class']} {row['warning']}" for row in rows if row["warning"]]
    return Review(estimate, flags, any(map(calibration.is_enough, known)), rows, evidence.doubtful_voxel)


def _distances(evidence: Evidence, plan: Plan, records: Sequence[Record | None], kind: str) -> Iterator[float]:
    for member, record in enumerate(records):
        # Through other windows, every scan looks different.
        if record and kind in record and (kind != "appearance" or record["patch_size"] == list(plan.patch_size)):
            traits = calibration.traits_of(evidence, member, [*record.get("layout", {}).get("mean", ())])
            yield calibration.distance(traits[kind], record[kind])


def _estimate(row: Row, evidence: Evidence, plan: Plan, records: Sequence[Record], distance: float) -> float | None:
    """What the probabilities expect to lose, times how far they understate that, which is more on a strange scan."""
    assert plan.labels is not None
    name, size_ml = row["class"], row["volume_ml"]
    usual = plan.data.get("volumes_ml", {}).get(name, {})
    least_ml = usual["smallest"] if usual.get("in_every_case") else 0
    if not size_ml:  # a mask with nothing in it gets no credit for its absent classes
        return 0.0 if least_ml else plan.labels.empty_score if evidence.expected_dice else None
    if name not in evidence.expected_dice:  # post-processing has made it
        return None
    factors = [record["overconfidence"][name] for record in records if name in record["overconfidence"]]
    factor = fmean(factors or [calibration.USUAL_OVERCONFIDENCE]) * math.sqrt(max(distance / FAMILIAR, 1))
    loss = factor * (1 - evidence.expected_dice[name])
    estimate = 1 - loss if loss < 0.8 else 0.2 * math.exp((0.8 - loss) / 0.2)  # so that the worst keep their order
    most_overlap = min(2 * size_ml / (size_ml + least_ml), 1)  # with the smallest that the class has been
    return float(min(estimate * most_overlap, evidence.agreement.get(name, 1)))
