"""A method's `reads` are exactly the settings that its loss looks at."""

import copy
import sys

import jax
import jax.numpy as jnp
import pytest

from examples import mart, sparse_trades, srst_awr
from wscat_jax import methods
from wscat_jax.methods import METHODS

DECLARED = METHODS | {
    "mart": mart.mart,
    "sparse_trades": sparse_trades.sparse_trades,
    "srst_awr": srst_awr.srst_awr,
}
OTHER_BRANCHES = {
    "norm": "l2",
    "contrast": "paper",
    "attack_loss": "cross_entropy",
    "attack_statistics": "clean",
    "epsilon_ramp": 0.5,
}


class Watched:
    """Stands in for an object, and notes the names of the attributes that are read."""

    def __init__(self, target):
        self.target, self.names = target, set()

    def __getattr__(self, name):
        self.names.add(name)
        return getattr(self.target, name)


def names_read(method, **values):
    """Traces the loss around a stand-in for the network."""
    own = method.settings() if method.settings else None
    settings = Watched(methods.Settings(own=own, **values))
    batches = []

    def forward(weights, images, statistics=None):
        return methods.Pass(images[:, 0, :, 0], images[:, 0, :, 0], {})

    def loss(key, images):
        params = {"model": {}, "heads": method.init_heads and method.init_heads(key, 8)}
        batch = methods.Batch(images, jnp.arange(2), jax.random.split(key), jnp.eye(2, 8))
        batches.append(Watched(batch._replace(is_labeled=jnp.array([True, False]))))
        method.loss(settings, methods.Context(forward, {}, 0.5, None), params, batches[0])

    jax.eval_shape(loss, jax.random.key(0), jax.ShapeDtypeStruct((2, 8, 8, 3), jnp.float32))
    return (settings.names - {"own"}) | (batches[0].names & {"soft_labels"})


@pytest.mark.parametrize("name", DECLARED)
@pytest.mark.parametrize("values", [{}, OTHER_BRANCHES], ids=["defaults", "other_branches"])
def test_a_declaration_is_what_the_loss_reads(name, values):
    assert DECLARED[name].reads == names_read(DECLARED[name], **values)


def test_a_new_loss_does_not_inherit_the_declaration():
    trades = METHODS["trades"]
    derived = trades._replace(loss=mart.loss)
    assert isinstance(derived, methods.Method)
    assert (derived.reads, derived.adversarial) == (None, True)
    assert trades._replace(loss=mart.loss, reads={"beta"}).reads == {"beta"}
    assert trades._replace(teacher="cutmix").reads == trades.reads
    assert trades._replace(teacher="cutmix")._replace(loss=mart.loss).reads is None
    if sys.version_info >= (3, 13):
        assert copy.replace(trades, loss=mart.loss).reads is None
