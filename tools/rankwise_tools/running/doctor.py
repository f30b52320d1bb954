"""`rankwise doctor`. Torch is imported only in the ranks, so that starting them is instant."""

import os
import sys
from typing import Any

from rankwise.core.ranks import slurm
from rankwise.errors import UserError
from rankwise_tools.arguments import as_flags, count, number
from rankwise_tools.running.launch import run_ranks


def _option(name: str, text: Any) -> Any:
    """Read a flag as the bundles read their option of that name."""
    from jsonschema import Draft202012Validator

    from rankwise import schema

    spec = schema.load("options")["properties"][name]
    value = {"true": True, "false": False}.get(str(text).lower(), int(text) if str(text).isdigit() else text)
    if not Draft202012Validator(spec).is_valid(value):
        raise UserError(f"--{name} cannot be {text!r}. Set it to {spec['expects']}.")
    return value


def doctor(
    *words: Any,
    nproc: Any = None,
    device: Any = "auto",
    precision: Any = "auto",
    compile: Any = "auto",
    backend: Any = "auto",
    cache_dir: Any = None,
    num_workers: Any = "auto",
    timeout: Any = 30,
    **unknown: Any,
) -> None:
    """Show what each rank has, and try each thing that a run needs. Exits with 1 if a run would fail.

    Start it as you will start the run: alone, with --nproc, under srun, or as `torchrun ... -m rankwise_tools doctor`.

    Args:
        nproc: start this many ranks on this machine.
        device: auto, cpu, cuda or cuda:N.
        precision: auto, fp32, bf16 or fp16.
        compile: auto, true or false. Under auto a compiler that fails is only a warning.
        backend: auto, nccl or gloo.
        cache_dir: left out, $RANKWISE_CACHE or the user's cache folder.
        num_workers: loader workers per rank, or auto.
        timeout: the seconds after which a check counts as hung. Compiling gets three times as long.
    """
    if extra := [*words, *(f"--{name}" for name in unknown)]:  # fire would complain only after the checks
        raise UserError(f"doctor does not take {extra[0]}. See `rankwise doctor --help`.")
    if backend not in ("auto", "nccl", "gloo"):
        raise UserError(f"--backend cannot be {backend!r}. Set it to auto, nccl or gloo.")
    if isinstance(cache_dir, bool):
        raise UserError("--cache_dir needs a folder.")
    given = {"device": device, "precision": precision, "compile": compile, "num_workers": num_workers}
    settings = {name: _option(name, text) for name, text in given.items()}
    settings |= {"backend": backend, "cache_dir": cache_dir, "timeout": number("timeout", timeout, 1)}
    if nproc is not None and (ranks := count("nproc", nproc)) > 1:
        if os.environ.get("WORLD_SIZE", "1") != "1" or slurm.tasks() > 1:
            raise UserError("A launcher has already started several ranks. Leave --nproc out.")
        flags = as_flags({name: value for name, value in settings.items() if value is not None})
        sys.exit(run_ranks([sys.executable, "-m", "rankwise_tools", "doctor", *flags], ranks))
    from rankwise_tools.running.examination import Examination, Settings

    Examination(Settings(**settings)).run()
