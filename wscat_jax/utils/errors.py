"""The errors that the command line reports in one line, without a traceback."""

import difflib
from collections.abc import Collection, Sequence

MOST_NAMED = 12


class UserError(ValueError):
    """Something that the user can mend. The message names the cause and the fix."""


class Interrupted(Exception):
    """A signal stopped training, after a checkpoint was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def check_choice(what: str, name: str, choices: Collection[str]) -> None:
    """Refuses a `name` that is not among `choices`, suggesting the nearest."""
    if name not in choices:
        nearest = difflib.get_close_matches(name, list(choices), n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        listed = f" Choose from: {', '.join(choices)}." if len(choices) <= 2 * MOST_NAMED else ""
        raise UserError(f"Unknown {what} {name!r}.{hint}{listed}")


def some_of(names: Sequence[str], separator: str = ", ") -> str:
    """A list for a message, cut short if it is long."""
    rest = len(names) - MOST_NAMED
    return separator.join(names[:MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.3g} GiB"
