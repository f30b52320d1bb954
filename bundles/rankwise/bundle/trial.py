"""Timing a running config's own trainer and validation, with nothing written but the cache."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from ignite.engine import Events
from monai.bundle import ConfigParser

from rankwise.core.ranks import world
from rankwise.segmentation.data.data import Data
from rankwise.segmentation.data.survey import Record
from rankwise.segmentation.plan.budget import Cost
from rankwise.segmentation.plan.quick import without_blanks
from rankwise.segmentation.training.self_training import ROUNDS

WARM_UP_STEPS, FEWEST_STEPS = 2, 3
# The first validation also loads code and sets up kernels, which counts only beside a quick one.
REPEATED_UNDER_SECONDS = 2.0


def _slowest(seconds: float) -> float:
    return float(world.gather_numbers([seconds]).max())


def _seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return _slowest(time.monotonic() - began)


class Stopwatch:
    """A handler that ends the training once it has timed steps for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.step_seconds = seconds, 0.0

    def attach(self, trainer: Any) -> None:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)

    def _after_step(self, trainer: Any) -> None:
        if (timed := trainer.state.iteration - WARM_UP_STEPS) <= 0:
            self.began = time.monotonic()
            return
        passed = time.monotonic() - self.began
        self.step_seconds = passed / timed / trainer.loader.batch_scale
        if timed >= FEWEST_STEPS and passed >= self.seconds:
            trainer.terminate()


def time_steps(config: ConfigParser, seconds: float) -> float:
    """Those of one step of the recipe. The config's trainer must have no handlers. All ranks must call this."""
    trainer, watch = config.get_parsed_content("train::trainer"), Stopwatch(seconds)
    job, trainer.state.max_epochs = trainer.job, max(trainer.state.max_epochs, WARM_UP_STEPS + FEWEST_STEPS)
    watch.attach(trainer)
    before = job.precision, job.step
    trainer.run()
    job.precision, job.step = before
    return _slowest(watch.step_seconds)


def cache(config: ConfigParser) -> float:
    """Preprocess the config's cases, and return the seconds that it took."""
    training, validation = (config.get_parsed_content(f"{group}::dataloader") for group in ("train", "validate"))
    return _seconds(lambda: (training.start(), training.prepare(), validation.prepare()))


def _size(records: Iterable[Record]) -> float:
    return float(sum(np.prod(np.multiply(record.cropped_shape, record.spacing)) for record in records))


def _records(data: Data, items: Sequence[Any]) -> list[Record]:
    return [data.checked.records[str(data.name_of(item))] for item in items]


def few_cases(data: Data) -> dict[str, Any]:
    """Overrides that leave each rank two cases to train on and one to validate, and that compile nothing.

    The latter are of average size without their blank margins, since a case's windows are not in proportion to it.
    """
    ranks, group = world.current().size, "training" if data.options.unlabelled and not data.validation else "validation"
    sizes = np.array([_size([one]) for one in without_blanks(_records(data, getattr(data, group)))])
    typical = np.argsort(abs(sizes - sizes.sum() / max(len(sizes), 1)), kind="stable")[:ranks]
    return {
        "epochs": 50,
        "steps_per_epoch": 100,
        "compile": False,
        "train::dataset::data": f"$@data.training[:{2 * ranks}]",
        "validate::dataset::data": f"$[{', '.join(f'@data.{group}[{index}]' for index in typical)}]",
    }


def estimate(config: ConfigParser, seconds: float) -> Cost:
    """What all cases will cost, from a config that has only `few_cases`."""
    data = config.get_parsed_content("data")
    training, validation = (config.get_parsed_content(f"{group}::dataset").data for group in ("train", "validate"))

    def size(items: list[Any]) -> float:
        return _size(_records(data, items))

    def filled(items: list[Any]) -> float:
        return _size(without_blanks(_records(data, items)))

    caching = cache(config) / size([*training, *validation])
    step, validating = time_steps(config, seconds), 0.0
    if validation:
        evaluator = config.get_parsed_content("validate::evaluator")
        if (validating := _seconds(evaluator.run)) < REPEATED_UNDER_SECONDS:
            validating = _seconds(evaluator.run)
        validating /= filled(validation)
    uncached = size([*data.training, *data.validation]) - size([*training, *validation])
    unlabelled = list(data.unlabelled.records.values())
    labelling = len(ROUNDS) * (validating * _size(without_blanks(unlabelled)) + 2 * caching * _size(unlabelled))
    return Cost(step, validating * filled(data.validation), caching * uncached, labelling)
