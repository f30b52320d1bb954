"""Keeping `report.html` up to date while a run trains."""

import json
import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ignite.engine import Events

from rankwise import owned
from rankwise.core.engine.events import on_begin
from rankwise.core.engine.steps import on_step
from rankwise.core.ranks import heartbeat, world
from rankwise.core.ranks.clock import clock
from rankwise.segmentation.report import findings, patients, slices
from rankwise.segmentation.report.report import write_report
from rankwise.segmentation.report.run import BEST_FILE, VALIDATION_FILE, Run
from rankwise.segmentation.report.scores import by_case
from rankwise.segmentation.training.validator import best_epoch

logger = logging.getLogger(__name__)

# A long run's report takes longer to write, so it is refreshed less often.
MOST_SHARE_OF_TIME = 0.004
# A job that is being stopped may be killed soon.
MOST_SECONDS_ON_STOP = 2.0


def _best_first(shown: dict[str, Any]) -> int:
    return ("best", "median", "worst").index(shown["place"])


class Reporter:
    """Rank 0 writes `report.html`, and after each validation `validation.json` with its cases, findings and slices.

    A fault in either gives a warning, and training goes on.

    Args:
        validator: the evaluator whose cases are shown.
        first_seconds: how long after the first step the first report is written.
        refresh_seconds: the least time between the later ones.
    """

    def __init__(
        self, output_dir: str | os.PathLike, validator: Any, first_seconds: float = 15.0, refresh_seconds: float = 60.0
    ) -> None:
        self.output_dir, self.validator = Path(output_dir), validator
        self.first_seconds, self.refresh_seconds = first_seconds, refresh_seconds
        self.slices: dict[str, tuple[slices.Slice, slices.Slice | None]] = {}
        self.said: list[Any] = []
        self.due, self.write_seconds = math.inf, 0.0
        self.has_warned = False

    def attach(self, trainer: Any) -> None:
        self.validator.add_event_handler(Events.EPOCH_STARTED, lambda: self.slices.clear())
        self.validator.add_event_handler(Events.ITERATION_COMPLETED, self._keep_slice)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)
        on_step(trainer, self._after_step)
        if world.current().is_leader:
            on_begin(trainer, self._begin)
            trainer.add_event_handler(Events.INTERRUPT, self._on_stop)
            trainer.add_event_handler(Events.COMPLETED, lambda: self._refresh(state="finished"))

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """Not for a block with a collective in it: a rank that left it early would hang the others."""
        try:
            yield
        except Exception as error:
            if not self.has_warned:
                logger.warning("The report is incomplete (%s: %s). Training goes on.", type(error).__name__, error)
            self.has_warned = True

    def _begin(self, trainer: Any) -> None:
        self.due = time.monotonic() + self.first_seconds
        if not trainer.state.iteration:
            with self._harmless():
                owned.remove(self.output_dir / VALIDATION_FILE)  # another run's

    def _keep_slice(self, validator: Any) -> None:
        """Which cases are shown is known only when all are scored, so each leaves two small slices."""
        case = validator.state.output
        with self._harmless():
            if "truth" in case:
                views = slices.Views(case, validator.plan.labels)
                self.slices[case["name"]] = views.most_labelled(), views.most_wrong()

    def _after_epoch(self, trainer: Any) -> None:
        rows = getattr(self.validator.state, "rows", None)
        if not (rows and trainer.state.epoch in trainer.state.scores):
            return
        with clock.measure("validating"):
            mine = []
            with self._harmless():
                mine = self._draw_own(rows)
            shown = sorted((one for part in world.gather(mine) for one in part), key=_best_first)
            if world.current().is_leader:
                with self._harmless():
                    known = patients.of_cases(self.validator.planner.data.listing.cases, {row["case"] for row in rows})
                    found = [asdict(finding) for finding in self._explain(trainer)]
                    content = {"rows": rows, "patients": known, "findings": found, "slices": shown}
                    text = json.dumps({"epoch": trainer.state.epoch, **content})
                    owned.write(self.output_dir / VALIDATION_FILE, text.encode(), durable=False, private=True)
                    if trainer.state.epoch == best_epoch(trainer.state.scores):
                        best = json.dumps({"epoch": trainer.state.epoch, "rows": rows})
                        owned.write(self.output_dir / BEST_FILE, best.encode(), durable=False)
        self.slices.clear()

    def _draw_own(self, rows: list[Any]) -> list[dict[str, Any]]:
        dice = {name: case["mean_dice"] for name, case in by_case(rows).items() if case["mean_dice"] is not None}
        names = list(dice)
        places = {names[len(names) // 2]: "median", names[0]: "worst", names[-1]: "best"} if names else {}
        shown = []
        for name in places.keys() & self.slices.keys():
            labelled, wrong = self.slices[name]
            drawn = {**slices.draw(labelled), "most_error": wrong and slices.draw(wrong)}
            shown.append({"place": places[name], "case": name, "dice": dice[name], **drawn})
        return shown

    def _explain(self, trainer: Any) -> list[findings.Finding]:
        """The log gets them after the last epoch, and before that when they are news."""
        state, options = trainer.state, self.validator.job.options
        found = findings.of_cases(getattr(self.validator.state, "mistakes", []), self.validator.plan, options)
        if is_last := state.epoch == state.max_epochs:
            found += findings.of_curves(Run(self.output_dir), state.max_epochs)
            data, dice = self.validator.planner.data, self.validator.state.summary.get("dice", {})
            trained = [data.checked.records[name] for name in map(data.name_of, trainer.loader.dataset.data) if name]
            found += findings.of_classes(dice, trained, self.validator.plan)
        if (subjects := [(finding.kind, finding.classes) for finding in found]) != self.said or is_last:
            findings.log(found)
        self.said = subjects
        return found

    def _after_step(self) -> None:
        if time.monotonic() >= self.due and not heartbeat.stop_reason:
            self._refresh()

    def _on_stop(self) -> None:
        if self.write_seconds < MOST_SECONDS_ON_STOP:
            self._refresh(state="stopped", reason=heartbeat.stop_reason or "on request")

    def _refresh(self, **status: str) -> None:
        began = time.monotonic()
        with clock.measure("saving"), self._harmless():
            write_report(self.output_dir, status=status)
        self.write_seconds = time.monotonic() - began
        self.due = time.monotonic() + max(self.refresh_seconds, self.write_seconds / MOST_SHARE_OF_TIME)
