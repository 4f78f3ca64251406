"""Finds image files, opens them, and brings them to one shape."""

import logging
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image, UnidentifiedImageError

from wscat_jax.data import image_modes
from wscat_jax.utils import files, progress
from wscat_jax.utils.errors import UserError, list_some
from wscat_jax.utils.pixels import check_picture, resize, to_pil

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
    ".ppm",
    ".pgm",
)
SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")
MAX_FILE_PIXELS = 80_000_000
MAX_DEFAULT_SIDE = 64  # Larger images are shrunk to this side, unless the user gives another.
IMAGES_PER_TASK = 64
MAX_PENDING_TASKS = 64  # This limit keeps decoding from running far ahead of a slow disk.
FILES_ARE_PICTURES = "image files hold only those. Give this model arrays"

Source = str | IO[bytes]  # The path of an image file, or an open one, which messages name by `str`.
Shape = tuple[int, ...]  # An image's height, width and number of channels.
Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Unreadable(NamedTuple):
    """Stands in for an image that could not be read.

    Attributes:
        description: names the file, and says what is wrong with it.
    """

    description: str


def is_image_name(name: str) -> bool:
    """Returns whether a file's name or path ends in the suffix of a supported image type."""
    return name.lower().endswith(SUFFIXES)


def printable_name(name: str) -> str:
    """Returns a file's name with any bytes that are not UTF-8, as in old archives, as escapes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def find(folder: Path, ignored_suffix: str | None = None) -> list[str]:
    """Returns the sorted paths of the image files in and below `folder`.

    It warns of other visible files, unless their suffix is `ignored_suffix`.
    """
    images: list[str] = []
    others: list[str] = []
    for path in walk(str(folder)):
        if is_image_name(path):
            images.append(path)
        elif Path(path).suffix != ignored_suffix:
            others.append(path)
    if others:
        log.warning("Skipped files that are not of a supported image type: %s.", list_some(others))
    return images


def walk(folder: str) -> Iterator[str]:
    """Yields the path of every visible file in and below `folder`, in sorted order."""
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from walk(entry.path)
        else:
            yield entry.path


def visible_entries(folder: str) -> list[os.DirEntry[str]]:
    """Returns the files and folders that lie directly in a folder, sorted by name.

    Hidden files, system files and the work directories of runs are left out. A link that is broken
    or circular is refused.
    """
    entries = [entry for entry in os.scandir(folder) if _is_visible(entry.name)]
    entries.sort(key=lambda entry: entry.name)
    for entry in entries:
        if entry.is_symlink():
            _check_link(Path(entry.path))
    return [entry for entry in entries if not (entry.is_dir() and files.is_workdir(entry))]


def choose_shape(sources: Sequence[Source], side: int = 0) -> Shape:
    """Returns the shape (H, W, C) to train these image files at, which it finds from their headers.

    There is one channel if all the images are grey, and otherwise three.

    Args:
        sources: the image files.
        side: the side of the square to resize to. If it is 0, small images that all have one size
            keep it. Others become squares of their median shorter side, up to `MAX_DEFAULT_SIDE`.
    """
    shapes = list(_refusing_unreadable(_map_images("reading headers", sources, _shape_in_header)))
    sizes = [(height, width) for height, width, _ in shapes]
    channels = max(channels for _, _, channels in shapes)
    if side:
        return side, side, channels
    if len(set(sizes)) == 1 and max(sizes[0]) <= MAX_DEFAULT_SIDE:
        return (*sizes[0], channels)
    median_side = statistics.median_low(min(size) for size in sizes)
    side = min(median_side, MAX_DEFAULT_SIDE)
    return side, side, channels


def try_decoding(sources: Sequence[Source], shape: Shape) -> Iterator[np.ndarray | Unreadable]:
    """Yields each image file as a uint8 array resized to `shape`, or `Unreadable` if it fails."""
    height, width, channels = shape
    check_picture(channels, FILES_ARE_PICTURES)

    def to_shape(image: Image.Image) -> np.ndarray:
        """Returns an opened image as a uint8 array of the wanted shape."""
        return resize(image_modes.to_array(image, channels), (height, width))

    return _map_images("decoding", sources, to_shape)


def decode(sources: Sequence[Source], shape: Shape) -> Iterator[np.ndarray]:
    """Yields each image file as a uint8 array resized to `shape`, in order.

    If any file cannot be read, an error at the end names every such file.
    """
    return _refusing_unreadable(try_decoding(sources, shape))


def transform(
    originals: Sequence[Any], channels: int, function: Callable[[np.ndarray], np.ndarray]
) -> Iterator[np.ndarray]:
    """Yields the result of `function` for each image, in order.

    Args:
        originals: either paths of image files, or uint8 arrays.
        channels: the number of channels that each image is converted to.
        function: takes one image at its full size, as uint8 [H, W, channels].
    """

    def apply(image: Image.Image) -> np.ndarray:
        """Returns `function` of an opened image, which is first converted to an array."""
        return function(image_modes.to_array(image, channels))

    if isinstance(originals[0], str):
        check_picture(channels, FILES_ARE_PICTURES)
        return _refusing_unreadable(_map_images("decoding", originals, apply))
    if originals[0].shape[-1] == channels:
        return (function(pixels) for pixels in originals)
    check_picture(channels, "only those can be converted. Give arrays with the model's channels")
    return (apply(to_pil(pixels)) for pixels in originals)


def resize_into(pixels: np.ndarray, images: Iterable[np.ndarray]) -> None:
    """Resizes N images, and writes them into the uint8 array `pixels` [N, H, W, C].

    A grey image fills every channel.
    """
    for target, image in zip(pixels, images, strict=True):
        target[...] = resize(image, pixels.shape[1:3])


def _is_visible(name: str) -> bool:
    """Returns whether a file's name is neither hidden by a dot nor that of a system file."""
    return not name.startswith(".") and name.lower() not in SYSTEM_FILES


def _check_link(link: Path) -> None:
    """Refuses a symbolic link whose target is missing, or is a folder that contains the link.

    A broken link with the name of an image passes, since it is reported when the image is read.
    """
    if not link.exists() and not is_image_name(link.name):
        raise UserError(f"{link} is a link to {link.readlink()}, which does not exist.")
    if link.is_dir() and link.parent.resolve().is_relative_to(link.resolve()):
        raise UserError(f"{link} is a link to a folder that it lies in. Remove it.")


def _map_images(
    title: str, sources: Sequence[Source], function: Callable[[Image.Image], Result]
) -> Iterator[Result | Unreadable]:
    """Opens each image file and yields `function` of it, or `Unreadable` if that fails.

    The work is done on threads, under a progress bar with this `title`. The order is kept.
    """

    def run_task(rows: range) -> list[Result | Unreadable]:
        """Opens the image files at these rows, and returns the result for each."""
        return [_open_and_apply(sources[row], function) for row in rows]

    rows = range(len(sources))
    tasks = [rows[start : start + IMAGES_PER_TASK] for start in rows[::IMAGES_PER_TASK]]
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress.bar(title, len(rows), delay=2) as bar:
        for start in range(0, len(tasks), MAX_PENDING_TASKS):
            for results in pool.map(run_task, tasks[start : start + MAX_PENDING_TASKS]):
                yield from results
                bar.update(len(results))


def _open_and_apply(
    source: Source, function: Callable[[Image.Image], Result]
) -> Result | Unreadable:
    """Opens one image file and returns `function` of it, or `Unreadable` if anything fails.

    This is the one place that opens an image.
    """
    try:
        # Given a path, Pillow maps a plain TIFF, and then garbles one that lies on its side.
        file = Path(source).open("rb") if isinstance(source, str) else source  # noqa: SIM115
        with file:
            image = Image.open(file)
            if image.width * image.height > MAX_FILE_PIXELS:
                raise ValueError(f"it has more than {MAX_FILE_PIXELS:,} pixels")
            return function(image)
    except UnidentifiedImageError:
        return Unreadable(f"{source} (Pillow does not recognise it as an image)")
    except Exception as error:  # Each of Pillow's decoders fails in ways of its own.
        return Unreadable(f"{source} ({error})")


def _refusing_unreadable(results: Iterable[Result | Unreadable]) -> Iterator[Result]:
    """Yields the results that succeeded, and then raises one error for all that are unreadable."""
    unreadable = []
    for result in results:
        if isinstance(result, Unreadable):
            unreadable.append(result.description)
        else:
            yield result
    if unreadable:
        raise UserError(
            f"Cannot read {list_some(sorted(unreadable))}. Mend or remove each such image."
        )


def _shape_in_header(image: Image.Image) -> Shape:
    """Returns an opened image's height and width, and 1 channel if it is grey or else 3.

    Only a small oblong image is turned upright first. The orientation does not matter for the
    others, which become squares, and to learn it a PNG must be decoded.
    """
    is_grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"  # "P" has a palette.
    if min(image.size) < max(image.size) <= MAX_DEFAULT_SIDE:
        image = image_modes.upright(image)
    channels = 1 if is_grey else 3
    return image.height, image.width, channels
