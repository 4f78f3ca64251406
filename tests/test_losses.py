import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import logsumexp

from tests.support import normal
from wscat_jax import losses

CONTRASTS = [
    losses.supervised_contrastive,
    losses.anchored_contrastive,
    losses.contrastive_shift,
    losses.contrastive_distance,
]
LABELS = {
    "mixed": [0, 1, 1, 2, 0, 1, 5, 1],
    "each its own": list(range(8)),
    "all one": [3] * 8,
    "batch of one": [0],
}


def anchor_cost(anchor, vectors, is_positive):
    similarity = vectors @ anchor / np.linalg.norm(vectors, axis=1) / np.linalg.norm(anchor) / 0.07
    return -np.mean(similarity[is_positive] - logsumexp(similarity))


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_contrastive_losses_equal_their_formulae(labels):
    labels = np.array(labels)
    clean, adv = normal(0, 2, len(labels), 5)
    both, classes = np.concatenate([clean, adv]), np.tile(labels, 2)
    release = [
        anchor_cost(both[i], np.delete(both, i, 0), np.delete(classes, i) == classes[i])
        for i in range(len(both))
    ]
    moved, still = (
        np.array([anchor_cost(z[i], clean, labels == labels[i]) for i in range(len(z))])
        for z in (adv, clean)
    )
    expected = [np.reshape(release, (2, -1)).mean(0), moved, moved - still, abs(moved - still)]
    for loss, values in zip(CONTRASTS, expected, strict=True):
        actual, pull = jax.vjp(jax.jit(loss), clean, adv, labels)
        np.testing.assert_allclose(actual, values, rtol=1e-4, atol=1e-4)
        assert np.isfinite(pull(np.ones_like(actual))[1]).all()


def test_without_labels_the_only_positive_is_the_other_view():
    clean, adv = normal(1, 2, 8, 5)
    np.testing.assert_allclose(
        losses.supervised_contrastive(clean, adv),
        losses.supervised_contrastive(clean, adv, np.arange(8)),
    )


def test_cross_entropy_and_kl_match_optax():
    logits, target = normal(2, 2, 8, 6)
    labels, soft = np.array(LABELS["mixed"]), jax.nn.softmax(target)
    smooth = optax.smooth_labels(jax.nn.one_hot(labels, 6), 0.1)
    pairs = [
        (
            losses.cross_entropy(logits, labels, label_smoothing=0.1),
            optax.softmax_cross_entropy(logits, smooth),
        ),
        (losses.cross_entropy(logits, soft), optax.softmax_cross_entropy(logits, soft)),
        (
            losses.kl_divergence(logits, target),
            optax.kl_divergence(jax.nn.log_softmax(logits), soft),
        ),
    ]
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_the_regularizer_takes_its_positives_from_the_clean_prediction():
    clean_logits, adv_logits, clean, adv = normal(3, 4, 8, 3)
    contrast = losses.supervised_contrastive(clean, adv, clean_logits.argmax(-1))
    np.testing.assert_allclose(
        losses.wscat_regularizer(clean_logits, adv_logits, clean, adv, beta=0.3),
        losses.kl_divergence(adv_logits, clean_logits) + 0.3 * contrast,
        rtol=1e-6,
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_huge_logits_and_zero_embeddings_stay_finite(dtype):
    def total(clean_logits, adv_logits, clean, adv):
        values = [
            losses.cross_entropy(clean_logits, jnp.arange(4), label_smoothing=0.1),
            losses.wscat_regularizer(clean_logits, adv_logits, clean, adv, beta=0.05),
            *(loss(clean, adv) for loss in CONTRASTS),
        ]
        assert all(value.dtype == jnp.float32 and value.shape == (4,) for value in values)
        return sum(values).sum()

    logits, embeddings = 1e4 * np.sign(normal(4, 2, 4, 5)), normal(5, 2, 4, 5)
    embeddings[:, 0] = embeddings[0, 1] = 0
    inputs = [jnp.asarray(array, dtype) for array in (*logits, *embeddings)]
    outputs = jax.jit(jax.value_and_grad(total, argnums=(0, 1, 2, 3)))(*inputs)
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(outputs))


@pytest.mark.parametrize("loss", CONTRASTS[:3])
@pytest.mark.parametrize("labels", [np.array(LABELS["mixed"]), None], ids=["labels", "none"])
def test_four_devices_give_the_values_and_gradients_of_one(loss, labels):
    def measure(clean, adv, labels, axis_name=None):
        values, pull = jax.vjp(lambda *z: loss(*z, labels, axis_name=axis_name), clean, adv)
        return values, *pull(jnp.ones_like(values))

    inputs = (*normal(6, 2, 8, 5), labels)
    sharded = jax.tree.map(lambda array: array.reshape(4, 2, *array.shape[1:]), inputs)
    spread = jax.pmap(lambda *args: measure(*args, "i"), "i")(*sharded)
    for four, one in zip(spread, jax.jit(measure)(*inputs), strict=True):
        np.testing.assert_allclose(np.reshape(four, one.shape), one, rtol=1e-4, atol=1e-4)


def test_mismatched_shapes_are_refused():
    with pytest.raises(AssertionError, match="shape"):
        losses.supervised_contrastive(np.ones((4, 3)), np.ones((4, 3)), np.zeros(5, int))
    with pytest.raises(AssertionError, match="shape"):
        losses.kl_divergence(np.ones((4, 3)), np.ones((1, 3)))


@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize(
    "loss",
    [
        *CONTRASTS,
        lambda z, _, labels: losses.cross_entropy(z, labels),
        lambda z, _, labels: losses.cross_entropy(z[:, :1], labels),
        lambda z, z_adv, labels: losses.wscat_regularizer(z, z_adv, z, z_adv, labels, beta=1),
    ],
)
def test_a_column_of_labels_is_refused(loss, dtype):
    with pytest.raises(AssertionError, match=r"give labels\[\.\.\., 0\]"):
        loss(*normal(0, 2, 4, 3), np.array([[0], [1], [2], [1]], dtype))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.uint32, jnp.bfloat16, bool])
def test_the_type_of_the_labels_changes_nothing(dtype):
    labels, (z, z_adv) = np.array([0, 1, 43, 255, 255, 0]).astype(dtype), normal(0, 2, 6, 300)
    wide = labels.astype(np.int32)
    np.testing.assert_array_equal(losses.cross_entropy(z, labels), losses.cross_entropy(z, wide))
    for contrast in CONTRASTS:
        np.testing.assert_array_equal(contrast(z, z_adv, labels), contrast(z, z_adv, wide))


def test_a_label_between_two_classes_gives_nan():
    values = losses.cross_entropy(np.zeros((2, 2)), np.array([0.5, 1.0]))
    np.testing.assert_allclose(values, [np.nan, np.log(2)])


@pytest.mark.parametrize("seed", range(10))
def test_delta_obeys_the_laws_of_a_pseudometric(seed):
    """Δ rests on the batch and the anchor's class, so the points are the batch's own, by class."""
    clean, labels, rows = normal(seed, 10, 5), np.arange(10) // 5, np.arange(10)
    delta = np.zeros((10, 5))
    for shift in range(5):
        partners = (rows + shift) % 5
        delta[rows, partners] = losses.contrastive_distance(
            clean, clean[5 * labels + partners], labels
        )
    for between in delta.reshape(2, 5, 5):
        assert np.all(np.where(np.eye(5), between == 0, between > 0))
        np.testing.assert_allclose(between, between.T, atol=1e-4)
        assert np.all(between[:, None] <= between[:, :, None] + between[None] + 1e-4)
    np.testing.assert_allclose(losses.contrastive_distance(clean, 3 * clean, labels), 0, atol=1e-4)


@pytest.mark.parametrize("spec", [("batch",), ("batch", "model")])
def test_arrays_on_a_meshs_explicit_axes_give_the_values_of_one_device(spec):
    mesh = jax.make_mesh((2, 2), ("batch", "model"))
    arrays = normal(0, 8, 4), normal(1, 8, 4), normal(2, 8, 6), normal(3, 8, 6), np.arange(8) % 3

    def total(logits, adv_logits, z, z_adv, labels):
        shift = losses.contrastive_distance(z, z_adv, labels) + losses.cross_entropy(logits, labels)
        return (shift + losses.wscat_regularizer(logits, adv_logits, z, z_adv, beta=1)).mean()

    function = jax.jit(jax.value_and_grad(total, argnums=3))
    specs = [spec[:1], spec[:1], spec, spec, spec[:1]]
    sharded = jax.device_put(arrays, tuple(jax.NamedSharding(mesh, jax.P(*one)) for one in specs))
    with jax.set_mesh(mesh):
        within = function(*sharded)
    for ours in (within, jax.jit(total)(*sharded)):
        for one, expected in zip(jax.tree.leaves(ours), function(*arrays), strict=False):
            np.testing.assert_allclose(one, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("loss", CONTRASTS[:2])
def test_unlabelled_images_do_not_attract_and_soft_labels_weigh_the_positives(loss):
    run, labels = functools.partial(jax.jit(loss), *normal(0, 2, 5, 3)), np.array([0, 0, -1, -1, 1])
    np.testing.assert_allclose(run(labels), run(np.array([0, 0, 7, 8, 1])), rtol=1e-6)
    np.testing.assert_allclose(run(jax.nn.one_hot(labels, 2)), run(labels), rtol=1e-6)
    apart, together, even = run(np.arange(5)), run(np.zeros(5, int)), run(np.full((5, 2), 0.5))
    own, others = 1, 8 if loss is CONTRASTS[0] else 4
    expected = (own * apart + (own + others) * together) / (2 * own + others)
    np.testing.assert_allclose(even, expected, rtol=1e-4)


EVERY_LOSS = {
    "cross_entropy": lambda a, b, y, **k: losses.cross_entropy(a, y, label_smoothing=0.1, **k),
    "kl_divergence": lambda a, b, y, **k: losses.kl_divergence(a, b, **k),
    "regularizer": lambda a, b, y, **k: losses.wscat_regularizer(a, b, a, b, beta=1, **k),
    **{loss.__name__: loss for loss in CONTRASTS},
}


@pytest.mark.parametrize("loss", EVERY_LOSS.values(), ids=EVERY_LOSS)
def test_leading_axes_and_vmap_are_separate_batches_and_where_drops_rows(loss):
    (a, b), y = normal(0, 2, 2, 6, 3), np.arange(12).reshape(2, 6) % 3
    where = np.array([[1, 1, 0, 1, 0, 1], [0, 1, 1, 1, 1, 0]], bool)
    kept = [array[where].reshape(2, 4, *array.shape[2:]) for array in (a, b, y)]
    expected = jax.jit(jax.vmap(loss))(*kept)
    a[~where] = np.nan
    values, pull = jax.vjp(jax.jit(lambda a, b: loss(a, b, y, where=where)), a, b)
    np.testing.assert_allclose(values[where], expected.ravel(), rtol=1e-4, atol=1e-5)
    assert not values[~where].any()
    for grad in pull(np.ones_like(values)):
        assert np.isfinite(grad).all() and not grad[~where].any()


@pytest.mark.parametrize("name", ["cross_entropy", "kl_divergence"])
def test_masked_classes_count_as_absent_and_one_row_needs_no_batch(name):
    run = jax.jit(jax.value_and_grad(EVERY_LOSS[name], argnums=(0, 1)))
    logits = normal(0, 2, 3)
    value, grads = run(*np.pad(logits, ((0, 0), (0, 2)), constant_values=-np.inf), 1)
    expected, slopes = run(*logits, 1)
    np.testing.assert_allclose(value, expected, rtol=1e-5)
    np.testing.assert_allclose(grads, np.pad(slopes, ((0, 0), (0, 2))), atol=1e-6)


def test_a_label_that_is_no_class_gives_nan_and_an_unlabelled_image_zero():
    values = losses.cross_entropy(np.zeros((4, 10)), np.array([9, 10, -1, -2]), label_smoothing=0.1)
    np.testing.assert_allclose(values, [np.log(10), np.nan, 0, np.nan], rtol=1e-6)
