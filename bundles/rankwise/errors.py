"""The two ways in which a run ends early on purpose."""


class UserError(ValueError):
    """A fault that the user can mend. The message names the file or option and the remedy, and needs no traceback."""


class Stopped(BaseException):
    """The job was asked to stop. Not an `Exception`, so that MONAI's wrappers let it through."""
