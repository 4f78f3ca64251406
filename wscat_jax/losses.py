"""The losses of WSCAT.

Each is stateless, computes in float32 whatever its inputs' type, and returns one value per image.
With `axis_name`, under `jax.pmap` or `jax.shard_map`, the batch is that of all devices and each
device gets the values of its own images.

Example:
    >>> import jax.numpy as jnp
    >>> from wscat_jax import losses
    >>> logits, z, labels = jnp.eye(4, 3), jnp.eye(4, 8), jnp.array([0, 1, 2, 0])
    >>> natural = losses.cross_entropy(logits, labels, label_smoothing=0.1)
    >>> robust = losses.wscat_regularizer(logits, 0.5 * logits, z, z + 0.1, beta=0.05)
    >>> (natural + 5 * robust).shape
    (4,)
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

__all__ = [
    "anchored_contrastive",
    "contrastive_distance",
    "contrastive_shift",
    "cross_entropy",
    "kl_divergence",
    "supervised_contrastive",
    "wscat_regularizer",
]


def cross_entropy(logits: Array, labels: Array, *, label_smoothing: float = 0.0) -> Array:
    """Cross-entropy, -Σₖ qₖ log softmax(logits)ₖ, with q = (1 - s)·labels + s/K.

    Args:
        logits: [B, K].
        labels: integers [B], or probabilities [B, K]. The label -1 marks an unlabelled image. It
            stands for no class, and so gives 0 if s is 0. Any other that is no class gives NaN.
        label_smoothing: s.

    Returns:
        float32 [B].
    """
    chex.assert_rank(logits, 2)
    num_classes = logits.shape[-1]
    if jnp.ndim(labels) == 1:
        classes = jnp.asarray(labels, jnp.int32)
        is_valid = (classes >= -1) & (classes < num_classes)
        labels = jnp.where(is_valid[:, None], jax.nn.one_hot(labels, num_classes), jnp.nan)
    chex.assert_equal_shape([logits, labels])
    targets = (1 - label_smoothing) * _float32(labels) + label_smoothing / num_classes
    return -jnp.sum(targets * jax.nn.log_softmax(_float32(logits)), axis=-1)


def kl_divergence(logits: Array, target_logits: Array) -> Array:
    """KL(softmax(target_logits) ‖ softmax(logits)). Gradients flow through both.

    Args:
        logits: the prediction, [B, K].
        target_logits: [B, K].

    Returns:
        float32 [B].
    """
    chex.assert_rank(logits, 2)
    chex.assert_equal_shape([logits, target_logits])
    log_target = jax.nn.log_softmax(_float32(target_logits))
    log_ratio = log_target - jax.nn.log_softmax(_float32(logits))
    return jnp.sum(jnp.exp(log_target) * log_ratio, axis=-1)


def supervised_contrastive(
    z_clean: Array,
    z_adv: Array,
    labels: Array | None = None,
    *,
    temperature: float = 0.07,
    axis_name: str | None = None,
) -> Array:
    """The contrastive loss of the authors' release, over the 2B clean and adversarial vectors.

    With s the cosine similarity over `temperature`, and P(i) the other vectors of i's label,
    anchor i costs -mean over p in P(i) of [s(i, p) - log Σ over n ≠ i of exp s(i, n)].

    Args:
        z_clean: embeddings of the clean images, [B, D]. They need not be normalised.
        z_adv: embeddings of the adversarial images, [B, D].
        labels: integers [B]. With None, the only positive is the image's other view.
        temperature: divides the cosine similarity.
        axis_name: the device axis that the batch is spread over.

    Returns:
        float32 [B]: the mean of each image's two anchors.
    """
    views = jnp.stack(_unit_vectors(z_clean, z_adv))
    own_image, same_label = _pairs(len(z_clean), labels, axis_name)
    # Axes: the anchor's view and image, then the other vector's view and image.
    similarity = _dot("vid,wjd->viwj", views, _gather(views, axis_name, axis=1)) / temperature
    others = ~(jnp.eye(2, dtype=bool)[:, None, :, None] & own_image[None, :, None, :])
    positives = others & same_label[None, :, None, :]
    normaliser = jax.nn.logsumexp(jnp.where(others, similarity, -jnp.inf), axis=(2, 3))
    return jnp.mean(normaliser - jnp.mean(similarity, axis=(2, 3), where=positives), axis=0)


def anchored_contrastive(
    z_clean: Array,
    z_adv: Array,
    labels: Array | None = None,
    *,
    temperature: float = 0.07,
    axis_name: str | None = None,
) -> Array:
    """The paper's Eq. (7), l_con(z', z): one adversarial anchor against the clean vectors.

    With N⁺ the images of the anchor's label, its own included, the anchor z' costs
    -mean over p in N⁺ of [s(z', zₚ) - log Σₙ exp s(z', zₙ)].

    The arguments and the result are those of `supervised_contrastive`.
    """
    clean, anchors = _unit_vectors(z_clean, z_adv)
    _, positives = _pairs(len(z_clean), labels, axis_name)
    similarity = _dot("id,jd->ij", anchors, _gather(clean, axis_name)) / temperature
    return jax.nn.logsumexp(similarity, axis=1) - jnp.mean(similarity, axis=1, where=positives)


def contrastive_shift(
    z_clean: Array,
    z_adv: Array,
    labels: Array | None = None,
    *,
    temperature: float = 0.07,
    axis_name: str | None = None,
) -> Array:
    """l_con(z', z) - l_con(z, z): the contrastive term of the paper's objective.

    The arguments and the result are those of `supervised_contrastive`.
    """
    moved, still = (
        anchored_contrastive(z_clean, z, labels, temperature=temperature, axis_name=axis_name)
        for z in (z_adv, z_clean)
    )
    return moved - still


def contrastive_distance(
    z_clean: Array,
    z_adv: Array,
    labels: Array | None = None,
    *,
    temperature: float = 0.07,
    axis_name: str | None = None,
) -> Array:
    """The paper's Δ(z', z) = |l_con(z', z) - l_con(z, z)|.

    The arguments and the result are those of `supervised_contrastive`.
    """
    return jnp.abs(
        contrastive_shift(z_clean, z_adv, labels, temperature=temperature, axis_name=axis_name)
    )


def wscat_regularizer(
    clean_logits: Array,
    adv_logits: Array,
    z_clean: Array,
    z_adv: Array,
    labels: Array | None = None,
    *,
    beta: float,
    temperature: float = 0.07,
    axis_name: str | None = None,
    contrast: Callable[..., Array] = supervised_contrastive,
) -> Array:
    """R = KL(clean ‖ adversarial) + β·Con.

    WSCAT's attack ascends R, and its loss adds λ·R to the cross-entropy.

    Args:
        clean_logits: [B, K].
        adv_logits: [B, K].
        z_clean: embeddings of the clean images, [B, D].
        z_adv: embeddings of the adversarial images, [B, D].
        labels: integers [B] that choose the positives. With None, the argmax of `clean_logits`.
        beta: the weight of the contrastive term.
        temperature: divides the cosine similarity.
        axis_name: the device axis that the batch is spread over.
        contrast: Con. It is the release's by default, and `contrastive_shift` is the paper's.

    Returns:
        float32 [B].
    """
    chex.assert_equal_shape_prefix([clean_logits, z_clean], 1)
    if labels is None:
        labels = jnp.argmax(clean_logits, axis=-1)
    kl = kl_divergence(adv_logits, clean_logits)
    return kl + beta * contrast(
        z_clean, z_adv, labels, temperature=temperature, axis_name=axis_name
    )


def _float32(array: Array) -> Array:
    return jnp.asarray(array, jnp.float32)


def _dot(subscripts: str, left: Array, right: Array) -> Array:
    # A small temperature would magnify the rounding of an accelerator's default precision.
    return jnp.einsum(subscripts, left, right, precision=lax.Precision.HIGHEST)


def _unit_vectors(*embeddings: Array) -> list[Array]:
    chex.assert_rank(embeddings, 2)
    chex.assert_equal_shape(embeddings)
    # The floor sits under the root, which keeps the gradient finite at zero.
    return [
        z * lax.rsqrt(jnp.maximum(jnp.sum(z * z, axis=-1, keepdims=True), 1e-20))
        for z in map(_whole, map(_float32, embeddings))
    ]


def _whole(array: Array) -> Array:
    """Every image meets every other, so an array that a mesh's explicit axes split is joined."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec()))


def _gather(array: Array, axis_name: str | None, axis: int = 0) -> Array:
    return array if axis_name is None else lax.all_gather(array, axis_name, axis=axis, tiled=True)


def _pairs(size: int, labels: Array | None, axis_name: str | None) -> tuple[Array, Array]:
    """Masks of [this device's images, all images]: the same image, and the same label."""

    def equal(values: Array) -> Array:
        return values[:, None] == _gather(values, axis_name)[None, :]

    first = 0 if axis_name is None else size * lax.axis_index(axis_name)
    own_image = equal(first + jnp.arange(size))
    if labels is None:
        return own_image, own_image
    if jnp.ndim(labels) > 1:
        raise ValueError("labels must be class numbers [B]. For one-hot ones, give their argmax.")
    chex.assert_shape(labels, (size,))
    return own_image, equal(_whole(jnp.asarray(labels)))
