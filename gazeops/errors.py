"""The error for problems that the user can fix."""


class InputError(ValueError):
    """A file, flag or setting is wrong. The command prints the message without a traceback."""
