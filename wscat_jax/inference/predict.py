"""Classifies image files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wscat_jax.data import image_io
from wscat_jax.models.classifier import Classifier, probabilities
from wscat_jax.report.text import as_csv
from wscat_jax.runtime.batching import Batcher
from wscat_jax.utils import progress
from wscat_jax.utils.errors import PartlyDone, UserError

CHUNK_SIZE = 4096


def find_images(inputs: Sequence[Path]) -> list[str]:
    """The files as they are given, and the images in and below the folders."""
    paths = []
    for given in inputs:
        if not given.exists():
            raise UserError(f"{given} does not exist.")
        found = image_io.find(given) if given.is_dir() else [str(given)]
        if not found:
            raise UserError(f"There is no image in or below {given}.")
        paths += found
    return paths


def predict(classifier: Classifier, paths: Sequence[str]) -> str:
    """CSV, with each file's likeliest class and its probability. Broken files raise at the end."""
    batcher, rows, unreadable = Batcher(classifier, classifier.image_shape), [], []
    for chunk in progress.chunks("predicting", paths, CHUNK_SIZE):
        names, images = [], []
        decoded = image_io.try_decoding(chunk, classifier.image_shape)
        for path, image in zip(chunk, decoded, strict=True):
            if isinstance(image, image_io.Unreadable):
                unreadable.append(image.description)
            else:
                names.append(image_io.printable_name(path))
                images.append(image)
        batch_probs = batcher.map(probabilities, np.stack(images)) if images else ()
        for name, probs in zip(names, batch_probs, strict=True):
            rows.append((name, classifier.class_names[probs.argmax()], f"{probs.max():.4f}"))
    table = as_csv([("path", "label", "confidence"), *rows])
    if unreadable:
        done = f"The other {len(rows)} of the {len(paths)} files are predicted."
        raise PartlyDone(f"Cannot read {'; '.join(unreadable)}. {done}", table)
    return table
