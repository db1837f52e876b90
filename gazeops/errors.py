"""The error for problems that the user can fix, and the short form of any error."""


class InputError(ValueError):
    """A file, flag or setting is wrong. The command prints the message without a traceback."""


def first_line(error: BaseException) -> str:
    """Enough of an error to name it in a report."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
