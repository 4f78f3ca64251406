"""Built-in attacks with other parameters, and a user's own."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from launch import main
from tests.support import linear_problem, read_results, truly_robust
from wscat_jax import attacks, evaluate
from wscat_jax.attacks import variants
from wscat_jax.attacks.threat import Threat
from wscat_jax.utils.errors import UserError

MODEL, IMAGES, LABELS = linear_problem()
EPSILON = 0.05
measure = functools.partial(evaluate, MODEL, IMAGES, LABELS, epsilon=EPSILON)


def exact(key, logits_fn, images, labels, *, epsilon):
    """For the linear model, in NumPy, which no trace could run."""
    images, labels, weights = np.asarray(images), np.asarray(labels), MODEL.args[0]
    best = images.copy()
    for rival in range(weights.shape[1]):
        direction = np.sign(weights[:, [rival]] - weights[:, labels]).T.reshape(images.shape)
        points = np.clip(images + epsilon * direction, 0, 1)
        wrong = np.asarray(logits_fn(points).argmax(axis=-1) != labels)
        best[wrong] = points[wrong]
    return best


def idle(key, logits_fn, images, labels, **options):
    return images


def test_an_attack_of_ones_own_gets_a_column_and_lowers_the_robust_figure():
    results = measure(attacks=[{"idle": idle, "exact": exact}, "natural"], keep_adversarial=True)
    expected = truly_robust(MODEL, IMAGES, LABELS, EPSILON)
    assert 0 < expected.sum() < results.outcomes["idle"].sum()
    np.testing.assert_array_equal(results.outcomes["exact"], expected)
    np.testing.assert_array_equal(results.adversarial["exact_correct"], expected)
    assert results.worst_case.accuracy["robust"] == results.accuracy["exact"]
    assert results.headline["attacks"] == ["idle", "exact"]


@pytest.mark.parametrize(
    "spoil", [lambda x: 1 - x, lambda x: x * jnp.nan, lambda x: x - 1.01 * EPSILON]
)
def test_what_leaves_the_threat_does_not_count(spoil):
    results = measure(attacks={"faulty": lambda key, model, x, y, epsilon: spoil(x)})
    assert results.accuracy["faulty"] == results.worst_case.accuracy["robust"] == 100
    assert "faulty went beyond epsilon or the bounds" in results.warnings[-1]


def test_a_changed_attack_is_run_anew_and_what_it_broke_stays_broken(tmp_path):
    first = measure(attacks={"mine": exact}, cache=tmp_path / "cache.npz")
    second = measure(attacks={"mine": idle}, cache=tmp_path / "cache.npz")
    assert second.accuracy["mine"] == 100
    assert second.worst_case.accuracy["robust"] == first.accuracy["mine"] < 100


def test_restarts_only_add_to_what_is_broken():
    names = [f"cw(num_restarts={n}, num_steps=1, step_size=0.05)" for n in (1, 20)]
    results = measure(attacks=",".join(names), keep_adversarial=True)
    once, often = (results.outcomes[name] for name in names)
    assert np.all(often <= once) and often.sum() < once.sum()
    np.testing.assert_array_equal(results.adversarial[f"{names[1]}_correct"], often)


def test_the_four_attacks_at_other_budgets_are_never_autoattack():
    results = measure(attacks="ensemble(num_steps=10,num_queries=5)")
    column = results.outcomes["ensemble(num_queries=5, num_steps=10)"]
    np.testing.assert_array_equal(column, truly_robust(MODEL, IMAGES, LABELS, EPSILON))
    assert results.robust_kind == "upper bound"


def test_names_have_one_spelling():
    text = "natural, pgd( step_size=2/255,num_steps=100 ),cw(),a.b:c"
    assert variants.attack_names(text) == ["pgd(num_steps=100, step_size=2/255)", "cw", "a.b:c"]
    assert list(variants.find({"pgd": attacks.pgd, "any": "cw"}, Threat(0.1))) == ["pgd", "cw"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("autoattack(num_steps=10)", r"write ensemble\(num_steps=10\)"),
        ("pgd(steps=3)", "Choose from: num_steps"),
        ("pgd(num_steps=0)", "whole number above 0"),
        ("pgd(num_steps=2.5)", "whole number"),
        ("pgd(num_steps=3", "Cannot read"),
        ("fgsm(num_steps=3)", "Unknown attack with parameters"),
        ("nowhere:attack", "No module named"),
        ({"AutoAttack": idle}, "that of a built-in column"),
        ({"robust": idle}, "that of a built-in column"),
        ([idle], "a name"),
        ({"short": lambda images: images}, "short cannot be used"),
        ({"flat": lambda key, model, x, y, epsilon: x[0]}, "it gave the shape"),
    ],
)
def test_mistakes_name_their_cause(given, message):
    with pytest.raises(ValueError, match=message):
        measure(attacks=given)


def test_a_run_imports_only_the_attack_that_its_command_names(finished, no_report):
    name, command = f"{__name__}:idle", ["evaluate", f"--workdir={finished}"]
    assert name in main.run([*command, f"--config.eval.attacks=pgd,{name}"])
    results = read_results(finished)
    assert results["accuracy"][name] == results["accuracy"]["natural"]
    assert {"wscat_jax", "jax", "device"} <= set(results["versions"])
    stored = finished / "config.json"
    stored.write_text(stored.read_text().replace('"pgd,cw"', f'"pgd,{name}"'))
    with pytest.raises(UserError, match=f"add --config.eval.attacks=pgd,{name}"):
        main.run(command)
