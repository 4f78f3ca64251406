"""The errors that the command line reports in one line, and the library's warnings."""

import difflib
import inspect
import traceback
import warnings
from collections.abc import Collection, Sequence

MAX_NAMED = 12
# How the libraries say that a batch is too large. A callback's error is passed on only as text.
OUT_OF_MEMORY = (
    "RESOURCE_EXHAUSTED",  # XLA.
    "out of memory",  # PyTorch on an accelerator.
    "DefaultCPUAllocator",  # PyTorch on a CPU.
    "MemoryError",  # Python and NumPy.
    "std::bad_alloc",
    "_ALLOC_FAILED",  # cuBLAS, cuFFT, cuSPARSE, and cuDNN before version 9.
    "_ALLOCATION_FAILED",  # cuDNN 9 and cuRAND.
    "Unable to find a valid cuDNN algorithm",  # No convolution had room for its workspace.
    "canUse32BitIndexMath",  # A kernel of PyTorch's was given over 2^31 elements.
    "32-bit index math",
)


class UserError(ValueError):
    """Something that the user can mend. The message names the cause and the fix."""


class PartlyDone(UserError):
    """Some of the input could not be used. The `output` for the rest is still to be printed."""

    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


class BelowThreshold(PartlyDone):
    """All was measured, and the model is less robust than the user has asked for."""


class Interrupted(Exception):
    """A signal stopped training, after a checkpoint was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether the error says that a smaller batch is needed."""
    text = f"{type(error).__name__}: {error}".lower()
    return any(sign.lower() in text for sign in OUT_OF_MEMORY)


def warn(*messages: str) -> None:
    """Warns at the line of the caller's own code, however deep in the library the cause is seen."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    depth = next((n for n, name in enumerate(modules) if not name.startswith("wscat_jax")), 0)
    for message in messages:
        warnings.warn(message, stacklevel=depth + 1)


def check_choice(what: str, name: str, choices: Collection[str]) -> None:
    """Refuses a `name` that is not among `choices`, suggesting the nearest."""
    if name not in choices:
        nearest = difflib.get_close_matches(name, list(choices), n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        listed = f" Choose from: {', '.join(choices)}." if len(choices) <= 2 * MAX_NAMED else ""
        raise UserError(f"Unknown {what} {name!r}.{hint}{listed}")


def list_some(names: Sequence[str], separator: str = ", ") -> str:
    """A list for a message, cut short if it is long."""
    rest = len(names) - MAX_NAMED
    return separator.join(names[:MAX_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.3g} GiB"
