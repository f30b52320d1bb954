"""How start-up grows with the number of cases: from the command to the end of a run of two steps."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from rankwise.core.cache.fingerprint import SETTLED_SECONDS
from rankwise_tools import catalogue
from rankwise_tools.data import phantoms
from rankwise_tools.running.launch import bundle_command

COUNTS = (1_000, 10_000)
SHAPE = (12, 12, 12)
OPEN_FILES = 1024


def _limit_open_files() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))


def _seconds(data: Path, root: Path, name: str, steps: int = 2, batch: int = 2) -> float:
    options = {"dataset_dir": data, "cache_dir": root / "cache", "output_dir": root / name, "fold": "all"}
    options |= {"epochs": 1, "steps_per_epoch": steps, "global_batch_size": batch, "device": "cpu"}
    command = bundle_command(catalogue.config_files("dynunet_ddp", quick=True), options)
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=sys.stderr, preexec_fn=_limit_open_files)
    return round(time.perf_counter() - started, 1)


def run(data_dir: str | None = None) -> dict[str, Any]:
    """A cold start checks and preprocesses every case. A warm one is a new run on the same cache.

    Args:
        data_dir: keep the generated cases here, for the next time.
    """
    result: dict[str, Any] = {"shape": SHAPE, "open_files": OPEN_FILES}
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            root, data = Path(folder), Path(data_dir or folder, f"{count}_cases").absolute()
            if not (data / "dataset.json").exists():
                phantoms.write_decathlon(data, count, SHAPE, vary=0)
                time.sleep(SETTLED_SECONDS)  # the digests of files that were just written are not remembered
            result[str(count)] = {f"{name}_seconds": _seconds(data, root, name) for name in ("cold", "warm")}
            print(result, file=sys.stderr)
            if count == COUNTS[-1]:  # read more cases than files may be open
                result["training_on_1280_cases_seconds"] = _seconds(data, root, "many", steps=20, batch=64)
    result["cold_ratio"] = round(result[str(COUNTS[1])]["cold_seconds"] / result[str(COUNTS[0])]["cold_seconds"], 1)
    return result


if __name__ == "__main__":
    print(json.dumps(run(*sys.argv[1:]), indent=2))
