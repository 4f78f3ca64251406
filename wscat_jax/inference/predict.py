"""Classifies image files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wscat_jax.attacks.batching import Batcher
from wscat_jax.data import pictures
from wscat_jax.models.classifier import Classifier, probabilities
from wscat_jax.report.tables import as_csv
from wscat_jax.utils import progress
from wscat_jax.utils.errors import UserError

FILES_AT_ONCE = 4096


def find_images(places: Sequence[Path]) -> list[str]:
    """The files as they are given, and the images in and below the folders."""
    paths = []
    for place in places:
        if not place.exists():
            raise UserError(f"{place} does not exist.")
        found = pictures.find(place) if place.is_dir() else [str(place)]
        if not found:
            raise UserError(f"There is no image in or below {place}.")
        paths += found
    return paths


def predict(classifier: Classifier, paths: Sequence[str]) -> str:
    """CSV, with each file's likeliest class and its probability."""
    batcher, rows = Batcher(classifier, classifier.image_shape), []
    with progress.bar("predicting", len(paths), delay=5) as bar:
        for start in range(0, len(paths), FILES_AT_ONCE):
            some = paths[start : start + FILES_AT_ONCE]
            pixels = np.empty((len(some), *classifier.image_shape), np.uint8)
            pictures.decode_into(pixels, some)
            for path, shares in zip(some, batcher.map(probabilities, pixels), strict=True):
                name = classifier.class_names[shares.argmax()]
                rows.append((pictures.legible(path), name, f"{shares.max():.4f}"))
            bar.update(len(some))
    return as_csv([("path", "label", "confidence"), *rows])
