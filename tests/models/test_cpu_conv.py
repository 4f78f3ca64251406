import jax
import jax.numpy as jnp
import numpy as np
import pytest

from wscat_jax.models import conv, cpu_conv


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("size", "shape", "outputs"),
    [
        (1, (5, 6, 3), 5),
        (3, (1, 1, 3), 5),
        (3, (2, 2, 3), 5),
        (3, (3, 4, 3), 16),
        (3, (7, 6, 16), 16),
        (3, (6, 7, 16), 16),
        (3, (8, 8, 3), 16),
        (3, (18, 20, 3), 5),  # The kernel's gradient is summed over two chunks,
        (3, (33, 32, 2), 3),  # or over single images.
        (3, (5, 5, 65), 3),
    ],
)
def test_the_cpus_convolution_equals_the_plain_one(size, shape, outputs, stride):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(4, *shape)).astype(np.float32)
    kernel = rng.normal(size=(size, size, shape[-1], outputs)).astype(np.float32) / 4

    def measure(function):
        outputs, pull = jax.vjp(lambda *args: function(*args, stride), inputs, kernel)
        return outputs, *pull(jnp.cos(outputs))

    ours, plain = jax.jit(lambda: (measure(cpu_conv.conv), measure(conv.conv)))()
    for actual, expected in zip(ours, plain, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-5)
