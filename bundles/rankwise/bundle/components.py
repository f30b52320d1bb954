"""The job and the data as a config builds them: handed what only its parser knows."""

from collections.abc import Callable
from typing import Any

from rankwise.bundle import opening, parser
from rankwise.core.ranks import job
from rankwise.core.ranks.seeds import set_seeds
from rankwise.errors import Stopped, UserError
from rankwise.segmentation.data import data
from rankwise.segmentation.options import Options


class Data(data.Data):
    """`kind` is labelled, brats, unlabelled or unlabelled_brats. For inference, only BraTS data differs."""

    def __init__(self, options: Options, kind: str = "labelled", for_inference: bool = False) -> None:
        config = parser.current()
        given = [parser.literal_list(id) for id in ("train::dataset::data", "validate::dataset::data")]
        expected = None
        if config and "planner" in config:
            built: dict[str, Any] = config.ref_resolver.resolved_content  # a host may reset the parser later

            def expected() -> data.Expected:
                return (built.get("planner") or config.get_parsed_content("planner")).expected

        super().__init__(options, kind, for_inference, given, expected)


class Job(job.Job):
    """What all components of a run share. `task` is train, evaluate or inference."""

    def __init__(self, options: Options, task: str, backend: str = "auto") -> None:
        super().__init__(options, task, backend)
        self._config = parser.current()
        self.provenance = parser.provenance()
        self.tracking = {id: parser.value_of(id) for id in ("tracking_uri", "experiment_name", "run_name")}

    def describe(self, component: object) -> Any:
        if (config := self._config) is None:
            return None
        if isinstance(component, str):
            return parser.described(config, component)
        built = config.ref_resolver.resolved_content.items()
        ids = (id for id, value in built if value is component and isinstance(config.get(id), dict))
        return next((parser.described(config, id) for id in ids), None)

    def run(self, engine: str, prepare: Callable[[], object] | None = None) -> None:
        """Run the config's `engine`. It is built only after `prepare`, since its network depends on the plan."""
        config = parser.current()
        if config is None:
            raise UserError("Job.run belongs in a config's `run` section. From Python, call the engine's `run`.")
        self.hosted = parser.literal_list("train::dataset::data") is not None
        try:
            with self.open():
                if prepare:
                    prepare()
                    if "active_plan" in config.ref_resolver.resolved_content:  # as `check_properties` leaves it
                        opening.rebuild(config, keep=["options", "job", "data", "planner"])
                set_seeds(self.options.seed)  # the initial weights
                config.get_parsed_content(engine).run()
        except Stopped:
            raise SystemExit(self.stopped_exit_code()) from None
