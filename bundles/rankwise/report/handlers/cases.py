"""Handlers of an evaluator: scoring cases, and writing their predictions."""

import logging
import uuid
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events

from rankwise import owned
from rankwise.data import checks
from rankwise.data.images import Volume
from rankwise.data.listing import Problem
from rankwise.errors import UserError
from rankwise.report import scores
from rankwise.report.metrics import write_records
from rankwise.report.predictions import origin_of, write_prediction
from rankwise.runtime import pulse, world
from rankwise.runtime.spread import Progress
from rankwise.store import fingerprint
from rankwise.train.engine.evaluator import EvaluationEvents, Evaluator
from rankwise.train.sampling.cases import digest_of
from rankwise.wording import counted

logger = logging.getLogger(__name__)


class Scorer:
    """Scores each case on its own grid, and gathers the rows on all ranks into `state.rows` and `state.summary`.

    Args:
        table: also measure surface distances, and have rank 0 write `cases.csv`.
        tolerance_mm: how far apart two surfaces may be and still count for surface Dice.
    """

    def __init__(self, table: bool = False, tolerance_mm: float = scores.SURFACE_TOLERANCE_MM) -> None:
        self.table = table
        self.tolerance_mm = tolerance_mm
        self.rows: list[scores.Row] = []
        self.scoring: deque[Future] = deque()

    def attach(self, evaluator: Evaluator) -> None:
        evaluator.loader.reads_truth = True
        if self.table:
            evaluator.add_event_handler(EvaluationEvents.LOADING, self._check_place)
        evaluator.add_event_handler(Events.EPOCH_STARTED, self._begin)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._score)
        evaluator.add_event_handler(EvaluationEvents.CASES_DONE, self._gather)
        evaluator.add_event_handler(Events.EPOCH_COMPLETED, self._write)

    def _check_place(self, evaluator: Evaluator) -> None:
        world.from_leader(lambda: scores.refuse_foreign_table(evaluator.job.output_dir / "cases.csv"))

    def _begin(self, evaluator: Evaluator) -> None:
        self.rows, self.scoring = [], deque()
        self.pool = ThreadPoolExecutor(evaluator.loader.threads, "scorer")

    def _score(self, evaluator: Evaluator) -> None:
        """Beside a GPU, this goes on while the next cases are predicted."""
        case, labels = evaluator.state.output, evaluator.plan.labels
        assert labels is not None
        name, prediction, truth = case["name"], case["pred"].copy(order="K"), case["truth"]
        spacing = Volume(truth[None], np.array(case["geometry"]["affine"])).spacing if self.table else None

        def score() -> list[scores.Row]:
            return scores.score_case(name, labels.to_indices(prediction), truth, labels, spacing, self.tolerance_mm)

        self.scoring.append(rows := self.pool.submit(score))
        case["scores"] = rows
        self._collect(leave=0 if evaluator.job.device.type == "cpu" else evaluator.loader.threads)

    def _collect(self, leave: int) -> None:
        while len(self.scoring) > leave:
            self.rows += self.scoring.popleft().result()
            pulse.beat()

    def _gather(self, evaluator: Evaluator) -> None:
        self._collect(leave=0)
        self.pool.shutdown()
        state = evaluator.state
        state.rows = sorted((row for part in world.gather(self.rows) for row in part), key=lambda row: row["case"])
        state.summary = scores.summarise(state.rows)
        state.metrics["score"] = state.metrics["val_mean_dice"] = state.summary["mean_dice"] or 0.0
        state.key_metric_name = state.key_metric_name or "val_mean_dice"

    def _write(self, evaluator: Evaluator) -> None:
        state, folder = evaluator.state, evaluator.job.output_dir
        if self.table and world.current().is_leader:
            scores.write_table(folder / "cases.csv", state.rows)
            if not (folder / "run.json").exists():  # else the file is a training run's
                write_records(folder, [{"kind": "validation", "step": 0, "epoch": 0, **state.summary}])
            logger.info("Result: %s. Each case is in %s.", scores.describe(state.summary), folder / "cases.csv")


class PredictionWriter:
    """Each rank writes its cases' `<case>.nii.gz`, while it predicts the next. Failures are listed at the end.

    Args:
        skip_finished: leave out a case whose prediction is there already, from the same model, options and input.
    """

    def __init__(self, skip_finished: bool = False) -> None:
        self.skip_finished = skip_finished
        self.writer = ThreadPoolExecutor(1, "predictions")
        self.writing: Future | None = None

    def attach(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        evaluator.loader.reads_digest = True
        evaluator.add_event_handler(EvaluationEvents.READY, self._begin)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._write)
        evaluator.add_event_handler(Events.COMPLETED, self._finish)

    def _path(self, name: str) -> Path:
        return self.evaluator.job.output_dir / f"{name}.nii.gz"

    def _origin(self, content: str) -> str:
        return fingerprint.digest(self.model, content)

    def _begin(self, evaluator: Evaluator) -> None:
        loader = evaluator.loader
        self.model = world.from_leader(self._fingerprint)
        self.problems: list[list[Any]] = []
        self.finished, refused = world.from_leader(self._look_at_folder)
        listed = evaluator.listing_problems if self.skip_finished else []
        self.known_problems = [*listed, *(Problem(*problem) for problem in refused)]
        if self.skip_finished:
            loader.skipped = {*self.finished, *(problem.case for problem in self.known_problems if problem.is_error)}
        else:
            checks.raise_errors(self.known_problems)
        self.progress = Progress("Predicting", len({*loader.names} - loader.skipped))

    def _fingerprint(self) -> str:
        try:
            return self.evaluator.predictor.fingerprint()
        except fingerprint.NoFingerprint as error:
            logger.info("Part of the model has no fingerprint (%s), so each run predicts every case.", error)
            return uuid.uuid4().hex

    def _look_at_folder(self) -> tuple[list[str], list[tuple[str, str]]]:
        finished, refused, unproven = [], [], []
        for name, item in zip(self.evaluator.loader.names, self.evaluator.loader.dataset.data, strict=True):
            origin = origin_of(path := self._path(name))
            if origin is None or str(path) in item["image"]:
                refused.append((name, f"{path} exists and is no prediction. Choose another output_dir."))
            elif origin and self.skip_finished and origin == self._origin(digest_of(item)):
                finished.append(name)
            elif path.exists() and not owned.is_ours(path):
                if origin and owned.receipt(path):
                    remedy = "Move it away, or choose another output_dir."
                    refused.append((name, f"{path} was changed after it was predicted, and is kept. {remedy}"))
                else:
                    unproven.append(path)
            pulse.safe_point()
        if unproven and (self.skip_finished or not refused):
            what = counted(len(unproven), "earlier prediction is", "earlier predictions are")
            logger.warning("%s damaged or without a receipt, and kept in %s.", what, owned.set_aside(unproven))
        return finished, refused

    def _write(self, evaluator: Evaluator) -> None:
        case = evaluator.state.output
        self.progress.advance()
        if "error" in case:
            self.problems.append([case["name"], case["error"], True])
            return
        if doubt := evaluator.predictor.doubt_about(case):
            self.problems.append([case["name"], doubt, False])
        self._wait()
        self.writing = self.writer.submit(self._save, case)

    def _save(self, case: dict[str, Any]) -> None:
        mask = self.evaluator.predictor.mask_of(case)
        affine, header = np.array(case["geometry"]["affine"]), case["geometry"].get("header")
        write_prediction(
            self._path(case["name"]), np.asarray(mask.dataobj), affine, self._origin(case["digest"]), header
        )

    def _wait(self) -> None:
        if self.writing:
            self.writing.result()

    def _finish(self, evaluator: Evaluator) -> None:
        self._wait()
        self.progress.close()
        met = sorted(problem for part in world.gather(self.problems) for problem in part)
        problems = [*self.known_problems, *(Problem(*problem) for problem in met)]
        failures = [problem for problem in problems if problem.is_error]
        for problem in problems:
            if not problem.is_error:
                logger.warning("%s", problem)
        written = self.progress.total - sum(is_error for _, _, is_error in met)
        there = counted(len(self.finished), "was", "were")
        logger.info(
            "Wrote %s to %s; %s there already.", counted(written, "prediction"), evaluator.job.output_dir, there
        )
        if failures:
            raise UserError(
                f"{len(failures)} of the cases failed. Mend them and run the same command again to finish only those.\n"
                + checks.listed(failures, most=len(failures))
            )
