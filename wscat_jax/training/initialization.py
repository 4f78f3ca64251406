"""Makes the state that a stage starts from, and fits a pretrained ViT's outer layers to the data.

Those layers are fitted first because, under random heads, the first gradients would wipe out the
pretrained features (Kumar et al. 2022).
"""

import math
from typing import Any

import numpy as np
from jax import Array

from wscat_jax.attacks.threat import NORMS
from wscat_jax.models import Classifier
from wscat_jax.models.network import Variables
from wscat_jax.models.vit import PATCH_PROJECTION, Vit
from wscat_jax.runtime.batching import Batcher
from wscat_jax.training.stage import Stage, Targets
from wscat_jax.training.state import TrainState, init_state
from wscat_jax.utils.pixels import to_float

NUM_IMAGES = 1024  # The most training images that the layers are fitted to.
MAX_PATCHES = 2**14  # About the most patches that the Wiener filter is estimated from.
NOISE_STD_PER_EPSILON = 6  # For the Wiener filter. Trials from 4 to 12 did about equally well.
LOGIT_SCALE = 5.0  # Turns regressed probabilities into logits.
VARIANCE_FLOOR = 1e-4  # Keeps a constant feature from being divided by zero.

Layer = dict[str, Any]  # A "kernel" and a "bias".


def unfitted_state(stage: Stage, targets: Targets, key: Array) -> TrainState:
    """Returns a state in the shapes of `initial_state`'s, without the cost of fitting a ViT."""
    return _state_with(stage.initial_variables, stage, targets, key)


def initial_state(stage: Stage, targets: Targets, key: Array) -> TrainState:
    """Returns the state before the first step, with any pretrained ViT fitted to the data."""
    variables = stage.initial_variables
    distillation_head = None
    if variables and stage.is_warm_start:
        if targets.teacher_features is not None:  # A finished run keeps no distillation head.
            rows, _ = _sample_labeled_rows(stage, targets)
            features = _features(stage, variables, stage.all_images()[rows])
            distillation_head = _distillation_head(targets, rows, features)
    elif variables and isinstance(stage.spec.network, Vit):
        network = stage.spec.network
        variables, distillation_head = _fit_pretrained(stage, targets, network, variables)
    state = _state_with(variables, stage, targets, key)
    if distillation_head is not None:
        state.params["distillation_head"] = distillation_head
    return state


def _state_with(
    variables: Variables | None, stage: Stage, targets: Targets, key: Array
) -> TrainState:
    """Returns the stage's first state with these `variables`, or with random ones for None."""
    state = init_state(
        stage.spec, key, targets.pseudo_label_probs, variables, targets.teacher_features
    )
    is_labeled = np.zeros(len(stage.images), bool)
    is_labeled[stage.sampler.labeled] = True
    return state._replace(is_labeled=is_labeled)


def _fit_pretrained(
    stage: Stage, targets: Targets, network: Vit, variables: Variables
) -> tuple[Variables, np.ndarray | None]:
    """Returns a pretrained ViT's variables with fitted outer layers, and any distillation head.

    The last layer norm and the output layer are fitted to a sample of the training images. For an
    adversarial method, the patch projection is filtered too.
    """
    rows, class_probs = _sample_labeled_rows(stage, targets)
    images = stage.all_images()[rows]
    params = dict(variables["params"])
    if stage.spec.method.adversarial and stage.spec.loss.epsilon:
        projection = params[PATCH_PROJECTION]
        noise_std = NOISE_STD_PER_EPSILON * _per_pixel_epsilon(stage)
        params[PATCH_PROJECTION] = wiener_filtered(network, projection, images, noise_std)

    # The last layer norm is set so that each feature has mean 0 and variance 1 on this data.
    ones = np.ones(network.config.hidden_size, np.float32)
    params["layernorm"] = {"scale": ones, "bias": np.zeros_like(ones)}
    features = _features(stage, {**variables, "params": params}, images)
    mean = features.mean(axis=0)
    std = np.sqrt(features.var(axis=0) + VARIANCE_FLOOR)
    params["layernorm"] = {"scale": 1 / std, "bias": -mean / std}
    features = (features - mean) / std

    params["fc"] = ridge_regression(features, LOGIT_SCALE * class_probs)
    return {**variables, "params": params}, _distillation_head(targets, rows, features)


def wiener_filtered(network: Vit, projection: Layer, images: np.ndarray, noise_std: float) -> Layer:
    """Returns the patch projection that best recovers the clean tokens from noisy pixels.

    The new projection ignores the fine patterns that are faint in the `images`, which an attack
    could forge.

    Args:
        network: cuts images into normalised patches.
        projection: the pretrained projection, which defines the clean tokens.
        images: uint8 [N, H, W, C], from which the patches' covariance is estimated.
        noise_std: the standard deviation of the noise, for pixels in [0, 1].
    """
    kernel = np.asarray(projection["kernel"])
    matrix = kernel.reshape(-1, kernel.shape[-1])

    pixels_per_image = math.prod(images.shape[1:3])
    num_images = math.ceil(MAX_PATCHES * network.config.patch_size**2 / pixels_per_image)
    patches = np.asarray(network.patches(to_float(images[:num_images]))).reshape(-1, len(matrix))
    mean = patches.mean(axis=0)
    _, singular_values, principal_axes = np.linalg.svd(patches - mean, full_matrices=False)

    # Each principal axis is damped by the share of its variance that would be noise.
    variances = singular_values**2 / len(patches)
    noise_variance = (noise_std / float(np.mean(network.std))) ** 2
    gains = variances / (variances + noise_variance)
    filtered = principal_axes.T @ (gains[:, None] * (principal_axes @ matrix))
    bias = projection["bias"] + mean @ (matrix - filtered)
    return {"kernel": filtered.reshape(kernel.shape), "bias": bias}


def ridge_regression(features: np.ndarray, targets: np.ndarray) -> Layer:
    """Returns the dense layer that ridge regression fits to map `features` to `targets`.

    Their shapes are [N, D] and [N, K]. The penalty is D, which suits features of unit variance.
    """
    mean = features.mean(axis=0)
    num_features = features.shape[1]
    centred = features - mean
    gram = centred.T @ centred + num_features * np.eye(num_features, dtype=np.float32)
    kernel = np.linalg.solve(gram, centred.T @ targets)
    return {"kernel": kernel, "bias": targets.mean(axis=0) - mean @ kernel}


def _sample_labeled_rows(stage: Stage, targets: Targets) -> tuple[np.ndarray, np.ndarray]:
    """Returns random rows that have a label or pseudo-label, and their class probabilities.

    Views are among them. A head that was fitted without views would be far off on most of a batch.
    """
    rows = stage.sampler.labeled
    if stage.spec.method.teacher:
        rows = np.concatenate([rows, stage.sampler.unlabeled])
    rows = np.random.default_rng(stage.seed).permutation(rows)[:NUM_IMAGES]
    labels = targets.labels[rows, None]
    one_hot = (labels == np.arange(len(stage.class_names))).astype(np.float32)
    if targets.pseudo_label_probs is None:
        return rows, one_hot
    return rows, np.where(labels < 0, targets.pseudo_label_probs[rows], one_hot)


def _per_pixel_epsilon(stage: Stage) -> float:
    """Returns how far the training attack may move each pixel, if it moves all of them equally."""
    settings = stage.spec.loss
    ones = np.ones((1, *stage.images.shape[1:]), np.float32)
    return settings.epsilon / NORMS[settings.norm].length(ones).item()  # type: ignore[arg-type]


def _features(stage: Stage, variables: Variables, images: np.ndarray) -> np.ndarray:
    """Returns the features that the stage's network, with these variables, gives uint8 images."""
    return Batcher(stage.classifier(variables), images.shape[1:]).map(_batch_features, images)


def _batch_features(model: Classifier, pixels: Array) -> Array:
    """Returns the model's features [B, D] of one batch of uint8 images."""
    _, features = model.logits_and_features(to_float(pixels))
    return features


def _distillation_head(
    targets: Targets, rows: np.ndarray, features: np.ndarray
) -> np.ndarray | None:
    """Returns the matrix that best maps the student's `features` of these rows to the teacher's.

    The result is None if the stage learns no teacher's features.
    """
    if targets.teacher_features is None:
        return None
    return ridge_regression(features, targets.teacher_features[rows].astype(np.float32))["kernel"]
