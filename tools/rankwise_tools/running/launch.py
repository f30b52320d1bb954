"""Starting the ranks of one job on this machine.

torchrun dies of SIGUSR1, exits with an error after passing SIGTERM on, and cannot say that a run was stopped.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rankwise.core.ranks.heartbeat import EXIT_STOPPED, STOP_SIGNALS
from rankwise.errors import UserError
from rankwise_tools import catalogue
from rankwise_tools.arguments import as_flags, as_override, count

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


def gpu_count() -> int:
    probe = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True).stdout)


def run_ranks(command: Sequence[str], ranks: int) -> int:
    """Run `command` as each rank, pass stop signals on, and return 0, 75 for a stopped job, or 1."""
    shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    processes: list[subprocess.Popen] = []
    stops: list[int] = []
    previous = {number: signal.signal(number, lambda number, _: stops.append(number)) for number in STOP_SIGNALS}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                own = {"RANK": rank, "LOCAL_RANK": rank, "TORCHELASTIC_ERROR_FILE": Path(folder, f"{rank}.json")}
                added = {**shared, **own, "RANKWISE_LAUNCHER": os.getpid()}
                processes.append(subprocess.Popen(command, env=os.environ | {k: str(v) for k, v in added.items()}))
            first = _wait(processes, stops)
        finally:
            for process in processes:
                process.kill()
                process.wait()
            for number, handler in previous.items():
                signal.signal(number, handler)
        if first is None:
            return max(process.returncode for process in processes)
        if stops and -processes[first].returncode in STOP_SIGNALS:
            return EXIT_STOPPED  # still starting up, so there was nothing to save
        print(f"\nrankwise: error: {_cause(Path(folder), first, processes[first].returncode)}", file=sys.stderr)
    return 1


def _wait(processes: Sequence[subprocess.Popen], stops: list[int]) -> int | None:
    """Wait for all ranks, or for one to fail and the grace to pass. Return the rank that failed first."""
    first, deadline, passed_on = None, float("inf"), 0
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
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
    bundle: str, nproc: Any = None, task: str = "train", quick: Any = False, overlay: Any = None, **overrides: Any
) -> None:
    """Run a bundle on several ranks of this machine. Other flags override its options. Exits with 75 if stopped.

    Args:
        bundle: a bundle's name or folder.
        nproc: the number of ranks; left out, one for each GPU.
        task: train, evaluate, inference, or pretrain for a masked autoencoder.
        quick: add the bundle's quick.json.
        overlay: a config file of your own, to add last.
    """
    root = catalogue.find(bundle)
    ranks = max(gpu_count(), 1) if nproc is None else count("nproc", nproc)
    files = catalogue.config_files(bundle, task, quick, overlay, ranks)
    if not catalogue.is_ours(Path(files[0])):
        _refuse_unshared(root, files, ranks)
        overrides = {"bundle_root": root, **overrides}  # the zoo's bundles expect to be run from their own folder
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    sys.exit(run_ranks(bundle_command(files, overrides), ranks))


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
