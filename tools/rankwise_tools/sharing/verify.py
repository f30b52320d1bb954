"""Checking a bundle as the model zoo does, offline."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from rankwise import schema
from rankwise.archive import unpack
from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise_tools import catalogue
from rankwise_tools.terminal import typed


def verify(bundle_or_zip: Any, monai_schema: Any = None) -> bool:
    """Check a bundle's files and schemas, run MONAI's checks, and predict a generated image. It runs the bundle's code.

    Args:
        bundle_or_zip: a packed bundle, a bundle's folder, or the name of one that comes with rankwise.
        monai_schema: a copy of MONAI's metadata schema, to check against that one too.
    """
    if monai_schema and not Path(str(monai_schema)).is_file():
        raise UserError(f"--monai_schema {monai_schema} is not a file. Download the `schema` that metadata.json names.")
    with tempfile.TemporaryDirectory(prefix="rankwise-verify-") as name:
        scratch, source = Path(name), Path(bundle_or_zip).expanduser()
        is_packed = source.is_file() or source.suffix == ".zip"
        (scratch / "unpacked").mkdir()
        bundle = unpack(source, scratch / "unpacked") if is_packed else catalogue.find(str(source))
        check_files(bundle, is_trained=is_packed or (bundle / "models").exists())
        print("ok       files and schemas", flush=True)
        _run_checks(bundle, scratch, [str(Path(monai_schema).absolute())] if monai_schema else [])
    print(f"{bundle.name} passed.")
    if is_packed:
        print(f"Next: {typed('predict', source, 'IMAGES')}")
    return True


def check_files(bundle: Path, is_trained: bool) -> None:
    required = ["LICENSE", "docs/README.md", "configs/metadata.json", "configs/train.json"]
    if is_trained:
        required += ["models/model.pt", "models/plan.json"]
    plans = {path: read_json(path) for path in sorted(bundle.glob("models/**/plan.json"))}
    for path, plan in plans.items():
        schema.validate(plan, "plan", path.relative_to(bundle))
    if any(plan["labels"] for plan in plans.values()):
        required.append("configs/inference.json")
    if missing := [name for name in required if not (bundle / name).is_file()]:
        raise UserError(f"{bundle.name} lacks {', '.join(missing)}. Add that, or pack the run again.")
    configs = {path.name: read_json(path) for path in sorted(bundle.glob("configs/*.json"))}
    metadata = configs["metadata.json"]
    schema.validate(metadata, "metadata", "configs/metadata.json")
    if metadata["version"] not in metadata["changelog"]:
        raise UserError(f"The changelog in configs/metadata.json lacks the version {metadata['version']}. Add it.")
    if "rankwise" in metadata["required_packages_version"]:
        raise UserError("The zoo installs required_packages_version from PyPI. Take rankwise out, and pack the run.")


def _run_checks(bundle: Path, scratch: Path, arguments: list[str]) -> None:
    """In a process that sees neither the working directory nor PYTHONPATH, so that only the bundle's code is found."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    script = str(Path(__file__).with_name("bundle_checks.py"))
    start = f"import runpy, sys; sys.path = [*filter(None, sys.path)]; runpy.run_path({script!r}, None, '__main__')"
    command = [sys.executable, "-B", "-c", start, str(bundle), *arguments]
    with open(scratch / "log", "w+", errors="replace") as log:
        environment["RANKWISE_CACHE"] = str(scratch / "cache")
        result = subprocess.run(command, cwd=scratch, env=environment, stdout=log, stderr=log, check=False)
        report = scratch / "report.jsonl"
        outcomes = [json.loads(line) for line in report.read_text().splitlines()] if report.exists() else []
        for outcome, check, note in outcomes:
            print(f"{outcome:<9}{check}{f': {note}' if note else ''}")
        if result.returncode:
            log.seek(0)
            raise UserError(f"The checks of {bundle.name} ended with status {result.returncode}:\n{log.read()[-2000:]}")
    if failed := [f"{check}: {note}" for outcome, check, note in outcomes if outcome == "FAILED"]:
        raise UserError(f"{bundle.name} failed {len(failed)} of the checks. The first is {failed[0]}")
