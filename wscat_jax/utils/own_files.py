"""Tells the files that wscat-jax has written from all others, by their content.

A command replaces a file only if one of these functions recognises it. A name proves nothing.
"""

import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError

HEAD_BYTES = 4096
# A rule of the style sheet in report/base.html, which the pages of every release begin with.
PAGE_MARK = b"background: #fff4dc; border-left: 4px solid #e69500;"
# Every exported model describes its preprocessing, in safetensors and in ONNX alike.
MODEL_MARKS = (b"format_version", b"architecture", b"class_names", b"normalization")
ONNX_START = b"\x08"  # The tag of its first field.
TABLE_STARTS = (b"Epsilon,", b"Data,Model,Method,")  # A curve over radii, and a sweep.


def check_replaceable(path: Path, flag: str, is_ours: Callable[[Path], bool]) -> None:
    """Refuses, before any work, an output that cannot be written or would replace another file.

    Args:
        path: the file to write.
        flag: the flag or the argument that named it.
        is_ours: recognises an earlier output of the same kind, which may be replaced.
    """
    files.check_target(path, flag)
    if not may_replace(path, is_ours):
        raise UserError(
            f"{path} exists, and is no earlier output of this kind. Give {flag} another name."
        )


def may_replace(path: Path, is_ours: Callable[[Path], bool]) -> bool:
    """Says whether writing to `path` loses nothing but a file that `is_ours` recognises."""
    if not path.exists():
        return True
    return not path.is_dir() and (not _head(path) or is_ours(path))


def is_page(path: Path) -> bool:
    """Says whether the file is one of our HTML pages."""
    return PAGE_MARK in _head(path)


def is_table(path: Path) -> bool:
    """Says whether the file is the CSV table of a sweep, or of a curve over radii."""
    return _head(path).startswith(TABLE_STARTS)


def is_model(path: Path) -> bool:
    """Says whether the file is a model that we exported, whose weights nobody has edited since."""
    content = path.read_bytes()
    if not all(mark in content for mark in MODEL_MARKS):
        return False
    try:
        weights = safetensors.numpy.load(content)
    except (safetensors.SafetensorError, TypeError, KeyError):
        return content.startswith(ONNX_START)
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return header.get("__metadata__", {}).get("digest") in (None, weights_digest(weights))


def weights_digest(weights: Mapping[str, np.ndarray]) -> str:
    """Returns the digest that an export holds of its own weights."""
    return files.fingerprint(weights[name] for name in sorted(weights))


def holds_arrays(path: Path, names: Sequence[str]) -> bool:
    """Says whether the file is an .npz file of ours that has arrays of these names."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            members = set(archive.namelist())
    except zipfile.BadZipFile:
        return False
    return all(f"{name}.npy" in members for name in ("format_version", *names))


def is_result(path: Path) -> bool:
    """Says whether the file, which lies among a run's results, is one that an evaluation writes.

    Raises:
        UserError: if it is damaged or of a newer format. The message says how to go on.
    """
    if path.suffix == ".json":
        return "accuracy" in files.read_json(path)
    if path.suffix == ".npz":
        files.check_arrays(path)
        return True
    return is_page(path) or is_table(path)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)
