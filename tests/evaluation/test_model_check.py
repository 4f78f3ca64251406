"""A model is measured exactly whatever its form, or is refused if no true figure can be given."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wscat_jax
from tests.support import linear_problem, truly_robust
from wscat_jax.attacks import diagnostics
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError

MODEL, IMAGES, LABELS = linear_problem(size=64)
BINARY, BINARY_IMAGES, BINARY_LABELS = linear_problem(num_classes=2, size=64)
RNG = np.random.default_rng(0)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # They belong in the results.


def measure(model, images=IMAGES, labels=LABELS, **options):
    options = {"attacks": "apgd_adaptive", "batch_size": 64} | options
    return wscat_jax.evaluate(model, images, labels, epsilon=0.04, **options)


def flat(images):
    return images.reshape(len(images), -1)


def one_logit(images):
    return BINARY(images) @ jnp.array([[-1.0], [1.0]])


@pytest.mark.parametrize(
    "model",
    [
        lambda x: {"logits": MODEL(x), "aux": -MODEL(x)},
        lambda x: {"features": flat(x), "out": MODEL(x)},
        lambda x: types.SimpleNamespace(logits=MODEL(x)),
        lambda x: (MODEL(x), flat(x)),
        lambda x: (x.sum(), flat(x), MODEL(x)),
        lambda x: jax.nn.softmax(5 * MODEL(x)),
        lambda x: (jax.nn.softmax(MODEL(x)), flat(x)),
        lambda x: jnp.pad(MODEL(x), ((0, 0), (0, 2)), constant_values=-jnp.inf),
        lambda x: 1e4 * MODEL(x),
        lambda x: MODEL(x)[:, :, None, None],
        lambda x: (jax.nn.softmax(MODEL(x)), MODEL(x)),
    ],
)
def test_an_unusual_form_is_measured_exactly(model):
    truth = truly_robust(MODEL, IMAGES, LABELS, 0.04)
    assert 0 < truth.sum() < 64
    np.testing.assert_array_equal(measure(model).outcomes["apgd_adaptive"], truth)


@pytest.mark.parametrize(
    "model",
    [one_logit, lambda x: one_logit(x).squeeze() / 50, lambda x: jax.nn.sigmoid(one_logit(x) / 2)],
)
def test_one_number_stands_for_two_classes(model):
    outcomes = measure(model, BINARY_IMAGES, BINARY_LABELS).outcomes["apgd_adaptive"]
    truth = truly_robust(BINARY, BINARY_IMAGES, BINARY_LABELS, 0.04)
    np.testing.assert_array_equal(outcomes, truth)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: jax.nn.softmax(1000 * MODEL(x)), "round to 0 or 1"),
        (lambda x: jax.lax.stop_gradient(MODEL(x)), "no gradient at 64 of 64"),
        (lambda x: MODEL(jnp.round(255 * x) / 255), "no gradient at 64 of 64"),
        (lambda x: MODEL(x + jnp.sqrt(0 * x)), "gradient is NaN or infinite at 64 of 64"),
        (lambda x: MODEL(x) + RNG.normal(size=4), "is random"),
        (lambda x: MODEL(x - x.mean(axis=0)), "other images of its batch"),
        (lambda x: MODEL(x) + jax.random.normal(jax.random.key(0), (len(x), 4)), "its place"),
        (lambda x: {"a": MODEL(x), "b": -MODEL(x)}, "logits alone"),
        (lambda x: (-MODEL(x), MODEL(x)), "may each be its logits"),
        (lambda x: (jnp.pad(MODEL(x) + 99, ((0, 0), (0, 2))), flat(x)[:, :4]), "may each be"),
        (lambda x: (-MODEL(x), flat(x)), "was guessed to be its logits, but is no better"),
    ],
)
def test_a_model_that_breaks_the_attacks_assumptions_is_refused(model, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        measure(model, report=tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize("argument", ["report", "cache"])
def test_a_file_of_another_kind_is_not_replaced(argument, tmp_path):
    files.write_arrays(path := tmp_path / "labels.npz", {"labels": LABELS})
    with pytest.raises(UserError, match="another name"):
        measure(MODEL, **{argument: path})
    assert list(files.read_arrays(path)) == ["labels"]


def test_a_bad_or_constant_model_gets_its_figure():
    for constant in (np.array([0, 0, 0, 1.0]), np.arange(4.0)):
        results = measure(lambda x, c=constant: jnp.tile(c, (len(x), 1)))
        assert results.accuracy["apgd_adaptive"] == 100 * np.mean(LABELS == 3)
        assert "one class" in " ".join(results.warnings)
    assert "random guess" in " ".join(measure(lambda x: jnp.sin(100 * MODEL(x))).warnings)


def test_masking_that_autoattack_is_built_for_is_measured_and_mentioned(short_square):
    def flat_at_a_few(x):
        is_flat = (x[:, :1, :1] < 0.01) & (x[:, 1:2, :1] < 0.5)
        return MODEL(jnp.where(is_flat, jax.lax.stop_gradient(x), x))

    def misleading(x):
        return 2 * jax.lax.stop_gradient(MODEL(x)) - MODEL(x)

    assert "zero gradient at" in " ".join(measure(flat_at_a_few).warnings)
    assert "Square, which uses" in " ".join(measure(misleading, attacks="pgd,square").warnings)


def with_dropout(x):
    return MODEL(x * (RNG.random(x.shape) > 0.2))


def with_mixed_batch(x):
    return MODEL(x - 0.2 * x.mean(axis=0))


def masked(logits, mask, num_masked=1):
    return jnp.pad(logits, ((0, 0), (0, num_masked)), constant_values=mask)


HUGE_LOGITS = {
    "a mask of -1e9": lambda logits: masked(logits, -1e9),
    "a mask of -1e4": lambda logits: masked(logits, -1e4),
    "the lowest float": lambda logits: masked(logits, np.finfo(np.float32).min),
    "most classes masked": lambda logits: masked(logits, -1e9, num_masked=40),
    "small logits and a mask": lambda logits: masked(logits / 100, -1e4),
    "one huge logit": lambda logits: masked(logits, 1e6),
    "a shared offset": lambda logits: logits + 1e4,
}


@pytest.mark.parametrize("change", HUGE_LOGITS.values(), ids=HUGE_LOGITS)
def test_huge_logits_hide_neither_dropout_nor_a_mixed_batch(change):
    for model, cause in ((with_dropout, "is random"), (with_mixed_batch, "other images")):
        with pytest.raises(UserError, match=cause):
            measure(lambda x, model=model: change(model(x)), attacks="")
    assert "natural" in measure(lambda x: change(MODEL(x)), attacks="").accuracy


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
@pytest.mark.parametrize("num_classes", [2, 1000])
def test_the_rounding_of_another_device_is_not_taken_for_a_change(scale, num_classes):
    logits, rounding = scale * np.random.default_rng(0).normal(size=(2, 8, num_classes))
    assert diagnostics.logits_agree(logits, logits + 1e-5 * rounding)
    assert not diagnostics.logits_agree(logits, logits + 1e-1 * rounding)


def test_the_check_takes_its_images_at_random():
    """Only the last images have no gradient, and the check takes 128 of the 400."""
    model, images, labels = linear_problem(size=400)
    images[:, 0, 0] = (np.arange(400) >= 200)[:, None]

    def flat_at_the_last(x):
        return model(jnp.where(x[:, :1, :1] > 0.5, jax.lax.stop_gradient(x), x))

    with pytest.raises(UserError, match="no gradient"):
        measure(flat_at_the_last, images, labels)
