"""The losses of WSCAT, in the conventions of optax.

Each is stateless, computes in float32 whatever its inputs' type, and returns one value per image.
`where` marks the images that count. The others give 0, get no gradient, and affect no other image.
A logit of -inf masks its class. The contrastive losses couple the B images of a batch, and any axes
before those are separate batches. With `axis_name`, under `jax.pmap` or `jax.shard_map`, the batch
is that of all devices, and each device gets the values of its own images.
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from wscat_jax.utils.labels import check_probabilities, widened

__all__ = [
    "anchored_contrastive",
    "contrastive_distance",
    "contrastive_shift",
    "cross_entropy",
    "kl_divergence",
    "supervised_contrastive",
    "wscat_regularizer",
]


def cross_entropy(
    logits: Array, labels: Array, *, label_smoothing: float = 0.0, where: Array | None = None
) -> Array:
    """Returns the cross-entropy -Σₖ qₖ log softmax(logits)ₖ, with q = (1 - s)·labels + s/K.

    Args:
        logits: [..., K].
        labels: integers [...], or probabilities [..., K]. The label -1 marks an unlabelled image,
            and gives 0. Any other that is no class gives NaN.
        label_smoothing: s. It is spread over the classes that are not masked.
        where: booleans [...].

    Returns:
        float32 [...].

    Examples:
        >>> logits = jnp.log(jnp.array([[0.25, 0.75], [0.5, 0.5]]))
        >>> [f"{value:.3f}" for value in cross_entropy(logits, jnp.array([0, -1]))]
        ['1.386', '0.000']

    Reference:
        Szegedy et al., Rethinking the Inception Architecture for Computer Vision, CVPR 2016.
    """
    num_classes = jnp.shape(logits)[-1]
    if jnp.ndim(labels) < jnp.ndim(logits):
        numbers = widened(labels)
        classes = numbers.astype(int)
        is_valid = (classes == numbers) & (classes >= -1) & (classes < num_classes)
        labels = jnp.where(is_valid[..., None], jax.nn.one_hot(classes, num_classes), jnp.nan)
    else:
        check_probabilities(labels)
    chex.assert_equal_shape([logits, labels])
    logits, targets = _rows(logits, where), _rows(labels, where)
    is_class = ~jnp.isneginf(logits)
    if not isinstance(label_smoothing, int | float) or label_smoothing:
        share = targets.sum(axis=-1, keepdims=True) / is_class.sum(axis=-1, keepdims=True)
        targets = (1 - label_smoothing) * targets + label_smoothing * share * is_class
    costs = jnp.where(is_class | (targets > 0), -jax.nn.log_softmax(logits), 0)
    return jnp.sum(targets * costs, axis=-1)


def kl_divergence(logits: Array, target_logits: Array, *, where: Array | None = None) -> Array:
    """Returns the Kullback-Leibler divergence KL(p ‖ q) = Σₖ pₖ log(pₖ/qₖ).

    Here p = softmax(target_logits) and q = softmax(logits). Gradients flow through both.

    Args:
        logits: the prediction, [..., K].
        target_logits: [..., K].
        where: booleans [...].

    Returns:
        float32 [...].

    Examples:
        >>> print(f"{kl_divergence(jnp.zeros(2), jnp.array([0, -jnp.inf])):.3f}")
        0.693

    Reference:
        Zhang et al., Theoretically Principled Trade-off between Robustness and Accuracy, ICML 2019.
    """
    chex.assert_equal_shape([logits, target_logits])
    log_target = jax.nn.log_softmax(_rows(target_logits, where))
    log_ratio = log_target - jax.nn.log_softmax(_rows(logits, where))
    return jnp.sum(jnp.exp(log_target) * jnp.where(jnp.isneginf(log_target), 0, log_ratio), axis=-1)


def supervised_contrastive(
    z_clean: Array,
    z_adv: Array,
    labels: Array | None = None,
    *,
    temperature: float = 0.07,
    where: Array | None = None,
    axis_name: str | None = None,
) -> Array:
    """Returns the contrastive loss of the authors' code, over the 2B clean and attacked vectors.

    With s the cosine similarity over `temperature`, and P(i) the other vectors of i's label,
    anchor i costs -mean over p in P(i) of [s(i, p) - log Σ over n ≠ i of exp s(i, n)].

    Args:
        z_clean: embeddings of the clean images, [..., B, D]. They need not be normalised.
        z_adv: embeddings of the adversarial images, [..., B, D].
        labels: integers [..., B]. With None, or the label -1, an image's only positive is its other
            view. With probabilities [..., B, K], another image weighs as much in the mean as the
            chance that the two share a class.
        temperature: divides the cosine similarity.
        where: booleans [..., B].
        axis_name: the device axis that the batch is spread over.

    Returns:
        float32 [..., B]: the mean of each image's two anchors.

    Examples:
        >>> z = jnp.eye(2)
        >>> print(f"{supervised_contrastive(z, z, temperature=1)[0]:.3f}")  # log(e + 2) - 1
        0.551

    Reference:
        Khosla et al., Supervised Contrastive Learning, NeurIPS 2020.
    """
    views = jnp.stack(_unit_vectors(z_clean, z_adv, where), axis=-3)
    # Axes: the anchor's view and image, then the other vector's view and image.
    own_image, counts, weights = (
        pairs[..., None, :, None, :] for pairs in _pairs(z_clean, labels, where, axis_name)
    )
    similarity = _dot("...vid,...wjd->...viwj", views, _gather(views, axis_name, -2)) / temperature
    others = counts & ~(jnp.eye(2, dtype=bool)[:, None, :, None] & own_image)
    costs = _anchor_costs(similarity, others, weights, axis=(-2, -1)).mean(axis=-2)
    return costs if where is None else jnp.where(where, costs, 0)


def anchored_contrastive(
    z_clean: Array,
    z_adv: Array,
    labels: Array | None = None,
    *,
    temperature: float = 0.07,
    where: Array | None = None,
    axis_name: str | None = None,
) -> Array:
    """Returns the paper's Eq. (7), l_con(z', z): one attacked anchor against the clean vectors.

    With N⁺ the images of the anchor's label, its own included, the anchor z' costs
    -mean over p in N⁺ of [s(z', zₚ) - log Σₙ exp s(z', zₙ)].

    The arguments are those of `supervised_contrastive`: embeddings [..., B, D] give [..., B].

    Examples:
        >>> z = jnp.eye(2)
        >>> print(f"{anchored_contrastive(z, z, temperature=1)[0]:.3f}")  # log(e + 1) - 1
        0.313

    Reference:
        Zhang, Wu and Yang, Weakly Supervised Contrastive Adversarial Training, CVPR 2025.
    """
    clean, anchors = _unit_vectors(z_clean, z_adv, where)
    _, counts, weights = _pairs(z_clean, labels, where, axis_name)
    similarity = _dot("...id,...jd->...ij", anchors, _gather(clean, axis_name, -2)) / temperature
    costs = _anchor_costs(similarity, counts, weights, axis=(-1,))
    return costs if where is None else jnp.where(where, costs, 0)


def contrastive_shift(
    z_clean: Array,
    z_adv: Array,
    labels: Array | None = None,
    *,
    temperature: float = 0.07,
    where: Array | None = None,
    axis_name: str | None = None,
) -> Array:
    """Returns l_con(z', z) - l_con(z, z), the contrastive term of the paper's objective.

    The arguments are those of `supervised_contrastive`: embeddings [..., B, D] give [..., B].

    Examples:
        >>> z = jnp.eye(2)
        >>> print(f"{contrastive_shift(z, z[::-1], temperature=1)[0]:.3f}")
        1.000

    Reference:
        Zhang, Wu and Yang, Weakly Supervised Contrastive Adversarial Training, CVPR 2025.
    """
    moved, still = (
        anchored_contrastive(
            z_clean, z, labels, temperature=temperature, where=where, axis_name=axis_name
        )
        for z in (z_adv, z_clean)
    )
    return moved - still


def contrastive_distance(
    z_clean: Array,
    z_adv: Array,
    labels: Array | None = None,
    *,
    temperature: float = 0.07,
    where: Array | None = None,
    axis_name: str | None = None,
) -> Array:
    """Returns the paper's distance Δ(z', z) = |l_con(z', z) - l_con(z, z)|.

    The arguments are those of `supervised_contrastive`: embeddings [..., B, D] give [..., B].

    Examples:
        >>> z = jnp.eye(2)
        >>> print(f"{contrastive_distance(z, 3 * z)[0]:.3f}")
        0.000

    Reference:
        Zhang, Wu and Yang, Weakly Supervised Contrastive Adversarial Training, CVPR 2025.
    """
    shift = contrastive_shift(
        z_clean, z_adv, labels, temperature=temperature, where=where, axis_name=axis_name
    )
    return jnp.abs(shift)


def wscat_regularizer(
    clean_logits: Array,
    adv_logits: Array,
    z_clean: Array,
    z_adv: Array,
    labels: Array | None = None,
    *,
    beta: float,
    temperature: float = 0.07,
    where: Array | None = None,
    axis_name: str | None = None,
    contrast: Callable[..., Array] = supervised_contrastive,
) -> Array:
    """Returns WSCAT's regulariser R = KL(clean ‖ adversarial) + β·Con.

    WSCAT's attack ascends R, and its loss adds λ·R to the cross-entropy.

    Args:
        clean_logits: [..., B, K].
        adv_logits: [..., B, K].
        z_clean: embeddings of the clean images, [..., B, D].
        z_adv: embeddings of the adversarial images, [..., B, D].
        labels: choose the positives, as in `supervised_contrastive`. With None, they are the argmax
            of `clean_logits`.
        beta: the weight of the contrastive term.
        temperature: divides the cosine similarity.
        where: booleans [..., B].
        axis_name: the device axis that the batch is spread over.
        contrast: Con. It is the release's by default, and `contrastive_shift` is the paper's.

    Returns:
        float32 [..., B].

    Examples:
        >>> logits = z = jnp.eye(2)
        >>> print(f"{wscat_regularizer(logits, logits, z, z, beta=2, temperature=1)[0]:.3f}")
        1.103

    Reference:
        Zhang, Wu and Yang, Weakly Supervised Contrastive Adversarial Training, CVPR 2025.
    """
    chex.assert_equal_shape_prefix([clean_logits, z_clean], jnp.ndim(z_clean) - 1)
    if labels is None:
        labels = jnp.argmax(clean_logits, axis=-1)
    mask = {} if where is None else {"where": where}  # A user's `contrast` need not take one.
    con = contrast(z_clean, z_adv, labels, temperature=temperature, axis_name=axis_name, **mask)
    return kl_divergence(adv_logits, clean_logits, where=where) + beta * con


def _rows(array: Array, where: Array | None) -> Array:
    """In float32. Rows that do not count become 0, so that a NaN there reaches no gradient."""
    array = jnp.asarray(array, jnp.float32)
    if where is None:
        return array
    chex.assert_is_broadcastable(jnp.shape(where), array.shape[:-1])
    return jnp.where(jnp.expand_dims(jnp.asarray(where), -1), array, 0)


def _dot(subscripts: str, left: Array, right: Array) -> Array:
    # A small temperature would magnify the rounding of an accelerator's default precision.
    return jnp.einsum(subscripts, left, right, precision=lax.Precision.HIGHEST)


def _unit_vectors(z_clean: Array, z_adv: Array, where: Array | None) -> list[Array]:
    chex.assert_equal_shape([z_clean, z_adv])
    if jnp.ndim(z_clean) < 2:
        raise ValueError("A contrastive loss compares the images of a batch: give it [..., B, D].")
    # The floor sits under the root, which keeps the gradient finite at zero.
    return [
        z * lax.rsqrt(jnp.maximum(jnp.sum(z * z, axis=-1, keepdims=True), 1e-20))
        for z in (_whole(_rows(view, where)) for view in (z_clean, z_adv))
    ]


def _anchor_costs(similarity: Array, counts: Array, weights: Array, axis: tuple[int, ...]) -> Array:
    normaliser = jax.nn.logsumexp(jnp.where(counts, similarity, -jnp.inf), axis)
    weights = jnp.where(counts, weights, 0)
    return normaliser - jnp.sum(weights * similarity, axis) / jnp.sum(weights, axis)


def _whole(array: Array) -> Array:
    """Every image meets every other, so an array that a mesh's explicit axes split is joined."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec()))


def _gather(array: Array, axis_name: str | None, axis: int) -> Array:
    if axis_name is None:
        return array
    return lax.all_gather(array, axis_name, axis=array.ndim + axis, tiled=True)


def _pairs(
    z: Array, labels: Array | None, where: Array | None, axis_name: str | None
) -> tuple[Array, Array, Array]:
    """Over [..., this device's images, all images]: which pairs are one image, which count, and
    how much each weighs as a positive."""

    def of_all(values: Array) -> Array:
        return _gather(_whole(jnp.asarray(values)), axis_name, -1)[..., None, :]

    shape = jnp.shape(z)[:-1]
    rows = jnp.arange(shape[-1])
    first = 0 if axis_name is None else shape[-1] * lax.axis_index(axis_name)
    num_devices = 1 if axis_name is None else lax.axis_size(axis_name)
    own_image = (first + rows)[:, None] == jnp.arange(num_devices * len(rows))
    counts = own_image | (True if where is None else of_all(jnp.full(shape, True) & (where != 0)))
    if labels is None:
        return own_image, counts, own_image.astype(jnp.float32)
    if jnp.ndim(labels) == jnp.ndim(z):
        chex.assert_shape(labels, (*shape, None))
        check_probabilities(labels)
        probs = _whole(_rows(labels, where))
        shared = _dot("...ik,...jk->...ij", probs, _gather(probs, axis_name, -2))
    else:
        chex.assert_shape(labels, shape)
        classes = widened(labels)
        own = _whole(classes)[..., None]
        shared = (own == of_all(classes)) & (own != -1)
    return own_image, counts, jnp.where(own_image, 1, shared.astype(jnp.float32))
