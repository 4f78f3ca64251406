"""Stored files: written whole or not at all, and stamped with a format version."""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from wscat_jax.errors import UserError

FORMAT_VERSION = 1


def check_version(version: Any, path: Path) -> None:
    """Refuses a file that this release cannot read."""
    if version is None:
        raise UserError(f"{path} has no format version, so wscat-jax did not write it.")
    if int(version) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade wscat-jax."
        )


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces `path` in one move, so that a kill leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object: {error}") from error
    check_version(content.get("format_version"), path)
    return content


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, format_version=FORMAT_VERSION, **arrays)
    write_bytes(path, buffer.getvalue())


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Reads anybody's `.npz` file. Pickled objects are refused."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path} as an .npz file: {error}") from error


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Reads what `write_arrays` wrote."""
    arrays = read_npz(path)
    check_version(arrays.pop("format_version", None), path)
    return arrays


def fingerprint(arrays: Iterable[Any]) -> str:
    """A short digest of the arrays' shapes and contents."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(np.shape(array)).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]
