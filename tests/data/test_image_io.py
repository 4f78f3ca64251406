"""Images as people really keep them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from wscat_jax.data import image_io

COLOURS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]], np.uint8)
PICTURE = Image.fromarray(COLOURS.repeat(16, axis=0).repeat(24, axis=1))  # 32 high, 48 wide
GREY = PICTURE.convert("L")
LOSSY = {"quality": 100, "subsampling": 0}


def decode(path, shape=(32, 48, 3)):
    (pixels,) = image_io.decode([str(path)], shape)
    return pixels.astype(int)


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
    assert image_io.choose_shape([str(tmp_path / name)]) == (32, 48, len(shown.getbands()))


def as_stored(image, orientation):
    """By the standard's own words: which side the first row is, and which the first column."""
    pixels = np.array(image)
    pixels = pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
    pixels = pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
    return Image.fromarray(pixels.swapaxes(0, 1) if orientation > 4 else pixels)


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "avif", "tif", "lzw.tif"])
@pytest.mark.parametrize("image", [PICTURE, GREY], ids=["colour", "grey"])
def test_every_exif_orientation(kind, image, tmp_path):
    path, exif = tmp_path / f"turned.{kind}", Image.Exif()
    options = {
        "jpg": LOSSY,
        "webp": {"lossless": True},
        "avif": {"quality": 100, "subsampling": "4:4:4", "speed": 10},
        "lzw.tif": {"compression": "tiff_lzw"},
    }.get(kind, {})
    for orientation in range(1, 9):
        exif[0x0112] = orientation
        as_stored(image, orientation).save(path, exif=exif, **options)
        assert np.abs(decode(path) - np.array(image.convert("RGB"))).max() <= 3, orientation
        assert image_io.choose_shape([str(path)])[:2] == (32, 48)


def tiff(tags, data=b""):
    """Of (tag, type, value) with one value each. The data starts at byte 8."""
    entries = b"".join(struct.pack("<HHII", tag, kind, 1, value) for tag, kind, value in tags)
    return (
        struct.pack("<4sI", b"II*", 8 + len(data))
        + data
        + bytes([len(tags), 0])
        + entries
        + bytes(4)
    )


def test_a_rotated_jpeg_with_a_tag_of_an_odd_type(tmp_path):
    exif = b"Exif\0\0" + tiff([(0x0112, 3, 6), (0x011A, 2, ord("x"))])
    as_stored(PICTURE, 6).save(tmp_path / "a.jpg", exif=exif, dpi=(72, 72), **LOSSY)
    assert np.abs(decode(tmp_path / "a.jpg") - np.array(PICTURE)).max() <= 2


@pytest.mark.parametrize(
    ("bits", "black_is_zero", "data"),
    [(16, 0, struct.pack("<2H", 65535, 257 * 155)), (12, 1, bytes.fromhex("000646"))],
)
def test_deep_tiffs(bits, black_is_zero, data, tmp_path):
    values = {256: 2, 257: 1, 258: bits, 259: 1, 262: black_is_zero, 273: 8, 279: len(data)}
    content = tiff([(tag, 3, value) for tag, value in values.items()], data.ljust(4, b"\0"))
    (tmp_path / "a.tif").write_bytes(content)
    assert decode(tmp_path / "a.tif", (1, 2, 1)).ravel().tolist() == [0, 100]


@pytest.mark.parametrize(
    ("bits", "colour_type", "row", "clear", "shown"),
    [
        (16, 0, "1234 6464", "1234", 100),
        (16, 2, "123456789abc 646464646464", "123456789abc", 100),
        (4, 0, "36", "0003", 102),
    ],
)
def test_a_pngs_transparent_colour_at_any_depth(bits, colour_type, row, clear, shown, tmp_path):
    chunks = (
        b"IHDR" + struct.pack(">2I5B", 2, 1, bits, colour_type, 0, 0, 0),
        b"tRNS" + bytes.fromhex(clear),
        b"IDAT" + zlib.compress(bytes.fromhex(f"00 {row}")),
        b"IEND",
    )
    framed = ((len(one) - 4).to_bytes(4) + one + zlib.crc32(one).to_bytes(4) for one in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert decode(tmp_path / "a.png", (1, 2, 3)).tolist() == [[[255] * 3, [shown] * 3]]


def test_mixed_sizes_become_squares_with_nothing_cut_off(tmp_path):
    paths = [str(tmp_path / f"{n}.png") for n in range(3)]
    for path, size in zip(paths, [(300, 200), (24, 40), (48, 32)], strict=True):
        PICTURE.resize(size).save(path)
        assert np.abs(decode(path, (32, 32, 3))[::31, ::31] - COLOURS).max() <= 2
    assert image_io.choose_shape(paths) == (32, 32, 3)
    assert image_io.choose_shape(paths[:1]) == (64, 64, 3)
    assert image_io.choose_shape(paths, 20) == (20, 20, 3)
