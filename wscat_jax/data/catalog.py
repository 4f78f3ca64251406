"""Loads any image classification data set from the catalogue of tensorflow-datasets (TFDS).

TFDS is slow to import and is not needed with `data.path`, so each function imports it on demand.
A `builder` is TFDS's `DatasetBuilder` of one data set.
"""

import contextlib
import importlib.util
import io
import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from wscat_jax.data import cache, image_io, tfrecord
from wscat_jax.data.dataset import UNLABELED, Dataset, from_parts
from wscat_jax.utils.errors import UserError, check_choice

# The cache's files for the labels of the training, unlabelled, validation and test images.
LABEL_FILES = ("labels0", "labels1", "labels2", "labels3")

log = logging.getLogger(__name__)


def load(name: str, side: int = 0, num_classes: int | None = None) -> Dataset:
    """Returns the TFDS data set of this name. The first call downloads it and caches its images.

    If the test split is missing or keeps its labels secret, the validation split is the test set.

    Args:
        name: the data set's name in TFDS, such as "cifar10".
        side: the side of the squares that the images are resized to, or 0 to choose a size.
        num_classes: keeps only the images of this many of the first classes. None keeps all.
    """
    builder = _builder(name)
    image_key, label_key = _feature_keys(builder)
    _download_if_needed(builder)
    if "train" not in builder.info.splits:
        raise UserError(f"{name} has no train split, only {', '.join(builder.info.splits)}.")
    class_names = tuple(builder.info.features[label_key].names[:num_classes])

    def fill(folder: Path) -> None:
        """Writes the labels of each part, and all the decoded images, into the cache's folder."""
        train, unlabeled, validation, test = _list_parts(builder, label_key, len(class_names))
        for file_name, part in zip(LABEL_FILES, (train, unlabeled, validation, test), strict=True):
            labels = np.array([example.label for example in part], int)
            cache.write(folder / f"{file_name}.npy", labels.shape, labels.dtype, [labels])
        encoded = _EncodedImages([*train, *unlabeled, *validation, *test], image_key)
        cache.write_decoded_images(folder / "images.npy", encoded, len(test), side)

    source = f"{builder.data_dir} of {num_classes} at {side}"
    state = [str(split.num_bytes) for split in builder.info.splits.values()]
    images, *labels = cache.load_or_fill(source, state, ["images", *LABEL_FILES], fill)
    dataset = from_parts(images, labels, class_names)
    return dataset._replace(is_test_shuffled=_is_in_testing_order(builder), is_published=True)


def is_prepared(name: str) -> bool:
    """Returns whether TFDS has downloaded and prepared the data set of this name already."""
    return _builder(name).is_prepared()


class _Example(NamedTuple):
    """One example of a TFDS split, whose image has not been read.

    Attributes:
        label: the number of its class, or -1 if it has none.
        read_record: returns the features of the record at an index of the example's split.
        record_index: the example's index in that split.
    """

    label: int
    read_record: Callable[[int], Any]
    record_index: int


class _EncodedImages(Sequence[image_io.Source]):
    """The encoded images of some examples, as files in memory that are read on demand."""

    def __init__(self, examples: list[_Example], image_key: str) -> None:
        """Keeps the examples, and the name of the feature that holds their images."""
        self._examples = examples
        self._image_key = image_key
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, row: Any) -> Any:
        """Returns one encoded image as a file in memory or, for a slice, a sequence like this."""
        if isinstance(row, slice):
            return _EncodedImages(self._examples[row], self._image_key)
        example = self._examples[row]
        with self._lock:
            record = example.read_record(example.record_index)
            return io.BytesIO(record[self._image_key])


def _is_in_testing_order(builder: Any) -> bool:
    """Returns whether the test images, as they are loaded, need no further shuffling.

    That holds if TFDS's own shuffling is kept, and for CIFAR, which is tested in its official
    order. CIFAR is known here by its name, because resized pixels no longer show that order.
    """
    if builder.name in ("cifar10", "cifar100"):
        return True
    return "id" not in builder.info.features and not builder.info.disable_shuffling


def _list_parts(builder: Any, label_key: str, num_classes: int) -> list[list[_Example]]:
    """Returns four lists: the training, the unlabelled, the validation and the test examples.

    If no test example has a label, the validation examples become the test examples.
    """
    train = _list_split(builder, ["train"], label_key, num_classes)
    unlabeled = _list_split(builder, ["unlabeled", "unlabelled"], label_key, num_classes)
    validation = _list_split(builder, ["validation"], label_key, num_classes)
    test = _list_split(builder, ["test"], label_key, num_classes)

    unlabeled = [example._replace(label=UNLABELED) for example in unlabeled]
    validation = [example for example in validation if example.label >= 0]
    test = [example for example in test if example.label >= 0]
    if not test:
        return [train, unlabeled, [], validation]
    return [train, unlabeled, validation, test]


def _list_split(
    builder: Any, spellings: list[str], label_key: str, num_classes: int
) -> list[_Example]:
    """Returns the examples of one split whose label is below `num_classes`, without decoding any.

    The split is the first of the `spellings` that the data set has. If it has none of them, the
    list is empty.
    """
    import tensorflow_datasets as tfds

    split = next((name for name in spellings if name in builder.info.splits), None)
    if split is None:
        return []
    if builder.info.file_format == tfds.core.FileFormat.TFRECORD:
        serialised = tfrecord.Records(builder.info.splits[split].filepaths)
    else:
        as_bytes = tfds.decode.DeserializeMethod.RAW_BYTES
        serialised = builder.as_data_source(split, deserialize_method=as_bytes)
    parser = tfds.core.example_parser.ExampleParserNp(builder.info.features.get_serialized_info())

    def read_record(index: int) -> Any:
        """Returns the features of the split's record at this index, with its image encoded."""
        return parser.parse_example(serialised[index])

    kept = []
    for index in tqdm(range(len(serialised)), f"Reading {split}", leave=False, disable=None):
        record = read_record(index)
        if record[label_key] < num_classes:
            kept.append((record.get("id", 0), index, int(record[label_key])))
    # TFDS shuffles. Sorting by id restores the official order, on which the run's split depends.
    return [_Example(label, read_record, index) for _, index, label in sorted(kept)]


def _builder(name: str) -> Any:
    """Returns TFDS's builder of the data set of this name, or refuses a name that is unknown."""
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder(name)
        if builder.is_prepared():  # A data set that is prepared already keeps its file format.
            return builder
        return tfds.builder(name, file_format="array_record")
    except (tfds.core.DatasetNotFoundError, ValueError, AssertionError, ImportError) as error:
        bare_name = name.split("/")[0].split(":")[0]  # It lacks the config and the version.
        check_choice("data set", bare_name, tfds.list_builders(with_community_datasets=False))
        raise UserError(f"Cannot open {name}: {str(error).splitlines()[0]}") from error


def _feature_keys(builder: Any) -> tuple[str, str]:
    """Returns the names of the features that hold the image and its class label.

    A data set that lacks either is refused.
    """
    import tensorflow_datasets as tfds

    features = dict(builder.info.features or {})
    image_key, label_key = (builder.info.supervised_keys or ("image", "label"))[:2]
    for key, kind in ((image_key, tfds.features.Image), (label_key, tfds.features.ClassLabel)):
        if not (isinstance(key, str) and isinstance(features.get(key), kind)):
            raise UserError(
                f"{builder.name} is not an image classification data set: it has no "
                f"{kind.__name__} among its features {', '.join(features)}."
            )
    return image_key, label_key


def _download_if_needed(builder: Any) -> None:
    """Downloads and prepares the data set, unless that has been done. It needs TensorFlow."""
    import tensorflow_datasets as tfds

    if builder.is_prepared():
        return
    name = builder.name
    remedy = "Or give your own copy with --config.data.path."
    if not importlib.util.find_spec("tensorflow"):
        raise UserError(
            f"tensorflow-datasets needs TensorFlow to prepare {name} once: pip install tensorflow "
            f"(the `prepare` extra). {remedy}"
        )
    import tensorflow as tf

    # TensorFlow would take nearly all of the GPUs' memory. Hiding them fails if the caller is using
    # TensorFlow's devices already.
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")
    log.info("Downloading %s to %s. Offline, this takes minutes to fail.", name, builder.data_dir)
    try:
        builder.download_and_prepare()
    except (OSError, AssertionError, tfds.download.DownloadError) as error:
        raise UserError(f"Cannot download {name}: {error}. {remedy}") from error
