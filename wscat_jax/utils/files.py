"""Stored files: written whole or not at all, and stamped with a format version."""

import contextlib
import hashlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil

from wscat_jax.utils.errors import UserError, gibibytes

FORMAT_VERSION = 1


def user_path(text: str | os.PathLike[str]) -> Path:
    """A path as people type it. A shell leaves the ~ in --flag=~/name as it is."""
    if "://" in str(text):
        raise UserError(f"{text} is a URL. Mount it, and give the path of the mount.")
    return Path(os.path.expanduser(text))  # noqa: PTH111  Path's own fails on an unknown ~name.


def cache_folder() -> Path:
    """Where compiled programs and decoded images are kept. It may be deleted between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "wscat-jax")


def check_version(version: Any, path: Path) -> None:
    """Refuses a file that this release cannot read."""
    if version is None:
        raise UserError(f"{path} has no format version, so wscat-jax did not write it.")
    if int(version) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade wscat-jax."
        )


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Replaces `path` in one move, so that a kill leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_bytes(path: Path, content: bytes) -> None:
    with _replacing(path) as file:
        file.write(content)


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
    with _replacing(path) as file:
        np.savez(file, format_version=FORMAT_VERSION, **arrays)


def update_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """`write_arrays`, unless the file holds these very arrays already."""
    stamp = fingerprint(arrays.values())
    if path.exists():
        with np.load(path) as stored:  # It reads only the member that is asked for.
            if stored.get("fingerprint") == stamp:
                return
    write_arrays(path, {**arrays, "fingerprint": stamp})


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Reads anybody's `.npz` file. Pickled objects are refused."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            members = zipfile.ZipFile(file).infolist()
            if not any(member.filename.endswith(".npy") for member in members):
                raise ValueError("it holds no arrays. If it holds image folders, unpack it")
            needed = sum(member.file_size for member in members)
            if needed > (free := psutil.virtual_memory().available):
                raise MemoryError(f"it holds {gibibytes(needed)}, and {gibibytes(free)} are free")
            return dict(archive)
    except MemoryError as error:
        raise UserError(f"{path} does not fit in memory: {error}. Image folders stream.") from error
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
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
