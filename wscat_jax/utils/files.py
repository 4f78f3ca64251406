"""Resolves paths, and reads and writes stored files, on a disk or in a bucket.

A file is written whole or not at all. JSON and .npz files are stamped with a format version.
"""

import contextlib
import hashlib
import importlib.util
import io
import json
import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import psutil

from wscat_jax.utils import io_errors
from wscat_jax.utils.errors import UserError, gibibytes

FORMAT_VERSION = 1  # The format of every stored file but config.json.
WORKDIR_VERSION = 4  # The format of config.json, which stands for the whole work directory.
BUCKET_PREFIX = "gs://"


def user_path(text: str | os.PathLike[str]) -> Path:
    """Returns the local path that a user has typed, with ~ expanded, or refuses a URL.

    A shell leaves the ~ in --flag=~/name as it is.
    """
    if "://" in str(text):
        raise UserError(f"{text} is a URL. Mount it, and give the path of the mount.")
    return Path(os.path.expanduser(text))  # noqa: PTH111  Path's own fails on an unknown ~name.


def run_path(text: str | os.PathLike[str]) -> Path:
    """Returns the path of a work directory, or of a file in one, which may be a gs:// URL.

    A URL becomes an `epath.Path`, which has the methods of a `Path`. Other text is as for
    `user_path`.
    """
    if not in_bucket(text):
        return user_path(text)
    if not importlib.util.find_spec("gcsfs"):
        raise UserError(f"{text} needs the `gcs` extra: pip install '.[gcs]'.")
    os.environ.setdefault("EPATH_USE_TF", "0")  # Or TensorFlow, if it is there, replaces gcsfs.
    import fsspec.config
    from etils import epath

    # By default gcsfs keeps a listing for ever, and would miss what another host writes.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("cache_timeout", 0)
    return cast(Path, epath.Path(text))


def in_bucket(path: str | os.PathLike[str]) -> bool:
    """Returns whether the path is a gs:// URL, of Google Cloud Storage."""
    return os.fspath(path).startswith(BUCKET_PREFIX)


def absolute(path: Path) -> Path:
    """Returns the absolute path, with links resolved. A bucket's URL stays as it is."""
    return path if in_bucket(path) else path.resolve()


def public_name(name: str) -> str:
    """Returns the last part of an absolute path or a bucket's URL, and any other name as it is.

    Files that may be shared use this name, so that they do not reveal the user's folders.
    """
    if Path(name).is_absolute() or in_bucket(name):
        return Path(name).name
    return name


def refresh_listing(folder: Path) -> None:
    """Makes this host see the files that another host has just written to a shared `folder`.

    NFS remembers that a file, or a folder on the way to it, was missing when it was last sought.
    Opening each folder makes it look again.
    """
    if in_bucket(folder):
        return
    for ancestor in reversed([folder, *folder.parents]):
        with contextlib.suppress(OSError), os.scandir(ancestor):
            pass


def find(folder: Path, name: str) -> list[Path]:
    """Returns the sorted paths of all files of that name in or below `folder`."""
    walk: Any = folder.walk() if in_bucket(folder) else os.walk(folder)  # type: ignore[attr-defined]
    top = os.fspath(folder).removeprefix(BUCKET_PREFIX)
    paths = []
    for parent, _, file_names in walk:
        if name in file_names:
            subfolder = Path(os.fspath(parent).removeprefix(BUCKET_PREFIX)).relative_to(top)
            paths.append(folder / subfolder / name)
    return sorted(paths)


def is_workdir(folder: str | os.PathLike[str]) -> bool:
    """Returns whether a run lies in the folder. A search for images passes over such a folder."""
    return io_errors.is_workdir(Path(folder))


def check_target(path: Path, flag: str) -> None:
    """Refuses an output path that is a folder, or whose folder does not exist.

    Args:
        path: the file that a command will write once its work is done.
        flag: the flag or the argument that named it, for the message.
    """
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give {flag} the name of a file.")
    if not path.parent.is_dir():
        raise UserError(f"Cannot write {path}: the folder {path.parent} does not exist.")


def cache_folder() -> Path:
    """Returns the folder of compiled programs and decoded images, which may be deleted."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "wscat-jax")


def check_version(version: Any, path: Path) -> None:
    """Refuses a file whose format version is missing, or is newer than this release can read.

    Args:
        version: the `format_version` that the file holds, or None if it holds none.
        path: the file. Its name says which format it has.
    """
    if version is None:
        raise UserError(f"{path} has no format version, so wscat-jax did not write it.")
    newest = WORKDIR_VERSION if path.name == "config.json" else FORMAT_VERSION
    if not str(version).isdecimal() or int(version) > newest:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {newest}. Upgrade "
            "wscat-jax."
        )


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a file to write to, which replaces `path` in one move when the `with` block ends.

    So a process that is killed leaves either the old file or the whole new one.
    """
    if in_bucket(path):  # An upload appears whole or not at all, and a bucket cannot rename.
        content = io.BytesIO()
        yield content
        path.write_bytes(content.getvalue())
        return
    partial = path.with_name(f".{path.name}.partial")
    try:
        with io_errors.writing(path.parent):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Writes the file whole or not at all, and replaces any file that is there."""
    with _replacing(path) as file:
        file.write(content)


def to_json(content: Any, indent: int | None = None) -> str:
    """Returns the content as JSON text. NaN and the infinities, which JSON lacks, become null."""
    return json.dumps(_without_nonfinite(content), indent=indent)


def _without_nonfinite(value: Any) -> Any:
    """Returns the value with None in place of NaN and the infinities, in dicts and lists too."""
    if isinstance(value, Mapping):
        return {key: _without_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nonfinite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Writes a JSON object, with `FORMAT_VERSION` unless it has a `format_version` of its own."""
    text = to_json({"format_version": FORMAT_VERSION, **content}, indent=2)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object that `write_json` wrote, or refuses a damaged file or a newer format."""
    with io_errors.reading(path, "a JSON object"):
        content = dict(json.loads(path.read_bytes()))
    check_version(content.get("format_version"), path)
    return content


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes the arrays to an .npz file, with a format version."""
    with _replacing(path) as file:
        np.savez(file, format_version=FORMAT_VERSION, **arrays)


def update_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes the arrays and their fingerprint to an .npz file, unless it holds them already."""
    new_fingerprint = fingerprint(arrays.values())
    if path.exists():
        with _opened_npz(path) as archive:
            if archive.get("fingerprint") == new_fingerprint:  # No other array is read.
                return
    write_arrays(path, {**arrays, "fingerprint": new_fingerprint})


@contextlib.contextmanager
def _opened_npz(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    """Yields the open .npz file, whose arrays are read on demand. Damage is a `UserError`."""
    with (
        io_errors.reading(path, "an .npz file"),
        path.open("rb") as file,
        np.lib.npyio.NpzFile(file) as archive,
    ):
        yield archive


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Returns all the arrays of an .npz file, which wscat-jax need not have written.

    Raises:
        UserError: if the file is damaged, holds pickled objects or no arrays, or is too large for
            the free memory.
    """
    try:
        with _opened_npz(path) as archive:
            members = cast(zipfile.ZipFile, archive.zip).infolist()
            if not any(member.filename.endswith(".npy") for member in members):
                raise ValueError("it holds no arrays. If it holds image folders, unpack it")
            needed = sum(member.file_size for member in members)
            free = psutil.virtual_memory().available
            if needed > free:
                raise MemoryError(f"it holds {gibibytes(needed)}, and {gibibytes(free)} are free")
            return dict(archive)
    except MemoryError as error:
        raise UserError(
            f"{path} does not fit in memory: {error}. Give the images as files in folders, which "
            "need not fit."
        ) from error


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays that `write_arrays` wrote, or refuses a damaged or a newer file."""
    arrays = read_npz(path)
    check_version(arrays.pop("format_version", None), path)
    return arrays


def check_arrays(path: Path) -> None:
    """Refuses an .npz file that cannot be opened or has a wrong format version, loading no data."""
    with _opened_npz(path) as archive:
        check_version(archive.get("format_version"), path)


def fingerprint(arrays: Iterable[Any]) -> str:
    """Returns a digest, in 16 hexadecimal digits, of the arrays' shapes and contents."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(np.shape(array)).encode())
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()[:16]
