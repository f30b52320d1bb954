"""Handlers that load and save a network's weights."""

import logging
import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from ignite.engine import Events
from torch import nn

from rankwise import owned
from rankwise.core.handlers.checkpoints import refuse_unless_finite, snapshot
from rankwise.core.ranks import world
from rankwise.core.ranks.clock import clock
from rankwise.described import values_of
from rankwise.errors import UserError
from rankwise.files import serialise
from rankwise.segmentation.networks.weights import load_weights, read_weights
from rankwise.segmentation.plan.build import describe_network
from rankwise.segmentation.predict import calibration
from rankwise.segmentation.training.average import WeightAverage
from rankwise.segmentation.training.transfer import Transfer
from rankwise.segmentation.training.validator import best_epoch

logger = logging.getLogger(__name__)


class PretrainedLoader:
    """Starts training from the weights at `path`, if any. They must not lie in the run's own `models_dir`.

    On an engine that has a `plan`, channels and classes are matched by name.
    """

    def __init__(self, network: nn.Module, path: str | None, models_dir: str | os.PathLike | None = None) -> None:
        self.network, self.path, self.models_dir = network, path, models_dir

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.STARTED, self._load)

    def _load(self, engine: Any) -> None:
        if not (path := self.path) or engine.state.iteration:
            return
        if self.models_dir and Path(path).resolve().parent == Path(self.models_dir).resolve():
            raise UserError(f"This run would overwrite its own pretrained weights, {path}. Choose another output_dir.")
        weights, rearranged = read_weights(path), None
        if plan := getattr(engine, "plan", None):
            describe = partial(self._describe, engine.job)
            rearranged = Transfer(self.network, weights, plan, engine.job.options, describe).rearranged()
        logger.info("Pretrained weights: %s", load_weights(self.network, weights, exact=False, rearranged=rearranged))

    def _describe(self, job: Any) -> dict[str, Any]:
        return describe_network(self.network, config=values_of(job.describe("network_def")))


class ModelSaver:
    """Rank 0 writes the last weights to `model_final.pt`, and the best by `Validator`'s scores to `model.pt`.

    Weights that were validated get their calibration into the plan beside them.
    """

    def __init__(self, network: nn.Module, folder: str | os.PathLike, average: WeightAverage | None = None) -> None:
        self.network, self.folder, self.average = network, Path(folder), average

    def attach(self, engine: Any) -> None:
        if world.current().is_leader:
            engine.add_event_handler(Events.EPOCH_COMPLETED, self._save_if_validated)
            engine.add_event_handler(Events.COMPLETED | Events.INTERRUPT, self._save_last)
            engine.add_event_handler(Events.COMPLETED, lambda: logger.info("Models are in %s.", self.folder))

    def _save_if_validated(self, engine: Any) -> None:
        if engine.state.epoch in (scores := getattr(engine.state, "scores", {})):
            self._save(engine.state.epoch == best_epoch(scores), getattr(engine.state, "calibration", None))

    def _save_last(self, engine: Any) -> None:
        if engine.state.iteration:
            self._save(is_best=not getattr(engine.state, "scores", {}))

    def _save(self, is_best: bool, record: calibration.Record | None = None) -> None:
        with clock.measure("saving"), self.average.applied() if self.average else nullcontext():
            weights = refuse_unless_finite(snapshot(self.network.state_dict()))
            content, names = serialise(weights), ("model.pt", "model_final.pt") if is_best else ("model_final.pt",)
            self.folder.mkdir(parents=True, exist_ok=True)
            for name in names:
                owned.write(self.folder / name, content)
            calibration.keep([self.folder / name for name in names], weights, record)
