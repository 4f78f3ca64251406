"""`wscat_jax.evaluate` on plain functions, with no run and no config."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.support import assert_in_box, attack_that, linear_problem, truly_robust
from wscat_jax import evaluate
from wscat_jax.attacks import registry
from wscat_jax.attacks.registry import ATTACKS, Attack
from wscat_jax.evaluation import cache
from wscat_jax.report import summary, verdicts
from wscat_jax.results import Results
from wscat_jax.utils import files

pytestmark = pytest.mark.usefixtures("one_device", "short_square")

MODEL, IMAGES, LABELS = linear_problem(size=101)
LABELS[::10] = (LABELS[::10] + 1) % 4
PIXELS = np.rint(255 * IMAGES).astype(np.uint8)
IMAGES = PIXELS / np.float32(255)
ROBUST = truly_robust(MODEL, IMAGES, LABELS, 0.04) & (MODEL(IMAGES).argmax(axis=-1) == LABELS)


def measure(model=MODEL, images=IMAGES, labels=LABELS, **options):
    return evaluate(model, images, labels, **{"epsilon": 0.04, "batch_size": 32} | options)


def test_it_finds_the_true_robust_images_and_keeps_their_attacks():
    results = measure(keep_adversarial=True)
    assert list(results.accuracy) == [
        "natural",
        "fgsm",
        "pgd",
        "cw",
        "apgd_adaptive",
        "autoattack",
        "mean",
    ]
    np.testing.assert_array_equal(results.outcomes["autoattack"], ROBUST)
    assert results.worst_case.accuracy["robust"] == pytest.approx(100 * ROBUST.mean())
    assert not results.warnings
    np.testing.assert_array_equal(results.outcomes.pop("robust"), ROBUST)
    for name, correct in results.outcomes.items():
        low, high = results.interval[name]
        assert (
            low < results.accuracy[name] == pytest.approx(100 * correct.mean())
            and correct.mean() < high / 100
        )
        if name != "natural":
            assert_in_box(results.adversarial[name], IMAGES, 0.04)
            np.testing.assert_array_equal(
                MODEL(results.adversarial[name]).argmax(1) == LABELS, correct
            )
    stored = json.loads(files.to_json(results.to_dict()))
    assert Results.from_dict(stored).identity == results.identity
    assert json.loads(files.to_json(Results.from_dict(stored).to_dict())) == stored


def test_uint8_closures_and_other_bounds_give_the_same_outcomes():
    expected = measure(attacks="cw").outcomes
    shifted = {"images": 2 * IMAGES - 1, "bounds": (-1, 1), "epsilon": 0.08}
    for results in (
        measure(images=PIXELS, labels=LABELS.tolist(), attacks=["natural", "cw"]),
        measure(lambda x: MODEL((x + 1) / 2), **shifted, attacks="cw"),
    ):
        np.testing.assert_equal(results.outcomes, expected)


def test_an_nnx_module_with_keys_and_half_precision_weights_is_evaluated():
    rngs = nnx.Rngs(0)
    linear = nnx.Linear(24, 4, param_dtype=jnp.bfloat16, rngs=rngs)
    model = nnx.Sequential(lambda x: x.reshape(len(x), -1), linear, nnx.Dropout(0.5, rngs=rngs))
    model.eval()
    results = measure(model, labels=model(IMAGES).argmax(axis=-1), attacks="fgsm,nrf", epsilon=0.5)
    assert results.accuracy == {"natural": 100, "fgsm": 0}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 8}, "8/255"),
        ({"norm": "l3"}, "Unknown norm"),
        ({"attacks": "pgd,auto"}, "Unknown attack 'auto'"),
        ({"images": 255 * IMAGES}, r"lie in \[0, 1\]"),
        ({"images": PIXELS[:, 0, 0, 0]}, r"\[B, H, W, C\]"),
        ({"images": IMAGES[:0], "labels": LABELS[:0]}, "no images"),
        ({"labels": LABELS + 1}, r"must be 0\.\.3"),
        ({"labels": LABELS[1:]}, r"class numbers \[101\]"),
        ({"class_names": "abc"}, "4 classes"),
        ({"num_images": -1}, "not be negative"),
        ({"report": "nowhere/report.html"}, "nowhere does not exist"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        measure(**options)


def test_the_model_is_checked_before_any_attack(monkeypatch):
    monkeypatch.setitem(ATTACKS, "pgd", Attack())  # It cannot be run.
    with pytest.raises(ValueError, match="no gradient"):
        measure(lambda x: jax.lax.stop_gradient(MODEL(x)), attacks="pgd")


@pytest.mark.parametrize(
    ("edit", "is_same"),
    [
        (lambda x: x + 0, True),
        (lambda x: 1 - x, False),
        (
            lambda x: x + jax.lax.stop_gradient(jnp.round(255 * x) / 255 - x),
            False,
        ),  # The test images' logits are unchanged.
        (lambda x: x / 2 + jax.lax.stop_gradient(x / 2), False),  # All logits are unchanged.
    ],
)
def test_the_cache_goes_by_the_models_behaviour(edit, is_same, tmp_path, monkeypatch):
    options = {"attacks": "fgsm", "cache": tmp_path / "cache.npz"}
    first = measure(lambda x: MODEL(x), **options)
    monkeypatch.setitem(ATTACKS, "fgsm", attack_that(lambda rows: rows >= 0))
    second = measure(lambda x: MODEL(edit(x)), **options)
    assert first.identity.model.weights == second.identity.model.weights
    assert (first.identity == second.identity) == is_same
    assert second.accuracy["fgsm"] == (first.accuracy["fgsm"] if is_same else 0) < 100
    assert first.accuracy["fgsm"] > 0


def test_a_new_attack_is_one_function_and_a_line(monkeypatch, tmp_path):
    def invert(key, logits_fn, images, labels, *, epsilon, bounds, norm):
        return images + jnp.clip(1 - 2 * images, -epsilon, epsilon)

    monkeypatch.setitem(ATTACKS, "invert", registry.from_function("invert", "", invert))
    results = measure(attacks="invert", class_names=["<b>", *"abc"], report=tmp_path / "page.html")
    views = IMAGES, IMAGES + np.clip(1 - 2 * IMAGES, -0.04, 0.04)
    expected = 100 * np.all([MODEL(x).argmax(axis=-1) == LABELS for x in views], axis=0).mean()
    assert f"invert {expected:.2f}" in " ".join(summary.as_text(results).split())
    page = (tmp_path / "page.html").read_text()
    assert f"<td>invert</td><td>{expected:.2f}</td>" in page
    assert (page.count('class="chart"'), "<b>" in page, "theory" in page) == (4, False, False)


def test_the_verdict_takes_each_images_worst_case_over_all_attacks(monkeypatch):
    monkeypatch.setitem(ATTACKS, "pgd", attack_that(lambda rows: rows % 4 == 0))
    monkeypatch.setitem(ATTACKS, "new", attack_that(lambda rows: rows % 2 == 1))
    results = measure(attacks="pgd,new")
    robust = 100 * np.mean(results.outcomes["natural"] & (np.arange(101) % 4 == 2))
    assert f"at most {robust:.1f}% of 101" in verdicts.verdict(results)[0]


def test_an_image_that_autoattack_misses_and_pgd_breaks_is_not_robust(monkeypatch):
    for member in ATTACKS["autoattack"].members:
        monkeypatch.setitem(ATTACKS, member, attack_that(lambda rows: rows < 0))
    results = measure(attacks="pgd,autoattack", keep_adversarial=True)
    accuracy = results.accuracy
    assert accuracy["autoattack"] == accuracy["pgd"] < accuracy["natural"]
    assert f"the other attacks {accuracy['pgd']:.2f}" in summary.as_text(results)
    np.testing.assert_array_equal(results.adversarial["autoattack"], results.adversarial["pgd"])


@pytest.mark.parametrize(
    ("epsilon", "text"),
    [(8 / 255, "8/255"), (0.5 / 255, "0.5/255"), (0.2, "0.2"), (0.031, "0.031")],
)
def test_epsilon_is_written_as_the_field_writes_it(epsilon, text):
    assert f"epsilon {text}," in summary.conditions(measure(attacks=(), epsilon=epsilon))


def test_a_stopped_evaluation_saves_even_a_cache_that_is_not_yet_due(tmp_path, monkeypatch):
    def stop(rows):
        raise KeyboardInterrupt

    monkeypatch.setattr(cache, "SMALL_BYTES", 0)
    monkeypatch.setattr(cache, "BYTES_PER_SECOND", 0)
    monkeypatch.setitem(ATTACKS, "pgd", attack_that(stop))
    with pytest.raises(KeyboardInterrupt):
        measure(attacks="fgsm,pgd", cache=tmp_path / "cache.npz")
    assert len(files.read_arrays(tmp_path / "cache.npz")["fgsm"]) == 101


def test_a_report_on_very_many_classes_stays_small(tmp_path):
    model, images, labels = linear_problem(num_classes=21_843, size=16)
    options = {"attacks": "fgsm", "curve_scales": (), "report": tmp_path / "page.html"}
    results = measure(model, images, labels, **options)
    assert results.report_images.confusion.trace() == 16
    assert (tmp_path / "page.html").stat().st_size < 2**19
