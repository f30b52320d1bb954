"""Turning an exception into one last message that names the first cause and its remedy."""

import json
import os
import re
import sys
import time
import traceback
from contextlib import suppress
from types import TracebackType
from typing import NoReturn

from rankwise.core.ranks import remedies, world
from rankwise.errors import UserError

MONAI_WRAPPERS = ("Failed to evaluate", "Failed to instantiate", "applying transform")
# Time for the rank that failed first to be seen by the launcher before those that it took with it.
HEAD_START_SECONDS = 2.0


def _chain(error: BaseException) -> list[BaseException]:
    """`error` and its causes. One that was merely being handled is none, except a failed write, as under torch.save."""
    chain = [error]
    while True:
        handled = chain[-1].__context__
        cause = chain[-1].__cause__ or (handled if isinstance(handled, OSError | UserError) else None)
        if cause is None or cause in chain:
            return chain
        chain.append(cause)


def remedy(error: BaseException) -> str | None:
    """The message for a fault that the user can mend, or None for one that needs its traceback."""
    chain = _chain(error)
    if own := next((link for link in chain if isinstance(link, UserError)), None):
        # A loader worker's error arrives with the worker's traceback in its text.
        return str(own).rpartition("UserError: ")[2].strip()
    causes = [link for link in chain if not str(link).startswith(MONAI_WRAPPERS)]
    return next(filter(None, (remedies.rewrite(link, chain) for link in causes)), None)


def describe(error: BaseException) -> str:
    if message := remedy(error):
        return message
    cause = next((link for link in _chain(error) if not str(link).startswith(MONAI_WRAPPERS)), error)
    component = re.match(r"Failed to instantiate component '(.*?)'", str(error))
    where = f" on rank {world.current().rank}" if world.current().size > 1 else ""
    return f"{type(cause).__name__}{where}{f' in {component[1]}' if component else ''}: {cause}"


def first_cause(message: str) -> tuple[str, bool]:
    """Offer a cause to the other ranks. Return the one that came first, and whether it is ours."""
    if message.endswith(remedies.LOST_PEER):
        return posted_cause() or message, False
    with suppress(RuntimeError):  # the shared store goes with its host
        if store := world.shared_store():
            rank, first = json.loads(store.compare_set("failure", "", json.dumps([world.current().rank, message])))
            return first, rank == world.current().rank
    return message, world.current().local_rank == 0


def posted_cause() -> str | None:
    with suppress(RuntimeError):
        if (store := world.shared_store()) and store.check(["failure"]):
            return str(json.loads(store.get("failure"))[1])
    return None


def die(message: str, *, first: bool) -> NoReturn:
    """End this rank now. An orderly exit could wait for ever on a collective or a worker."""
    path = world.error_file()
    if not first and world.current().size > 1:
        time.sleep(HEAD_START_SECONDS)
    elif world.current().is_leader and world.shared_store():
        time.sleep(HEAD_START_SECONDS / 2)  # the shared store may go with us, and the others have yet to read the cause
    if path:
        report = {"message": message, "extraInfo": {"py_callstack": message, "timestamp": str(int(time.time()))}}
        with suppress(OSError), open(path, "w") as file:
            json.dump({"message": report}, file)
    with suppress(OSError, ValueError):  # the terminal may have gone with the launcher
        sys.stdout.flush()
        if not path:
            print(f"\nrankwise: error: {message}", file=sys.stderr, flush=True)
    os._exit(1)


def explain_uncaught_errors() -> None:
    """End a script on its cause, instead of on the wrappers that MONAI's parser puts around it."""
    if sys.excepthook is sys.__excepthook__ and not hasattr(sys, "ps1"):
        sys.excepthook = _hook


def _hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if not any("monai.bundle" in frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(trace)):
        sys.__excepthook__(kind, error, trace)  # the script's own error, not a bundle's
        return
    sys.stderr = sys.__stderr__  # torch.distributed's hook, around ours, holds output back until we return
    message, first = first_cause(describe(error))
    if first and remedy(error) is None:
        with suppress(OSError):
            traceback.print_exception(error)
    die(message, first=first)
