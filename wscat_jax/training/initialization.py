"""Fits the first and last layers of a pretrained ViT to the data, before its first step.

Under new heads, the first gradients would wipe out its features (Kumar et al. 2022).
"""

import math
from typing import Any

import numpy as np
from jax import Array

from wscat_jax.attacks.threat import NORMS
from wscat_jax.models import Classifier
from wscat_jax.models.vit import PATCH_PROJECTION, Vit
from wscat_jax.runtime.batching import Batcher
from wscat_jax.training.stage import Stage
from wscat_jax.utils.pixels import to_float

NUM_IMAGES = 1024
MAX_PATCHES = 2**14
NOISE_STD_PER_EPSILON = 6  # For the Wiener filter. Trials from 4 to 12 did about equally well.
LOGIT_SCALE = 5.0  # Turns regressed probabilities into logits.

Layer = dict[str, Any]


def fit_pretrained(stage: Stage) -> Stage:
    """The stage with fitted initial weights. One whose network is no ViT is left as it is."""
    network = stage.spec.network
    if not (stage.start and isinstance(network, Vit)):
        return stage
    rows, targets = _sample(stage)
    params, images = dict(stage.start["params"]), stage.images[rows]
    if stage.spec.method.adversarial and stage.spec.loss.epsilon:
        projection = params[PATCH_PROJECTION]
        noise_std = NOISE_STD_PER_EPSILON * _per_pixel_epsilon(stage)
        params[PATCH_PROJECTION] = wiener_filtered(network, projection, images, noise_std)
    ones = np.ones(network.config.hidden_size, np.float32)
    params["layernorm"] = {"scale": ones, "bias": 0 * ones}
    features = _features(stage, params, images)
    mean, std = features.mean(axis=0), np.sqrt(features.var(axis=0) + 1e-4)
    params["layernorm"] = {"scale": 1 / std, "bias": -mean / std}
    features = (features - mean) / std
    params["fc"] = ridge_regression(features, LOGIT_SCALE * targets)
    stage = stage._replace(start={**stage.start, "params": params})
    return _with_distillation_head(stage, rows, features)


def fit_distillation_head(stage: Stage) -> Stage:
    """For the weights of a finished run, which keeps no such head."""
    if not stage.start or stage.teacher_features is None:
        return stage
    rows, _ = _sample(stage)
    features = _features(stage, stage.start["params"], stage.images[rows])
    return _with_distillation_head(stage, rows, features)


def wiener_filtered(network: Vit, projection: Layer, images: np.ndarray, noise_std: float) -> Layer:
    """The patch projection that best recovers the clean tokens from noisy pixels.

    It stops reading the fine patterns that are faint in the `images`, and that an attack can forge.
    """
    kernel = np.asarray(projection["kernel"])
    count = math.ceil(MAX_PATCHES * network.config.patch_size**2 / math.prod(images.shape[1:3]))
    matrix = kernel.reshape(-1, kernel.shape[-1])
    patches = np.asarray(network.patches(to_float(images[:count]))).reshape(-1, len(matrix))
    mean = patches.mean(axis=0)
    _, singular_values, axes = np.linalg.svd(patches - mean, full_matrices=False)
    variances = singular_values**2 / len(patches)
    gains = variances / (variances + (noise_std / float(np.mean(network.std))) ** 2)
    filtered = axes.T @ (gains[:, None] * (axes @ matrix))
    bias = projection["bias"] + mean @ (matrix - filtered)
    return {"kernel": filtered.reshape(kernel.shape), "bias": bias}


def ridge_regression(features: np.ndarray, targets: np.ndarray) -> Layer:
    """A dense layer from features of unit variance to the targets."""
    mean, width = features.mean(axis=0), features.shape[1]
    centred = features - mean
    gram = centred.T @ centred + width * np.eye(width, dtype=np.float32)
    kernel = np.linalg.solve(gram, centred.T @ targets)
    return {"kernel": kernel, "bias": targets.mean(axis=0) - mean @ kernel}


def _sample(stage: Stage) -> tuple[np.ndarray, np.ndarray]:
    """Some training rows that have a label or a pseudo-label, and their class probabilities."""
    rows, probs = stage.sampler.labeled, stage.pseudo_label_probs
    if stage.spec.method.teacher:
        rows = np.concatenate([rows, stage.sampler.unlabeled])
    rows = np.random.default_rng(stage.seed).permutation(rows)[:NUM_IMAGES]
    labels = stage.labels[rows, None]
    targets = (labels == np.arange(len(stage.class_names))).astype(np.float32)
    return rows, targets if probs is None else np.where(labels < 0, probs[rows], targets)


def _per_pixel_epsilon(stage: Stage) -> float:
    """How far each pixel may move, if all move alike."""
    loss, ones = stage.spec.loss, np.ones((1, *stage.images.shape[1:]), np.float32)
    return loss.epsilon / NORMS[loss.norm].length(ones).item()  # type: ignore[arg-type]


def _features(stage: Stage, params: dict[str, Layer], images: np.ndarray) -> np.ndarray:
    model = stage.classifier({**(stage.start or {}), "params": params})
    return Batcher(model, images.shape[1:]).map(_of_pixels, images)


def _of_pixels(model: Classifier, pixels: Array) -> Array:
    return model.logits_and_features(to_float(pixels))[1]


def _with_distillation_head(stage: Stage, rows: np.ndarray, features: np.ndarray) -> Stage:
    if stage.teacher_features is None:
        return stage
    head = ridge_regression(features, stage.teacher_features[rows].astype(np.float32))
    return stage._replace(distillation_head=head["kernel"])
