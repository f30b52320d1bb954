"""Handlers that load and save a network's weights."""

import logging
from dataclasses import replace
from pathlib import Path

from ignite.engine import Events
from torch import nn

from rankwise import owned
from rankwise.core.engine.trainer import Trainer, TrainingEvents
from rankwise.core.handlers.checkpoints import serialise, snapshot_weights
from rankwise.core.ranks import world
from rankwise.core.ranks.job import MODEL_FILES
from rankwise.described import values_of
from rankwise.errors import UserError
from rankwise.files import remove_partial_files
from rankwise.segmentation.networks.weights import load_weights, read_weights
from rankwise.segmentation.plan.build import describe_network
from rankwise.segmentation.training.gentle_start import GentleStart
from rankwise.wording import counted

logger = logging.getLogger(__name__)


class PretrainedLoader:
    """Starts training from the option `pretrained`; from a masked autoencoder, gently."""

    def attach(self, trainer: Trainer) -> None:
        trainer.add_event_handler(Events.STARTED, self._load)

    def _load(self, trainer: Trainer) -> None:
        path = trainer.job.options.pretrained
        if not path or trainer.state.iteration:
            return
        if Path(path).resolve().parent == trainer.job.models_dir.resolve():
            raise UserError(f"This run would overwrite its own pretrained weights, {path}. Choose another output_dir.")
        weights = read_weights(path)
        logger.info("Pretrained weights: %s", load_weights(trainer.network, weights, exact=False))
        if weights.is_autoencoder:
            start = trainer.gentle_start = GentleStart.of(trainer.job.options, after_autoencoder=True)
            logger.info(
                "They are a masked autoencoder's encoder, so the rate rises over %s (warmup_share) to %g times the "
                "schedule's (finetune_lr_factor).",
                *(counted(start.warmup_steps(trainer.total_steps), "step"), start.lr_factor),
            )


class ModelSaver:
    """Rank 0 writes `models/`: the plan, the best weights and the last. Also the split, beside it."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network

    def attach(self, trainer: Trainer) -> None:
        self.description = describe_network(self.network, config=values_of(trainer.job.describe("network_def")))
        own = trainer.preprocessing
        self.chain = getattr(trainer.state, "validation_preprocessing", own).recorded(trainer.job.describe, own)
        if world.current().is_leader:
            trainer.add_event_handler(TrainingEvents.READY, self._save_plan)
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self._save_if_validated)
            trainer.add_event_handler(Events.COMPLETED | Events.INTERRUPT, self._save_last)

    def _save_plan(self, trainer: Trainer) -> None:
        folder = trainer.job.models_dir
        folder.mkdir(parents=True, exist_ok=True)
        remove_partial_files(folder)
        found = [path for path in map(folder.joinpath, MODEL_FILES) if path.exists()]
        if not (trainer.state.is_resumed or trainer.state.iteration) and any(path.suffix == ".pt" for path in found):
            logger.warning("%s held another run's model, which is now in %s.", folder, owned.set_aside(found))
        plan = replace(trainer.plan, network=self.description, chain=self.chain)
        owned.write(folder / "plan.json", plan.text().encode(errors="surrogateescape"))
        owned.write_json(trainer.job.output_dir / "split.json", trainer.split)

    def _save_if_validated(self, trainer: Trainer) -> None:
        scores, epoch = trainer.state.scores, trainer.state.epoch
        if epoch in scores:
            self._save(trainer, is_best=epoch == max(scores, key=scores.get))

    def _save_last(self, trainer: Trainer) -> None:
        if trainer.state.iteration:
            self._save(trainer, is_best=not trainer.state.scores)

    def _save(self, trainer: Trainer, is_best: bool) -> None:
        with trainer.job.clock.measure("saving"), trainer.average.applied():
            weights = serialise(snapshot_weights(self.network))
            trainer.job.models_dir.mkdir(exist_ok=True)
            for name in MODEL_FILES[0 if is_best else 1 : 2]:
                owned.write(trainer.job.models_dir / name, weights)
