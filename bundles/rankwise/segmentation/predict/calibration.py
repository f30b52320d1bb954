"""A record of how some weights did on cases that they had not seen. It is all aggregates, and lies in their plan."""

import hashlib
import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rankwise import owned
from rankwise.files import write_text
from rankwise.reading import read_json
from rankwise.segmentation.plan.naming import plan_of
from rankwise.segmentation.plan.plan import plan_text
from rankwise.segmentation.predict.evidence import Evidence, Traits

logger = logging.getLogger(__name__)

Record = dict[str, Any]
Scored = tuple[Evidence, Mapping[str, float | None]]  # a case, and its Dice by class

KEY = "calibration"  # in the plan's `data`; by the name of the weights' file
# Networks lose about this many times the Dice that their own probabilities expect them to.
USUAL_OVERCONFIDENCE = 3.0
# Fewer cases say nothing of what is usual, and their mean would come close to one patient's.
FEWEST_CASES = 4
# For each profile: the least deviation, its least share of the median one, and the distance that is always ordinary.
PROFILES = {"appearance": (0.02, 0.5, 1.8), "layout": (2.0, 1.0, 2.5)}


def digest(weights: Mapping[str, Any]) -> str:
    content = hashlib.sha256()
    for name in sorted(name for name, value in weights.items() if isinstance(value, torch.Tensor)):
        content.update(weights[name].detach().flatten().contiguous().view(torch.uint8).numpy(force=True))
    return content.hexdigest()[:32]


def is_enough(record: Record | None) -> bool:
    """One of fewer cases still corrects the estimate, but does not count as a calibration."""
    return record is not None and record["cases"] >= FEWEST_CASES


def traits_of(evidence: Evidence, member: int, classes: Sequence[str]) -> dict[str, Traits]:
    """`layout` is where each of `classes` lies among them, if they were all found."""
    layout = {}
    if len(classes) > 1 and evidence.centres.keys() >= {*classes}:
        centres = np.array([evidence.centres[name] for name in classes])
        layout = dict(zip(classes, (centres - centres.mean(0)).tolist(), strict=True))
    return {"appearance": evidence.appearance[member], "layout": layout}


def distance(traits: Traits, profile: Mapping[str, Any]) -> float:
    """In deviations from the mean, as a share of the profile's limit. 0 where there is nothing to compare."""
    names = [name for name in profile["mean"] if name in traits]
    steps = [np.subtract(traits[name], profile["mean"][name]) / profile["deviation"][name] for name in names]
    return float(np.sqrt(np.mean(np.concatenate(steps) ** 2)) / profile["limit"]) if steps else 0.0


def _rounded(values: Any) -> Any:
    return (np.round(values, 3) + 0.0).tolist()


def _profile(cases: Sequence[Traits], least: float, share: float, ordinary: float) -> dict[str, Any]:
    tables = {name: np.array([case[name] for case in cases]) for name in cases[0]}
    deviations = {name: table.std(0, ddof=1) for name, table in tables.items()}
    least = max(least, share * float(np.median(np.concatenate([*deviations.values()]))))
    profile = {
        "mean": {name: _rounded(table.mean(0)) for name, table in tables.items()},
        "deviation": {name: _rounded(deviation.clip(least)) for name, deviation in deviations.items()},
        "limit": 1.0,
    }
    count, own = len(cases), np.quantile([distance(case, profile) for case in cases], 0.9)
    farther = math.sqrt((count + 1) / count * (count - 1) / (count - 3))  # than these a new case lies, by Student's t
    return profile | {"limit": _rounded(farther * max(ordinary, 1.25 * own))}


def fit(cases: Sequence[Scored], patch_size: Sequence[int]) -> Record | None:
    """From one network's predictions. None if no class of any case has a score."""
    means = [np.mean(own) for _, dice in cases if (own := [value for value in dice.values() if value is not None])]
    if not means:
        return None
    losses: dict[str, list[tuple[float, float]]] = {}
    for evidence, dice in cases:
        for name, expected in evidence.expected_dice.items():
            if (true := dice.get(name)) is not None:
                losses.setdefault(name, []).append((1 - true, 1 - expected))
    # Each class gets one average case on top of its own, so that a rare one leans on the others.
    average = np.mean([pair for pairs in losses.values() for pair in pairs] or [(0, 0)], axis=0) + 1e-4
    totals = {name: np.sum(pairs, axis=0) + average for name, pairs in losses.items()}
    empty = [not any(value == 0 for value in dice.values()) for evidence, dice in cases if not evidence.expected_dice]
    record = {
        "cases": len(cases),
        "patch_size": list(patch_size),
        "overconfidence": {name: _rounded(true / expected) for name, (true, expected) in totals.items()},
        "usual_dice": _rounded(np.mean(means)),
        "dice_deviation": _rounded(np.std(means)),
        "rightly_empty": _rounded(sum(empty) / max(len(empty), 1)),
    }
    always = [name for name in totals if all(name in evidence.centres for evidence, _ in cases)]
    traits = [traits_of(evidence, 0, always) for evidence, _ in cases]
    for kind, settings in PROFILES.items():
        if len(cases) >= FEWEST_CASES and traits[0][kind]:
            record[kind] = _profile([one[kind] for one in traits], *settings)
    return record


def beside(paths: Sequence[str | Path], networks: Sequence[torch.nn.Module]) -> list[Record | None]:
    """For each network, the record of just its weights, among those in the plans beside `paths`."""
    plans = filter(None, map(plan_of, paths))
    records = {record["weights"]: record for plan in plans for record in plan.data.get(KEY, {}).values()}
    return [records.get(digest(network.state_dict())) if records else None for network in networks]


def keep(files: Sequence[Path], weights: Mapping[str, Any], record: Record | None) -> bool:
    """Note in their plan that `files` hold `weights`. Without a `record`, they get the one that those have already.

    Return whether the plan has changed. One that cannot be written costs no run its result.
    """
    if not (path := files[0].with_name("plan.json")).is_file():
        return False
    content, own = read_json(path), digest(weights)
    before = content["data"].pop(KEY, {})
    same = {name: one for name, one in before.items() if one["weights"] == own}
    record = record or next(iter(same.values()), None)
    records = before | dict.fromkeys([*same, *(file.name for file in files)], record and {"weights": own, **record})
    if (records := {name: records[name] for name in sorted(records) if records[name]}) == before:
        return False
    text = plan_text(content | {"data": content["data"] | ({KEY: records} if records else {})})
    try:
        if not os.access(path, os.W_OK):
            raise PermissionError(f"{path} is read-only")
        if owned.is_ours(path):
            owned.write(path, text.encode(errors="surrogateescape"))
        else:  # all of the user's edits stay, and a receipt would let a later run replace them unsaid
            write_text(path.resolve(), text)
    except OSError as error:
        logger.warning("The model stays uncalibrated (%s). Evaluate a copy that you may write to.", error)
        return False
    return True
