"""`minutes`: choosing a recipe and its length once, by timing, and holding to that choice from then on."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from monai.bundle import ConfigParser

from rankwise import schema
from rankwise.bundle import trial
from rankwise.bundle.opening import put
from rankwise.bundle.recipes import Recipes, quietly
from rankwise.core.ranks import heartbeat, world
from rankwise.errors import UserError
from rankwise.files import write_json
from rankwise.reading import read_json
from rankwise.segmentation.plan.budget import LENGTH, Cost, schedule
from rankwise.segmentation.training.batch_scale import ADJUSTABLE

logger = logging.getLogger(__name__)
Budget = dict[str, Any]  # the plan's field of that name

SCHEDULE = (*LENGTH, "val_interval")
# Shares of the budget: what is planned for, and how long the steps of a candidate and of the choice are timed.
USED, FIRST_TIMING, LAST_TIMING = 0.98, 0.003, 0.025
LONGEST_TIMING_SECONDS = 60
DEARER = 1.5  # a recipe's step takes at least so many of the one before it
ENDING_SECONDS = 5  # for the last checkpoint and the report
SPARE = 1.25  # in the least budget that is offered, since the next start will be timed anew


class Fitting:
    def __init__(self, job: Any, config: ConfigParser) -> None:
        self.job, self.config, self.recipes = job, config, Recipes(config, job.options)
        self.planner = config.get_parsed_content("planner")
        self.given = {name: getattr(job.options, name) for name in SCHEDULE if name in self.recipes.users}
        self.is_fixed, self.may_scale = self.given.keys() >= {*LENGTH}, False
        self.start_up = self._passed()
        data = self.planner.data  # doubts about it are told only once, so not in a quiet trial
        len([*data.validation, *data.unlabelled.cases])

    def use(self, budget: Budget) -> None:
        chosen = {name: budget[name] for name in (*SCHEDULE, "batch_scale") if name in budget}
        self.recipes.use(budget["recipe"], chosen)
        self.planner.budget = budget

    def _try(self, name: str, overrides: dict[str, Any]) -> None:
        """The user's handlers too must not see a trial."""
        self.recipes.use(name, overrides)
        put(self.config, "train::handlers", [])
        put(self.config, "validate::handlers", [{"_target_": "rankwise.Scorer"}] if self.planner.data.labelled else [])
        self.planner.prepare()
        self.recipes.rebuild()

    def _steps_per_epoch(self) -> int:
        return int(self.config.get_parsed_content("train::dataloader").steps_per_epoch)

    def _passed(self) -> float:
        return float(world.from_leader(lambda: time.time() - self.job.started))

    def _timing(self, share: float) -> float:
        return min(LONGEST_TIMING_SECONDS, share * 60 * self.job.options.minutes)

    def _may_scale(self) -> bool:
        is_free = world.current().size > 1 and self.planner.data.labelled and "batch_scale" not in self.config
        return bool(is_free and isinstance(self.config.get_parsed_content("optimizer"), ADJUSTABLE))

    def _left(self, cost: Cost) -> float:
        """Seconds. Where runs share a fit, each is also scored by a command of its own."""
        scoring = self.start_up + cost.validation if self.job.options.budget_file else 0
        return float(USED * 60 * self.job.options.minutes - self._passed() - ENDING_SECONDS - scoring)

    def _settle_epoch(self) -> None:
        if "steps_per_epoch" in self.given:  # `auto` depends on the recipe's batch
            self.given["steps_per_epoch"] = self._steps_per_epoch()

    def _least_steps(self, name: str, scale: int, most: int) -> int:
        worthwhile = self.recipes.all[name]["least_steps"] * scale
        return int(most if self.is_fixed else min(most, max(worthwhile, *map(self.given.get, LENGTH, (1, 1)))))

    def _too_little(self, cost: Cost, least: int, lack: float) -> UserError:
        minutes = self.job.options.minutes
        enough = math.ceil(10 * SPARE * (minutes + lack / 60)) / 10
        each = " for each job that a slot runs in turn" if self.job.options.budget_file else ""
        return UserError(
            f"minutes is {minutes:g}, which is too little for this data on these devices: after starting, "
            f"caching takes about {cost.caching:.0f} s, {least} steps {least * cost.step:.0f} s and "
            f"prediction {cost.validation + cost.labelling:.0f} s. Pass --minutes {enough:g} or more{each}."
        )

    def _choose(self, most: int) -> tuple[str, Cost, int]:
        """The costliest recipe that gets its least steps, with its cost and its `batch_scale`.

        Ranks that would sit out enlarge the batch instead, which leaves the optimiser about as many steps.
        """
        chosen: tuple[str, Cost, int] | None = None
        for name in self.recipes.all:
            if chosen and chosen[1].steps(self._left(chosen[1])) < self._least_steps(name, chosen[2], most) * DEARER:
                break  # not even the cheaper recipe would get so far
            self._try(name, trial.few_cases(self.planner.data) | self._scaling("auto"))
            cost = trial.estimate(self.config, self._timing(FIRST_TIMING))
            scale = self.config.get_parsed_content("train::dataloader").batch_scale
            least = self._least_steps(name, scale, most)
            if (lack := cost.seconds(least) + self._timing(LAST_TIMING) - self._left(cost)) > 0:
                if chosen:
                    break
                raise self._too_little(cost, least, lack)
            chosen = name, cost, scale
        assert chosen
        return chosen

    def _scaling(self, scale: int | str) -> dict[str, Any]:
        return {"batch_scale": scale} if self.may_scale and scale != 1 else {}

    def fit(self) -> Budget:
        """The recipe, for as many steps as there is time, but no more than the full recipe's own."""
        self.recipes.use(full := list(self.recipes.all)[-1], {})
        self.planner.prepare()
        self.recipes.rebuild()
        self._settle_epoch()
        self.may_scale = not self.is_fixed and self._may_scale()
        own_schedule = {name: getattr(self.job.options, name) for name in SCHEDULE}
        is_bounded = self.is_fixed or not (self.recipes.is_quick or self.given.keys() & {*LENGTH})
        most = self.job.options.epochs * self._steps_per_epoch() if is_bounded else 10**9

        name, cost, scale = self._choose(most)
        self._try(name, schedule(cost, self._left(cost) - cost.caching, most, self.given, scale) | self._scaling(scale))
        self._settle_epoch()
        trial.cache(self.config)
        cost = replace(cost, step=trial.time_steps(self.config, self._timing(LAST_TIMING)), caching=0)
        left = self._left(cost)
        fitted = schedule(cost, left, most, self.given, scale)
        if name == full and cost.steps(left) > most:
            fitted, scale = own_schedule, scale if cost.steps(left) < most * scale else 1
        return {"minutes": self.job.options.minutes, "recipe": name, **fitted, **self._scaling(scale)}


@contextmanager
def _alone_with(path: Path) -> Iterator[None]:
    """While another run is fitting, this one waits."""
    with ExitStack() as cleanup:

        def acquire() -> bool:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                return bool(cleanup.enter_context(FileLock(f"{path}.lock").acquire(timeout=1)))
            except Timeout:
                return False

        while not world.from_leader(acquire):
            world.together(heartbeat.safe_point)
        yield


def _shared(fitting: Fitting, path: Path) -> Budget:
    with _alone_with(path):
        if budget := world.from_leader(lambda: path.is_file() and read_json(path)):
            schema.validate(budget, "budget", path)
            if budget["minutes"] != (asked := fitting.job.options.minutes):
                before = budget["minutes"]
                raise UserError(f"{path} gives each run {before:g} minutes, not {asked:g}. Choose another output_dir.")
            return dict(budget)
        with quietly():
            budget = fitting.fit()
        world.from_leader(lambda: write_json(path, budget))
        return budget


def apply(job: Any, config: ConfigParser, earlier: Budget | None) -> None:
    """Make the config that of the `earlier` fit, or else of a new one. All ranks must call this."""
    fitting, path = Fitting(job, config), job.options.budget_file
    if earlier:
        budget = earlier
    elif path:
        budget = _shared(fitting, Path(path))
    else:
        logger.info("Timing a few steps, to fit the run to --minutes %g.", job.options.minutes)
        with quietly():
            budget = fitting.fit()
    fitting.use(budget)
    with quietly():
        fitting.planner.prepare()
        fitting.recipes.rebuild()
        network, loader = (config.get_parsed_content(id) for id in ("network_def", "train::dataloader"))
    plan, weights = fitting.planner.plan(), sum(parameter.numel() for parameter in network.parameters())
    logger.info(
        "Fitted to --minutes %g: the %s recipe, with spacing %s, patch %s, %.2g million weights and %d steps.",
        *(budget["minutes"], budget["recipe"], plan.spacing_text, plan.patch_size, weights / 1e6),
        job.options.epochs * loader.steps_per_epoch,
    )
