"""Classifies image files, for `wscat predict`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wscat_jax.data import image_io
from wscat_jax.models.classifier import Classifier, probabilities
from wscat_jax.report.text import as_csv
from wscat_jax.runtime.batching import Batcher
from wscat_jax.utils import progress
from wscat_jax.utils.errors import PartlyDone, UserError

CHUNK_SIZE = 4096  # This many files are decoded and held in memory at once.


def find_images(inputs: Sequence[Path]) -> list[str]:
    """Returns the paths of the files among the `inputs`, and of the images below its folders.

    Raises:
        UserError: if an input does not exist, or is a folder without any image.
    """
    paths = []
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        image_paths = image_io.find(path) if path.is_dir() else [str(path)]
        if not image_paths:
            raise UserError(f"There is no image in or below {path}.")
        paths += image_paths
    return paths


def predict(classifier: Classifier, paths: Sequence[str]) -> str:
    """Returns a CSV table with each image file's likeliest class and that class's probability.

    Raises:
        PartlyDone: at the end, if some files cannot be read. It carries the table of the others.
    """
    batcher = Batcher(classifier, classifier.image_shape)
    rows = []
    unreadable = []
    for chunk in progress.chunks("predicting", paths, CHUNK_SIZE):
        names = []
        images = []
        decoded = image_io.try_decoding(chunk, classifier.image_shape)
        for path, image in zip(chunk, decoded, strict=True):
            if isinstance(image, image_io.Unreadable):
                unreadable.append(image.description)
            else:
                names.append(image_io.printable_name(path))
                images.append(image)
        if not images:
            continue
        chunk_probs = batcher.map(probabilities, np.stack(images))
        for name, probs in zip(names, chunk_probs, strict=True):
            rows.append((name, classifier.class_names[probs.argmax()], f"{probs.max():.4f}"))

    table = as_csv([("path", "label", "confidence"), *rows])
    if unreadable:
        done = f"The other {len(rows)} of the {len(paths)} files are predicted."
        raise PartlyDone(f"Cannot read {'; '.join(unreadable)}. {done}", table)
    return table
