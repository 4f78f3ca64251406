"""An opened image as a viewer shows it: upright, in 8 bits, and on white."""

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

# By EXIF orientation. `ImageOps.exif_transpose` also writes the tags anew, and fails on odd ones.
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
WHITE_IS_ZERO = 0


def to_array(image: Image.Image, channels: int) -> np.ndarray:
    """uint8 [H, W, channels]. With an even number of channels, the last is the opacity."""
    _rescale_transparent_colour(image)
    tags = dict(getattr(image, "tag_v2", {}))
    image = upright(image)
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image, tags)
    mode = ("L", "LA", "RGB", "RGBA")[channels - 1]
    if image.has_transparency_data and not mode.endswith("A"):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image.convert(mode)))


def upright(image: Image.Image) -> Image.Image:
    image.load()  # A TIFF turns itself here, and drops its tag.
    turn = EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _rescale_transparent_colour(image: Image.Image) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not the colour that is marked as transparent."""
    if image.format != "PNG" or (transparent := image.info.get("transparency")) is None:
        return
    stored_as = image.tile[0].args  # type: ignore[attr-defined]
    if stored_as == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in transparent)
    elif stored_as in ("L;2", "L;4") and transparent <= (white := 2 ** int(stored_as[-1]) - 1):
        image.info["transparency"] = transparent * 255 // white


def _in_8_bits(image: Image.Image, tiff_tags: dict) -> Image.Image:
    """Of a deep grey image, which Pillow's own conversion would clip."""
    bits = min(tiff_tags.get(BITSPERSAMPLE, (16,))[0], 16)
    values, white = np.asarray(image), 1 if image.mode == "F" else 2**bits - 1
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values are not in 0..{white}, so it is unclear what white is")
    grey = np.rint(values * (255 / white)).astype(np.uint8)
    if tiff_tags.get(PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:
        grey = 255 - grey
    if (transparent := image.info.get("transparency")) is None:
        return Image.fromarray(grey)
    alpha = np.where(values == transparent, 0, 255).astype(np.uint8)
    return Image.fromarray(np.dstack([grey, alpha]))
