"""The error for problems that the user can fix."""


class InputError(ValueError):
    """A file, flag or setting is wrong. The message names the cause; the command prints it without a traceback."""
