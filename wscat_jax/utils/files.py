"""Stored files: written whole or not at all, and stamped with a format version."""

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

FORMAT_VERSION = 1  # Of every stored file but config.json.
WORKDIR_VERSION = 4  # Of config.json, which stands for the whole work directory.


def user_path(text: str | os.PathLike[str]) -> Path:
    """A path as people type it. A shell leaves the ~ in --flag=~/name as it is."""
    if "://" in str(text):
        raise UserError(f"{text} is a URL. Mount it, and give the path of the mount.")
    return Path(os.path.expanduser(text))  # noqa: PTH111  Path's own fails on an unknown ~name.


def run_path(text: str | os.PathLike[str]) -> Path:
    """A work directory, which may also lie in a bucket. `epath` gives that a path's methods."""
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
    return os.fspath(path).startswith("gs://")


def absolute(path: Path) -> Path:
    return path if in_bucket(path) else path.resolve()


def public_name(name: str) -> str:
    """An absolute path's last part, for a file that may be shared. Other names stay as they are."""
    return Path(name).name if Path(name).is_absolute() or in_bucket(name) else name


def refresh_listing(folder: Path) -> None:
    """Makes NFS forget that files in `folder`, or the way to it, were missing when last sought."""
    for ancestor in () if in_bucket(folder) else reversed([folder, *folder.parents]):
        with contextlib.suppress(OSError), os.scandir(ancestor):  # Opening a folder revalidates it.
            pass


def find(folder: Path, name: str) -> list[Path]:
    """The files of that name in or below `folder`."""
    walk: Any = folder.walk() if in_bucket(folder) else os.walk(folder)  # type: ignore[attr-defined]
    top = os.fspath(folder).removeprefix("gs://")
    folders = (
        os.fspath(parent).removeprefix("gs://") for parent, _, names in walk if name in names
    )
    return sorted(folder / Path(parent).relative_to(top) / name for parent in folders)


def is_workdir(folder: str | os.PathLike[str]) -> bool:
    """Whether a run lies there. A search for the user's images passes over it."""
    return io_errors.is_workdir(Path(folder))


def check_target(path: Path, flag: str) -> None:
    """Refuses, before any work, a place where no file can be written."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give {flag} the name of a file.")
    if not path.parent.is_dir():
        raise UserError(f"Cannot write {path}: the folder {path.parent} does not exist.")


def cache_folder() -> Path:
    """Where compiled programs and decoded images are kept. It may be deleted between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "wscat-jax")


def check_version(version: Any, path: Path) -> None:
    """Refuses a file that this release cannot read."""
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
    """Replaces `path` in one move, so that a kill leaves the old file or the new one."""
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
    with _replacing(path) as file:
        file.write(content)


def to_json(content: Any, indent: int | None = None) -> str:
    """NaN and the infinities, which JSON lacks, become null."""

    def finite(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(finite, value))
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(content), indent=indent)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    text = to_json({"format_version": FORMAT_VERSION, **content}, indent=2)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    with io_errors.reading(path, "a JSON object"):
        content = dict(json.loads(path.read_bytes()))
    check_version(content.get("format_version"), path)
    return content


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with _replacing(path) as file:
        np.savez(file, format_version=FORMAT_VERSION, **arrays)


def update_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """`write_arrays`, unless the file holds these very arrays already."""
    stamp = fingerprint(arrays.values())
    if path.exists():
        with _opened_npz(path) as stored:  # It reads only one member.
            if stored.get("fingerprint") == stamp:
                return
    write_arrays(path, {**arrays, "fingerprint": stamp})


@contextlib.contextmanager
def _opened_npz(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    with (
        io_errors.reading(path, "an .npz file"),
        path.open("rb") as file,
        np.lib.npyio.NpzFile(file) as archive,
    ):
        yield archive


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Reads anybody's `.npz` file. Pickled objects are refused."""
    try:
        with _opened_npz(path) as archive:
            members = cast(zipfile.ZipFile, archive.zip).infolist()
            if not any(member.filename.endswith(".npy") for member in members):
                raise ValueError("it holds no arrays. If it holds image folders, unpack it")
            needed = sum(member.file_size for member in members)
            if needed > (free := psutil.virtual_memory().available):
                raise MemoryError(f"it holds {gibibytes(needed)}, and {gibibytes(free)} are free")
            return dict(archive)
    except MemoryError as error:
        raise UserError(f"{path} does not fit in memory: {error}. Image folders stream.") from error


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Reads what `write_arrays` wrote."""
    arrays = read_npz(path)
    check_version(arrays.pop("format_version", None), path)
    return arrays


def check_arrays(path: Path) -> None:
    """Refuses a file as `read_arrays` would, but reads only its format version."""
    with _opened_npz(path) as archive:
        check_version(archive.get("format_version"), path)


def fingerprint(arrays: Iterable[Any]) -> str:
    """A short digest of the arrays' shapes and contents."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(np.shape(array)).encode())
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()[:16]
