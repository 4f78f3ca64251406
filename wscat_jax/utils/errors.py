"""The errors that the command line reports in one line, and helpers that word messages."""

import difflib
import inspect
import traceback
import warnings
from collections.abc import Collection, Sequence

MAX_NAMED = 12  # The most names that `list_some` spells out.
MAX_CHOICES = 2 * MAX_NAMED  # The most choices that `check_choice` lists.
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
    """An error that the user can mend. Its message names the cause and the remedy."""


class PartlyDone(UserError):
    """An error after which a command still has output, as when only some input was unusable.

    Attributes:
        output: the text that is to be printed besides the error's message.
    """

    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


class BelowThreshold(PartlyDone):
    """The error of a complete evaluation whose model is less robust than the user asked for."""


class Interrupted(Exception):
    """The exception by which training ends when a signal stops it, once a checkpoint is saved.

    Attributes:
        signal_number: that of the signal, such as SIGTERM.
    """

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether the error says that memory ran out, so that a smaller batch is needed."""
    text = f"{type(error).__name__}: {error}".lower()
    return any(sign.lower() in text for sign in OUT_OF_MEMORY)


def warn(*messages: str) -> None:
    """Issues a Python warning for each message, attributed to a line of the user's code.

    That is the innermost line outside wscat-jax, however deep in the library the cause is seen.
    """
    stacklevel = 1
    for depth, (frame, _) in enumerate(traceback.walk_stack(inspect.currentframe())):
        if not frame.f_globals.get("__name__", "").startswith("wscat_jax"):
            stacklevel = depth + 1
            break
    for message in messages:
        warnings.warn(message, stacklevel=stacklevel)


def check_choice(kind: str, name: str, choices: Collection[str]) -> None:
    """Refuses a `name` that is not among `choices`, and suggests the nearest one.

    Args:
        kind: the message's word for the thing that is chosen, such as "attack".
        name: the user's choice.
        choices: the valid names.
    """
    if name in choices:
        return
    message = f"Unknown {kind} {name!r}."
    nearest = difflib.get_close_matches(name, list(choices), n=1)
    if nearest:
        message += f" Did you mean {nearest[0]!r}?"
    if len(choices) <= MAX_CHOICES:
        message += f" Choose from: {', '.join(choices)}."
    raise UserError(message)


def list_some(names: Sequence[str], separator: str = ", ") -> str:
    """Returns the names joined for a message. A long list is cut, and ends in "and N more"."""
    text = separator.join(names[:MAX_NAMED])
    if len(names) > MAX_NAMED:
        text += f" and {len(names) - MAX_NAMED} more"
    return text


def gibibytes(size: float) -> str:
    """Returns a number of bytes as text for a message, such as "1.5 GiB"."""
    return f"{size / 2**30:.3g} GiB"
