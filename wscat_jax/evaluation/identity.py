"""Computes the identity of an evaluation: fingerprints of the model, the images and the threat."""

import jax
import jax.numpy as jnp
import numpy as np

from wscat_jax.attacks.threat import Threat
from wscat_jax.data.dataset import Examples
from wscat_jax.evaluation.evaluator import measure_gradients
from wscat_jax.results import Identity, ModelFingerprint
from wscat_jax.runtime.batching import Batcher
from wscat_jax.utils import files
from wscat_jax.utils.pixels import to_float

NUM_PROBES = 8
MAX_LOGITS = 32  # That a fingerprint keeps of one image.


def identify(
    batcher: Batcher, test: Examples, threat: Threat, order: np.ndarray | None = None
) -> Identity:
    """Returns the identity of an evaluation that takes the `test` images in that `order`.

    The model is run on noise, since clean 8-bit images hide edits such as a rounding step. The
    norms of its input gradients count too, since they decide what an attack finds. It is also run
    on the first test images, since huge logits on noise hide edits such as another bias.
    """
    measure = measure_gradients(batcher)
    labels = np.arange(NUM_PROBES, dtype=np.int32) % 2
    rng = np.random.default_rng(0)
    on_noise, grad_norms = measure((_noise(rng, test.images.shape[1:], threat), labels))
    outputs = np.nan_to_num([on_noise @ rng.normal(size=on_noise.shape[-1]), grad_norms])

    in_turn = np.arange(len(test.labels))
    order = in_turn if order is None else order
    images = test.images[np.resize(order, NUM_PROBES)]
    images = to_float(images) if images.dtype == np.uint8 else images.astype(np.float32)
    on_images, _ = measure((images, labels))

    weights = (x for x in jax.tree.leaves(batcher.model) if jnp.issubdtype(x.dtype, jnp.number))
    model = ModelFingerprint(
        weights=files.fingerprint(weights),
        outputs=outputs.tolist(),
        logits={"noise": _pooled(on_noise), files.fingerprint([images]): _pooled(on_images)},
    )
    arrays = test if np.array_equal(order, in_turn) else [*test, order]
    return Identity(model, files.fingerprint(arrays), threat)


def _noise(rng: np.random.Generator, shape: tuple[int, ...], threat: Threat) -> np.ndarray:
    """Returns images of noise within the threat's bounds, from low contrast to high."""
    low, high = map(np.asarray, threat.bounds)
    colours, noise = rng.random((NUM_PROBES, 1, 1, shape[-1])), rng.random((NUM_PROBES, *shape))
    contrast = np.linspace(0.1, 1, NUM_PROBES).reshape(-1, 1, 1, 1)
    probes = low + (high - low) * (colours + contrast * (noise - colours))
    return probes.astype(np.float32)


def _pooled(logits: np.ndarray) -> list[list[float]]:
    """Returns the logits as finite numbers. Of many classes, it keeps the largest of each group.

    A sum or a projection would be swamped by a class that is masked.
    """
    finite = np.nan_to_num(logits)
    num_groups = min(logits.shape[-1], MAX_LOGITS)
    groups = [finite[:, group::num_groups].max(axis=-1) for group in range(num_groups)]
    return np.stack(groups, axis=-1).tolist()
