"""Turns a damaged file or a full disk into an error of one line that says how to go on."""

import contextlib
import errno
import json
import logging
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from wscat_jax.utils.errors import UserError

# These begin the names of a run's folders for results at another radius, and on other test images.
OTHER_EPSILON_PREFIX = "epsilon-"
OTHER_TEST_PREFIX = "test-"
RESULT_FOLDERS = (OTHER_EPSILON_PREFIX, OTHER_TEST_PREFIX)

MAX_CAUSE_LENGTH = 200  # The most characters of a library's own message that are shown.
_EVALUATE_AGAIN = "Delete it, and `evaluate` makes it again."
# What a user should do about each file of a work directory, if it is damaged.
REMEDIES = {
    "config.json": "Put back a copy of it, or start again in another --workdir.",
    "arrays_of_fit.npz": "Delete it, and call `fit` again with the same arrays.",
    "metrics.jsonl": "Delete it. Only learning curves are lost.",
    "steps.json": "Delete it and the checkpoints, and `train` starts again.",
    "pseudo_labels.npz": "Delete it, and `train` labels again from the teacher's checkpoint.",
    "model.safetensors": "Delete it, and `train` makes it again from the last checkpoint.",
    "training.json": "Delete model.safetensors, and `train` makes both from the last checkpoint.",
    "label_record.json": "Delete it, and give all_labels.csv as --config.data.labels.",
    "seen_images.npz": "Delete it. The training images are then taken from the data.",
    "evaluation.npz": _EVALUATE_AGAIN,
    "outcomes.npz": _EVALUATE_AGAIN,
    "results.json": _EVALUATE_AGAIN,
}
# The signs of a full disk are texts, because Orbax and SQLite pass on no error number.
_DISK_FULL = (*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "disk is full")


@contextlib.contextmanager
def reading(path: Path, kind: str, remedy: str = "") -> Iterator[None]:
    """Turns an exception in the `with` block into a `UserError` that says `path` is unreadable.

    A `UserError` and a `MemoryError` pass through unchanged.

    Args:
        path: the file that the block reads.
        kind: what the file should have been, such as "a JSON object".
        remedy: what the user should do. By default, a run's file gets its entry in `REMEDIES`.
    """
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each library fails in ways of its own.
        if isinstance(error, PermissionError):
            remedy = ""  # The file may well be intact.
        elif not remedy:
            remedy = _usual_remedy(path)
        first_line, _, _ = str(error).strip().partition("\n")
        cause = first_line[:MAX_CAUSE_LENGTH].rstrip(".") or type(error).__name__
        raise UserError(f"Cannot read {path} as {kind}: {cause}. {remedy}".rstrip()) from error


def _usual_remedy(path: Path) -> str:
    """Returns the advice for a damaged file of a run, and an empty string for any other file.

    So nobody is told to delete a file of their own that only has the name of a run's file.
    """
    remedy = REMEDIES.get(path.name, "")
    if path.name == "config.json":  # A damaged one cannot show whether a run lies there.
        return remedy
    folder = path.parent
    is_in_result_folder = remedy == _EVALUATE_AGAIN and folder.name.startswith(RESULT_FOLDERS)
    if is_in_result_folder and not (folder / "config.json").exists():
        folder = folder.parent
    return remedy if is_workdir(folder) else ""


def is_workdir(folder: Path) -> bool:
    """Returns whether a run lies in `folder`, which the content of its config.json shows."""
    try:
        stored = json.loads((folder / "config.json").read_bytes())
        return {"format_version", "config"} <= set(stored)
    except (OSError, ValueError, TypeError):
        return False


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turns a full disk in the `with` block into a `UserError` that names `folder`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not _tells_of_full_disk(error, error.__cause__):
            raise
        raise UserError(
            f"There is no space left for {folder}. Make room there, and run again to resume."
        ) from error


def check_room(folder: Path, size: int) -> None:
    """Raises the `OSError` of a full disk if the disk of `folder` has under `size` bytes free.

    Some mounted file systems report no size, and they always pass.
    """
    total, _, free = shutil.disk_usage(folder)
    if total and free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def silence_background_errors() -> None:
    """Stops Orbax's threads from printing a full disk or a damaged checkpoint once more each.

    The main thread reports such an error in one line. This sets the process's hooks for exceptions
    in threads and in finalisers, and filters the loggers of absl and asyncio.
    """
    threading.excepthook = _print_thread_error
    sys.unraisablehook = _print_unraisable_error
    for name in ("absl", "asyncio"):
        logging.getLogger(name).filters = [_should_be_logged]


def _should_be_logged(record: logging.LogRecord) -> bool:
    """Returns whether a log record tells of anything but a full disk or a damaged checkpoint."""
    text = record.getMessage()
    error = record.exc_info[1] if record.exc_info else None
    return not (_tells_of_full_disk(text, error) or text.startswith("Failed to json parse"))


def _print_thread_error(failure: threading.ExceptHookArgs) -> None:
    """Prints a thread's uncaught exception as Python does, unless it tells of a full disk."""
    if not _tells_of_full_disk(failure.exc_value):
        threading.__excepthook__(failure)


def _print_unraisable_error(failure: "sys.UnraisableHookArgs") -> None:
    """Prints an exception that cannot be raised as Python does, unless an event loop has closed.

    When one read of a checkpoint fails, the reads that outlive it each end in that error.
    """
    if str(failure.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(failure)


def _tells_of_full_disk(*reports: object) -> bool:
    """Returns whether any of these exceptions or messages says that a disk or a quota is full."""
    text = "\n".join(str(report) for report in reports)
    return any(sign in text for sign in _DISK_FULL)
