import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import normal
from wscat_jax.models import cpu_matmul
from wscat_jax.training import devices


def test_the_product_and_its_gradients_are_those_of_the_rounded_factors():
    shapes = enumerate([(6, 5), (5, 7), (6, 7)])
    x, kernel, cotangent = (normal(seed, *s).astype(jnp.bfloat16) for seed, s in shapes)
    product, pull_back = jax.vjp(cpu_matmul.matmul, x.astype(np.float32), kernel)
    x_grad, kernel_grad = pull_back(cotangent.astype(np.float32))
    x, kernel, cotangent = (array.astype(np.float64) for array in (x, kernel, cotangent))
    np.testing.assert_allclose(product, x @ kernel, atol=1e-5)
    np.testing.assert_allclose(x_grad, cotangent @ kernel.T, atol=1e-5)
    np.testing.assert_allclose(kernel_grad.astype(np.float32), x.T @ cotangent, rtol=2**-8)


@pytest.mark.parametrize(
    ("precision", "is_vit", "has_bfloat16", "expected"),
    [
        ("auto", True, True, "bfloat16"),
        ("auto", True, False, "float32"),
        ("auto", False, True, "float32"),
        ("float32", True, True, "float32"),
        ("bfloat16", False, False, "bfloat16"),
    ],
)
def test_a_cpu_takes_bfloat16_where_it_is_faster(
    precision, is_vit, has_bfloat16, expected, monkeypatch
):
    monkeypatch.setattr(cpu_matmul, "has_bfloat16", lambda: has_bfloat16)
    assert devices.compute_dtype(precision, is_vit).name == expected
