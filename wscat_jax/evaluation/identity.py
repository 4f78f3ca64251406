"""Computes the identity of an evaluation: fingerprints of the model, the images and the threat."""

import jax
import jax.numpy as jnp
import numpy as np

from wscat_jax.attacks.batching import Batcher
from wscat_jax.attacks.threat import Threat
from wscat_jax.data.dataset import Examples
from wscat_jax.evaluation.evaluator import measure_gradients
from wscat_jax.results import Identity, ModelFingerprint
from wscat_jax.utils import files

NUM_PROBES = 8


def identify(batcher: Batcher, test: Examples, threat: Threat) -> Identity:
    """The model is run on noise, since clean 8-bit images hide edits such as a rounding step.

    The norms of its input gradients count too, since they decide what an attack finds.
    """
    rng, shape = np.random.default_rng(0), test.images.shape[1:]
    low, high = map(np.asarray, threat.bounds)
    colours, noise = rng.random((NUM_PROBES, 1, 1, shape[-1])), rng.random((NUM_PROBES, *shape))
    contrast = np.linspace(0.1, 1, NUM_PROBES).reshape(-1, 1, 1, 1)
    probes = low + (high - low) * (colours + contrast * (noise - colours))
    batch = probes.astype(np.float32), np.arange(NUM_PROBES, dtype=np.int32) % 2
    logits, grad_norms = measure_gradients(batcher)(batch)
    outputs = np.nan_to_num([logits @ rng.normal(size=logits.shape[-1]), grad_norms])
    weights = (x for x in jax.tree.leaves(batcher.model) if jnp.issubdtype(x.dtype, jnp.number))
    model = ModelFingerprint(files.fingerprint(weights), outputs.tolist())
    return Identity(model, files.fingerprint(test), threat)
