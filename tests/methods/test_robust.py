import functools

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from examples import mart
from tests.support import REFERENCE, LinearCase, relative_error
from wscat_jax import losses, methods, objectives
from wscat_jax.attacks import gradient
from wscat_jax.methods import METHODS
from wscat_jax.models import state_dict
from wscat_jax.training import weight_perturbation
from wscat_jax.training.step import forward_pass

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("kind", "method"), [("predicted", "wscat"), ("fixed", "wscat_fixed"), ("self", "wscat_self")]
)
def test_the_step_matches_the_authors(kind, method, reference_model, monkeypatch):
    stored = load_file(REFERENCE / "step.safetensors")
    heads = {
        name: {"kernel": stored[f"head_{name}.weight"].T, "bias": stored[f"head_{name}.bias"]}
        for name in ("clean", "adv")
    }
    seen, maximize = {}, gradient.maximize

    def attack_from_the_stored_start(key, objective, images, threat, step_size, num_steps, *_):
        seen["gradient"] = jax.grad(objective)(stored["start"])
        seen["points"] = maximize(
            key, objective, images, threat, step_size, num_steps, stored["start"], False
        )
        return jax.numpy.copy(stored[f"{kind}.adversarial"])

    def loss(params):
        forward = functools.partial(forward_pass, reference_model.network, {}, KEY)
        keys = jax.random.split(KEY, 16)
        batch = methods.Batch(stored["images"], stored["labels"].astype(int), keys)
        context = methods.Context(forward, None, 0, None)
        outcome = methods.METHODS[method].loss(methods.Settings(), context, params, batch)
        return outcome.loss, (outcome, seen)

    monkeypatch.setattr(gradient, "maximize", attack_from_the_stored_start)
    params = {"model": reference_model.variables["params"], "heads": heads}
    grads, (outcome, attack) = jax.jit(jax.grad(loss, has_aux=True))(params)

    np.testing.assert_allclose(outcome.passes[0].logits, stored["clean_logits"], atol=1e-4)
    assert relative_error(attack["gradient"], stored[f"{kind}.attack_gradient"]) < 1e-2
    assert np.mean(np.abs(attack["points"] - stored[f"{kind}.adversarial"]) < 1e-6) >= 0.9
    for name, value in {"loss": outcome.loss, **outcome.metrics}.items():
        np.testing.assert_allclose(value, stored[f"{kind}.{name}"], rtol=1e-4)
    if kind == "predicted":
        named = {**grads["model"], **{f"head_{k}": v for k, v in grads["heads"].items()}}
        ours = state_dict.to_state_dict({"params": named})
        assert len(ours) == sum(name.startswith("predicted.gradient.") for name in stored)
        for name, grad in ours.items():
            assert relative_error(grad, stored[f"predicted.gradient.{name}"]) < 2e-2, name


def test_one_clean_pass_serves_the_attack_and_the_loss():
    case = LinearCase()
    assert len(case.outcome("wscat").passes) == 2
    assert len(case.given_statistics) == 3  # Clean, the attack's loop body, adversarial.


def test_trades_is_wscat_without_beta():
    case = LinearCase()
    np.testing.assert_allclose(case.outcome("trades").loss, case.outcome("wscat", beta=0.0).loss)
    assert case.outcome("trades").loss < case.outcome("wscat").loss


def test_the_papers_contrast_is_zero_without_an_attack_and_rises_under_one():
    case = LinearCase()
    assert case.outcome("wscat", contrast="paper", epsilon=0.0).metrics["con"] == 0
    assert case.outcome("wscat", contrast="paper", beta=10.0, attack_steps=10).metrics["con"] > 0


def test_epsilon_ramps_up_and_then_stays():
    case = LinearCase()  # It is 15% through its run.
    for ramp, share in ((0.3, 0.5), (0.1, 1)):
        ramped = case.outcome("wscat", epsilon=0.2, epsilon_ramp=ramp).loss
        np.testing.assert_allclose(ramped, case.outcome("wscat", epsilon=0.2 * share).loss, 1e-5)


def test_only_the_attack_takes_the_clean_batchs_statistics():
    for choice, given in (("own", [False, False, False]), ("clean", [False, True, False])):
        case = LinearCase()
        case.outcome("wscat", attack_statistics=choice)
        assert case.given_statistics == given


@pytest.mark.parametrize("method", [METHODS["wscat"], METHODS["standard"], mart.mart])
def test_weight_perturbation_moves_up_the_loss_and_attacks_only_once(method):
    case, starts = LinearCase(), []
    params = {"model": case.weights, "heads": objectives.init_heads(KEY, 4)}
    settings = methods.Settings(own=mart.MartSettings())

    def halve(key, objective, images, **options):
        starts.append(key)
        return images / 2

    def loss_fn(params, context):
        return method.loss(settings, context, params, case.batch).loss, None

    def perturbed(params):
        moved, replaying = weight_perturbation.perturb(loss_fn, params, context, 0.05)
        return moved, loss_fn(moved, replaying)[0]

    context = methods.Context(case.forward, None, 1.0, None, maximize=halve)
    moved, loss = jax.jit(perturbed)(params)
    assert len(starts) == method.adversarial
    plain = jax.jit(jax.value_and_grad(lambda params: loss_fn(params, context)[0]))
    before, slope = plain(params)[0], plain(params)[1]["model"]
    expected = case.weights + 0.05 * np.linalg.norm(case.weights) * slope / np.linalg.norm(slope)
    np.testing.assert_allclose(moved["model"], expected, atol=1e-5)
    assert before < float(loss) == pytest.approx(float(plain(moved)[0]), rel=1e-5)


@pytest.mark.parametrize("contrast", ["release", "paper"])
def test_the_regularizer_that_is_trained_on_is_the_librarys(contrast, monkeypatch):
    case = LinearCase()
    plain = case.outcome("wscat", contrast=contrast)
    parts = plain.metrics
    assert plain.loss == pytest.approx(parts["ce"] + 5 * (parts["kl"] + 0.05 * parts["con"]))
    library = losses.wscat_regularizer
    monkeypatch.setattr(losses, "wscat_regularizer", lambda *a, **k: library(*a, **k) + 1)
    assert case.outcome("wscat", contrast=contrast).loss == pytest.approx(plain.loss + 5)


@pytest.mark.parametrize(("norm", "order"), [("linf", np.inf), ("l2", 2)])
def test_pgd_at_trains_on_the_attacked_images_alone(norm, order):
    case = LinearCase()
    outcome = case.outcome("pgd_at", norm=norm, attack_steps=30, label_smoothing=0.0)
    (attacked,) = outcome.passes
    moves = attacked.features - case.batch.images.reshape(6, 4)
    assert np.linalg.norm(moves, order, axis=1).max() == pytest.approx(0.05, rel=1e-4)
    expected = losses.cross_entropy(attacked.logits, case.batch.labels).mean()
    assert outcome.loss == pytest.approx(expected)
    assert outcome.loss > case.outcome("standard", label_smoothing=0.0).loss + 0.01
