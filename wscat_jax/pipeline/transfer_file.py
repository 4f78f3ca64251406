"""Reads the file of `evaluate --transfer`, which holds images that were attacked elsewhere."""

from pathlib import Path

import numpy as np

from wscat_jax.data.hashes import short_hashes
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError

CLEAN = "clean"
FORMAT = (
    f"It needs the test images as `{CLEAN}`, and their attacked versions as at least one more "
    "array of the same image shape, as --save-adversarial writes them."
)


def read(path: Path, test_images: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each array of attacked images in the file, under the name of its column.

    The file's images may be in any order, and are matched to the test images by their clean pixels.
    Each array that is returned is in the order of the test images, and covers the first of them.

    Args:
        path: an .npz file.
        test_images: those that are evaluated, as uint8 [N, H, W, C] and in the order of sampling.
    """
    arrays = files.read_npz(path)
    clean = arrays.pop(CLEAN, None)
    if clean is None:
        raise UserError(f"{path} has no array `{CLEAN}`. {FORMAT}")
    if clean.shape[1:] != test_images.shape[1:]:
        raise UserError(
            f"The images of {path} have the shape {clean.shape[1:]}, but the model is tested on "
            f"{test_images.shape[1:]}. Attack the images that --save-adversarial writes as "
            f"`{CLEAN}`."
        )
    if clean.dtype != np.uint8:
        clean = np.rint(255 * clean).astype(np.uint8)
    clean_hashes = short_hashes(clean)
    test_hashes = short_hashes(test_images)

    columns = {}
    for name, attacked in arrays.items():
        if attacked.shape[1:] == clean.shape[1:]:
            rows = _rows_of_test_images(clean_hashes[: len(attacked)], test_hashes, path)
            columns[f"transferred {name}"] = attacked[rows]
    if not columns:
        raise UserError(f"{path} has no attacked images. {FORMAT}")
    return columns


def _rows_of_test_images(hashes: np.ndarray, test_hashes: np.ndarray, path: Path) -> list[int]:
    """Returns the file's row for each of the first test images, as far as the file has them.

    Only the first images are a fair sample, so a file with any other choice of them is refused.
    """
    row_by_hash = {image_hash: row for row, image_hash in enumerate(hashes)}
    is_in_file = np.isin(test_hashes, hashes)
    num_covered = len(test_hashes) if is_in_file.all() else int(np.argmin(is_in_file))
    further_hashes = np.setdiff1d(test_hashes[is_in_file], test_hashes[:num_covered])
    if not num_covered or len(further_hashes):
        raise UserError(
            f"{path} has {is_in_file.sum()} of the {len(test_hashes)} test images, and they are "
            "not the sample that an evaluation draws. Attack all of them, or those that "
            f"--save-adversarial writes as `{CLEAN}`."
        )
    return [row_by_hash[image_hash] for image_hash in test_hashes[:num_covered]]
