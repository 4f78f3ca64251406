"""A data set of image files, which are labelled by their folders or by a table."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wscat_jax.data import cache, image_io, labeling, ordering
from wscat_jax.data.dataset import UNLABELED, Dataset, from_parts
from wscat_jax.data.label_record import LabelRecord
from wscat_jax.data.labeling import LabelOptions
from wscat_jax.data.layout import PARTS, Listing
from wscat_jax.utils.errors import UserError, list_some

log = logging.getLogger(__name__)


class _Image(NamedTuple):
    name: str
    path: str
    label: str  # The name of its class, or "".


def load(
    root: Path,
    side: int = 0,
    table: Path | None = None,
    shape: image_io.Shape = (),
    options: LabelOptions | None = None,
) -> Dataset:
    """Decodes the images, or maps those that were decoded before if no file has changed."""
    options = options or LabelOptions()
    listing, record = labeling.label_files(root, table, options)
    parts = _sort_into_parts(listing, record)
    if options.only_test:
        parts = _only_test(parts, listing)
    naming = ["train"] if options.needs_labels else PARTS
    names = sorted({image.label for part in naming for image in parts[part]} - {""})
    if options.needs_labels and len(names) < 2:
        need = "must give labels of" if table else "needs a folder for each of"
        raise UserError(f"{table or root / 'train'} {need} at least two classes.")
    if not (parts["train"] or parts["test"]):
        raise UserError(f"{root} has no labelled images to test on. Put them in test/CLASS/.")
    for part, images in parts.items():
        if unknown := sorted({image.label for image in images} - {*names, ""}):
            raise UserError(f"{root / part} has classes that train lacks: {list_some(unknown)}.")
        images.sort(key=lambda image: image.label)
    parts["test"] = [parts["test"][row] for row in ordering.shuffled(len(parts["test"]))]
    paths = [image.path for images in parts.values() for image in images]

    def decoded(shape: image_io.Shape) -> np.ndarray:
        def fill(folder: Path) -> None:
            cache.decode(folder / "images.npy", paths, len(parts["test"]), side, shape)

        state = (_file_state(path, root) for path in paths)
        source = f"{root.resolve()} at {shape or side}" + " to test" * options.only_test
        return cache.arrays(source, state, ["images"], fill)[0]

    pixels = decoded(())
    if shape and pixels.shape[1:] != shape:
        pixels = decoded(shape)
    numbers = {"": UNLABELED} | {name: number for number, name in enumerate(names)}
    labels = [[numbers[image.label] for image in images] for images in parts.values()]
    dataset = from_parts(pixels, labels, tuple(names))
    file_names = [image.name for images in parts.values() for image in images]
    return dataset._replace(
        file_names=file_names, originals=paths, is_test_shuffled=True, label_record=record
    )


def _sort_into_parts(listing: Listing, record: LabelRecord) -> dict[str, list[_Image]]:
    """An image that has a label is trained on, unless it lies in val/ or test/."""
    parts: dict[str, list[_Image]] = {part: [] for part in PARTS}
    skipped = []
    for name, (path, part, _) in listing.items():
        label = record[name].name if name in record else ""
        if part not in ("val", "test"):
            parts["train" if label else "unlabeled"].append(_Image(name, path, label))
        elif label:
            parts[part].append(_Image(name, path, label))
        else:
            skipped.append(name)
    if skipped:
        log.warning("Skipped, as held out but without a label: %s.", list_some(skipped))
    return parts


def _only_test(parts: dict[str, list[_Image]], listing: Listing) -> dict[str, list[_Image]]:
    """Without a test/ or a train/ to hold some out of, every labelled image is tested on."""
    if not parts["test"] and any(image.part == "train" for image in listing.values()):
        return parts | {"unlabeled": []}
    return {part: [] for part in parts} | {"test": parts["test"] or parts["train"] + parts["val"]}


def _file_state(path: str, root: Path) -> str:
    """Unpacked archives repeat names, sizes and times. An inode and its last change do not."""
    status = os.stat(path)  # noqa: PTH116  A Path for each of a million files is slow.
    marks = status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns
    return f"{path.removeprefix(str(root))} {marks}"
