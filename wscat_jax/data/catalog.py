"""Any image classification data set of tensorflow-datasets' catalogue."""

import contextlib
import importlib.util
import io
import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from wscat_jax.data import cache, image_io, tfrecord
from wscat_jax.data.dataset import UNLABELED, Dataset, from_parts
from wscat_jax.utils.errors import UserError, check_choice

log = logging.getLogger(__name__)


def load(name: str, side: int = 0, num_classes: int | None = None) -> Dataset:
    """The data set `name`, cut to its first `num_classes` classes.

    Where the test split is missing or keeps its labels secret, the validation split is the test.
    """
    builder = _builder(name)
    image_key, label_key = _keys(builder)
    _prepare(builder)
    if "train" not in builder.info.splits:
        raise UserError(f"{name} has no train split, only {', '.join(builder.info.splits)}.")
    class_names = tuple(builder.info.features[label_key].names[:num_classes])

    def fill(folder: Path) -> None:
        train, unlabeled, validation, test = (
            _index(builder, splits, label_key, len(class_names))
            for splits in (["train"], ["unlabeled", "unlabelled"], ["validation"], ["test"])
        )
        validation, test = ([row for row in rows if row[0] >= 0] for rows in (validation, test))
        if not test:
            validation, test = [], validation
        parts = [train, [(UNLABELED, *row[1:]) for row in unlabeled], validation, test]
        for number, part in enumerate(parts):
            labels = np.array([label for label, _, _ in part], int)
            cache.write(folder / f"labels{number}.npy", labels.shape, labels.dtype, [labels])
        rows = [row for part in parts for row in part]
        cache.decode(folder / "images.npy", _Encoded(rows, image_key), len(test), side)

    state = [str(split.num_bytes) for split in builder.info.splits.values()]
    source = f"{builder.data_dir} of {num_classes} at {side}"
    names = map("labels{}".format, range(4))
    images, *labels = cache.arrays(source, state, ["images", *names], fill)
    is_shuffled = "id" not in builder.info.features and not builder.info.disable_shuffling
    # Once CIFAR is resized, its pixels no longer show that it is in the official order.
    is_shuffled |= builder.name in ("cifar10", "cifar100")
    dataset = from_parts(images, labels, class_names)
    return dataset._replace(is_test_shuffled=is_shuffled, is_published=True)


def is_prepared(name: str) -> bool:
    return _builder(name).is_prepared()


Example = tuple[int, Callable[[int], Any], int]  # Its label, its split's reader, and its index.


class _Encoded(Sequence[image_io.Source]):
    """The rows' image files, read as they are asked for."""

    def __init__(self, rows: list[Example], key: str) -> None:
        self._rows, self._key, self._lock = rows, key, threading.Lock()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return _Encoded(self._rows[row], self._key)
        _, read, index = self._rows[row]
        with self._lock:
            return io.BytesIO(read(index)[self._key])


def _index(builder: Any, spellings: list[str], label_key: str, num_classes: int) -> list[Example]:
    """The rows of a split, if the data set has it. No image is decoded."""
    import tensorflow_datasets as tfds

    split = next(filter(builder.info.splits.__contains__, spellings), None)
    if split is None:
        return []
    if builder.info.file_format == tfds.core.FileFormat.TFRECORD:
        raw = tfrecord.Records(builder.info.splits[split].filepaths)
    else:
        as_bytes = tfds.decode.DeserializeMethod.RAW_BYTES
        raw = builder.as_data_source(split, deserialize_method=as_bytes)
    parser = tfds.core.example_parser.ExampleParserNp(builder.info.features.get_serialized_info())

    def read(index: int) -> Any:
        return parser.parse_example(raw[index])

    found = []
    for index in tqdm(range(len(raw)), f"Reading {split}", leave=False, disable=None):
        record = read(index)
        if record[label_key] < num_classes:
            found.append((record.get("id", 0), index, int(record[label_key])))
    # TFDS shuffles. The ids restore the official order, on which the split depends.
    return [(label, read, index) for _, index, label in sorted(found)]


def _builder(name: str) -> Any:
    import tensorflow_datasets as tfds  # Slow to import, and not needed with `data.path`.

    try:
        found = tfds.builder(name)  # What is prepared already keeps its format.
        return found if found.is_prepared() else tfds.builder(name, file_format="array_record")
    except (tfds.core.DatasetNotFoundError, ValueError, AssertionError, ImportError) as error:
        known = tfds.list_builders(with_community_datasets=False)
        check_choice("data set", name.split("/")[0].split(":")[0], known)
        raise UserError(f"Cannot open {name}: {str(error).splitlines()[0]}") from error


def _keys(builder: Any) -> tuple[str, str]:
    """The features that hold the image and its class."""
    import tensorflow_datasets as tfds

    features = dict(builder.info.features or {})
    image, label = (builder.info.supervised_keys or ("image", "label"))[:2]
    for key, kind in ((image, tfds.features.Image), (label, tfds.features.ClassLabel)):
        if not (isinstance(key, str) and isinstance(features.get(key), kind)):
            raise UserError(
                f"{builder.name} is not an image classification data set: it has no "
                f"{kind.__name__} among its features {', '.join(features)}."
            )
    return image, label


def _prepare(builder: Any) -> None:
    import tensorflow_datasets as tfds

    name, remedy = builder.name, "Or give your own copy with --config.data.path."
    if builder.is_prepared():
        return
    if not importlib.util.find_spec("tensorflow"):
        raise UserError(
            f"tensorflow-datasets needs TensorFlow to prepare {name} once: pip install tensorflow "
            f"(the `prepare` extra). {remedy}"
        )
    import tensorflow as tf

    with contextlib.suppress(RuntimeError):  # The caller is using TensorFlow's devices already.
        tf.config.set_visible_devices([], "GPU")  # Or it would take nearly all of their memory.
    log.info("Downloading %s to %s. Offline, this takes minutes to fail.", name, builder.data_dir)
    try:
        builder.download_and_prepare()
    except (OSError, AssertionError, tfds.download.DownloadError) as error:
        raise UserError(f"Cannot download {name}: {error}. {remedy}") from error
