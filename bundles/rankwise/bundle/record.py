"""What a run says of itself: its plan, its split, and in `run.json` its options and each start."""

import logging
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ignite.engine import Events

import rankwise
from rankwise import owned
from rankwise.core.engine.events import on_begin
from rankwise.core.ranks import world
from rankwise.described import values_of
from rankwise.errors import UserError
from rankwise.files import remove_partial_files
from rankwise.reading import read_json
from rankwise.segmentation.plan import trust
from rankwise.segmentation.plan.build import describe_network
from rankwise.segmentation.transforms import grid

logger = logging.getLogger(__name__)
MODEL_FILES = ("model.pt", "model_final.pt", "plan.json")


class RunRecord:
    """Rank 0 writes them when training begins. The plan gets the preprocessing of `validation`, which is a loader."""

    def __init__(self, job: Any, network: Any, training: Any, validation: Any) -> None:
        self.job, self.training, self.predicting = job, training, validation.preprocessing
        description = describe_network(network, config=values_of(job.describe("network_def")))
        chain = validation.preprocessing.recorded(job.describe, training.preprocessing)
        self.plan = replace(training.plan, network=description, chain=chain)

    def attach(self, engine: Any) -> None:
        if self.job.hosted:
            engine.add_event_handler(Events.STARTED, self._refuse_minutes)
            notice = "The caller supplies the cases or runs the trainer itself, so this run keeps no checkpoints."
            engine.add_event_handler(Events.STARTED, lambda: logger.warning(notice))
        if world.current().is_leader:
            engine.add_event_handler(Events.STARTED, self._rehearse)
            on_begin(engine, self._write_run)
            on_begin(engine, self._write_plan)

    def _refuse_minutes(self) -> None:
        if self.job.options.minutes:
            raise UserError("The caller runs the trainer or supplies its cases, so minutes cannot be kept. Set epochs.")

    def _rehearse(self, engine: Any) -> None:
        """Try on one case what only prediction does, and what may turn a case so that the wrong axis is mirrored."""
        mirrored, own = self.plan.mirror_axes, self.training.preprocessing
        is_chosen = self.job.options.mirror_axes == "auto" and 0 < len(mirrored) < 3
        if engine.state.is_resumed or not (
            self.predicting.difference_of(own) or (is_chosen and self.predicting.may_move)
        ):
            return
        case = self.predicting(dict(self.training.dataset.data[0]))
        axes = [axis for axis, _, _ in grid.extent(case["geometry"])]
        if is_chosen and (meant := sorted(map(axes.index, mirrored))) != sorted(mirrored):
            raise UserError(
                f"preprocessing swaps axes, so mirroring along {mirrored} would confuse classes that lie on two sides. "
                f"Pass --mirror_axes {','.join(map(str, meant))}."
            )

    def _write_run(self, engine: Any) -> None:
        job, state, path = self.job, engine.state, self.job.output_dir / "run.json"
        starts: list[Any] = []
        with suppress(UserError):
            starts = read_json(path)["starts"] if state.is_resumed else []
        start = {"time": time.strftime("%Y-%m-%d %H:%M:%S"), "step": state.iteration, "ranks": world.current().size}
        start |= {"device": job.device.type, "precision": job.precision, "threads": job.threads, "workers": job.workers}
        start |= {**state.tuning["chosen"], "ranks_per_patch": job.options.ranks_per_patch}
        run = {"version": rankwise.__version__, "options": vars(job.options), "starts": [*starts, start]}
        run["batch_scale"] = {"value": self.training.batch_scale, "changes": state.batch_scale_changes}
        owned.write_json(path, {**run, **job.provenance})
        trust.remember(path, job.provenance, self.training.plan.network)

    def _write_plan(self, engine: Any) -> None:
        folder = self.job.models_dir
        folder.mkdir(parents=True, exist_ok=True)
        remove_partial_files(folder)
        found = [path for path in map(folder.joinpath, MODEL_FILES) if path.exists()]
        if not (engine.state.is_resumed or engine.state.iteration) and any(path.suffix == ".pt" for path in found):
            logger.warning("%s held another run's model, which is now in %s.", folder, owned.set_aside(found))
        plan = replace(self.plan, data=self.training.plan.data)
        with suppress(UserError, KeyError):  # the weights that are still here keep their records
            kept = read_json(folder / "plan.json")["data"]["calibration"] if engine.state.iteration else {}
            plan = replace(plan, data=plan.data | {"calibration": kept}) if kept else plan
        owned.write(folder / "plan.json", plan.text().encode(errors="surrogateescape"))
        owned.write_json(self.job.output_dir / "split.json", self.training.planner.data.checked.split)
