"""The names of the cache's columns, which existing caches fix."""

import pytest

from tests.support import linear_problem
from wscat_jax import evaluate
from wscat_jax.evaluation.columns import ColumnKey, custom_key

CUSTOM_NAMES = {
    "attack cw(num_steps=5)": ColumnKey("cw(num_steps=5)"),
    "attack ensemble(num_steps=5): square": ColumnKey("ensemble(num_steps=5)", "square"),
    "attack package.module:attack": ColumnKey("package.module:attack"),
    "attack mine: second try": ColumnKey("mine: second try"),
    "attack mine: earlier 2": ColumnKey("mine", earlier_run=2),
}
NAMES = {
    "pgd": ColumnKey("pgd"),
    "pgd at 0.5 epsilon": ColumnKey("pgd", scale=0.5),
    "pgd at 0 epsilon": ColumnKey("pgd", scale=0),
    "autoattack: square": ColumnKey("autoattack", "square"),
    **CUSTOM_NAMES,
}


@pytest.mark.parametrize("name", NAMES)
def test_a_key_has_the_name_that_caches_store(name):
    assert NAMES[name].stored_name == name


@pytest.mark.parametrize("name", CUSTOM_NAMES)
def test_a_stored_name_gives_its_key(name):
    assert custom_key(name) == CUSTOM_NAMES[name]


def test_the_name_of_a_users_attack_is_not_taken_for_a_built_in_column():
    def invert(key, logits_fn, images, labels, *, epsilon):
        return 1 - images

    attacks = {"autoattack, mine: v2": invert}
    results = evaluate(*linear_problem(size=64), epsilon=1, attacks=attacks, fail_under=0)
    num_survivors = results.outcomes["autoattack, mine: v2"].sum()
    assert results.headline["attacks"] == list(attacks)
    assert num_survivors < 64
    assert f"of the {num_survivors} images that quicker attacks left" in results.gate["reason"]
