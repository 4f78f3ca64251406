import jax
import jax.numpy as jnp
import numpy as np
import pytest

from wscat_jax import models

IMAGES = np.zeros((2, 32, 32, 3), np.float32)


def network(architecture, **options):
    return models.Network(architecture, 10, (0.5,) * 3, (0.25,) * 3, **options)


@pytest.mark.parametrize(
    ("architecture", "count", "features"),
    [
        ("wrn-28-10", 36_479_194, 640),
        ("resnet-18", 11_173_962, 512),
        ("resnet-34", 21_282_122, 512),
        ("resnet-50", 23_520_842, 2048),
        ("resnet-152", 58_156_618, 2048),
    ],
)
def test_sizes(architecture, count, features):
    init = network(architecture).init_with_output
    outputs, variables = jax.eval_shape(init, jax.random.key(0), IMAGES)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == count
    assert [output.shape for output in outputs] == [(2, 10), (2, features)]


def test_bfloat16_convolves_in_bfloat16_and_keeps_the_rest_float32(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    half = network("wrn-10-1", dtype=jnp.bfloat16)
    traced = jax.make_jaxpr(lambda key: half.init_with_output(key, IMAGES, train=True))
    jaxpr = traced(jax.random.key(0))
    convs = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "conv_general_dilated"]
    assert len(convs) == 9
    assert {var.aval.dtype.name for eqn in convs for var in eqn.invars} == {"bfloat16"}
    assert {aval.dtype.name for aval in jaxpr.out_avals} == {"float32"}
