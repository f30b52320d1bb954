"""The job and the data as a config builds them: handed what only its parser knows."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from rankwise import migrations, owned
from rankwise.bundle import callers, opening, parser
from rankwise.core.ranks.job import Job
from rankwise.core.ranks.seeds import set_seeds
from rankwise.errors import UserError
from rankwise.segmentation.data import data
from rankwise.segmentation.options import Options, models_dir
from rankwise.segmentation.plan import resuming


class Data(data.Data):
    """`kind` is labelled, brats, unlabelled or unlabelled_brats. For inference, only BraTS data differs."""

    def __init__(self, options: Options, kind: str = "labelled", for_inference: bool = False) -> None:
        config = callers.current()
        given = [parser.literal_list(id) for id in ("train::dataset::data", "validate::dataset::data")]
        expected = None
        if config and "planner" in config:
            built: dict[str, Any] = config.ref_resolver.resolved_content  # a host may reset the parser later

            def expected() -> data.Expected:
                return (built.get("planner") or config.get_parsed_content("planner")).expected

        super().__init__(options, kind, for_inference, given, expected)


class BundleJob(Job):
    """What all components of one of our bundles share. `task` is train, evaluate or inference."""

    def __init__(self, options: Options, task: str, backend: str = "auto") -> None:
        limits = options.resume, options.max_minutes, options.hang_timeout_seconds
        super().__init__(options.output_dir, options.device, backend, options.precision, *limits)
        self.options, self.task, self.num_workers, self.hosted = options, task, options.num_workers, True
        self.models_dir = models_dir(options)
        self._config = callers.current()
        self.provenance = parser.provenance()  # for `run.json`
        self.tracking = {id: parser.value_of(id) for id in ("tracking_uri", "experiment_name", "run_name")}

    def found_run(self, status: Path, task: str) -> None:
        if not owned.receipt(status):
            migrations.take_over_files(status, self.models_dir, task)

    def describe(self, component: object) -> Any:
        """The config that built `component`, or that of an id, as `rankwise.described` has it, or None."""
        if (config := self._config) is None:
            return None
        if isinstance(component, str):
            return parser.described(config, component)
        built = config.ref_resolver.resolved_content.items()
        ids = (id for id, value in built if value is component and isinstance(config.get(id), dict))
        return next((parser.described(config, id) for id in ids), None)

    def run(self, engine: str, prepare: Callable[[], object] | None = None) -> None:
        """Run the config's `engine`. It is built only after `prepare`, since its network depends on the plan."""
        config = callers.current()
        if config is None:
            raise UserError("Job.run belongs in a config's `run` section. From Python, call the engine's `run`.")
        self.hosted = parser.literal_list("train::dataset::data") is not None
        with self.open():
            if self.task == "train":
                migrations.refuse_old_wiring(config.get())
                self._fit_to_minutes(config)
            if prepare:
                prepare()
                if "active_plan" in config.ref_resolver.resolved_content:  # as `check_properties` leaves it
                    opening.rebuild(config, keep=["options", "job", "data", "planner"])
            set_seeds(self.options.seed)  # the initial weights
            config.get_parsed_content(engine).run()

    def _fit_to_minutes(self, config: ConfigParser) -> None:
        if not self.hosted and ((earlier := resuming.earlier_budget(self.options)) or self.options.minutes):
            from rankwise.bundle import minutes

            minutes.apply(self, config, earlier)
            self.provenance = parser.provenance()
