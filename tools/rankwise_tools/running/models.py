"""From the RUN of `predict` and `evaluate` to a bundle and its options.

A config is code, and a model from elsewhere is data. So the bundle is one that comes with rankwise, given the model's
settings, unless the user vouches for another.
"""

import os
import shlex
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from rankwise.archive import unpack
from rankwise.errors import UserError
from rankwise.segmentation.plan import trust
from rankwise.segmentation.predict import stored
from rankwise_tools import catalogue


def resolve(
    paths: list[Path], task: str, bundle: str | None, trust_code: bool, cleanup: ExitStack
) -> tuple[str, dict[str, Any]]:
    """The bundle to run, and the overrides with which it predicts as `Predictor.load(paths)` does."""
    paths = [_unpacked(path, cleanup) for path in paths]
    is_vouched_for = catalogue.find(bundle).samefile(paths[0]) if bundle else trust_code
    if len(paths) == 1 and _is_packed(paths[0]) and is_vouched_for:
        return str(paths[0]), {}
    weights, settings = stored.find(paths, cleanup)
    if missing := [path for path in weights if not path.is_file()]:
        raise UserError(f"There is no {missing[0]}. Give the output_dir of a run that has trained.")
    bundle = bundle or _bundle_of(weights[0], task, trust_code)
    options = {name: value for name, value in settings.items() if name in stored.OPTIONS}
    usual: dict[str, Any] = {}
    for packed in filter(_is_packed, paths):
        _refuse_own_steps(packed, catalogue.find(bundle), options, trust_code)
        usual = stored.find([catalogue.find(bundle)], cleanup)[1]
    options = {name: value for name, value in options.items() if value != usual.get(name)}
    return bundle, {"checkpoint": [str(path) for path in weights], **options}


def _is_packed(path: Path) -> bool:
    return (path / "configs" / "inference.json").is_file()


def _refuse_own_steps(packed: Path, bundle: Path, options: dict[str, Any], trust_code: bool) -> None:
    """Steps that are written otherwise than the bundle's may still be the same, so then both are built."""
    theirs, ours = (
        {id: part for id, part in _configs(root, "inference")[0].items() if id.lstrip("+").startswith(stored.PARTS)}
        for root in (packed, bundle)
    )
    if theirs == ours:
        return
    from rankwise.core.cache.fingerprint import NoFingerprint, of_transforms
    from rankwise.segmentation.predict.predictor import Predictor, _parts
    from rankwise.segmentation.transforms.restore import Restored

    own = Predictor.load(packed, "cpu", trust_code=trust_code)
    usual = Predictor(own.plan, [], *_parts(own.plan, options, own.device), own.device, own.precision)

    def digest(one: Predictor) -> str:
        first, *rest = steps = one.postprocessing.transforms or [None]  # a chain without `Restored` gets one
        return of_transforms([one.preprocessing, one.inferer, *(rest if isinstance(first, Restored) else steps)])

    with suppress(NoFingerprint):
        if digest(own) == digest(usual):
            return
    raise UserError(f"{packed.name} has steps of its own in configs/inference.json, and they are code. {trust.REMEDY}")


def _unpacked(path: Path, cleanup: ExitStack) -> Path:
    if not (path.is_file() and path.suffix.lower() == ".zip"):
        return path
    bundle = unpack(path, Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rankwise-"))))
    if not (bundle / "models").is_dir():
        raise UserError(f"{path} is no packed bundle: it should hold one folder, with models/ in it.")
    print(f"{path.name} is unpacked into {bundle} while this runs.")
    return bundle


def _bundle_of(weights: Path, task: str, trust_code: bool) -> str:
    if not (plan := stored.record(weights.with_name("plan.json"))):
        raise UserError(
            f"{weights} has no plan.json beside it. Copy the run's whole models/ folder. For published weights, name "
            "their --bundle; for a bundle that is not built on rankwise, use `rankwise launch`."
        )
    if not plan.get("labels"):
        raise UserError(f"{weights} is pre-trained, and segments nothing. Give it to `rankwise train` as --pretrained.")
    name, run = plan.get("bundle"), stored.record(weights.parent.parent / "run.json")
    copy = Path(str(run.get("options", {}).get("bundle_root")))
    # Another installation's bundle is no copy of the user's, though it may differ from ours.
    is_installed = any(os.path.isfile(copy.parent / file) for file in ("rankwise/__init__.py", "../cli.py"))
    is_installed &= copy.name in catalogue.shipped()
    if not copy.is_absolute() or is_installed or not os.path.isdir(copy / "configs"):
        if copy.is_absolute() and not is_installed and copy.name != name:
            print(f"The model was trained with {copy}, which is not here. Edits to its {task}.json do not apply.")
        if name not in catalogue.shipped():
            remedy = "Pass --bundle FOLDER, or for a packed bundle that you trust, --trust_code."
            raise UserError(f"{weights} is a model of the bundle {name}, which does not come with rankwise. {remedy}")
        return str(name)
    if name in catalogue.shipped() and _configs(copy, task) == _configs(catalogue.shipped()[name], task):
        return str(name)
    if not (catalogue.receipt(copy).exists() or trust.search_path(weights, trust_code)):
        raise UserError(
            f"{weights} was trained with {copy}, whose configs differ from rankwise's. If you trust them, pass "
            f"--bundle {shlex.quote(str(copy))}."
        )
    return str(copy)


def _configs(bundle: Path, task: str) -> list[dict[str, Any]]:
    return [stored.record(bundle / "configs" / name) for name in catalogue.TASKS[task]]
