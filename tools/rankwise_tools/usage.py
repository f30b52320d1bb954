"""The text of `--help`."""

import re
import shutil
import textwrap
from collections.abc import Mapping

from rankwise import schema
from rankwise_tools.commands import COMMANDS, UNFITTED, Command, read

FIRST_STEPS = """\
  rankwise fetch Task04_Hippocampus
  rankwise train Task04_Hippocampus --minutes 20 --output_dir runs/first
  rankwise predict runs/first Task04_Hippocampus/imagesTs
  rankwise evaluate runs/first Task04_Hippocampus"""
# The options that evaluation shares with training and that change what it does. It accepts the others unread.
SCORING = ("fold", "score_seen", "split", "group_pattern", "label_coding", "cache_mode")
# Options that an argument of the command stands for.
TAKEN = {"train": ["dataset_dir"], "predict": ["dataset_dir", "checkpoint"], "evaluate": ["dataset_dir", "checkpoint"]}
TAKEN |= {"check": ["dataset_dir"], "cache": ["dataset_dir"], "folds": ["fold"]}


def _width() -> int:
    return min(max(shutil.get_terminal_size((120, 0)).columns, 60), 120)


def _listing(title: str, entries: Mapping[str, str]) -> str:
    margin = max(map(len, entries)) + 4
    lines = (
        textwrap.fill(text, _width(), initial_indent=f"  {name}".ljust(margin), subsequent_indent=" " * margin)
        for name, text in entries.items()
    )
    return "\n".join([f"{title}:", *lines])


def overview() -> str:
    summaries = {one.usage: re.split(r"(?<=\.)\s", one.about)[0] for one in map(read, COMMANDS)}
    parts = ["Usage: rankwise COMMAND ...", _listing("Commands", summaries), f"Example:\n{FIRST_STEPS}"]
    return "\n\n".join([*parts, "`rankwise COMMAND --help` says more, and `rankwise --version` gives the version."])


def _options(command: Command) -> dict[str, str]:
    task = {"predict": "inference", "evaluate": "evaluate", "launch": None}.get(command.name, "train")
    options = {}
    for name, spec in schema.load("options")["properties"].items():
        tasks = spec.get("tasks", [task])
        is_unread = task == "evaluate" and "train" in tasks and name not in SCORING
        is_unread |= command.name in UNFITTED and name in ("minutes", "budget_file")
        if task in (*tasks, None) and not is_unread and name not in (*command.flags, *TAKEN.get(command.name, ())):
            options[f"--{name}"] = f"{spec['description']} Takes {spec['expects']}."
    return options


def help_on(command: Command) -> str:
    def told(name: str) -> str:
        default = command.defaults.get(name, "None").strip("'")
        return command.described[name] + (f" Default: {default}." if re.fullmatch(r"[a-z\d.]+", default) else "")

    arguments = {name.upper(): told(name) for name in filter(None, [*command.shown, command.rest])}
    arguments |= {f"--{name}": told(name) for name in command.flags if name not in command.shown}
    parts = [f"Usage: rankwise {command.usage}{' [FLAGS]' if len(command.flags) > len(command.shown) else ''}"]
    parts += [textwrap.fill(paragraph, _width()) for paragraph in command.about.split("\n\n")]
    parts += [f"Example:\n  rankwise {command.name} {COMMANDS[command.name][1]}".rstrip()]
    parts += [_listing("Arguments", arguments)] if arguments else []
    if command.takes_options:
        parts += [_listing("The bundles' options, whose defaults are at the top of their configs", _options(command))]
        parts += ["Any other id of the config is a flag too, as in --optimizer#weight_decay 0."]
    return "\n\n".join(parts)
