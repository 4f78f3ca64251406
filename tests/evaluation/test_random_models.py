"""Random models, on a linear one with Gaussian noise, whose figure has a closed form."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import wscat_jax
from launch import main
from tests.support import assert_in_box, linear_problem, read_results, write_folders
from wscat_jax import attacks, losses, models
from wscat_jax.attacks import apgd, eot
from wscat_jax.attacks.random_model import RandomModel, WithDefaultKey
from wscat_jax.report import summary
from wscat_jax.utils.errors import UserError

MODEL, IMAGES, LABELS = linear_problem(num_classes=2, size=2000)
EPSILON = 0.03
SIGMA = 0.3
RAND = "autoattack_rand"
NORMAL = MODEL.args[0] @ [-1, 1]  # Class 1 lies in this direction.


def noisy(images, key):
    return MODEL(images + SIGMA * jax.random.normal(key, images.shape))


def measure(model=noisy, size=2000, **options):
    options = {"epsilon": EPSILON, "eot_samples": 4, "batch_size": 512} | options
    return wscat_jax.evaluate(model, IMAGES[:size], LABELS[:size], **options)


def chances(points):
    """The exact chance that `noisy` is right on each point."""
    gaps = (2 * LABELS[: len(points)] - 1) * (np.asarray(MODEL(points)) @ [-1, 1])
    return stats.norm.cdf(gaps / (SIGMA * np.linalg.norm(NORMAL)))


def worst_points():
    away = np.sign(np.outer(1 - 2 * LABELS, NORMAL)).reshape(IMAGES.shape)
    return np.clip(IMAGES + EPSILON * away, 0, 1)


def assert_drawn_from(accuracy, expected_chances):
    """Allows three standard errors of the one draw that scores each image."""
    variance = np.sum(expected_chances * (1 - expected_chances)) / len(expected_chances) ** 2
    assert accuracy / 100 == pytest.approx(expected_chances.mean(), abs=3 * np.sqrt(variance))


@pytest.mark.slow
def test_every_column_has_the_closed_form(optimized):
    results = measure(keep_adversarial=True, attacks="fgsm,pgd,cw,apgd_adaptive,autoattack")
    assert list(results.accuracy) == ["natural", "fgsm", "pgd", "cw", "apgd_short", RAND]
    assert chances(IMAGES).mean() - chances(worst_points()).mean() > 0.1
    assert_drawn_from(results.accuracy["natural"], chances(IMAGES))
    for name in list(results.accuracy)[1:]:
        assert_drawn_from(results.accuracy[name], chances(worst_points()))
        assert_in_box(results.adversarial[name], IMAGES, EPSILON)
        # The points themselves are nearly optimal, whatever their draws have made of them.
        assert chances(results.adversarial[name]).mean() < chances(worst_points()).mean() + 0.003
        np.testing.assert_array_equal(
            results.adversarial[f"{name}_correct"], results.outcomes[name]
        )
    assert results.worst_case.accuracy["robust"] == min(results.accuracy.values())
    assert (results.robust_kind, results.eot_samples, results.warnings) == ("measured", 4, [])
    assert "AutoAttack (rand)" in summary.as_text(results)


def test_an_attack_gains_nothing_from_trying_many_draws():
    """Here the noise changes with the input, so every new point would be a new chance to win."""

    def coin(images, key):
        phase = jax.lax.stop_gradient(1e4 * images.sum(axis=(1, 2, 3)))
        is_flipped = (jax.random.uniform(key, phase.shape) + phase) % 1 < 0.25
        return jnp.where(is_flipped[:, None], -1, 1) * MODEL(images)

    results = measure(
        coin, epsilon=1e-4, eot_samples=5, attacks="fgsm,pgd,cw,apgd_ce(num_steps=10)"
    )
    for accuracy in (*results.accuracy.values(), results.worst_case.accuracy["robust"]):
        assert_drawn_from(accuracy, np.full(2000, 0.75))


def test_a_gradient_is_the_mean_over_the_draws_and_each_point_has_new_ones():
    model = RandomModel.of(WithDefaultKey(noisy), IMAGES.shape[1:], num_draws=5)
    images, labels = jnp.asarray(IMAGES[:3]), LABELS[:3]

    def draws(points):
        return model.draws(points, model.keys_for(points))

    def loss(logits):
        return losses.cross_entropy(logits, labels)

    grad = jax.grad(lambda x: model.mean_loss(loss, x)[0].sum())(images)
    expected = jax.grad(lambda x: jax.vmap(loss)(draws(x)).mean(axis=0).sum())(images)
    np.testing.assert_allclose(grad, expected, atol=1e-6)
    assert len(np.unique(draws(images)[:, :, 0])) == 15
    assert np.abs(draws(images + 1e-6) - draws(images)).min() > 1e-3
    np.testing.assert_allclose(draws(images[1:2]), draws(images)[:, 1:2], atol=1e-5)


def test_the_rand_version_has_the_references_losses_and_budget():
    logits = jnp.array([[4.0, 1.0, 3.0, 0.0], [1.0, 5.0, 2.0, 3.0]])
    np.testing.assert_allclose(apgd.dlr_loss(logits, jnp.array([0, 0])), [-1 / 3, 4 / 3], 1e-6)
    assert [len(member.schedule) for member in eot.RAND_MEMBERS] == [101, 101]
    model = RandomModel.of(WithDefaultKey(noisy), IMAGES.shape[1:], num_draws=2)
    assert eot._rand_step(lambda model: model.num_draws, model) == 20


def test_outcomes_are_cached_by_their_number_of_draws_and_ignore_the_batch(tmp_path):
    options = {"size": 200, "attacks": "pgd", "cache": tmp_path / "cache.npz"}
    first = measure(**options, batch_size=64)
    other_batch = measure(size=200, attacks="pgd", batch_size=200)
    np.testing.assert_array_equal(first.outcomes["pgd"], other_batch.outcomes["pgd"])
    assert measure(**options | {"attacks": "fgsm"}).headline["attacks"] == ["fgsm", "pgd"]
    more_draws = measure(**options | {"attacks": "fgsm"}, eot_samples=5, batch_size=64)
    assert (more_draws.headline["attacks"], more_draws.robust_kind) == (["fgsm"], "upper bound")


def test_a_users_attack_and_the_report_get_the_mean_gradient(tmp_path):
    mine = {"mine": lambda *arguments, epsilon: attacks.fgsm(*arguments, epsilon=epsilon)}
    results = measure(size=300, attacks=mine, report=tmp_path / "report.html", curve_scales=())
    assert_drawn_from(results.accuracy["mine"], chances(worst_points())[:300])
    natural = results.outcomes["natural"][results.rows]
    assert results.epsilon_curve["pgd"][0] == 100 * natural.mean()
    assert "The model is random." in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("threshold", "passed"), [(55, True), (80, False)])
def test_the_gate_runs_the_rand_version_on_all_the_images(threshold, passed):
    results = measure(size=300, attacks="fgsm", num_images=200, fail_under=threshold)
    assert (results.gate["passed"], results.robust_kind) == (passed, "measured")
    assert "of the 300 test images" in results.gate["reason"]


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (noisy, {"eot_samples": 0}, "needs a second argument.*eval.eot_samples"),
        (lambda x: MODEL(x) + RNG.normal(size=2), {"eot_samples": 0}, "random.*eval.eot_samples"),
        (lambda x: MODEL(x), {}, r"called as model\(images, key\)"),
        (lambda x, key: MODEL(x) + RNG.normal(size=2), {}, "other logits for the same key"),
        (lambda x, key: noisy(x - x.mean(axis=0), key), {}, "other images of its batch"),
        (lambda x, key: noisy(jnp.round(x), key), {}, "has no gradient"),
        (noisy, {"attacks": "square"}, "Square is left out.*Choose another"),
        (MODEL, {"attacks": "autoattack_rand", "eot_samples": 0}, "is for random models"),
    ],
)
def test_a_model_or_an_attack_that_does_not_fit_is_refused(model, options, cause):
    with pytest.raises(UserError, match=cause):
        measure(model, size=64, **{"attacks": "fgsm"} | options)


def test_a_model_that_is_not_random_is_told_so():
    (warning,) = measure(lambda x, key: MODEL(x), size=64, attacks="fgsm").warnings
    assert "leave eval.eot_samples out" in warning


@pytest.mark.slow
@pytest.mark.parametrize("source", ["torch", "numpy"])
def test_a_pytorch_module_needs_no_key_and_keeps_the_users_generators(source):
    torch = pytest.importorskip("torch")
    weights, bias = (torch.tensor(array) for array in MODEL.args)

    class Noisy(torch.nn.Module):
        def forward(self, images):
            noise = torch.randn_like(images)
            if source == "numpy":
                noise = torch.tensor(np.random.randn(*images.shape)).float()
            return (images + SIGMA * noise).flatten(1) @ weights + bias

    model = models.from_torch(Noisy())
    with pytest.raises(UserError, match=r"eval\.eot_samples"):
        measure(model, size=64, attacks="fgsm", eot_samples=0)
    measure(model, size=8, attacks="")  # The first call of a module tries it out, with no key.
    states = torch.get_rng_state(), random.getstate()
    results = measure(model, size=600, attacks="fgsm,apgd_ce(num_steps=5)", batch_size=128)
    assert_drawn_from(results.accuracy["natural"], chances(IMAGES[:600]))
    assert_drawn_from(results.worst_case.accuracy["robust"], chances(worst_points()[:600]))
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()


def noisy_brightness():
    def logits_fn(images, key):
        level = 30 * ((images + jax.random.normal(key, images.shape) / 4).mean((1, 2, 3)) - 0.5)
        return {"logits": jnp.stack([-level, level], axis=-1)}

    logits_fn.class_names = ["dark", "light"]
    return logits_fn


@pytest.mark.slow
def test_the_command_line_audits_a_random_model(tmp_path, no_report):
    write_folders(tmp_path / "images", {"light": 20}, low=100)
    write_folders(tmp_path / "images", {"dark": 20}, high=150)
    command = [
        "evaluate",
        f"--model={__name__}:noisy_brightness",
        f"--workdir={tmp_path / 'run'}",
        f"--config.data.path={tmp_path / 'images'}",
        *["--config.data.mean=0.25", "--config.data.std=0.5", "--config.eval.attacks=autoattack"],
    ]
    with pytest.raises(UserError, match=r"eval\.eot_samples"):
        main.run(command)
    assert "AutoAttack (rand)" in main.run([*command, "--config.eval.eot_samples=2"])
    results = read_results(tmp_path / "run")
    assert (list(results["accuracy"]), results["eot_samples"]) == (["natural", RAND], 2)
