"""FixMatch's strong augmentation, on the device: two random operations, then Cutout.

The fourteen operations and their ranges are those of RandAugment as FixMatch uses it. Nine change
the colours, counting the identity, and five are geometric. Under `vmap` every branch runs for every
image, so the geometric operations are composed into one matrix and the image is resampled once.

Images are floats [H, W, C] in [0, 1]. A `level` is a number in [0, 1) that picks an operation's
parameter from its range.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.ndimage import map_coordinates

NUM_OPERATIONS = 2
NUM_WARPS = 5  # The geometric operations: a rotation, two shears and two shifts.
NUM_CUTOUT_DRAWS = 3  # Two random numbers place the square of Cutout, and one gives its size.
MAX_SHEAR_OR_SHIFT = 0.3
GREY = 0.5  # This value fills the pixels that a warp uncovers, and the square of Cutout.
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # The shares of red, green and blue in a grey level.


def strong_augment(key: Array, image: Array) -> Array:
    """Returns a float image [H, W, C] in [0, 1] after two random operations and Cutout."""
    draws = jax.random.uniform(key, (2 * NUM_OPERATIONS + NUM_CUTOUT_DRAWS,))
    height, width, _ = image.shape
    matrix = jnp.eye(3)
    for choice, level in draws[:-NUM_CUTOUT_DRAWS].reshape(NUM_OPERATIONS, 2):
        # The recolourings are numbered first, and then the warps. Each of the two lists begins
        # with the identity, which is applied when the operation is of the other kind.
        operation = (choice * (len(RECOLOURINGS) + NUM_WARPS)).astype(jnp.int32)
        recolouring_index = jnp.where(operation < len(RECOLOURINGS), operation, 0)
        image = lax.switch(recolouring_index, RECOLOURINGS, image, level)
        matrices = warps(level, height, width)
        warp_index = jnp.maximum(operation - len(RECOLOURINGS) + 1, 0)
        matrix = jnp.matmul(matrix, matrices[warp_index], precision=lax.Precision.HIGHEST)
    image = resample(image, matrix)
    centre_y, centre_x, size = draws[-NUM_CUTOUT_DRAWS:]
    return cut_out(image, centre_y, centre_x, size)


def warps(level: Array, height: int, width: int) -> Array:
    """Returns the affine matrices [6, 3, 3] of the geometric operations at this `level`.

    They are the identity, a rotation of up to 30°, two shears of up to 0.3, and two shifts of up
    to 0.3 of the image's height and width. A `level` of 0.5 moves nothing.
    """
    angle = (2 * level - 1) * jnp.pi / 6
    amount = (2 * level - 1) * MAX_SHEAR_OR_SHIFT
    cos = jnp.cos(angle)
    sin = jnp.sin(angle)
    identity = jnp.eye(3)
    rotation = jnp.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    shear_y = identity.at[0, 1].set(amount)
    shear_x = identity.at[1, 0].set(amount)
    shift_y = identity.at[0, 2].set(amount * height)
    shift_x = identity.at[1, 2].set(amount * width)
    return jnp.stack([identity, rotation, shear_y, shear_x, shift_y, shift_x])


def resample(image: Array, matrix: Array) -> Array:
    """Returns the image warped by an affine `matrix` [3, 3], with nearest-neighbour sampling.

    The matrix maps an output pixel's (y, x, 1), measured from the centre, to the place that the
    pixel is taken from. Places outside the image are grey.
    """
    height, width, _ = image.shape
    centre_y = (height - 1) / 2
    centre_x = (width - 1) / 2
    rows, columns = jnp.indices((height, width))
    y = rows - centre_y
    x = columns - centre_x
    to_y, to_x = matrix[:2]
    source_y = to_y[0] * y + to_y[1] * x + to_y[2] + centre_y
    source_x = to_x[0] * y + to_x[1] * x + to_x[2] + centre_x

    def resample_channel(channel: Array) -> Array:
        """Returns one channel [H, W] of the image, warped."""
        return map_coordinates(channel, [source_y, source_x], order=0, cval=GREY)

    return jax.vmap(resample_channel, in_axes=-1, out_axes=-1)(image)


def cut_out(image: Array, centre_y: Array, centre_x: Array, size: Array) -> Array:
    """Returns the image with a square filled in grey.

    Args:
        image: floats [H, W, C].
        centre_y: the position of the square's centre, as a fraction of the height.
        centre_x: the position of the square's centre, as a fraction of the width.
        size: in [0, 1]. At 1, the square's side is half of the image's shorter side.
    """
    height, width, _ = image.shape
    half_side = size * min(height, width) / 4
    is_row_inside = jnp.abs(jnp.arange(height) + 0.5 - centre_y * height) < half_side
    is_column_inside = jnp.abs(jnp.arange(width) + 0.5 - centre_x * width) < half_side
    return jnp.where(is_row_inside[:, None, None] & is_column_inside[:, None], GREY, image)


def unchanged(image: Array, level: Array) -> Array:
    """Returns the image as it is. The `level` is ignored."""
    return image


def autocontrast(image: Array, level: Array) -> Array:
    """Returns the image with each channel stretched to span [0, 1]. The `level` is ignored."""
    low = image.min(axis=(0, 1))
    high = image.max(axis=(0, 1))
    return jnp.where(high > low, (image - low) / jnp.maximum(high - low, 1e-6), image)


def equalize(image: Array, level: Array) -> Array:
    """Returns the image with the histogram of each channel equalised. The `level` is ignored."""
    return jax.vmap(_equalize_channel, in_axes=-1, out_axes=-1)(_grey_levels(image))


def posterize(image: Array, level: Array) -> Array:
    """Returns the image with only its top bits: 8 at a `level` of 0, and 4 near a level of 1."""
    dropped_bits = (5 * level).astype(jnp.int32)
    return (_grey_levels(image) >> dropped_bits << dropped_bits) / 255


def solarize(image: Array, level: Array) -> Array:
    """Returns the image with every value at or above `level` inverted."""
    return jnp.where(image >= level, 1 - image, image)


def brightness(image: Array, level: Array) -> Array:
    """Returns the image faded towards black. A lower `level` fades it more."""
    return _fade(image, jnp.zeros_like(image), level)


def colour(image: Array, level: Array) -> Array:
    """Returns the image faded towards its greyscale version. A lower `level` fades it more."""
    return _fade(image, _luma(image), level)


def contrast(image: Array, level: Array) -> Array:
    """Returns the image faded towards its mean grey level. A lower `level` fades it more."""
    return _fade(image, _luma(image).mean(), level)


def sharpness(image: Array, level: Array) -> Array:
    """Returns the image faded towards a blurred version. A lower `level` fades it more."""
    height, width, _ = image.shape
    padded = jnp.pad(image, ((1, 1), (1, 1), (0, 0)), mode="edge")
    window_sum = sum(padded[i : i + height, j : j + width] for i in range(3) for j in range(3))
    blurred = (window_sum + 4 * image) / 13  # Pillow's kernel has 5 amid eight ones.
    return _fade(image, blurred, level)


def _equalize_channel(grey_levels: Array) -> Array:
    """Returns one channel of integers [H, W] in 0..255 as floats in [0, 1] with a flat histogram.

    The histogram is a 16×16 table, indexed by the high and the low four bits, so that counting and
    looking up are matrix products. A channel with a single value keeps that value.
    """
    high_bits = jax.nn.one_hot(grey_levels // 16, 16)
    low_bits = jax.nn.one_hot(grey_levels % 16, 16)
    counts = jnp.einsum("yxh,yxl->hl", high_bits, low_bits)
    counts_below = jnp.cumsum(counts).reshape(16, 16) - counts
    table_rows = jnp.matmul(high_bits, counts_below, precision=lax.Precision.HIGHEST)
    num_darker = jnp.sum(table_rows * low_bits, axis=-1)
    return jnp.where(
        num_darker.max() > 0, num_darker / jnp.maximum(num_darker.max(), 1), grey_levels / 255
    )


def _fade(image: Array, towards: Array, level: Array) -> Array:
    """Returns a blend with `towards` that keeps 5% of the image at a `level` of 0, and 95% at 1."""
    return towards + (0.05 + 0.9 * level) * (image - towards)


def _grey_levels(image: Array) -> Array:
    """Returns floats in [0, 1] rounded to integers in 0..255."""
    return jnp.rint(255 * image).astype(jnp.int32)


def _luma(image: Array) -> Array:
    """Returns the image in grey, [H, W, 1]: the luma of RGB, or else the mean of the channels."""
    channels = image.shape[-1]
    weights = jnp.array(LUMA_WEIGHTS) if channels == 3 else 1 / channels
    return jnp.sum(image * weights, axis=-1, keepdims=True)


RECOLOURINGS: tuple[Callable[[Array, Array], Array], ...] = (
    unchanged,
    autocontrast,
    equalize,
    posterize,
    solarize,
    brightness,
    colour,
    contrast,
    sharpness,
)
