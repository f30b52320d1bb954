"""Going on with a run's saved plan. Its `data.planning` has what it was made from, so that no edit goes unnoticed.

So another version of the planner does not change a run. The config builds the network and the preprocessing again, and
a file given as `plan` is read again. Without the saved plan the data is planned again, and the checkpoint refuses
another plan than its own.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rankwise import migrations
from rankwise.core.ranks import world
from rankwise.described import as_json
from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.data.data import Inspection
from rankwise.segmentation.options import Options, models_dir
from rankwise.segmentation.plan.plan import WINNING_OPTIONS, Plan

OPTIONS = (
    *("preset", "gpu_memory_gb", "quick_plan", "feature_size", "legacy_merging", "modality", *WINNING_OPTIONS),
    *("weights_channels", "weights_classes", "strided"),
)


def inputs_of(options: Options, rules: object, found: Inspection) -> dict[str, Any]:
    """What planning depends on, apart from the cases and the pretrained weights, which a checkpoint knows."""
    inputs = {name: getattr(options, name) for name in OPTIONS}
    inputs["plan"] = options.plan and Path(options.plan).name
    inputs["rules"] = type(rules).__name__
    inputs |= {f"rules#{name}": value for name, value in getattr(rules, "__dict__", {}).items() if value is not options}
    inputs |= {"channels": found.channels, "labels": found.labels and asdict(found.labels)}
    return dict(as_json(inputs))


def saved_plan(options: Options) -> Plan | None:
    """The plan of the run in `output_dir`, if that has taken a step. All ranks must call this."""
    path = models_dir(options) / "plan.json"
    content = world.from_leader(lambda: _read(Path(options.output_dir), path))
    return Plan.from_json(content, path) if content else None


def earlier_budget(options: Options) -> dict[str, Any] | None:
    """The fit to `minutes` that holds: that of the run which goes on, or of the option `plan`. All ranks must ask."""
    if options.output_dir and options.resume != "never" and (saved := saved_plan(options)):
        before = saved.budget and saved.budget["minutes"]
        if options.minutes not in (None, before):
            raise UserError(
                f"Cannot continue the run in {options.output_dir}: minutes was {json.dumps(before)} and is now "
                f"{options.minutes:g}. Change that back, or choose another output_dir. More --epochs extend a run."
            )
        return saved.budget
    budget = options.plan and Plan.from_json(read_json(Path(options.plan)), Path(options.plan)).budget
    return budget if budget and options.minutes in (None, budget["minutes"]) else None


def _read(run: Path, path: Path) -> dict[str, Any] | None:
    checkpoints = sorted(run.glob(f"checkpoints/step_{'[0-9]' * 9}.pt"), reverse=True)
    if not (checkpoints and int(checkpoints[0].stem.removeprefix("step_")) and path.is_file()):
        return None
    content = Plan.from_json(read_json(path), path).to_json()
    planning = content["data"].get("planning") or migrations.planning(content, run / "run.json", checkpoints)
    if planning is None:
        return None
    # As it was planned: the config builds the network and the chain again, and the checkpoint compares those.
    return content | {"network": planning["network"], "chain": None, "data": {"planning": planning}}


def unchanged_inputs(saved: Plan, now: dict[str, Any], output_dir: str) -> dict[str, Any]:
    """The inputs that the run began with. Of `now`, only an option that spells out what was planned may differ."""
    before = {name: saved.data["planning"]["inputs"].get(name, value) for name, value in now.items()}
    changes = [
        f"{name} was {json.dumps(before[name])} and is now {json.dumps(value)}"
        for name, value in now.items()
        if value != before[name] and not (name in WINNING_OPTIONS and value == getattr(saved, name))
    ]
    if changes:
        raise UserError(
            f"Cannot continue the run in {output_dir}: {'; '.join(changes)}. "
            "Change that back, or choose another output_dir."
        )
    return before
