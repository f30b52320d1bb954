"""Handlers of an evaluator: scoring cases, and writing their predictions."""

import logging
import os
import uuid
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events

from rankwise import owned
from rankwise.core.cache import fingerprint
from rankwise.core.handlers.records import write_records
from rankwise.core.ranks import heartbeat, world
from rankwise.errors import UserError
from rankwise.files import remove_partial_files
from rankwise.segmentation.data import checks, drafts
from rankwise.segmentation.data.images import Volume
from rankwise.segmentation.data.listing import Problem
from rankwise.segmentation.data.masks import PROBABILITIES
from rankwise.segmentation.data.volumes import voxel_ml
from rankwise.segmentation.plan.planner import checkpoints
from rankwise.segmentation.predict import calibration, measures
from rankwise.segmentation.predict.evidence import Evidence
from rankwise.segmentation.report import findings, mistakes, patients, scores, volumes
from rankwise.segmentation.report.outputs import Outputs
from rankwise.segmentation.report.table import Row, refuse_foreign_table, write_table
from rankwise.segmentation.sampling.cases import digest_of, files_of
from rankwise.segmentation.training.evaluator import EvaluationEvents, MaskEvaluator
from rankwise.wording import counted

logger = logging.getLogger(__name__)
MOST_NAMES = 30  # in the log's last line


class Scorer:
    """Scores each case on its own grid, and gathers the rows on all ranks into `state.rows` and `state.summary`.

    `state.mistakes` has how each case went wrong, and `state.calibration` how well that could have been foreseen.
    An evaluation leaves the latter in the plan of weights that have none.

    Args:
        table: also measure surface distances, and lesions if that option is set, and have rank 0 write `cases.csv`.
        tolerance_mm: how far apart two surfaces may be and still count for surface Dice.
    """

    def __init__(self, table: bool = False, tolerance_mm: float = scores.SURFACE_TOLERANCE_MM) -> None:
        self.table = table
        self.tolerance_mm = tolerance_mm
        self.rows: list[Row] = []
        self.mistakes: list[mistakes.Case] = []
        self.evidence: dict[str, dict[str, Any]] = {}
        self.scoring: deque[Future] = deque()

    def attach(self, evaluator: MaskEvaluator) -> None:
        evaluator.loader.reads_truth = True
        if self.table:
            evaluator.add_event_handler(EvaluationEvents.LOADING, self._check_place)
        evaluator.add_event_handler(Events.EPOCH_STARTED, self._begin)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._score)
        evaluator.add_event_handler(EvaluationEvents.CASES_DONE, self._gather)
        evaluator.add_event_handler(Events.EPOCH_COMPLETED, self._write)

    def _check_place(self, evaluator: MaskEvaluator) -> None:
        world.from_leader(lambda: refuse_foreign_table(evaluator.job.output_dir / "cases.csv"))

    def _begin(self, evaluator: MaskEvaluator) -> None:
        self.rows, self.scoring, self.mistakes, self.evidence = [], deque(), [], {}
        self.pool = ThreadPoolExecutor(evaluator.loader.threads, "scorer")

    def _score(self, evaluator: MaskEvaluator) -> None:
        """Beside a GPU, this goes on while the next cases are predicted."""
        case, labels = evaluator.state.output, evaluator.plan.labels
        assert labels is not None
        name, prediction, truth = case["name"], case["pred"].copy(order="K"), case["truth"]
        affine = np.array(case["geometry"]["affine"])
        spacing = Volume(truth[None], affine).spacing if self.table else None
        how = spacing, self.tolerance_mm, voxel_ml(affine), self.table and evaluator.job.options.lesions

        def score() -> list[Row]:
            indices, undrawn = labels.to_indices(prediction), case.get("undrawn", ())
            self.mistakes.append(mistakes.examine(name, indices, truth, labels, affine, undrawn))
            return scores.leave_out(scores.score_case(name, indices, truth, labels, *how), undrawn)

        self.scoring.append(rows := self.pool.submit(score))
        case["scores"] = rows
        if "evidence" in case:
            self.evidence[name] = vars(case["evidence"])
        self._collect(leave=0 if evaluator.job.device.type == "cpu" else evaluator.loader.threads)

    def _collect(self, leave: int) -> None:
        while len(self.scoring) > leave:
            self.rows += self.scoring.popleft().result()
            heartbeat.beat()

    def _gather(self, evaluator: MaskEvaluator) -> None:
        self._collect(leave=0)
        self.pool.shutdown()
        state = evaluator.state
        state.rows = sorted((row for part in world.gather(self.rows) for row in part), key=lambda row: row["case"])
        state.mistakes = sorted((one for part in world.gather(self.mistakes) for one in part), key=lambda c: c["name"])
        state.summary = scores.summarise(state.rows)
        state.metrics["score"] = state.metrics["val_mean_dice"] = state.summary["mean_dice"] or 0.0
        state.key_metric_name = state.key_metric_name or "val_mean_dice"
        evidence = {name: Evidence(**one) for part in world.gather(self.evidence) for name, one in part.items()}
        scored = scores.by_case(state.rows)
        cases = [(evidence[name], scored[name]["dice"]) for name in sorted(evidence)]
        is_fair = cases and not (evaluator.planner.data.scores_seen or evaluator.other_networks)
        state.calibration = calibration.fit(cases, evaluator.plan.patch_size) if is_fair else None

    def _write(self, evaluator: MaskEvaluator) -> None:
        state, folder = evaluator.state, evaluator.job.output_dir
        if self.table and world.current().is_leader:
            write_table(folder / "cases.csv", state.rows)
            patients.write(folder, patients.of_cases(evaluator.planner.data.listing.cases, {*evaluator.loader.names}))
            if not (folder / "run.json").exists():  # else the file is a training run's
                write_records(folder, [{"kind": "validation", "step": 0, "epoch": 0, **state.summary}])
            logger.info("Result: %s. Each case is in %s.", scores.describe(state.summary), folder / "cases.csv")
            findings.log(findings.of_cases(state.mistakes, evaluator.plan, evaluator.job.options))
        if evaluator.job.task == "evaluate" and not evaluator.job.hosted and world.current().is_leader:
            self._supply_record(evaluator)

    def _supply_record(self, evaluator: MaskEvaluator) -> None:
        record, path = evaluator.state.calibration, Path(checkpoints(evaluator.job.options)[0])
        is_wanted = calibration.is_enough(record) and not calibration.is_enough(evaluator.predictor.records[0])
        if is_wanted and calibration.keep([path], evaluator.network.state_dict(), record):
            logger.info("These cases now calibrate the estimated Dice of %s, in the plan beside it.", path)


class PredictionWriter:
    """Each rank writes its cases' files, while it predicts the next. Failures and doubts are listed at the end.

    Inference also writes `volumes.csv` and `review.csv`.

    Args:
        skip_finished: leave out a case whose prediction is there already, from the same model, options and input.
    """

    def __init__(self, skip_finished: bool = False) -> None:
        self.skip_finished = skip_finished
        self.writer = ThreadPoolExecutor(1, "predictions")
        self.writing: Future | None = None

    def attach(self, evaluator: MaskEvaluator) -> None:
        self.evaluator, self.folder = evaluator, evaluator.job.output_dir
        self.measures = evaluator.job.task == "inference"  # an evaluation has its volumes in cases.csv
        evaluator.loader.reads_digest = True
        evaluator.add_event_handler(EvaluationEvents.READY, self._begin)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._write)
        evaluator.add_event_handler(Events.COMPLETED, self._finish)

    def _origin(self, content: str) -> str:
        return fingerprint.digest(self.model, content)

    def _begin(self, evaluator: MaskEvaluator) -> None:
        loader = evaluator.loader
        self.outputs = Outputs(self.folder, evaluator.job.options)
        self.outputs.refuse_inputs(loader.dataset.data)
        self.cases = {case.name: case for case in evaluator.planner.data.listing.cases} if self.skip_finished else {}
        self.model = world.from_leader(self._fingerprint)
        self.problems: list[list[Any]] = []
        self.notes: list[volumes.Note] = []
        self.current, self.finished, found = world.from_leader(self._look_at_folder)
        listed = evaluator.listing_problems if self.skip_finished else []
        self.known_problems = [*listed, *(Problem(*problem) for problem in found)]
        if self.skip_finished:
            loader.skipped = {*self.finished, *(problem.case for problem in self.known_problems if problem.is_error)}
        else:
            checks.raise_errors(self.known_problems)

    def _fingerprint(self) -> str:
        try:
            model = self.evaluator.predictor.fingerprint()
        except fingerprint.NoFingerprint as error:
            logger.info("Part of the model has no fingerprint (%s), so each run predicts every case.", error)
            return uuid.uuid4().hex
        return fingerprint.digest(model, "cine") if self.evaluator.job.options.cine else model

    def _look_at_folder(self) -> tuple[dict[str, list[str]], list[str], list[tuple[str, str, bool]]]:
        """Each case's outputs that are up to date, the cases that need nothing more, and the problems."""
        if self.measures:
            volumes.refuse_foreign_tables(self.folder)
        self.earlier = volumes.read_notes(self.folder, self.model) if self.measures else {}
        current: dict[str, Any] = {}
        finished, problems, unproven, replaced = [], [], [], 0
        for name, item in zip(self.evaluator.loader.names, self.evaluator.loader.dataset.data, strict=True):
            origins = {kind: self.outputs.origin_of(name, kind) for kind in self.outputs.kinds}
            is_there = any(origin != "" for origin in origins.values())
            wanted = self._origin(digest_of(item)) if self.skip_finished and is_there else None
            current[name] = []
            for kind, origin in origins.items():
                path = self.outputs.path(name, kind)
                is_changed = path.exists() and origin is not None and not owned.is_ours(path)
                is_corrected = self.measures and drafts.is_corrected(path, origin, self.evaluator.predictor.labels)
                changed = f"{path} was changed after it was predicted, and is kept."
                if is_corrected and str(path) not in item["image"]:
                    current[name].append(kind)
                    if name in self.cases and drafts.is_of_other_scan(self.folder, self.cases[name]):
                        problems.append((name, f"{changed} Its scan has changed too. Move the mask away.", True))
                    else:
                        problems.append((name, f"{changed} Its volumes are listed as they were predicted.", False))
                elif origin is None or str(path) in item["image"]:
                    problems.append((name, f"{path} exists and is no prediction. Choose another output_dir.", True))
                elif origin == wanted:
                    current[name].append(kind)
                elif is_changed and origin and owned.receipt(path):
                    problems.append((name, f"{changed} Move it away, or choose another output_dir.", True))
                elif is_changed:
                    unproven.append(path)
            replaced += any(origin and kind not in current[name] for kind, origin in origins.items())
            draft = drafts.read(self.folder, name) if self.measures else None
            if draft and (edited := drafts.saved_by_others(self.folder, draft)):
                paths = (self.outputs.path(name, kind) for kind in origins)
                if others := " and ".join(path.name for path in paths if path not in edited):
                    problems.append(
                        (name, f"{others}: this is the model's mask, without your edits in {edited[0].name}.", False)
                    )
            is_measured = not self.measures or self.earlier.get(name, {}).get("origin") == wanted
            if current[name] == self.outputs.kinds and is_measured:
                finished.append(name)
            if name in self.earlier and is_measured:
                self.earlier[name]["images"] = _images(item)  # they may have moved
            heartbeat.safe_point()
        if self.skip_finished and replaced:
            logger.info("Replacing %s of another model, options or scan.", counted(replaced, "prediction"))
        if self.skip_finished or not problems:
            self._make_way(unproven, is_table_stale=len(finished) < len(current))
        return current, finished, problems

    def _make_way(self, unproven: list[Path], is_table_stale: bool) -> None:
        for folder in dict.fromkeys(path.parent for path in unproven):
            paths = [path for path in unproven if path.parent == folder]
            what = counted(len(paths), "earlier prediction is", "earlier predictions are")
            logger.warning("%s damaged or without a receipt, and kept in %s.", what, owned.set_aside(paths))
        remove_partial_files(self.folder / PROBABILITIES)
        if self.measures and is_table_stale:  # a run that is stopped must not leave another model's
            volumes.remove_tables(self.folder)

    def _write(self, evaluator: MaskEvaluator) -> None:
        case = evaluator.state.output
        if "error" in case:
            self.problems.append([case["name"], case["error"], True])
            return
        self._wait()
        self.writing = self.writer.submit(self._save, case)

    def _save(self, case: dict[str, Any]) -> None:
        name, origin, predictor = case["name"], self._origin(case["digest"]), self.evaluator.predictor
        if name in self.cases:
            how = predictor.plan.channels, predictor.labels, predictor.output_coding
            drafts.write(self.folder, self.cases[name], case, *how)
        try:
            for kind in self.outputs.kinds:
                if kind not in self.current[name]:
                    self.outputs.write(case, kind, predictor, self.model, origin)
        except UserError as error:
            self.problems.append([name, str(error), True])
            return
        if self.measures:
            files = [str(self.outputs.path(name, kind).relative_to(self.folder)) for kind in self.outputs.kinds]
            note = {"case": name, "model": self.model, "origin": origin, "images": _images(case["source"])}
            note |= {"files": files, **vars(measures.review(case, predictor.plan, predictor.records))}
            volumes.write_note(self.folder, note)
            self.notes.append(note)
        elif doubt := measures.doubt_about_header(case["geometry"], predictor.plan):
            self.problems.append([name, f"{doubt}.", False])

    def _wait(self) -> None:
        if self.writing:
            self.writing.result()

    def _finish(self, evaluator: MaskEvaluator) -> None:
        self._wait()
        met = sorted(problem for part in world.gather(self.problems) for problem in part)
        problems = [*self.known_problems, *(Problem(*problem) for problem in met)]
        failures = [problem for problem in problems if problem.is_error]
        for problem in problems:
            if not problem.is_error:
                logger.warning("%s", problem)
        notes = self._tabulate({problem.case for problem in failures}) if self.measures else []
        failed = {problem.case for problem in failures}
        kept = {name for name, kinds in self.current.items() if kinds == self.outputs.kinds} - failed
        written, there = len({*evaluator.loader.names} - kept - failed), counted(len(kept), "was", "were")
        logger.info("Wrote %s to %s; %s there already.", counted(written, "prediction"), self.folder, there)
        if notes:
            self._conclude(notes)
        if failures:
            raise UserError(
                f"{len(failures)} of the cases failed. Mend them and run the same command again to finish only those.\n"
                + checks.listed(failures, most=len(failures))
            )

    def _tabulate(self, failed: set[str]) -> list[volumes.Note]:
        new = {note["case"]: note for part in world.gather(self.notes) for note in part}

        def write() -> list[volumes.Note]:
            notes = self.earlier | new
            return volumes.write_tables(self.folder, [notes[name] for name in notes.keys() - failed])

        return world.from_leader(write)

    def _conclude(self, notes: list[volumes.Note]) -> None:
        flagged = {note["case"]: note["flags"] for note in notes if note["flags"]}
        for name, flags in flagged.items():
            logger.warning("%s: %s", name, measures.doubt_of(flags))
        if not all(note["calibrated"] for note in notes):
            logger.warning("%s", measures.UNCALIBRATED)
        names = ", ".join([*flagged][:MOST_NAMES]) + (", ..." if len(flagged) > MOST_NAMES else "")
        count = f"{len(flagged)} of {counted(len(notes), 'case')} {'needs' if len(flagged) == 1 else 'need'} a look"
        logger.info("%s%s. See %s.", count, names and f", worst first: {names}", self.folder / volumes.REVIEW)


def _images(item: dict[str, Any]) -> list[str]:
    return [os.path.abspath(file) for file in files_of(item)]
