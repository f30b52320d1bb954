"""Settings of the whole process. A command keeps them; a script or an application that hosts us gets its own back."""

import gc

from rankwise.core.ranks.allocator import tune_process

is_ours = False


def own() -> None:
    """Say that this process is a command's, which ends with the job."""
    from rankwise.core.ranks import failure  # only a command needs it before its job opens

    global is_ours
    is_ours = True
    gc.freeze()  # else each full collection, and the exit, goes through all that torch and MONAI have imported
    failure.explain_uncaught_errors()


def tune_allocator() -> None:
    if is_ours:  # glibc cannot say what its settings were, so they could not be put back
        tune_process()
