"""`rankwise cache`: look at the cache, fill it ahead of a job, or prune it."""

import json
import os
import re
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise.core.cache.entries import ENTRY_SUFFIX, NOTE_SUFFIX, PREFIX, Store
from rankwise.errors import UserError
from rankwise.files import PARTIAL_SUFFIX, size_text
from rankwise_tools.arguments import number, switch
from rankwise_tools.terminal import typed

DAY_SECONDS = 86_400
# A writer or a lock that has been idle for this long is dead, and so is a job that has read nothing for this long.
LEFTOVER_SECONDS = 3600
DEAD_RUN_SECONDS = DAY_SECONDS
STALE_NOTE_DAYS = 30
OWN_NAME = re.compile(rf"\.?[0-9a-f]+(\{ENTRY_SUFFIX}|\{NOTE_SUFFIX}|\{PARTIAL_SUFFIX}|\.lock)")
AGES = {"today": 1, "this week": 7, "this month": 30, "earlier": float("inf")}


@dataclass
class File:
    path: Path
    size: int
    idle_seconds: float


def _files(folder: Path) -> Iterator[File]:
    """Only what the store itself writes, so that nothing else in a shared folder is ever deleted."""
    now = time.time()
    for path in folder.glob("[0-9a-f][0-9a-f]/*"):
        if OWN_NAME.fullmatch(path.name):
            with suppress(FileNotFoundError):  # a job or another prune is at work
                status = path.lstat()
                yield File(path, status.st_size, now - max(status.st_atime, status.st_mtime))


def _total(files: Sequence[File]) -> str:
    return f"{len(files):,}, {size_text(sum(file.size for file in files))}"


def _of_kind(files: Sequence[File], *suffixes: str) -> list[File]:
    return sorted((file for file in files if file.path.suffix in suffixes), key=lambda file: file.idle_seconds)


def read_tree(path: Path) -> Any:
    """An entry's tree, unverified and without counting as a use. None if it cannot be read."""
    flags = os.O_RDONLY | getattr(os, "O_NOATIME", 0)
    with suppress(OSError, ValueError, KeyError, struct.error), open(os.open(path, flags), "rb") as file:
        length = min(PREFIX.unpack(file.read(PREFIX.size))[1], os.fstat(file.fileno()).st_size)
        return json.loads(file.read(length))["tree"]
    return None


def _case_name(path: Path) -> str:
    tree = read_tree(path)
    pairs = tree.get("dict", ()) if isinstance(tree, dict) else ()
    return next((str(value) for key, value in pairs if key == "name"), path.stem)


def _list(store: Store, cases: bool) -> None:
    files = list(_files(store.folder))
    entries = _of_kind(files, ENTRY_SUFFIX)
    print(f"Cache: {store.cache_dir}\nCases: {_total(entries)}")
    for (title, days), since in zip(AGES.items(), (-1, *AGES.values()), strict=False):
        if group := [entry for entry in entries if since <= entry.idle_seconds / DAY_SECONDS < days]:
            print(f"  last used {title}: {_total(group)}")
    print(f"Notes on files that were checked: {_total(_of_kind(files, NOTE_SUFFIX))}")
    others = [file for folder in store.folder.glob("run-*") for file in _files(folder)]
    if others := [*others, *_of_kind(files, PARTIAL_SUFFIX)]:
        print(f"Temporary files of running or killed jobs: {_total(others)}")
    for entry in entries if cases else ():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(time.time() - entry.idle_seconds))
        print(f"{used}  {size_text(entry.size):>10}  {_case_name(entry.path)}")


def _prune(store: Store, older_than_days: float, max_gb: float) -> None:
    """A job keeps a deleted entry that it has mapped, and makes any other again when it needs it."""
    files = list(_files(store.folder))
    doomed = [file for file in _of_kind(files, PARTIAL_SUFFIX, ".lock") if file.idle_seconds > LEFTOVER_SECONDS]
    note_seconds = min(older_than_days, STALE_NOTE_DAYS) * DAY_SECONDS
    doomed += [note for note in _of_kind(files, NOTE_SUFFIX) if note.idle_seconds > note_seconds]
    kept: list[Any] = []
    size = 0
    for entry in _of_kind(files, ENTRY_SUFFIX):
        size += entry.size
        is_wanted = entry.idle_seconds <= older_than_days * DAY_SECONDS and size <= max_gb * 2**30
        (kept if is_wanted else doomed).append(entry)
    for file in doomed:
        file.path.unlink(missing_ok=True)
    for folder in store.folder.glob("run-*"):
        with suppress(FileNotFoundError):
            inside = list(_files(folder))
            if min([time.time() - folder.stat().st_mtime, *(file.idle_seconds for file in inside)]) > DEAD_RUN_SECONDS:
                for path in [folder / "id", *(file.path for file in inside)]:
                    path.unlink(missing_ok=True)
                for emptied in [*folder.glob("[0-9a-f][0-9a-f]"), folder]:
                    with suppress(OSError):  # it holds something that is not the store's
                        emptied.rmdir()
                doomed += inside
    print(f"Cache: {store.cache_dir}\nFiles removed: {_total(doomed)}\nCases kept: {_total(kept)}")


def _build(data: Any, bundle: str | None, quick: Any, overlay: Any, overrides: dict[str, Any]) -> None:
    from rankwise_tools.data.rehearsal import rehearse  # imports MONAI, which listing and pruning do without

    with rehearse(data, bundle, quick, overlay, overrides) as config:
        if config.get_parsed_content("options").cache_mode == "off":
            raise UserError("cache_mode is off, so there is nothing to build. Set it to shared.")
        config.get_parsed_content("planner").prepare()
        for loader in ("train::dataloader", "validate::dataloader"):
            config.get_parsed_content(loader).prepare()


def cache(
    action: str = "list",
    data: Any = None,
    *,
    cache_dir: Any = None,
    cases: Any = False,
    older_than_days: Any = None,
    max_gb: Any = None,
    bundle: Any = None,
    quick: Any = False,
    overlay: Any = None,
    **overrides: Any,
) -> dict[str, Any]:
    """List what the cache holds, build it ahead of training, or prune it. Pruning is safe while jobs run.

    Args:
        action: list, build or prune. With no limit, prune removes only what killed jobs left, and stale notes.
        data: build: the dataset's folder. Other flags override the bundle's options, as in training.
        cache_dir: left out, $RANKWISE_CACHE or the user's cache folder.
        cases: list: a line for each case.
        older_than_days: prune: remove what was last used longer ago than this.
        max_gb: prune: remove the cases that were used longest ago, until this many GiB are left.
        bundle: build: a bundle's name or folder; left out, the one that `rankwise check` picks.
        quick: build: add the bundle's quick.json.
        overlay: build: a config file of your own, to add last.
    """
    limits = {"older_than_days": older_than_days, "max_gb": max_gb}
    own = {"list": ["cases"], "prune": [*limits], "build": ["DATA", "bundle", "quick", "overlay", *overrides]}
    if action not in own:
        raise UserError(f"`rankwise cache` has no action {action!r}. Use list, build DATA or prune.")
    given = {"DATA": data, "cases": cases, "bundle": bundle, "quick": quick, "overlay": overlay, **limits, **overrides}
    if stray := [name for name, value in given.items() if value and name not in own[action]]:
        flags = ", ".join(name if name == "DATA" else f"--{name}" for name in ("cache_dir", *own[action]))
        raise UserError(f"`rankwise cache {action}` does not take {stray[0]}. It takes {flags}.")
    if not isinstance(cache_dir, str | os.PathLike | None):
        raise UserError("--cache_dir needs a folder. Name one, or leave it out.")
    if action == "build":
        _build(data, bundle, quick, overlay, {**overrides, **({"cache_dir": cache_dir} if cache_dir else {})})
    elif action == "prune":
        _prune(Store(cache_dir), *(float("inf") if v is None else number(name, v) for name, v in limits.items()))
    else:
        _list(Store(cache_dir), switch("cases", cases))
    if action != "prune":
        place = ["--cache_dir", cache_dir] if cache_dir else []
        print("Next:", typed(*(["train", data] if data else ["cache", "prune", "--older_than_days", 30]), *place))
    entries = _of_kind(list(_files((store := Store(cache_dir)).folder)), ENTRY_SUFFIX)
    return {"cache_dir": Path(store.cache_dir), "cases": len(entries), "bytes": sum(entry.size for entry in entries)}
