from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from examples.own_network import ConvNet
from tests import networks
from tests.support import digits_arrays
from wscat_jax.models import custom_model
from wscat_jax.models.classifier import build_network, init_variables
from wscat_jax.training.step import forward_pass
from wscat_jax.utils import plugins
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.pixels import to_float

KEY = jax.random.key(0)
IMAGES = to_float(digits_arrays()["x_train"][:16])


def build(factory):
    with plugins.scope():
        plugins.trust(objects={"my:net": factory})
        return build_network("my:net", 10, ([0.3], [0.4]), (8, 8, 1))


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (lambda: networks.Plain(10), "takes 0 positional arguments"),
        (lambda num_classes: nnx.Linear(64, 10, rngs=nnx.Rngs(0)), "the factory gave a Linear"),
        (networks.Plain(10), "train"),
        (networks.Modeless, "unexpected keyword argument 'train'"),
        (partial(networks.Faulty, fault="logits"), r"shaped \[3, 10\]"),
        (partial(networks.Faulty, fault="classes"), r"10 classes.*\[3, 11\]"),
        (partial(networks.Faulty, fault="map"), r"\[3, 8, 8, 1\]"),
        (partial(networks.Faulty, fault="state"), "keeps counts/calls"),
        (
            partial(networks.Faulty, fault="dropout"),
            r'needs PRNG for "dropout".*networks\.py, line',
        ),
    ],
)
def test_a_wrong_network_gets_one_line_with_the_right_signature(factory, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        build(factory)
    assert str(refusal.value).endswith(custom_model.CONTRACT)
    assert "\n" not in str(refusal.value)


def test_batch_norm_sees_the_normalised_images_of_all_devices():
    network = build(networks.Normed)
    variables = init_variables(network, KEY)
    spread = network.clone(axis_name="i")
    forward = partial(forward_pass, spread, variables["batch_stats"], KEY, variables["params"])
    statistics = jax.pmap(forward, "i")(IMAGES.reshape(4, 4, 8, 8, 1)).statistics["BatchNorm_0"]
    normalised = (IMAGES - 0.3) / 0.4
    np.testing.assert_allclose(statistics["mean"], normalised.mean(), atol=1e-5)
    np.testing.assert_allclose(statistics["var"], normalised.var(), rtol=1e-4)


def test_dropout_follows_the_key_and_only_in_training():
    network = build(ConvNet)
    variables = init_variables(network, KEY)
    running, weights = variables["batch_stats"], variables["params"]

    @jax.jit
    def logits(seed):
        forward = partial(forward_pass, network, running, jax.random.key(seed), weights, IMAGES)
        return forward().logits, forward(running).logits

    (trained, inferred), (other_trained, other_inferred) = logits(0), logits(1)
    assert not np.allclose(trained, other_trained)
    np.testing.assert_array_equal(inferred, other_inferred)


def test_bfloat16_reaches_its_convolutions():
    network = build(ConvNet).clone(dtype=jnp.bfloat16)
    jaxpr = jax.make_jaxpr(partial(network.init_with_output, train=True))(KEY, IMAGES)
    convs = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "conv_general_dilated"]
    assert [eqn.outvars[0].aval.dtype.name for eqn in convs] == ["bfloat16"] * 3
    assert {aval.dtype.name for aval in jaxpr.out_avals} == {"float32"}
