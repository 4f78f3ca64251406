"""The options that the fast recipe is chosen from."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from tests.support import LinearCase
from wscat_jax import attacks, losses, methods, models, pseudo_labels, scores, steps
from wscat_jax.data import randaugment
from wscat_jax.utils.errors import UserError

PIXELS = np.random.default_rng(0).integers(30, 200, (32, 32, 3), np.uint8)
IMAGE = PIXELS / np.float32(255)
NETWORK = models.Network("wrn-10-1", 3, (0.3,), (0.4,))
RECIPE = steps.Recipe(NETWORK, methods.METHODS["wscat"], methods.Settings(), 100)


@pytest.mark.parametrize(
    ("name", "in_pillow", "grey_levels"),
    [
        ("autocontrast", ImageOps.autocontrast, 1),
        ("equalize", ImageOps.equalize, 3),
        ("posterize", lambda image: ImageOps.posterize(image, 6), 0.01),
        ("solarize", ImageOps.solarize, 0.01),
        ("brightness", lambda image: ImageEnhance.Brightness(image).enhance(0.5), 1),
        ("colour", lambda image: ImageEnhance.Color(image).enhance(0.5), 1),
        ("contrast", lambda image: ImageEnhance.Contrast(image).enhance(0.5), 1),
        ("sharpness", lambda image: ImageEnhance.Sharpness(image).enhance(0.5), 1),
    ],
)
def test_recolourings_are_pillows(name, in_pillow, grey_levels):
    pixels = np.tile(PIXELS, (8, 8, 1))  # Pillow equalises a small image only roughly.
    ours = 255 * jax.jit(getattr(randaugment, name))(pixels / np.float32(255), 0.5)
    difference = np.abs(ours - np.array(in_pillow(Image.fromarray(pixels))))
    assert difference[1:-1, 1:-1].max() <= grey_levels  # Pillow does not blur the border.


def test_warps_turn_about_the_centre_and_fill_with_grey():
    warp = jax.jit(
        lambda level, n: randaugment.resample(IMAGE, randaugment.warps(level, 32, 32)[n])
    )
    np.testing.assert_array_equal(warp(0.9, 0), IMAGE)
    turned = Image.fromarray(IMAGE[..., 0]).rotate(-30, fillcolor=0.5)
    assert np.mean(warp(1.0, 1)[..., 0] == np.array(turned)) > 0.99
    shifted = np.pad(IMAGE[10:], ((0, 10), (0, 0), (0, 0)), constant_values=0.5)
    np.testing.assert_array_equal(warp(1.0, 4), shifted)


@pytest.mark.parametrize("image", [IMAGE[:8, :8], IMAGE[:5, :9, :1], np.ones((4, 4, 3), "f")])
def test_distortions_vary_and_stay_pixels(image):
    keys = jax.random.split(jax.random.key(0), 200)
    drawn = np.array(jax.jit(jax.vmap(randaugment.distort, (0, None)))(keys, image))
    assert drawn.shape[1:] == image.shape
    assert 0 <= drawn.min() <= drawn.max() <= 1 + 1e-6
    assert len(np.unique(drawn, axis=0)) > 60


def test_fixmatch_trains_distorted_images_on_confident_guesses(monkeypatch):
    monkeypatch.setattr(randaugment, "distort", lambda key, image: 1 - image)
    case = LinearCase(labels=(2, 0, -1, -1, -1, -1))
    flat = case.batch.images.reshape(6, 4)
    guesses = jax.nn.softmax(flat[2:] @ case.weights)
    threshold = float(np.median(guesses.max(axis=1)))
    each = losses.cross_entropy((1 - flat[2:]) @ case.weights, guesses.argmax(axis=1))
    ce = losses.cross_entropy(flat[:2] @ case.weights, np.array([2, 0])).mean()
    outcome = case.outcome("fixmatch", threshold=threshold)
    assert outcome.metrics["confident"] == 0.5
    expected = ce + np.mean(each * (guesses.max(axis=1) > threshold))
    np.testing.assert_allclose(outcome.loss, expected, rtol=1e-5)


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


def test_given_statistics_make_each_image_independent_of_its_batch():
    @jax.jit
    def passes(images):
        params = NETWORK.init(jax.random.key(0), images)["params"]
        own = steps.forward_pass(NETWORK, params, images)
        return own.logits[:2], steps.forward_pass(
            NETWORK, params, images[:2], own.statistics
        ).logits

    np.testing.assert_allclose(*passes(IMAGE[..., 0].reshape(16, 8, 8, 1)), atol=1e-5)


def test_weight_perturbation_takes_the_gradient_at_the_worst_nearby_weights(monkeypatch):
    monkeypatch.setattr(attacks, "maximize_linf", lambda key, objective, x, **options: x / 2)
    case = LinearCase()

    def measure(weights, size):
        def loss(weights):
            return case.outcome("wscat", weights, weight_perturbation=size).loss

        return jax.jit(jax.value_and_grad(loss))(weights)

    plain, slope = measure(case.weights, 0.0)
    moved = case.weights + 0.05 * np.linalg.norm(case.weights) * slope / np.linalg.norm(slope)
    perturbed, expected = measure(case.weights, 0.05), measure(moved, 0.0)
    assert perturbed[0] > plain
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), perturbed, expected)


@pytest.mark.parametrize("soft", [False, True])
def test_the_table_labels_only_the_unlabelled_rows(soft):
    table = jnp.array([[0.1, 0.6, 0.3], [0.2, 0.3, 0.5]])
    state = steps.TrainState(0, {}, (), {}, {}, table)
    recipe = dataclasses.replace(RECIPE, soft_labels=soft)

    def make(labels, rows):
        pixels = np.zeros((2, 4, 4, 1), np.uint8)
        return steps.make_batch(recipe, state, jax.random.key(0), pixels, labels, rows)

    batch = jax.jit(jax.vmap(make, axis_name=steps.AXIS))(np.array([[-1, 0]]), np.array([[1, 0]]))
    assert batch.labels.tolist() == [[2, 0]]
    if soft:
        np.testing.assert_allclose(batch.soft_labels[0], [[0.2, 0.3, 0.5], [1, 0, 0]])
    else:
        assert batch.soft_labels is None


def test_soft_labels_are_the_cross_entropys_targets():
    case = LinearCase()
    case.batch = case.batch._replace(soft_labels=np.full((6, 3), 1 / 3))
    expected = -jax.nn.log_softmax(case.batch.images.reshape(6, 4) @ case.weights).mean()
    np.testing.assert_allclose(case.outcome("wscat").metrics["ce"], expected, rtol=1e-5)


def test_relabelling_moves_the_confident_unlabelled_rows_of_every_device():
    recipe = dataclasses.replace(RECIPE, relabel_rate=0.25, relabel_threshold=0.7)
    sure, unsure = [0.1, 0.8, 0.1], [0.2, 0.6, 0.2]
    rows, unlabeled = np.array([[3, 1], [0, 3]]), np.array([[True, True], [False, True]])
    relabel = jax.pmap(lambda *a: steps.relabel(recipe, *a), steps.AXIS, in_axes=(None, 0, 0, 0))
    start = np.tile([1.0, 0, 0], (4, 1))
    tables, shares = relabel(start, rows, unlabeled, np.log([[sure, unsure], [sure, sure]]))
    np.testing.assert_allclose(tables, [[*start[:3], [0.775, 0.2, 0.025]]] * 2, atol=1e-6)
    assert shares.tolist() == [0.5, 0.5]


def read_own(tmp_path, **arrays):
    np.savez(tmp_path / "own.npz", **arrays)
    return pseudo_labels.read(tmp_path / "own.npz", np.array([1, 3, 4]), 5, num_classes=3)


@pytest.mark.parametrize(
    "arrays",
    [
        {"labels": [2, 0, 1]},
        {"labels": [[2.0], [0.0], [1.0]]},
        {"labels": [-1, 2, 1, 0, 1]},
        {"labels": [1, 2, 0, 0], "rows": [4, 1, 3, 0]},
        {"probabilities": 0.7 * np.eye(3)[[2, 0, 1]] + 0.1},
    ],
)
def test_a_users_pseudo_labels(arrays, tmp_path):
    own = read_own(tmp_path, **arrays)
    assert (own.rows.tolist(), own.labels.tolist()) == ([1, 3, 4], [2, 0, 1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": [2, 0, 1]}, "needs `labels` or `probabilities`"),
        ({"labels": [2, 0]}, "each of the 3 unlabelled"),
        ({"labels": [3, 0, 1]}, r"class in 0\.\.2"),
        ({"labels": ["a", "b", "c"]}, r"class in 0\.\.2"),
        ({"labels": [2, -1, 1]}, "no pseudo-label for 1 of"),
        ({"labels": [2, 0, 1], "rows": [0, 1, 2]}, "no pseudo-label for 2 of"),
        ({"labels": [2, 0, 1], "rows": [1, 3, 3]}, "different row numbers"),
        ({"probabilities": 5 * np.eye(3)}, "not logits"),
        ({"probabilities": np.eye(3, 4)}, r"\[N, 3\]"),
        ({"probabilities": np.eye(3), "labels": [2, 0, 1]}, "disagree"),
    ],
)
def test_wrong_pseudo_labels_are_named(arrays, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_own(tmp_path, **arrays)


def test_catastrophic_overfitting_is_told_from_noise_and_from_divergence():
    def warnings(*pairs):
        epochs = [{"val_natural": natural, "val_cw": cw} for natural, cw in pairs]
        return scores.collapse_warnings([e | {"epoch": n} for n, e in enumerate(epochs, 1)])

    assert "from 40.0% to 3.0% by epoch 3" in warnings((60, 30), (70, 40), (80, 3))[0]
    assert not warnings((60, 30), (70, 40), (80, 33))
    assert not warnings((20, 6), (30, 1))
    assert not warnings((70, 40), (12, 8))
