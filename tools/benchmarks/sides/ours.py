"""rankwise, always through its shipped configs. An overlay adds a stopwatch, or puts a probe in the trainer's place."""

import json
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import monai.bundle
import torch
from ignite.engine import Events
from monai.transforms import Transform

from benchmarks.sides import meters
from rankwise.core.engine import trainer
from rankwise.core.ranks import process, world
from rankwise.core.ranks.resources import has_native_bf16
from rankwise.segmentation.sampling.loaders import PatchLoader
from rankwise.segmentation.training import tuning
from rankwise_tools import catalogue

Task = dict[str, Any]
seen: dict[str, Any] = {}  # how the config's components and the functions below reach each other


class Stopwatch:
    def attach(self, engine: Any) -> None:
        seen["engine"], seen["ends"], seen["steps"] = engine, [], []
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: seen.update(began=time.perf_counter()))
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._after_iteration)
        engine.add_event_handler(Events.COMPLETED, lambda: seen.update(ended=time.perf_counter()))

    def _after_iteration(self, engine: Any) -> None:
        seen["ends"].append(time.perf_counter())
        if step := getattr(engine.state, "last_step", None):
            seen["steps"].append(step)


class Lap:
    """Times the steps after `first` up to `last`, leaving the card to run ahead between them, and ends the run."""

    def __init__(self, first: int, last: int) -> None:
        self.first, self.last = first, last

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.ITERATION_STARTED, self._before_iteration)

    def _before_iteration(self, engine: Any) -> None:
        if engine.state.iteration == self.first:
            seen["began"] = meters.settled_time()
        if engine.state.iteration == self.last:
            seen["ended"] = meters.settled_time()
        if engine.state.iteration == self.last + 1:  # by which the record of `last` is written
            engine.terminate()


class Probe:
    """Fills the training loader's cache, and hands the loader to a measurement."""

    def __init__(self, loader: PatchLoader) -> None:
        self.loader = loader

    @staticmethod
    def watched(prepare: Callable[[], None]) -> Callable[[], None]:
        def start() -> None:
            world.gather(None)
            seen.update(began=time.perf_counter(), idle_mib=meters.data_mib())
            prepare()

        return start

    def run(self) -> None:
        self.loader.prepare()
        seen["result"] = seen["measure"](self.loader)


class Tally(Transform):
    """Notes each case that is preprocessed, in whichever process."""

    def __call__(self, data: Any) -> Any:
        with open(os.environ["RANKWISE_BENCH_TALLY"], "a") as file:
            print(data["name"], file=file)
        return data


def _run(bundle: str, task: str, overlay: dict[str, Any], scratch: str, **options: Any) -> None:
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    folder = Path(scratch, "run" if ranks > 1 else f"run-{os.getpid()}")
    options = {"output_dir": str(folder), "cache_dir": f"{scratch}/cache", **options}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(overlay, file)
        file.flush()
        process.own()  # as a command does
        monai.bundle.run(config_file=catalogue.config_files(bundle, task, overlay=file.name, ranks=ranks), **options)


def _probe(measure: Callable, bundle: str, scratch: str, overlay: dict[str, Any], **options: Any) -> Any:
    seen["measure"] = measure
    overlay = {
        **overlay,
        "probe": {"_target_": f"{__name__}.Probe", "loader": "@train#dataloader"},
        "+imports": [f"$from {__name__} import Probe"],
        "run": ["$@job.run('probe', prepare=Probe.watched(@planner.prepare))"],
    }
    _run(bundle, "train", overlay, scratch, fold="all", device="cpu", num_workers=0, **options)
    return seen["result"]


def _throughput(loader: PatchLoader, seconds: float) -> float:
    with closing(loader.steps(0, 10**9)) as steps:
        return meters.patches_per_second(lambda: next(steps), loader.global_batch_size, seconds)


def _loader_rates(loader: PatchLoader, seconds: float) -> dict[str, float]:
    from rankwise.core.ranks.allocator import tune_process

    tune_process()  # as the trainer does
    whole = _throughput(loader, seconds)
    loader.stages.finish = lambda sample, seed, device: sample  # type: ignore[method-assign]
    return {"patches_per_second": whole, "host_stage_patches_per_second": _throughput(loader, seconds / 4)}


def brats_loader(data: str, scratch: str, seconds: float) -> dict[str, float]:
    options = {"dataset_dir": data, "global_batch_size": 1}
    return _probe(lambda loader: _loader_rates(loader, seconds), "swin_unetr_brats", scratch, {}, **options)


def augmentation(task: Task, scratch: str, seconds: float) -> dict[str, float]:
    return _probe(lambda loader: _loader_rates(loader, seconds), "dynunet_ddp", scratch, {}, **_options(task))


def cold_reads(data: str, scratch: str, side: int) -> dict[str, float]:
    def measure(loader: PatchLoader) -> dict[str, float]:
        with closing(loader.steps(0, 10**9)) as steps:
            result = meters.cold_reads(Path(scratch).rglob("*.case"), lambda: next(steps), len(loader.dataset))
        case = loader.dataset.mapped(0, whole=True)
        return result | {"patch_bytes": side**3 * sum(len(case[k]) * case[k].itemsize for k in ("image", "label"))}

    return _probe(measure, "swin_unetr_brats", scratch, {}, dataset_dir=data, global_batch_size=1, patch_size=side)


def start_up(data: str, scratch: str) -> dict[str, float]:
    """Seconds to check, plan and cache, and this rank's memory once it has read every voxel of every case."""

    def measure(loader: PatchLoader) -> dict[str, float]:
        seconds = time.perf_counter() - seen["began"]
        for index in range(len(loader.dataset)):
            for key in ("image", "label"):
                loader.dataset.mapped(index, whole=True)[key].view("u1").max()
        world.gather(None)  # a share is right only while all ranks hold their pages
        mib = meters.data_mib() - seen["idle_mib"]
        world.gather(None)
        return {"seconds": seconds, "mib": mib}

    os.environ["RANKWISE_BENCH_TALLY"] = f"{scratch}/tally"
    overlay = {"+preprocessing#transforms": [{"_target_": f"{__name__}.Tally"}]}
    return _probe(measure, "swin_unetr_brats", scratch, overlay, dataset_dir=data)


def _options(task: Task) -> dict[str, Any]:
    return {"dataset_dir": task["raw"], "patch_size": task["patch"], "global_batch_size": task["batch"]}


def training(task: Task, scratch: str, steps: int, **options: Any) -> dict[str, Any]:
    overlay = {"network_def#filters": task["filters"], "+train#handlers": [{"_target_": f"{__name__}.Stopwatch"}]}
    schedule = {"fold": "all", "epochs": 1, "steps_per_epoch": meters.WARM_UP_STEPS + steps}
    _run("dynunet_ddp", "train", overlay, scratch, **_options(task), **schedule, **options)
    ends, timed = seen["ends"], seen["steps"][meters.WARM_UP_STEPS :]
    seconds = ends[-1] - ends[meters.WARM_UP_STEPS - 1]
    return {
        **meters.training_result(ends, task["batch"]),
        "data_share": sum(max(step.data_seconds) for step in timed) / seconds,
        "precision": seen["engine"].job.precision,
    }


def in_turns(task: Task, scratch: str, turns: dict[str, Any], **options: Any) -> dict[str, Any]:
    handlers = [{"_target_": f"{__name__}.Stopwatch"}, {"_target_": "benchmarks.sides.turns.Turns", **turns}]
    steps = meters.WARM_UP_STEPS + turns["rounds"] * turns["steps"]
    overlay = {"network_def#filters": task["filters"], "+train#handlers": handlers}
    _run(
        "dynunet_ddp",
        "train",
        overlay,
        scratch,
        **_options(task),
        fold="all",
        epochs=1,
        steps_per_epoch=steps,
        **options,
    )
    return seen["engine"].state.turns  # type: ignore[no-any-return]


def long_run(task: Task, scratch: str, steps: int = 100, **fixed: Any) -> dict[str, Any]:
    """The first steps of a run of the published length, which chooses its own layout and compiling.

    Its precision is the peer's, which also lets it find what `compile_ahead` has compiled.
    """
    options = {**_options(task), "fold": "all", "epochs": 1000, "steps_per_epoch": 250, **fixed}
    if torch.cuda.is_available():
        options["precision"] = "bf16" if has_native_bf16(torch.device("cuda")) else "fp16"
    if meters.begin_on_card(traces="compile" in fixed):
        steps, options = min(steps, 2), {**options, "num_workers": 1, "cpu_kernels": False}
        vars(tuning)["TIMED_DEVICES"], vars(trainer)["EAGER_DEVICES"] = ("cpu",), ()  # treat the CPU as a card
        vars(tuning).update(WARM_UP_PASSES=1, TIMED_PASSES=1)
    # The warm-up also uses up the batches that the workers made while the first step compiled.
    first = 1 + steps // 2
    overlay: dict[str, Any] = {
        "+train#handlers": [{"_target_": f"{__name__}.Lap", "first": first, "last": first + steps}]
    }
    if "filters" in task:
        _run("dynunet_ddp", "train", {**overlay, "network_def#filters": task["filters"]}, scratch, **options)
    else:
        _run("swin_unetr_btcv", "train", overlay, scratch, feature_size=task["feature_size"], **options)
    folder, seconds = Path(scratch, f"run-{os.getpid()}"), seen["ended"] - seen["began"]
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    waits = {record["step"]: record["data_s"] for record in records if record["kind"] == "train"}
    return {
        "patches_per_second": steps * task["batch"] / seconds,
        "data_share": sum(waits[first + step + 1] for step in range(steps)) / seconds,
        "start": json.loads((folder / "run.json").read_text())["starts"][-1],
    }


def compile_ahead(task: Task, scratch: str, channels_last: bool) -> dict[str, Any]:
    """Fills the cache of cases and the compiler's."""
    return dict(long_run(task, scratch, steps=1, channels_last=channels_last, compile=True)["start"])


def inference(images: str, checkpoint: str, scratch: str) -> float:
    overlay = {"+handlers": [{"_target_": f"{__name__}.Stopwatch"}]}
    _run("dynunet_ddp", "inference", overlay, scratch, dataset_dir=images, checkpoint=checkpoint)
    return seen["ended"] - seen["began"]
