"""Finding the bundles, in a checkout or in an installed wheel."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import Any

import rankwise
from rankwise.errors import UserError
from rankwise.files import default_folder
from rankwise.reading import read_json
from rankwise_tools.arguments import switch
from rankwise_tools.terminal import typed

OVERLAY = "rankwise.json"
TASKS = {
    "train": ["train.json"],
    "evaluate": ["train.json", "evaluate.json"],
    "inference": ["inference.json"],
    "pretrain": ["train.json", "pretrain.json"],
}


def shipped() -> dict[str, Path]:
    installed = Path(__file__).parent / "bundles"
    folder = installed if installed.is_dir() else Path(rankwise.__file__).parent.parent
    return {path.parent.parent.name: path.parent.parent for path in sorted(folder.glob("*/configs/train.json"))}


def find(bundle: str) -> Path:
    """A bundle's folder, from its name or its path."""
    if Path(bundle, "configs").is_dir():
        return Path(bundle).absolute()
    if bundle not in shipped():
        raise UserError(f"There is no bundle {bundle!r}. Give a bundle's folder, or one of {', '.join(shipped())}.")
    return shipped()[bundle]


def receipt(bundle: Path) -> Path:
    """A file that exists once this user has trained with the bundle, where no sender of a run can write."""
    return default_folder() / "own_runs" / hashlib.sha256(os.fsencode(bundle.resolve())).hexdigest()


def config_file(bundle: Path, name: str) -> Path:
    """A bundle may have it in YAML."""
    path = bundle / "configs" / name
    return next(filter(Path.is_file, map(path.with_suffix, (".json", ".yaml", ".yml"))), path)


def is_ours(config: Path) -> bool:
    return config.is_file() and b'"rankwise.read_options"' in config.read_bytes()


def paths_in(value: Any) -> list[Path]:
    """One path, a list, or several with commas between them."""
    if isinstance(value, list | tuple):
        return [Path(part).expanduser() for part in value]
    parts = [] if not value else [value] if os.path.exists(os.path.expanduser(str(value))) else str(value).split(",")
    return [Path(str(part)).expanduser() for part in parts if part]


def config_files(
    bundle: str, task: str = "train", quick: Any = False, overlay: Any = None, ranks: int = 1
) -> list[str]:
    """The files of a task, in order. `overlay` is a user's own file, or several with commas between them."""
    if task not in TASKS:
        raise UserError(f"--task cannot be {task!r}. Set it to {' or '.join(TASKS)}.")
    root = find(bundle)
    folder, files = root / "configs", [config_file(root, name) for name in TASKS[task]]
    adopted = (folder / OVERLAY).is_file() and task != "inference"
    shares_training = adopted and b'"rankwise.Trainer"' in (folder / OVERLAY).read_bytes()
    spread = config_file(root, f"multi_gpu_{task.removeprefix('pre')}.json")
    if ranks > 1 and spread.is_file() and not shares_training:
        files.append(spread)
    if adopted:
        files.insert(1, folder / OVERLAY)
    if switch("quick", quick) and task != "inference":
        files.append(folder / "quick.json")
    files += [path.absolute() for path in paths_in(overlay)]
    for file in files:
        if not file.is_file():
            raise UserError(f"The config {file} does not exist. Check the bundle, --task and --overlay.")
        if file.suffix == ".json":
            read_json(file)  # MONAI's own reader would not say which file is at fault
    return [str(file) for file in files]


def list_bundles() -> dict[str, Path]:
    """List the bundles that come with rankwise."""
    for name, folder in shipped().items():
        metadata = read_json(folder / "configs" / "metadata.json")
        print(f"{name:<22}{metadata['description']}\n{'':<22}{folder}")
    print("Next: rankwise train DATA --bundle NAME")
    return shipped()


def copy(bundle: Any, dir: Any) -> Path:
    """Copy a bundle, to edit it.

    Args:
        bundle: a bundle's name or folder.
        dir: the copy's folder, which must be new or empty.
    """
    target = Path(dir)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(
            f"{target} exists and is not an empty folder. Choose another, such as {target / Path(bundle).name}."
        )
    ignore = shutil.ignore_patterns("__pycache__", "eval")
    shutil.copytree(find(bundle), target, ignore=ignore, dirs_exist_ok=True, copy_function=shutil.copyfile)
    print(f"Copied {bundle} to {target}. Its recipe is {config_file(target, 'train.json')}.")
    print(f"Next: {typed('train', 'DATA', '--bundle', dir)}")
    return target.absolute()
