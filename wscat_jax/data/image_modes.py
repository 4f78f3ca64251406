"""Converts an opened image to the pixels that a viewer shows: upright, in 8 bits, and on white."""

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from wscat_jax.utils.pixels import MODE_OF_CHANNELS

# The transposition that undoes each EXIF orientation. Pillow's `ImageOps.exif_transpose` is not
# used, because it also writes the tags anew, and fails on odd ones.
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
WHITE_AT_LOW_DEPTH = {"L;2": 3, "L;4": 15}  # The value of white in a grey PNG of 2 or 4 bits.
MAX_BITS = 16
WHITE_IS_ZERO = 0  # A TIFF with this photometric interpretation stores inverted values.


def to_array(image: Image.Image, channels: int) -> np.ndarray:
    """Returns an opened image as uint8 [H, W, channels], turned upright.

    With 2 or 4 channels, the last is the opacity. With 1 or 3, transparent parts are laid on white.
    """
    _rescale_transparent_colour(image)
    tiff_tags = dict(getattr(image, "tag_v2", {}))
    image = upright(image)
    if image.mode.startswith(("I", "F")):  # These are grey images of wide integers or of floats.
        image = _in_8_bits(image, tiff_tags)
    mode = MODE_OF_CHANNELS[channels]
    if image.has_transparency_data and not mode.endswith("A"):
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image.convert(mode)))


def upright(image: Image.Image) -> Image.Image:
    """Returns the image rotated or mirrored as its EXIF orientation asks."""
    image.load()  # A TIFF turns itself here, and drops its tag.
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if orientation in EXIF_TRANSPOSES:
        return image.transpose(EXIF_TRANSPOSES[orientation])
    return image


def _rescale_transparent_colour(image: Image.Image) -> None:
    """Brings the colour that a PNG marks as transparent to 8 bits, in place in `image.info`.

    Pillow does that for the pixels of a PNG of another depth, but not for this colour.
    """
    transparent = image.info.get("transparency")
    if image.format != "PNG" or transparent is None:
        return
    stored_as = image.tile[0].args  # type: ignore[attr-defined]
    if stored_as == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in transparent)
    elif stored_as in WHITE_AT_LOW_DEPTH:
        white = WHITE_AT_LOW_DEPTH[stored_as]
        if transparent <= white:
            image.info["transparency"] = transparent * 255 // white


def _in_8_bits(image: Image.Image, tiff_tags: dict) -> Image.Image:
    """Returns a grey image of up to 16 bits, or of floats in [0, 1], scaled to 8 bits.

    Pillow's own conversion would clip the values. `tiff_tags` is empty unless the file is a TIFF.
    """
    bits_of_channels = tiff_tags.get(BITSPERSAMPLE, (MAX_BITS,))
    bits = min(bits_of_channels[0], MAX_BITS)
    white = 1 if image.mode == "F" else 2**bits - 1
    values = np.asarray(image)
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values are not in 0..{white}, so it is unclear what white is")
    grey = np.rint(values * (255 / white)).astype(np.uint8)
    if tiff_tags.get(PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:
        grey = 255 - grey
    transparent = image.info.get("transparency")
    if transparent is None:
        return Image.fromarray(grey)
    alpha = np.where(values == transparent, 0, 255).astype(np.uint8)
    return Image.fromarray(np.dstack([grey, alpha]))
