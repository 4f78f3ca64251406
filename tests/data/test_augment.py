import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from wscat_jax.data import augment, randaugment
from wscat_jax.utils.pixels import to_float

PIXELS = np.random.default_rng(0).integers(30, 200, (32, 32, 3), np.uint8)
IMAGE = PIXELS / np.float32(255)


@pytest.mark.parametrize("flip", [False, True])
def test_augmentation_gives_every_crop_of_the_padded_image(flip):
    image = np.arange(1, 13, dtype=np.uint8).reshape(3, 4, 1)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    crops = [padded[i : i + 3, j : j + 4] for i in range(3) for j in range(3)]
    crops += [crop[:, ::-1] for crop in crops if flip]
    draw = jax.vmap(lambda key: augment.crop_and_flip(key, image, padding=1, flip=flip))
    drawn = np.asarray(jax.jit(draw)(jax.random.split(jax.random.key(0), 300)))
    assert {crop.tobytes() for crop in drawn} == {crop.tobytes() for crop in crops}


def test_a_random_box_is_a_rectangle_of_any_size_up_to_its_limit():
    draw = jax.vmap(lambda key: augment.random_box(key, (40, 60, 3), max_area=0.5)[..., 0])
    boxes = np.asarray(jax.jit(draw)(jax.random.split(jax.random.key(0), 500)))
    assert (boxes == boxes.any(axis=2)[:, :, None] & boxes.any(axis=1)[:, None]).all()
    areas = boxes.mean(axis=(1, 2))
    assert areas.min() < 0.02
    assert 0.45 < areas.max() < 0.52
    assert boxes.any(axis=0).all()


def test_white_is_exactly_one_when_compiled():
    assert jax.jit(to_float)(np.array([0, 255], np.uint8)).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "in_pillow", "grey_levels"),
    [
        ("autocontrast", ImageOps.autocontrast, 1),
        ("equalize", ImageOps.equalize, 3),
        ("posterize", lambda image: ImageOps.posterize(image, 6), 0.01),
        ("solarize", ImageOps.solarize, 0.01),
        ("brightness", lambda image: ImageEnhance.Brightness(image).enhance(0.5), 1),
        ("colour", lambda image: ImageEnhance.Color(image).enhance(0.5), 1),
        ("contrast", lambda image: ImageEnhance.Contrast(image).enhance(0.5), 1),
        ("sharpness", lambda image: ImageEnhance.Sharpness(image).enhance(0.5), 1),
    ],
)
def test_recolourings_are_pillows(name, in_pillow, grey_levels):
    pixels = np.tile(PIXELS, (8, 8, 1))  # Pillow equalises a small image only roughly.
    ours = 255 * jax.jit(getattr(randaugment, name))(pixels / np.float32(255), 0.5)
    difference = np.abs(ours - np.array(in_pillow(Image.fromarray(pixels))))
    assert difference[1:-1, 1:-1].max() <= grey_levels  # Pillow does not blur the border.


def test_warps_turn_about_the_centre_and_fill_with_grey():
    warp = jax.jit(
        lambda level, n: randaugment.resample(IMAGE, randaugment.warps(level, 32, 32)[n])
    )
    np.testing.assert_array_equal(warp(0.9, 0), IMAGE)
    turned = Image.fromarray(IMAGE[..., 0]).rotate(-30, fillcolor=0.5)
    assert np.mean(warp(1.0, 1)[..., 0] == np.array(turned)) > 0.99
    shifted = np.pad(IMAGE[10:], ((0, 10), (0, 0), (0, 0)), constant_values=0.5)
    np.testing.assert_array_equal(warp(1.0, 4), shifted)


@pytest.mark.parametrize("image", [IMAGE[:8, :8], IMAGE[:5, :9, :1], np.ones((4, 4, 3), "f")])
def test_distortions_vary_and_stay_pixels(image):
    keys = jax.random.split(jax.random.key(0), 200)
    drawn = np.array(jax.jit(jax.vmap(randaugment.strong_augment, (0, None)))(keys, image))
    assert drawn.shape[1:] == image.shape
    assert 0 <= drawn.min() <= drawn.max() <= 1 + 1e-6
    assert len(np.unique(drawn, axis=0)) > 60


def test_zoom_scales_each_axis_about_the_centre():
    ramps = np.stack(np.meshgrid(np.linspace(0, 1, 9), np.linspace(0, 1, 7)), -1).astype("f")
    keys = jax.random.split(jax.random.key(0), 100)
    drawn = np.array(jax.jit(jax.vmap(lambda key: augment.zoom(key, ramps, max_change=0.2)))(keys))
    np.testing.assert_allclose(drawn[:, 3, 4], 0.5, atol=1e-6)
    factors = 8 * (drawn[:, 3, 5, 0] - 0.5), 6 * (drawn[:, 4, 4, 1] - 0.5)
    np.testing.assert_allclose(
        [np.min(factors, 1), np.max(factors, 1)], [[0.8] * 2, [1.2] * 2], atol=0.02
    )
    assert abs(np.corrcoef(factors)[0, 1]) < 0.3


def test_jitter_varies_the_colours_and_keeps_the_hue():
    keys, image = jax.random.split(jax.random.key(0), 100), IMAGE / 2 + 0.1
    drawn = np.array(
        jax.jit(jax.vmap(lambda key: augment.jitter(key, image, max_change=0.2)))(keys)
    )
    brightness = drawn.mean(axis=(1, 2, 3)) / image.mean()
    np.testing.assert_allclose([brightness.min(), brightness.max()], [0.8, 1.2], atol=0.02)
    assert np.ptp(drawn.std(axis=(1, 2, 3)) / brightness / image.std()) > 0.4
    assert np.all(drawn.argmax(axis=-1) == image.argmax(axis=-1))
