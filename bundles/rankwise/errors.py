"""The two ways in which a run ends early on purpose."""


class UserError(ValueError):
    """A fault that the user can mend. The message names the file or option and the remedy, and needs no traceback."""


class Stopped(SystemExit):
    """The job was asked to stop. MONAI's wrappers let it through, and uncaught it ends the process quietly."""


def user_error_in(error: BaseException | None) -> UserError | None:
    """The `UserError` that caused `error`, if any: MONAI wraps whatever a component or transform raises."""
    while error is not None and not isinstance(error, UserError):
        error = error.__cause__
    return error
