"""The `rankwise` command. A subcommand's module is imported only when it is called, so that help is instant."""

import io
import os
import re
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

from rankwise import __version__, schema
from rankwise.core.ranks.heartbeat import EXIT_STOPPED
from rankwise.errors import UserError
from rankwise_tools.calling import call
from rankwise_tools.commands import COMMANDS, Command, read
from rankwise_tools.outcomes import Stopped
from rankwise_tools.running.slurm import leave_the_job
from rankwise_tools.usage import help_on, overview

HELP = {"--help", "-h"}
# The first joins the ranks that a launcher has started, and the others refuse to be among them.
AWARE_OF_LAUNCHERS = {"doctor", "train", "evaluate", "predict"}


def _takes(command: Command, flag: str, word: str, given: int) -> bool:
    """Whether `word` is the flag's value. A switch may stand before a required argument, of which `given` have come."""
    spec = schema.load("options")["properties"].get(flag, {})
    is_switch = spec.get("type") == "boolean" or (not spec and command.defaults.get(flag) == "False")
    is_awaited = any(name not in command.defaults for name in command.shown[given:])
    is_answer = word.lower() in ("true", "false", "yes", "no", "on", "off", "0", "1")
    return not word.startswith("--") and (is_answer or not (is_switch and is_awaited))


def parse(command: Command, words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The arguments and the flags. Values stay as they were typed, and a bare flag is True."""
    arguments, flags, waiting = list[str](), dict[str, Any](), deque(words)
    while waiting:
        word = waiting.popleft()
        if word.startswith("--") or (re.match(r"-[A-Za-z]", word) and not os.path.exists(word)):
            flag, equals, value = word.lstrip("-").partition("=")
            flag = flag.replace("-", "_")
            is_bare = not (equals or (waiting and _takes(command, flag, waiting[0], len(arguments))))
            flags[flag] = True if is_bare else value if equals else waiting.popleft()
        else:
            arguments.append(word)
    return arguments, flags


def _run(name: str = "--help", *words: str) -> None:
    if name == "help" and words:
        name, words = words[0], ("--help",)
    if name in (*HELP, "help"):
        print(overview())
    elif name in ("--version", "-V", "version"):
        print(f"rankwise {__version__}")
    elif name not in COMMANDS:
        hint = schema.did_you_mean(name, [*COMMANDS, "--help", "--version"])
        raise UserError(f"there is no command {name!r}.{hint or f'{os.linesep * 2}{overview()}'}")
    elif HELP & {*words}:
        print(help_on(read(name)))
    else:
        if name not in AWARE_OF_LAUNCHERS:
            leave_the_job()
        command = read(name)
        call(command, *parse(command, words))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal's encoding lacks must not end a command
        sys.stdout.reconfigure(errors="backslashreplace")
    if os.isatty(2) and not all(os.get_terminal_size(2)):  # as under `docker run -t`; tqdm would draw nothing
        os.environ.update({"TQDM_NCOLS": "80", "TQDM_NROWS": "24", **os.environ})
    try:
        _run(*sys.argv[1:])
    except UserError as error:
        sys.exit(f"rankwise: error: {error}")
    except Stopped:
        sys.exit(EXIT_STOPPED)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader has seen enough, as `head` has
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
