import numpy as np
import pytest

from wscat_jax.teachers import Images, colors, features, probe
from wscat_jax.teachers.frozen import fit


def test_the_second_histogram_leaves_out_the_border():
    image = np.full((1, 64, 64, 3), (0, 0, 255), np.uint8)
    image[:, 16:48, 16:48] = (255, 0, 0)
    whole, center = colors.histograms(image, np.arange(1)).reshape(2, *colors.BINS) ** 2
    red, blue = (0, 2, 2), (11, 2, 2)
    np.testing.assert_allclose([whole[red], whole[blue], center[red]], [0.25, 0.75, 1], rtol=1e-6)


@pytest.mark.parametrize("channels", [1, 2, 4])
def test_grey_counts_as_rgb_and_alpha_is_ignored(channels):
    images = np.random.default_rng(0).integers(0, 256, (3, 9, 7, channels), np.uint8)
    rgb = images[..., :3] if channels == 4 else images[..., [0, 0, 0]]
    rows = np.array([2, 0])
    np.testing.assert_array_equal(colors.histograms(images, rows), colors.histograms(rgb, rows))


def test_colours_that_say_nothing_leave_the_probe_as_it_was(monkeypatch):
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 3
    encoded = (rng.normal(size=(60, 3)) + 2 * np.eye(3)[labels]).astype(np.float16)
    monkeypatch.setattr(features, "encode", lambda encoder, originals, rows: encoded[rows])
    pixels = rng.integers(0, 256, (60, 2, 2, 3), np.uint8)
    fitted = fit(None, Images(pixels, pixels), np.arange(60), labels, 3, seed=0)
    expected = probe.fit_predict(encoded, labels, 3, seed=0)
    np.testing.assert_array_equal(fitted.probabilities, expected.probabilities)
