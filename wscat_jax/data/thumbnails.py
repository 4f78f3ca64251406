"""Makes thumbnails, and measures two distances between them that slight changes keep small.

A thumbnail is a grey version of an image, as uint8 [SIDE, SIDE].
"""

import math

import numpy as np
from PIL import Image
from scipy import ndimage

SIDE = 16
MIN_IMAGE_SIDE = 8  # Unrelated images that are smaller look alike by chance.
BYTES_PER_CHUNK = 2**18
ROUNDING_ERROR = 0.5  # The error of a thumbnail's pixels, in grey levels.
# A motion has four parts: shifts to the right and down in pixels, a zoom as a fraction, and a
# rotation in radians. Each of two thumbnails may move so far towards the other.
MAX_MOTION = np.array([1.0, 1.0, 0.1, 0.1])
DAMPING = 1e-4  # It keeps a Gauss-Newton step defined where a thumbnail is flat.
MIN_LENGTH = 1e-6  # A vector is never divided by a smaller length.
NUM_TRIMMED = SIDE**2 // 10  # This many pixels may be covered, as by a stamp.
EMPTY = np.zeros((0, SIDE, SIDE), np.uint8)  # An array of no thumbnails.

# The coordinates, from the centre, of the pixels that are compared after a motion. The outermost
# pixels are left out, because a shift or a rotation spoils them.
_Y, _X = np.mgrid[1 : SIDE - 1, 1 : SIDE - 1] - (SIDE - 1) / 2


def of_images(images: np.ndarray) -> np.ndarray:
    """Returns the grey thumbnails, uint8 [N, SIDE, SIDE], of uint8 images [N, H, W, C].

    Images with a side below `MIN_IMAGE_SIDE` give black thumbnails, which are near-copies of none.
    """
    thumbnails = np.zeros((len(images), SIDE, SIDE), np.uint8)
    if min(images.shape[1:3]) < MIN_IMAGE_SIDE:
        return thumbnails
    images_per_chunk = max(1, BYTES_PER_CHUNK // math.prod(images.shape[1:]))
    for start in range(0, len(images), images_per_chunk):
        chunk = slice(start, start + images_per_chunk)
        narrow = _resize_width(_grey(images[chunk]))
        thumbnails[chunk] = _resize_width(narrow.swapaxes(1, 2)).swapaxes(1, 2)
    return thumbnails


def distinct(thumbnails: np.ndarray) -> np.ndarray:
    """Returns the thumbnails without exact duplicates, in the order of their first occurrence."""
    flat = np.ascontiguousarray(thumbnails).reshape(-1, SIDE * SIDE)
    as_bytes = flat.view(np.dtype((np.void, SIDE * SIDE))).ravel()
    _, first_rows = np.unique(as_bytes, return_index=True)
    return thumbnails[np.sort(first_rows)]


def standardised(thumbnails: np.ndarray) -> np.ndarray:
    """Returns each thumbnail as a flat vector of mean 0 and length 1.

    So a change of brightness or contrast leaves the vector alone. A uniform thumbnail gives zeros.
    """
    vectors = thumbnails.reshape(len(thumbnails), math.prod(thumbnails.shape[1:])).astype(float)
    vectors -= vectors.mean(axis=1, keepdims=True)
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return vectors / np.maximum(lengths, MIN_LENGTH)[:, None]


def aligned_distances(first: np.ndarray, second: np.ndarray, num_steps: int = 4) -> np.ndarray:
    """Returns the distance of each pair of thumbnails, once a small motion has aligned the two.

    The motion is a shift, a zoom and a rotation. It is fitted by `num_steps` Gauss-Newton steps, as
    in the method of Lucas and Kanade. The distance is Euclidean between the `standardised`
    thumbnails, so it runs from 0 to about 2, and it includes their rounding error.
    """
    motion = np.zeros((len(first), len(MAX_MOTION)))
    first_pixels = first[:, 1:-1, 1:-1]
    second_pixels = second[:, 1:-1, 1:-1]
    contrast = np.minimum(first_pixels.std(axis=(1, 2)), second_pixels.std(axis=(1, 2)))
    for step in range(num_steps):
        if step > 0:
            first_pixels = _moved(first, motion)
            second_pixels = _moved(second, -motion)
        first_vectors = standardised(first_pixels)
        second_vectors = standardised(second_pixels)
        residual = first_vectors - second_vectors
        jacobian = _motion_jacobian(first_vectors + second_vectors)
        hessian = jacobian @ jacobian.swapaxes(1, 2) + DAMPING * np.eye(len(MAX_MOTION))
        best_motion = motion - np.linalg.solve(hessian, jacobian @ residual[..., None])[..., 0]
        change = best_motion.clip(-MAX_MOTION, MAX_MOTION) - motion
        residual += (change[:, None] @ jacobian)[:, 0]  # It is predicted to first order.
        motion += change
    return _length_with_rounding_error(residual, contrast)


def trimmed_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the distance of each pair of thumbnails, without the 10% of pixels that differ most.

    So a stamp or a watermark hardly counts. The thumbnails are not aligned. The distance is
    Euclidean between the remaining pixels once standardised, and includes their rounding error.
    """
    pixels = np.stack([first, second]).reshape(2, len(first), SIDE**2).astype(float)
    differences = pixels[0] - pixels[1]
    errors = np.abs(differences - differences.mean(axis=1, keepdims=True))
    last_kept = SIDE**2 - NUM_TRIMMED - 1
    largest_kept_error = np.partition(errors, last_kept, axis=1)[:, last_kept, None]
    is_kept = errors <= largest_kept_error
    num_kept = is_kept.sum(axis=1, keepdims=True)
    means = (is_kept * pixels).sum(axis=2, keepdims=True) / num_kept
    centred = is_kept * (pixels - means)
    lengths = np.maximum(np.linalg.norm(centred, axis=2, keepdims=True), MIN_LENGTH)
    first_vectors, second_vectors = centred / lengths
    contrast = (lengths.min(axis=0) / np.sqrt(num_kept))[:, 0]
    return _length_with_rounding_error(first_vectors - second_vectors, contrast)


def _length_with_rounding_error(residual: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """Returns the Euclidean length of each residual, enlarged by the rounding error of the pixels.

    That error grows as the contrast falls, which puts a uniform image far from every other.

    Args:
        residual: [N, pixels]. The differences of pairs of standardised thumbnails.
        contrast: [N]. The lower of each pair's two standard deviations, in grey levels.
    """
    error = ROUNDING_ERROR / np.maximum(contrast, ROUNDING_ERROR / 2)
    return np.hypot(np.linalg.norm(residual, axis=1), error)


def _grey(images: np.ndarray) -> np.ndarray:
    """Returns images in grey, as uint8 [N, H, W]: the luma of RGB, or else the channels' mean."""
    count, height, width, channels = images.shape
    if channels != 3:
        return (images.sum(axis=-1, dtype=np.uint32) // channels).astype(np.uint8)
    stacked = Image.fromarray(images.reshape(count * height, width, channels))
    return np.asarray(stacked.convert("L")).reshape(count, height, width)


def _resize_width(images: np.ndarray) -> np.ndarray:
    """Returns uint8 images [N, H, W] resized to [N, H, SIDE], by one call of Pillow for all."""
    count, height, width = images.shape
    stacked = Image.fromarray(images.reshape(count * height, width))
    resized = stacked.resize((SIDE, count * height), Image.Resampling.BILINEAR)
    return np.asarray(resized).reshape(count, height, SIDE)


def _moved(thumbnails: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """Returns each thumbnail shifted, zoomed and rotated by its row of `motion` [N, 4].

    The result is interpolated linearly, and lacks the outermost pixels.
    """
    right, down, zoom, angle = motion.T[..., None, None]
    centre = (SIDE - 1) / 2
    x = (centre + _X + right + zoom * _X - angle * _Y).clip(0, SIDE - 1)
    y = (centre + _Y + down + zoom * _Y + angle * _X).clip(0, SIDE - 1)
    # The thumbnails are stacked into one tall image, so that one call interpolates them all.
    stacked = thumbnails.reshape(-1, SIDE)
    tops = SIDE * np.arange(len(thumbnails))[:, None, None]
    return ndimage.map_coordinates(stacked, [tops + y, x], output=float, order=1, mode="nearest")


def _motion_jacobian(vectors: np.ndarray) -> np.ndarray:
    """Returns the derivatives [N, 4, pixels] of thumbnails by two shifts, a zoom and a rotation.

    `vectors` [N, pixels] are the thumbnails, flattened and without their outermost pixels.
    """
    by_y, by_x = np.gradient(vectors.reshape(-1, *_X.shape), axis=(1, 2))
    by_zoom = by_x * _X + by_y * _Y
    by_angle = by_y * _X - by_x * _Y
    derivatives = np.stack([by_x, by_y, by_zoom, by_angle], axis=1)
    return derivatives.reshape(len(vectors), len(MAX_MOTION), _X.size)
