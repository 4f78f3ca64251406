"""A method that tells labels from pseudo-labels: SRST-AWR (Yang, Kong and Kim, ICCV 2023).

wscat train --config=digits --config.method=examples.srst_awr:srst_awr --workdir=runs/srst_awr \
    --config.train.soft_labels=true --config.train.label_smoothing=0.2

With p the network's probabilities for an image, p' those under attack, and t the teacher's:

    loss = mean over the labelled images of CE(p, label)
         + gamma * mean over the unlabelled images of KL(t ‖ p), both at the temperature tau
         + lambda * mean over the unlabelled images of w * KL(p ‖ p')
    w    = beta * Σ t p + (1 - beta) * (1 - Σ t p')

So an image weighs most if the network agrees with the teacher on it, and the attack changes that.
Gradients flow through w too. The defaults are those that the authors give for CIFAR-10 with 4,000
labels, at github.com/dyoony/SRST_AWR, where the labels are smoothed by 0.2.

Here t is the stored pseudo-label, after `train.label_temperature`. It is one-hot unless
`train.soft_labels` is set. The authors run their teacher on each augmented image instead, and also
draw the labelled images as unlabelled ones. Data without unlabelled images gets no robust term.
"""

import dataclasses

import jax
import jax.numpy as jnp

from wscat_jax import losses, methods


@dataclasses.dataclass(frozen=True)
class SrstAwrSettings:
    """The keys under `method_settings`."""

    weight: float = methods.setting(20.0, "Lambda, the weight of the robust term.", at_least=0)
    distillation: float = methods.setting(4.0, "Gamma, the weight of distillation.", at_least=0)
    temperature: float = methods.setting(1.2, "Tau, the temperature of distillation.", above=0)
    clean_share: float = methods.setting(
        0.5, "Beta, the clean prediction's share in an image's weight.", at_least=0, at_most=1
    )


def mean_where(values: jax.Array, mask: jax.Array, axis_name: str | None) -> jax.Array:
    """Returns a number whose mean over the devices is the mean of the `values` that `mask` picks.

    The labelled images come first in a batch, so one device may have all of them and another none.
    """
    count = jnp.sum(mask, dtype=jnp.float32)
    if axis_name is not None:
        count = jax.lax.pmean(count, axis_name)
    return jnp.sum(values, where=mask) / jnp.where(count > 0, count, 1)


def loss(
    settings: methods.Settings,
    context: methods.Context,
    params: methods.Params,
    batch: methods.Batch,
) -> methods.Outcome:
    """Returns the labelled images' cross-entropy, plus two terms for the unlabelled images."""
    assert batch.is_labeled is not None  # Only a batch that is made by hand may lack it.
    options = settings.own
    clean = context.forward(params["model"], batch.images)

    def attack_loss(output: methods.Pass) -> jax.Array:
        if settings.attack_loss == "cross_entropy":
            return losses.cross_entropy(output.logits, batch.labels)
        return losses.kl_divergence(output.logits, clean.logits)

    images = methods.attack(settings, context, params, batch, attack_loss, clean)
    attacked = context.forward(params["model"], images)

    teacher_probs = batch.soft_labels
    if teacher_probs is None:
        teacher_probs = jax.nn.one_hot(batch.labels, clean.logits.shape[-1])
    clean_agreement = jnp.sum(teacher_probs * jax.nn.softmax(clean.logits), axis=-1)
    attacked_agreement = jnp.sum(teacher_probs * jax.nn.softmax(attacked.logits), axis=-1)
    share = options.clean_share
    image_weights = share * clean_agreement + (1 - share) * (1 - attacked_agreement)

    ce = losses.cross_entropy(clean.logits, batch.labels, label_smoothing=settings.label_smoothing)
    kd = losses.kl_divergence(
        clean.logits / options.temperature, jnp.log(teacher_probs) / options.temperature
    )
    awr = image_weights * losses.kl_divergence(attacked.logits, clean.logits)

    is_unlabeled = ~batch.is_labeled
    metrics = {
        "ce": mean_where(ce, batch.is_labeled, context.axis_name),
        "kd": mean_where(kd, is_unlabeled, context.axis_name),
        "awr": mean_where(awr, is_unlabeled, context.axis_name),
    }
    total = metrics["ce"] + options.distillation * metrics["kd"] + options.weight * metrics["awr"]
    return methods.Outcome(total, metrics, (clean, attacked))


srst_awr = methods.Method(
    loss,
    adversarial=True,
    teacher="fixmatch",
    settings=SrstAwrSettings,
    reads=methods.ATTACK_READS | {"attack_loss", "label_smoothing", "soft_labels"},
)
