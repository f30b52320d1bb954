"""The two ways in which a run ends early on purpose."""


class UserError(ValueError):
    """A fault that the user can mend. The message names the file or option and the remedy, and needs no traceback."""


class Stopped(BaseException):
    """The job was asked to stop. Not an `Exception`, so that MONAI's wrappers let it through."""


def user_error_in(error: BaseException | None) -> UserError | None:
    """The `UserError` that caused `error`, if any: MONAI wraps whatever a component or transform raises."""
    while error is not None and not isinstance(error, UserError):
        error = error.__cause__
    return error
