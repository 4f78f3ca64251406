"""The one place where a damaged file or a full disk becomes a line that says how to go on."""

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

# They begin the names of a run's folders for results at another radius, and on other test images.
RESULT_FOLDERS = ("epsilon-", "test-")
_EVALUATE_AGAIN = "Delete it, and `evaluate` makes it again."
REMEDIES = {  # For the files of a work directory.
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
# In words, because Orbax and SQLite pass on only the text of the system's error.
_DISK_FULL = (*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "disk is full")


@contextlib.contextmanager
def reading(path: Path, kind: str, remedy: str = "") -> Iterator[None]:
    """Whatever fails inside is the fault of the file, which should have been of that `kind`."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each library fails in ways of its own.
        remedy = remedy or _usual_remedy(path)
        is_intact = isinstance(error, PermissionError)
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
        message = f"Cannot read {path} as {kind}: {cause}. {'' if is_intact else remedy}"
        raise UserError(message.rstrip()) from error


def _usual_remedy(path: Path) -> str:
    """Returns the way on from a damaged file of a run. Nobody is told to delete any other file."""
    remedy, folder = REMEDIES.get(path.name, ""), path.parent
    is_nested_result = remedy == _EVALUATE_AGAIN and folder.name.startswith(RESULT_FOLDERS)
    if is_nested_result and not (folder / "config.json").exists():
        folder = folder.parent
    return remedy if path.name == "config.json" or is_workdir(folder) else ""


def is_workdir(folder: Path) -> bool:
    """Says whether a run lies in `folder`, which the content of its config.json shows."""
    try:
        stored = json.loads((folder / "config.json").read_bytes())
        return {"format_version", "config"} <= set(stored)
    except (OSError, ValueError, TypeError):
        return False


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Names the `folder` if its disk fills up inside."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not _is_full(error, error.__cause__):
            raise
        raise UserError(
            f"There is no space left for {folder}. Make room there, and run again to resume."
        ) from error


def check_room(folder: Path, size: int) -> None:
    """Fails as writing so many bytes would. Some mounted file systems state no size."""
    total, _, free = shutil.disk_usage(folder)
    if total and free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def silence_background_errors() -> None:
    """Orbax also logs these errors, from each of its threads. One line is enough."""

    def is_unreported(record: logging.LogRecord) -> bool:
        text, error = record.getMessage(), record.exc_info and record.exc_info[1]
        return not (_is_full(text, error) or text.startswith("Failed to json parse"))

    def print_unreported(failure: threading.ExceptHookArgs) -> None:
        if not _is_full(failure.exc_value):
            threading.__excepthook__(failure)

    def print_unraised(failure: "sys.UnraisableHookArgs") -> None:
        if str(failure.exc_value) != "Event loop is closed":  # Reads that outlive a failed one.
            sys.__unraisablehook__(failure)

    threading.excepthook, sys.unraisablehook = print_unreported, print_unraised
    for name in ("absl", "asyncio"):
        logging.getLogger(name).filters = [is_unreported]


def _is_full(*reports: object) -> bool:
    return any(words in str(report) for report in reports for words in _DISK_FULL)
