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

HEAD_BYTES = 4096  # A page or a table is recognised by this many of its first bytes.
# A rule of the style sheet in report/base.html, which every page begins with. It must never change.
PAGE_MARK = b"background: #fff4dc; border-left: 4px solid #e69500;"
# Every exported model describes its preprocessing, in safetensors and in ONNX alike.
MODEL_MARKS = (b"format_version", b"architecture", b"class_names", b"normalization")
ONNX_START = b"\x08"  # The tag of the first field of an ONNX file.
HEADER_LENGTH_BYTES = 8  # A safetensors file begins with the length of its JSON header.
TABLE_STARTS = (b"Epsilon,", b"Data,Model,Method,")  # Of a curve over radii, and of a sweep.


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
    """Returns whether `path` is free, is an empty file, or is a file that `is_ours` recognises."""
    if not path.exists():
        return True
    if path.is_dir():
        return False
    is_empty = not _head(path)
    return is_empty or is_ours(path)


def is_page(path: Path) -> bool:
    """Returns whether the file is an HTML page that wscat-jax wrote."""
    return PAGE_MARK in _head(path)


def is_table(path: Path) -> bool:
    """Returns whether the file is the CSV table of a sweep, or of a curve over radii."""
    return _head(path).startswith(TABLE_STARTS)


def is_model(path: Path) -> bool:
    """Returns whether the file is a model that wscat-jax exported, as safetensors or as ONNX.

    A safetensors file that holds a digest of its weights counts only while the weights match it.
    """
    content = path.read_bytes()
    if not all(mark in content for mark in MODEL_MARKS):
        return False
    try:
        weights = safetensors.numpy.load(content)
    except (safetensors.SafetensorError, TypeError, KeyError):
        return content.startswith(ONNX_START)
    stored_digest = _safetensors_metadata(content).get("digest")
    return stored_digest is None or stored_digest == weights_digest(weights)


def _safetensors_metadata(content: bytes) -> dict[str, str]:
    """Returns the metadata in the header of a safetensors file that has this content."""
    header_length = int.from_bytes(content[:HEADER_LENGTH_BYTES], "little")
    header = json.loads(content[HEADER_LENGTH_BYTES : HEADER_LENGTH_BYTES + header_length])
    return header.get("__metadata__", {})


def weights_digest(weights: Mapping[str, np.ndarray]) -> str:
    """Returns the digest that an export holds of its own weights."""
    return files.fingerprint(weights[name] for name in sorted(weights))


def holds_arrays(path: Path, names: Sequence[str]) -> bool:
    """Returns whether the file is an .npz file that wscat-jax wrote, with arrays of these names."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            members = set(archive.namelist())
    except zipfile.BadZipFile:
        return False
    return all(f"{name}.npy" in members for name in ("format_version", *names))


def is_result(path: Path) -> bool:
    """Returns whether the file, which lies among a run's results, is one that an evaluation writes.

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
    """Returns the first `HEAD_BYTES` bytes of the file."""
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)
