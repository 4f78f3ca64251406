"""Finds the test images that several results have in common, and where each result has them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wscat_jax.data.hashes import image_ids
from wscat_jax.results import ImageSet, Results


def find(runs: Sequence[Results], column: str) -> np.ndarray:
    """Returns where each run has the images that all the runs have in `column`, labelled alike.

    Models that resize in their own ways see other pixels, but share the original images. They may
    also number the same classes otherwise. So each way to identify images and classes is tried, and
    the one that matches the most images is taken.

    Args:
        runs: results with their outcomes and their `image_set`.
        column: a key of every run's `outcomes`.

    Returns:
        [runs, shared images]: indices into each run's `outcomes[column]`.
    """
    image_sets = [run.image_set for run in runs if run.image_set]
    sizes = [len(run.outcomes[column]) for run in runs]
    labelings = _ways_to_identify_classes(runs, image_sets)
    candidates = []
    for ids in _ways_to_identify_images(image_sets):
        for labels in labelings:
            candidates.append(_match(ids, labels, sizes))
    return max(candidates, key=np.size)


def among_first(rows: np.ndarray, counts: Sequence[int]) -> np.ndarray:
    """Returns the shared images that are among the first `counts[i]` images of every run i.

    Args:
        rows: [runs, shared images], as `find` returns it. The result has some of its columns.
        counts: a number of images for each run.
    """
    is_among_first = rows < np.array(counts)[:, None]
    return rows[:, is_among_first.all(axis=0)]


def _ways_to_identify_images(image_sets: Sequence[ImageSet]) -> list[list[np.ndarray]]:
    """Returns each way to identify the images, as an array of identifiers for each set.

    The first way goes by the pixels. There may be a second, by the originals or by the order.
    """
    ways = [[images.ids for images in image_sets]]
    originals = [images.originals for images in image_sets if images.originals is not None]
    if len(originals) == len(image_sets):
        ways.append([image_ids(digests) for digests in originals])
    elif len({images.shape for images in image_sets}) > 1 and _have_same_labels(image_sets):
        # The pixels differ, but the same labels in the same random order are the same images.
        ways.append([np.arange(len(images.labels)) for images in image_sets])
    return ways


def _have_same_labels(image_sets: Sequence[ImageSet]) -> bool:
    """Returns whether the sets have the same labels in the same order, as far as all reach."""
    size = min(len(images.labels) for images in image_sets)
    first_labels = image_sets[0].labels[:size]
    return all(np.array_equal(images.labels[:size], first_labels) for images in image_sets)


def _ways_to_identify_classes(
    runs: Sequence[Results], image_sets: Sequence[ImageSet]
) -> list[list[list[Any]]]:
    """Returns each run's labels as class numbers and, if all runs name their classes, as names."""
    numbers_by_run = [images.labels.tolist() for images in image_sets]
    if not all(run.class_names for run in runs):
        return [numbers_by_run]
    names_by_run = []
    for run, numbers in zip(runs, numbers_by_run, strict=True):
        names_by_run.append([run.class_names[number] for number in numbers])
    return [numbers_by_run, names_by_run]


def _match(
    ids_by_run: Sequence[np.ndarray], labels_by_run: Sequence[list[Any]], sizes: Sequence[int]
) -> np.ndarray:
    """Returns [runs, shared images]: where each run has the pairs of id and label that all have.

    Only the first `sizes[i]` images of run i count. The images are in the first run's order.
    """
    lookups = []
    for ids, labels, size in zip(ids_by_run, labels_by_run, sizes, strict=True):
        images = zip(ids[:size].tolist(), labels[:size], strict=True)
        lookups.append({image: row for row, image in enumerate(images)})
    shared = []
    for image in lookups[0]:
        if all(image in row_of for row_of in lookups):
            shared.append(image)
    rows = []
    for row_of in lookups:
        rows.append([row_of[image] for image in shared])
    return np.array(rows, int)
