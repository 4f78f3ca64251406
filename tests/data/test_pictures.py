"""Images as people really keep them."""

import numpy as np
import pytest
from PIL import Image

from wscat_jax.data import pictures

COLOURS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]], np.uint8)
PICTURE = Image.fromarray(COLOURS.repeat(16, axis=0).repeat(24, axis=1))  # 32 high, 48 wide
GREY = PICTURE.convert("L")
LOSSY = {"quality": 100, "subsampling": 0}


def decode(path, shape=(32, 48, 3)):
    pixels = np.empty((1, *shape), np.uint8)
    pictures.decode_into(pixels, [str(path)])
    return pixels[0].astype(int)


def see_through():
    """The white quarter is transparent black."""
    pixels = np.array(PICTURE.convert("RGBA"))
    pixels[16:, 24:] = 0
    return Image.fromarray(pixels)


@pytest.mark.parametrize(
    ("name", "image", "options", "shown"),
    [
        *((f"a.{kind}", PICTURE, {}, PICTURE) for kind in ("png", "bmp", "tiff", "gif")),
        ("a.webp", PICTURE, {"lossless": True}, PICTURE),
        ("a.jpg", PICTURE, LOSSY, PICTURE),
        ("cmyk.jpg", PICTURE.convert("CMYK"), LOSSY, PICTURE),
        ("cmyk.tif", PICTURE.convert("CMYK"), {}, PICTURE),
        ("palette.png", PICTURE.quantize(), {}, PICTURE),
        ("rgba.png", see_through(), {}, PICTURE),
        ("clear palette.png", see_through().quantize(), {}, PICTURE),
        ("grey.png", GREY, {}, GREY),
        ("clear grey.png", see_through().convert("LA"), {}, GREY),
        ("16 bits.png", Image.fromarray(np.array(GREY, np.uint16) * 257), {}, GREY),
        ("float.tif", Image.fromarray(np.array(GREY, np.float32) / 255), {}, GREY),
    ],
)
def test_every_kind_of_file_is_read_as_a_viewer_shows_it(name, image, options, shown, tmp_path):
    image.save(tmp_path / name, **options)
    assert np.abs(decode(tmp_path / name) - np.array(shown.convert("RGB"))).max() <= 2
    assert pictures.choose_shape([str(tmp_path / name)]) == (32, 48, len(shown.getbands()))


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize(("orientation", "angle"), [(3, 180), (6, 90), (8, 270)])
def test_exif_rotation(kind, orientation, angle, tmp_path):
    path, exif = tmp_path / f"turned.{kind}", Image.Exif()
    exif[0x0112] = orientation
    options = {"jpg": LOSSY, "webp": {"lossless": True}}.get(kind, {})
    PICTURE.rotate(angle, expand=True).save(path, exif=exif, **options)
    assert np.abs(decode(path) - np.array(PICTURE)).max() <= 2
    assert pictures.choose_shape([str(path)]) == (32, 48, 3)


def test_mixed_sizes_become_squares_with_nothing_cut_off(tmp_path):
    paths = [str(tmp_path / f"{n}.png") for n in range(3)]
    for path, size in zip(paths, [(300, 200), (24, 40), (48, 32)], strict=True):
        PICTURE.resize(size).save(path)
        assert np.abs(decode(path, (32, 32, 3))[::31, ::31] - COLOURS).max() <= 2
    assert pictures.choose_shape(paths) == (32, 32, 3)
    assert pictures.choose_shape(paths[:1]) == (64, 64, 3)
    assert pictures.choose_shape(paths, 20) == (20, 20, 3)
