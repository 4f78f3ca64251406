"""A method of your own: MART (Wang et al., ICLR 2020), on a mean teacher's pseudo-labels.

wscat train --config=digits --config.method=examples.mart:mart --workdir=runs/mart \
    --config.method_settings.weight=4
"""

import dataclasses

import jax
import jax.numpy as jnp

from wscat_jax import losses, methods


@dataclasses.dataclass(frozen=True)
class MartSettings:
    """The keys under `method_settings`."""

    weight: float = methods.setting(5.0, "Weight of the KL term.", at_least=0)


def loss(
    settings: methods.Settings,
    context: methods.Context,
    params: methods.Params,
    batch: methods.Batch,
) -> methods.Outcome:
    """Returns a boosted cross-entropy under attack, plus a KL that stresses likely mistakes."""
    targets = batch.labels if batch.soft_labels is None else batch.soft_labels

    def cross_entropy(output: methods.Pass) -> jax.Array:
        return losses.cross_entropy(output.logits, targets)

    clean = context.forward(params["model"], batch.images)
    images = methods.attack(settings, context, params, batch, cross_entropy, clean)
    attacked = context.forward(params["model"], images)

    is_label = jax.nn.one_hot(batch.labels, clean.logits.shape[-1], dtype=bool)
    best_wrong_prob = jnp.where(is_label, 0, jax.nn.softmax(attacked.logits)).max(axis=-1)
    # The constant lies a little above 1, so that the logarithm stays finite.
    boosted = jnp.mean(cross_entropy(attacked) - jnp.log(1.0001 - best_wrong_prob))
    clean_error = 1 - jax.nn.softmax(clean.logits).sum(axis=-1, where=is_label)
    kl = jnp.mean(clean_error * losses.kl_divergence(attacked.logits, clean.logits))
    total = boosted + settings.own.weight * kl
    return methods.Outcome(total, {"ce": boosted, "kl": kl}, (clean, attacked))


mart = methods.Method(
    loss,
    adversarial=True,
    teacher="mean_teacher",
    settings=MartSettings,
    # This is optional. It tells wscat-jax that other keys, such as train.beta, change nothing.
    reads=methods.ATTACK_READS | {"soft_labels"},
)
