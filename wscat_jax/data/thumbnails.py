"""Small grey versions of images, and two distances between them that slight changes keep small."""

import math

import numpy as np
from PIL import Image
from scipy import ndimage

SIDE = 16
MIN_IMAGE_SIDE = 8  # Unrelated images that are smaller look alike by chance.
BYTES_PER_CHUNK = 2**18
ROUNDING_ERROR = 0.5  # In grey levels, of a thumbnail's pixels.
# Each of two thumbnails may move so far towards the other: right and down in pixels, and then by
# a zoom as a fraction and a rotation in radians.
MAX_MOTION = np.array([1.0, 1.0, 0.1, 0.1])
NUM_TRIMMED = SIDE**2 // 10  # So many pixels may be covered, as by a stamp.
NONE = np.zeros((0, SIDE, SIDE), np.uint8)

# The pixels that are compared, from the centre. A shift or a rotation spoils the outermost ones.
_Y, _X = np.mgrid[1 : SIDE - 1, 1 : SIDE - 1] - (SIDE - 1) / 2


def of_images(images: np.ndarray) -> np.ndarray:
    """Returns uint8 [N, SIDE, SIDE] for uint8 images [N, H, W, C]. Tiny images give black ones."""
    result = np.zeros((len(images), SIDE, SIDE), np.uint8)
    if min(images.shape[1:3]) < MIN_IMAGE_SIDE:
        return result
    step = max(1, BYTES_PER_CHUNK // math.prod(images.shape[1:]))
    for start in range(0, len(images), step):
        narrow = _resize_rows(_grey(images[start : start + step]))
        result[start : start + step] = _resize_rows(narrow.swapaxes(1, 2)).swapaxes(1, 2)
    return result


def distinct(thumbnails: np.ndarray) -> np.ndarray:
    """Returns each thumbnail once, in the order in which they first come."""
    flat = np.ascontiguousarray(thumbnails).reshape(-1, SIDE * SIDE)
    as_bytes = flat.view(np.dtype((np.void, SIDE * SIDE))).ravel()
    return thumbnails[np.sort(np.unique(as_bytes, return_index=True)[1])]


def standardised(thumbnails: np.ndarray) -> np.ndarray:
    """Returns a vector of mean 0 and length 1 for each, which brightness and contrast leave alone.

    A flat thumbnail gives zeros.
    """
    vectors = thumbnails.reshape(len(thumbnails), math.prod(thumbnails.shape[1:])).astype(float)
    vectors -= vectors.mean(axis=1, keepdims=True)
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return vectors / np.maximum(lengths, 1e-6)[:, None]


def aligned_distances(first: np.ndarray, second: np.ndarray, num_steps: int = 4) -> np.ndarray:
    """Returns the distance, from 0 to 2, of each pair after a small shift, zoom and rotation.

    That motion is fitted by Gauss-Newton steps, as in the method of Lucas and Kanade. The distance
    is Euclidean between the `standardised` thumbnails, and includes their rounding error.
    """
    motion = np.zeros((len(first), len(MAX_MOTION)))
    left, right = first[:, 1:-1, 1:-1], second[:, 1:-1, 1:-1]
    contrast = np.minimum(left.std(axis=(1, 2)), right.std(axis=(1, 2)))
    for step in range(num_steps):
        if step:
            left, right = _moved(first, motion), _moved(second, -motion)
        left, right = standardised(left), standardised(right)
        residual, jacobian = left - right, _jacobian(left + right)
        hessian = jacobian @ jacobian.swapaxes(1, 2) + 1e-4 * np.eye(len(MAX_MOTION))
        wanted = motion - np.linalg.solve(hessian, jacobian @ residual[..., None])[..., 0]
        change = wanted.clip(-MAX_MOTION, MAX_MOTION) - motion
        residual += (change[:, None] @ jacobian)[:, 0]
        motion += change
    return _with_rounding_error(residual, contrast)


def trimmed_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the distance of each pair as it lies, without the pixels that differ most."""
    both = np.stack([first, second]).reshape(2, len(first), SIDE**2).astype(float)
    differences = both[0] - both[1]
    errors = np.abs(differences - differences.mean(axis=1, keepdims=True))
    last = SIDE**2 - NUM_TRIMMED - 1
    is_kept = errors <= np.partition(errors, last, axis=1)[:, last, None]
    counts = is_kept.sum(axis=1, keepdims=True)
    both = is_kept * (both - (is_kept * both).sum(axis=2, keepdims=True) / counts)
    lengths = np.maximum(np.linalg.norm(both, axis=2, keepdims=True), 1e-6)
    contrast = (lengths.min(axis=0) / np.sqrt(counts))[:, 0]
    return _with_rounding_error(both[0] / lengths[0] - both[1] / lengths[1], contrast)


def _with_rounding_error(residual: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """Returns each residual's length, with an error that puts a flat image far from every other."""
    error = ROUNDING_ERROR / np.maximum(contrast, ROUNDING_ERROR / 2)
    return np.hypot(np.linalg.norm(residual, axis=1), error)


def _grey(images: np.ndarray) -> np.ndarray:
    """Returns uint8 [N, H, W]: the luma of colour images, or else the mean of the channels."""
    count, height, width, channels = images.shape
    if channels != 3:
        return (images.sum(axis=-1, dtype=np.uint16) // channels).astype(np.uint8)
    stacked = Image.fromarray(images.reshape(count * height, width, channels))
    return np.asarray(stacked.convert("L")).reshape(count, height, width)


def _resize_rows(images: np.ndarray) -> np.ndarray:
    """Resizes uint8 [N, H, W] to [N, H, SIDE], in one call for all the images."""
    count, height, width = images.shape
    stacked = Image.fromarray(images.reshape(count * height, width))
    resized = stacked.resize((SIDE, count * height), Image.Resampling.BILINEAR)
    return np.asarray(resized).reshape(count, height, SIDE)


def _moved(thumbnails: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """Returns the inner pixels of each thumbnail, interpolated after its motion."""
    right, down, zoom, angle = motion.T[..., None, None]
    centre = (SIDE - 1) / 2
    x = (centre + _X + right + zoom * _X - angle * _Y).clip(0, SIDE - 1)
    y = (centre + _Y + down + zoom * _Y + angle * _X).clip(0, SIDE - 1)
    tops = SIDE * np.arange(len(thumbnails))[:, None, None]
    stacked = thumbnails.reshape(-1, SIDE)
    return ndimage.map_coordinates(stacked, [tops + y, x], output=float, order=1, mode="nearest")


def _jacobian(vectors: np.ndarray) -> np.ndarray:
    """Returns [N, 4, pixels]: how the inner pixels change with each part of a motion."""
    dy, dx = np.gradient(vectors.reshape(-1, *_X.shape), axis=(1, 2))
    parts = np.stack([dx, dy, dx * _X + dy * _Y, dy * _X - dx * _Y], axis=1)
    return parts.reshape(len(vectors), len(MAX_MOTION), _X.size)
