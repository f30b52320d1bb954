"""Starting the ranks of one job on this machine.

torchrun dies of SIGUSR1, exits with an error after passing SIGTERM on, and cannot say that a run was stopped.
"""

import codecs
import json
import locale
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TextIO

from rankwise.core.ranks.heartbeat import EXIT_STOPPED, STOP_SIGNALS
from rankwise.errors import UserError
from rankwise_tools import catalogue
from rankwise_tools.arguments import as_flags, as_override, count
from rankwise_tools.outcomes import Stopped
from rankwise_tools.terminal import close, typed

# After one rank has failed, how long the others may take to leave by themselves.
GRACE_SECONDS = 10.0


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def bundle_command(configs: Sequence[str], overrides: dict[str, Any]) -> list[str]:
    quiet = ["-W", "ignore:parsing config_file"]  # MONAI's notice about trusting configs, once for each rank
    return [
        sys.executable,
        *quiet,
        "-m",
        "monai.bundle",
        "run",
        f"--config_file={list(configs)!r}",
        *as_flags({name: as_override(name, value) for name, value in overrides.items()}),
    ]


def as_typed(command: Sequence[str], ranks: int) -> str:
    """The line with which a person would do what `bundle_command` does on that many ranks."""
    start = "python" if ranks == 1 else f"torchrun --standalone --nproc_per_node {ranks}"
    words = [start, "-m monai.bundle run"]
    for flag, _, value in (word.partition("=") for word in command[command.index("run") + 1 :]):
        is_list = re.fullmatch(r"\[[\w /.,'+-]*\]", value)  # more readable in double quotes
        words += [shlex.quote(flag) + ("=" if value.startswith("-") else " ")]
        words[-1] += f'"{value}"' if is_list else shlex.quote(value)
    return " ".join(words)


def gpu_count() -> int:
    """Asked in another process, so that a launcher does not hold torch in memory for as long as its job lasts."""
    if torch := sys.modules.get("torch"):
        return int(torch.cuda.device_count())
    probe = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True).stdout)


@contextmanager
def on_stop_signals(handle: Callable[[int], object]) -> Iterator[None]:
    """Only the main thread gets signals."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda number, _: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def _output(path: Path, copy: TextIO | None) -> Iterator[tuple[IO[bytes] | None, Callable[[], None]]]:
    """Where ranks write, and a function that passes on what is new. A notebook's output is not its process's."""
    if sys.stdout is sys.__stdout__ and copy is None:
        print(end="", flush=True)
        yield None, lambda: None
        return
    decoder = codecs.getincrementaldecoder(locale.getpreferredencoding(False))("replace")
    with open(path, "ab") as file, open(path, "rb") as written:

        def pass_on() -> None:
            text = decoder.decode(written.read())
            for stream in filter(None, (sys.stdout, copy) if text else ()):
                print(text, end="", file=stream, flush=True)

        yield file, pass_on


def run_job(
    command: Sequence[str], ranks: int, environment: Mapping[str, str] | None = None, copy: TextIO | None = None
) -> None:
    """Run `command` as each rank, and pass stop signals on. `copy` also gets their output. A failure is raised."""
    shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    shared |= {"RANKWISE_LAUNCHER": os.getpid(), **(environment or {})}
    processes: list[subprocess.Popen] = []
    stops: list[int] = []
    with (
        on_stop_signals(stops.append),
        tempfile.TemporaryDirectory() as folder,
        _output(Path(folder, "output"), copy) as (output, pass_on),
    ):
        try:
            for rank in range(ranks):
                own = {"RANK": rank, "LOCAL_RANK": rank, "TORCHELASTIC_ERROR_FILE": Path(folder, f"{rank}.json")}
                variables = os.environ | {name: str(value) for name, value in {**shared, **own}.items()}
                processes.append(subprocess.Popen(command, env=variables, stdout=output, stderr=output))
            first = _wait(processes, stops, pass_on)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        # A rank that a stop signal killed was still starting up, and had nothing to save.
        if first is not None and not (stops and -processes[first].returncode in STOP_SIGNALS):
            raise UserError(_cause(Path(folder), first, processes[first].returncode))
    if any(process.returncode for process in processes):
        raise Stopped(by_keyboard=signal.SIGINT in stops)


def run_ranks(command: Sequence[str], ranks: int) -> int:
    """`run_job` as an exit status: 0, 75 for a stopped job, or 1."""
    try:
        run_job(command, ranks)
    except Stopped:
        return EXIT_STOPPED
    except UserError as error:
        print(f"\nrankwise: error: {error}", file=sys.stderr)
        return 1
    return 0


def _wait(processes: Sequence[subprocess.Popen], stops: list[int], pass_on: Callable[[], None]) -> int | None:
    """Wait for all ranks, or for one to fail and the grace to pass. Return the rank that failed first."""
    first, deadline, passed_on = None, float("inf"), 0
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        pass_on()
        failed = [rank for rank, code in enumerate(codes) if code not in (None, 0, EXIT_STOPPED)]
        if failed and first is None:
            first, deadline = min(failed, key=lambda rank: codes[rank] or 0), time.monotonic() + GRACE_SECONDS
        if None not in codes:
            break
        for number in stops[passed_on:]:
            passed_on += 1
            for process in processes:
                process.send_signal(signal.SIGTERM if number == signal.SIGINT else number)
        time.sleep(0.05)
    return first


def _cause(folder: Path, rank: int, code: int) -> str:
    if code < 0:
        hint = " If the system killed it, it ran out of memory." if code == -signal.SIGKILL else ""
        return f"Rank {rank} was killed by {signal.Signals(-code).name}.{hint} Run the same command again to continue."
    with suppress(OSError, ValueError):
        return str(json.loads((folder / f"{rank}.json").read_text())["message"]["message"])
    return f"Rank {rank} exited with status {code}; its message is above."


def launch(
    bundle: Any, nproc: Any = None, task: str = "train", quick: Any = False, overlay: Any = None, **overrides: Any
) -> Path | None:
    """Run any task of any bundle on several ranks of this machine. It exits with 75 if it was stopped.

    Args:
        bundle: a bundle's name or folder.
        nproc: the number of ranks; left out, one for each GPU.
        task: train, evaluate, inference, or pretrain for a masked autoencoder.
        quick: add the bundle's quick.json.
        overlay: a config file of your own, to add last.
    """
    run_bundle(bundle, task, overrides, nproc, quick, overlay)
    if not overrides.get("output_dir"):
        return None
    folder = Path(str(overrides["output_dir"])).expanduser().absolute()
    nexts = {"review.csv": ["review", folder], "cases.csv": ["report", folder]}
    nexts |= {"models/plan.json": ["predict", folder, "IMAGES"]} if task == "train" else {}
    found = [typed(*words) for file, words in nexts.items() if (folder / file).is_file()]
    close("The job has finished.", {"Files": folder}, found if "pretrain" not in bundle else [])
    return folder


def run_bundle(
    bundle: str, task: str, overrides: dict[str, Any], nproc: Any, quick: Any, overlay: Any, shows: bool = False
) -> None:
    """`shows` prints the command first."""
    root, environment = catalogue.find(bundle), {}
    has_one_device = re.fullmatch(r"cpu|cuda:\d+", str(overrides.get("device")))
    ranks = count("nproc", nproc) if nproc is not None else 1 if has_one_device else max(gpu_count(), 1)
    files = catalogue.config_files(bundle, task, quick, overlay, ranks)
    if not catalogue.is_ours(Path(files[0])):
        _refuse_unshared(root, files, ranks)
        overrides = {"bundle_root": root, **overrides}  # the zoo's bundles expect to be run from their own folder
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    elif task == "train" and root not in catalogue.shipped().values():
        with suppress(OSError):  # `predict` then asks for --bundle
            (receipt := catalogue.receipt(root)).parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()
    command = bundle_command(files, overrides)
    if shows:
        variables = (f"{name}={shlex.quote(value)}" for name, value in environment.items())
        print(*variables, as_typed(command, ranks), end="\n\n", flush=True)
    run_job(command, ranks, environment)


def _refuse_unshared(root: Path, files: Sequence[str], ranks: int) -> None:
    """Several ranks need our trainer, or else the bundle's own multi-GPU config and a GPU each."""
    if ranks == 1 or any(b'"rankwise.Trainer"' in Path(file).read_bytes() for file in files):
        return
    if not any(Path(file).name.startswith("multi_gpu_") for file in files) or gpu_count() < ranks:
        advice = "says why" if (root / "configs" / catalogue.OVERLAY).is_file() else "may mend that"
        raise UserError(
            f"{root} cannot share its work among {ranks} ranks here: it would need a multi-GPU config, and a GPU for "
            f"each. Pass --nproc 1. `rankwise adopt` {advice}."
        )
