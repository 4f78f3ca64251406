"""A method that keeps state: the improved KL divergence (Cui et al., NeurIPS 2024).

wscat train --config=digits --config.method=examples.ikl:ikl --workdir=runs/ikl
"""

import dataclasses

import jax
import jax.numpy as jnp

from wscat_jax import losses, methods


@dataclasses.dataclass(frozen=True)
class IklSettings:
    """The keys under `method_settings`."""

    alpha: float = methods.setting(5.0, "Weight of the squared error.", at_least=0)
    beta: float = methods.setting(5.0, "Weight of the soft cross-entropy.", at_least=0)
    temperature: float = methods.setting(4.0, "Softmax temperature of the class means.", above=0)
    decay: float = methods.setting(0.99, "Decay of the class means.", at_least=0, below=1)


def init_state(num_classes: int, num_features: int) -> jax.Array:
    """Returns the first state: for each class, a running sum of its images' soft predictions."""
    return jnp.zeros((num_classes, num_classes))


def loss(
    settings: methods.Settings,
    context: methods.Context,
    params: methods.Params,
    batch: methods.Batch,
) -> methods.Outcome:
    """Returns the clean cross-entropy plus the improved KL under attack, and the next state."""
    options = settings.own
    clean = context.forward(params["model"], batch.images)
    # Each image weights the logits by its class's mean prediction, which starts out uniform.
    weights = (context.state + 1e-8)[batch.labels]
    weights /= weights.sum(axis=-1, keepdims=True)
    clean_probs = jax.lax.stop_gradient(jax.nn.softmax(clean.logits))

    def divergence(attacked: methods.Pass) -> jax.Array:
        shift = attacked.logits - clean.logits
        # A quarter of the weighted squares of all pairs' differences is half of this variance.
        centred = shift - jnp.sum(weights * shift, axis=-1, keepdims=True)
        error = jnp.sum(weights * centred**2, axis=-1) / 2
        error_term = options.alpha * error
        ce_term = options.beta * losses.cross_entropy(attacked.logits, clean_probs)
        return jnp.mean(error_term + ce_term)

    images = methods.attack(settings, context, params, batch, divergence, clean)
    attacked = context.forward(params["model"], images)
    targets = batch.labels if batch.soft_labels is None else batch.soft_labels
    ce = losses.cross_entropy(clean.logits, targets).mean()
    robust = divergence(attacked)

    # The update is linear in the batch, so its mean over the devices is that of the whole batch.
    members = jax.nn.one_hot(batch.labels, len(context.state)) / len(batch.labels)
    decayed_sums = options.decay * context.state
    batch_sums = members.T @ jax.nn.softmax(clean.logits / options.temperature)
    state = decayed_sums + batch_sums
    return methods.Outcome(ce + robust, {"ce": ce, "ikl": robust}, (clean, attacked), state)


ikl = methods.Method(
    loss, adversarial=True, teacher="mean_teacher", settings=IklSettings, init_state=init_state
)
