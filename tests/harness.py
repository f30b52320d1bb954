"""Running bundles in real processes. They are forked from one that has imported MONAI, which saves seconds each."""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from rankwise_tools import catalogue
from rankwise_tools.arguments import as_flags
from rankwise_tools.running.launch import free_port

TESTS = Path(__file__).parent
ROOT = TESTS.parent
CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = [f"rankwise.segmentation.{name}" for name in ("report.handlers.cases", "plan.swin")]
CONTEXT.set_forkserver_preload(["monai.bundle", "fire", "torch._dynamo", *PRELOADED])

# Small enough for a step to take milliseconds.
TINY = {"epochs": 2, "steps_per_epoch": 5, "global_batch_size": 4, "val_interval": 1, "precision": "fp32"}
TINY_NETWORK = {"network_def#filters": [4, 8, 8, 8, 8, 8]}
SLOW_STEPS = {"+train#handlers": [{"_target_": "parts.Pace", "seconds": 0.3}]}


def _rank(function, arguments, environment, log):
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.path.insert(0, str(TESTS))
    try:
        function(*arguments)
    except Exception:
        sys.excepthook(*sys.exc_info())  # as the interpreter would
        sys.exit(1)


def bundle_main(words):
    """What `python -m monai.bundle` does."""
    import fire
    import monai.bundle

    sys.argv = ["monai.bundle", *words]
    fire.Fire({"run": monai.bundle.run})


def cli_main(words):
    from rankwise_tools.cli import main

    sys.argv = ["rankwise", *words]
    main()


@dataclass
class Job:
    processes: list
    log: Path
    folder: Path | None = None

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def codes(self):
        return [process.exitcode for process in self.processes]

    @property
    def error(self):
        """The last message of a job that failed on every rank."""
        assert all(self.codes) and "rankwise: error: " in self.output, self.output
        return self.output.rpartition("rankwise: error: ")[2]

    def wait(self, timeout=180):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        if None in self.codes:
            for process in self.processes:
                process.kill()
            raise TimeoutError(self.output)
        return self

    def succeed(self):
        assert not any(self.wait().codes), self.output
        return self

    def wait_for_step(self, step):
        wait_until(lambda: len(losses(self.folder)) >= step or any(code is not None for code in self.codes))
        assert len(losses(self.folder)) >= step, self.output
        return self


def wait_until(condition, timeout=120, pause=0.02):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


def start_ranks(function, *arguments, ranks=1, environment=None):
    """Call an importable function in each rank's process. `environment(rank)` may replace the launcher's variables."""
    descriptor, log = tempfile.mkstemp(".log", dir=os.environ["RANKWISE_TEST_LOGS"])
    os.close(descriptor)
    port, processes = free_port(), []
    for rank in range(ranks):
        added = (
            {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port} if ranks > 1 else {}
        )
        added = environment(rank) if environment else added
        variables = os.environ | {name: str(value) for name, value in added.items()}
        processes.append(CONTEXT.Process(target=_rank, args=(function, arguments, variables, log)))
        processes[-1].start()
    return Job(processes, Path(log))


def configs(task="train", bundle="dynunet_ddp", quick=False, overlay=None):
    """`overlay` is a dictionary."""
    files = catalogue.config_files(str(bundle), task, quick)
    if overlay:
        descriptor, path = tempfile.mkstemp(".json", dir=os.environ["RANKWISE_TEST_LOGS"])
        with open(descriptor, "w") as file:
            json.dump(overlay, file)
        files.append(path)
    return files


def start(task, data, output, *, bundle="dynunet_ddp", ranks=1, quick=False, overlay=None, environment=None, **flags):
    """Start a bundle's task as the command line would."""
    flags = {"dataset_dir": data, "output_dir": output, "hang_timeout_seconds": 60, **flags}
    words = ["run", f"--config_file={configs(task, bundle, quick, overlay)!r}", *as_flags(flags)]
    job = start_ranks(bundle_main, words, ranks=ranks, environment=environment)
    job.folder = Path(output)
    return job


def train(data, output, *, overlay=None, **flags):
    """Start a tiny DynUNet run with the full recipe."""
    return start("train", data, output, overlay={**TINY_NETWORK, **(overlay or {})}, **{**TINY, **flags})


def command(*words):
    """Run `rankwise ...` to its end."""
    return start_ranks(cli_main, [str(word) for word in words]).wait()


def records(folder, kind="train"):
    path = Path(folder, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [record for record in map(json.loads, lines) if record["kind"] == kind]


def losses(folder):
    return [record["loss"] for record in records(folder)]


def status(folder):
    return json.loads(Path(folder, "status.json").read_text())


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def mishap(kind, step, tmp_path, rank=0, group="train"):
    """An overlay whose mishap happens only in the first run that uses it."""
    handler = {"_target_": "parts.Mishap", "kind": kind, "step": step, "rank": rank, "once": str(tmp_path / "struck")}
    return {f"+{group}#handlers": [handler]}


def assert_same_run(folder, reference):
    assert [(r["step"], r["loss"], r["lr"]) for r in records(folder)] == [
        (r["step"], r["loss"], r["lr"]) for r in records(reference)
    ]
    assert records(folder, "validation") == records(reference, "validation")
    for name in ("model.pt", "model_final.pt"):
        ours, theirs = (torch.load(run / "models" / name, weights_only=True) for run in (folder, reference))
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    if (reference / "models/plan.json").exists():  # a stock engine's run has none
        ours, theirs = (json.loads((run / "models/plan.json").read_text())["data"] for run in (folder, reference))
        assert ours.get("calibration") == theirs.get("calibration")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
    except psutil.NoSuchProcess:
        return True


def bundle_words(data, output, overlay=None, **flags):
    """What follows `python` to start the run that `train` starts."""
    files = configs(overlay={**TINY_NETWORK, **(overlay or {})})
    flags = {"dataset_dir": data, "output_dir": output, **TINY, **flags}
    return ["-m", "monai.bundle", "run", f"--config_file={files!r}", *as_flags(flags)]
