"""Computes the identity of an evaluation: fingerprints of the model, the images and the threat."""

import jax
import jax.numpy as jnp
import numpy as np

from wscat_jax.attacks.threat import Bounds, Threat, per_image
from wscat_jax.data.dataset import Examples
from wscat_jax.evaluation.evaluator import measure_gradients
from wscat_jax.results import Identity, ModelFingerprint
from wscat_jax.runtime.batching import Batcher
from wscat_jax.utils import files
from wscat_jax.utils.pixels import as_floats

NUM_PROBES = 8  # The model is run on this many images of noise, and on as many test images.
MAX_LOGITS = 32  # A fingerprint keeps at most this many logits of one image.


def identify(
    batcher: Batcher, test: Examples, threat: Threat, order: np.ndarray | None = None
) -> Identity:
    """Returns the identity of an evaluation: fingerprints of the model and images, and the threat.

    Args:
        batcher: runs the model.
        test: all the test images and their labels.
        threat: the limits on the attacks.
        order: the order in which the images are sampled. With None, they are taken in turn.
    """
    in_turn = np.arange(len(test.labels))
    if order is None:
        order = in_turn
    first_images = test.images[np.resize(order, NUM_PROBES)]  # A few images are repeated.
    model = _fingerprint_model(batcher, first_images, threat)

    arrays = [test.images, test.labels]
    if not np.array_equal(order, in_turn):
        arrays.append(order)
    return Identity(model, files.fingerprint(arrays), threat)


def _fingerprint_model(batcher: Batcher, images: np.ndarray, threat: Threat) -> ModelFingerprint:
    """Returns a digest of the model's weights, with its behaviour on noise and on the `images`.

    The model is run on noise, since clean 8-bit images hide edits such as a rounding step. The
    norms of its input gradients count too, since they decide what an attack finds. It is also run
    on test images, since huge logits on noise hide edits such as another bias.
    """
    measure = measure_gradients(batcher)
    labels = np.arange(NUM_PROBES, dtype=np.int32) % 2  # Every model has these two classes.
    rng = np.random.default_rng(0)
    images = as_floats(images).astype(np.float32)
    noise = _noise(rng, images.shape[1:], threat.finite_bounds(images))
    noise_logits, grad_norms = measure((noise, labels))
    projections = noise_logits @ rng.normal(size=noise_logits.shape[-1])
    image_logits, _ = measure((images, labels))

    leaves = jax.tree.leaves(batcher.model)
    weights = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.number)]  # No PRNG keys.
    return ModelFingerprint(
        weights=files.fingerprint(weights),
        outputs=np.nan_to_num([projections, grad_norms]).tolist(),
        logits={"noise": _pooled(noise_logits), files.fingerprint([images]): _pooled(image_logits)},
    )


def _noise(rng: np.random.Generator, shape: tuple[int, ...], bounds: Bounds) -> np.ndarray:
    """Returns images of noise within the bounds, from low contrast to high."""
    low, high = bounds
    colours = rng.random((NUM_PROBES, *[1] * len(shape[:-1]), shape[-1]))
    noise = rng.random((NUM_PROBES, *shape))
    contrast = per_image(np.linspace(0.1, 1, NUM_PROBES), noise)
    probes = low + (high - low) * (colours + contrast * (noise - colours))
    return probes.astype(np.float32)


def _pooled(logits: np.ndarray) -> list[list[float]]:
    """Returns each image's logits as at most `MAX_LOGITS` finite numbers.

    If there are more classes, they are divided into groups, and each group keeps its largest logit.
    A sum or a projection would be swamped by a class that is masked.
    """
    finite = np.nan_to_num(logits)
    num_groups = min(logits.shape[-1], MAX_LOGITS)
    groups = [finite[:, group::num_groups].max(axis=-1) for group in range(num_groups)]
    return np.stack(groups, axis=-1).tolist()
