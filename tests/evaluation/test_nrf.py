import jax
import numpy as np
import pytest

import wscat_jax
from tests.support import digits_arrays
from wscat_jax.evaluation import nrf


@pytest.mark.slow
def test_nrf_finds_misclassified_images_from_pixels_at_zero_and_one(unbroken):
    classifier = wscat_jax.load(unbroken)
    images = digits_arrays()["x_test"][:6] / np.float32(255)
    labels = np.argmax(jax.jit(classifier)(images), axis=-1)  # So that every one has to move.
    assert (images.min(), images.max()) == (0, 1)
    points, distances = nrf.attack(jax.random.key(0), classifier, images, labels)
    found = np.isfinite(distances)
    assert np.any(found & (distances > 0))
    np.testing.assert_array_equal(jax.jit(classifier)(points).argmax(axis=-1) != labels, found)
    lengths = np.linalg.norm((points - images).reshape(6, -1), axis=1)
    np.testing.assert_allclose(lengths, np.where(found, distances, 0), rtol=1e-4)
