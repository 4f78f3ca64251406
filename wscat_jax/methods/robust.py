"""The adversarial losses: Madry's, WSCAT's and, without the contrastive term, TRADES'."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from wscat_jax import losses
from wscat_jax.attacks import gradient
from wscat_jax.attacks.threat import Scalar, Threat
from wscat_jax.methods import schedules
from wscat_jax.methods.interface import Batch, Context, Outcome, Params, Pass, Settings
from wscat_jax.methods.natural import standard_loss

HEAD_WIDTH = 256
CONTRASTS = {"release": losses.supervised_contrastive, "paper": losses.contrastive_shift}

Positives = Callable[[Pass, Batch, str | None], Array]  # Images of equal value attract each other.


def predicted_class(clean: Pass, batch: Batch, axis_name: str | None) -> Array:
    return jnp.argmax(clean.logits, axis=-1)


def stored_label(clean: Pass, batch: Batch, axis_name: str | None) -> Array:
    return batch.labels


def other_view(clean: Pass, batch: Batch, axis_name: str | None) -> Array:
    size = len(batch.labels)
    return jnp.arange(size) + (0 if axis_name is None else size * lax.axis_index(axis_name))


def init_heads(key: Array, num_features: int) -> Params:
    """h₁ and h₂, initialised as PyTorch's linear layers are."""
    bound = num_features**-0.5
    weights = jax.random.uniform(
        key, (2, num_features + 1, HEAD_WIDTH), minval=-bound, maxval=bound
    )
    return {
        name: {"kernel": head[1:], "bias": head[0]}
        for name, head in zip(("clean", "adv"), weights, strict=True)
    }


def attack(
    settings: Settings,
    context: Context,
    params: Params,
    batch: Batch,
    objective: Callable[[Pass], Array],
    clean: Pass | None = None,
) -> Array:
    """The batch's images, moved to raise `objective` of their pass. No gradient flows through them.

    The attack's norm, radius, ramp and steps are those of `settings`. With the `clean` pass,
    `train.attack_statistics=clean` is heeded too.
    """
    weights = lax.stop_gradient(params["model"])
    shares_statistics = settings.attack_statistics == "clean"
    statistics = lax.stop_gradient(clean.statistics) if clean and shares_statistics else None
    epsilon = schedules.linear_ramp(context.progress, settings.epsilon_ramp) * settings.epsilon
    return gradient.maximize(
        batch.keys,
        lambda images: objective(context.forward(weights, images, statistics)),
        batch.images,
        Threat(epsilon, norm=settings.norm),
        step_size=epsilon * settings.attack_step_share,
        num_steps=settings.attack_steps,
    )


def pgd_at_loss(settings: Settings, context: Context, params: Params, batch: Batch) -> Outcome:
    """The cross-entropy at the images that maximise it (Madry et al. 2018)."""

    def objective(attacked: Pass) -> Array:
        return losses.cross_entropy(attacked.logits, batch.labels)

    attacked = batch._replace(images=attack(settings, context, params, batch, objective))
    return _at_perturbed_weights(
        settings, context, params, lambda at: standard_loss(settings, context, at, attacked)
    )


def robust_loss(
    settings: Settings, context: Context, params: Params, batch: Batch, positives: Positives | None
) -> Outcome:
    """CE + λ·R, at the images that maximise R. With no `positives`, R is TRADES' KL alone."""
    regularize = functools.partial(_regularize, settings, context, batch, positives)
    natural = standard_loss(settings, context, params, batch)
    fixed, clean = lax.stop_gradient((params, natural.passes[0]))
    adversarial = attack(
        settings,
        context,
        params,
        batch,
        lambda attacked: regularize(fixed, clean, attacked).loss,
        clean,
    )

    def total_loss(params: Params, natural: Outcome) -> Outcome:
        attacked = context.forward(params["model"], adversarial)
        robust = regularize(params, natural.passes[0], attacked)
        loss = natural.loss + settings.robust_weight * robust.loss
        return Outcome(loss, natural.metrics | robust.metrics, natural.passes + robust.passes)

    if not settings.weight_perturbation:
        return total_loss(params, natural)

    def loss_at(params: Params) -> Outcome:
        return total_loss(params, standard_loss(settings, context, params, batch))

    return _at_perturbed_weights(settings, context, params, loss_at)


def _at_perturbed_weights(
    settings: Settings, context: Context, params: Params, loss_at: Callable[[Params], Outcome]
) -> Outcome:
    if not settings.weight_perturbation:
        return loss_at(params)
    fixed = lax.stop_gradient(params)
    grads = jax.grad(lambda model: loss_at({**fixed, "model": model}).loss)(fixed["model"])
    strength = schedules.linear_ramp(context.progress, settings.epsilon_ramp)
    size = strength * settings.weight_perturbation
    return loss_at({**params, "model": _perturb(params["model"], grads, size, context.axis_name)})


def _regularize(
    settings: Settings,
    context: Context,
    batch: Batch,
    positives: Positives | None,
    params: Params,
    clean: Pass,
    attacked: Pass,
) -> Outcome:
    """R = KL + β·Con."""
    kl = jnp.mean(losses.kl_divergence(attacked.logits, clean.logits))
    if positives is None:
        return Outcome(kl, {"kl": kl}, (attacked,))
    heads = params["heads"]
    # The paper's form subtracts two losses of one embedding, so both views share a head.
    adv_head = heads["clean" if settings.contrast == "paper" else "adv"]
    views = (
        clean.features @ heads["clean"]["kernel"] + heads["clean"]["bias"],
        attacked.features @ adv_head["kernel"] + adv_head["bias"],
        positives(clean, batch, context.axis_name),
    )
    contrast = CONTRASTS[settings.contrast]
    options: dict[str, Any] = {"temperature": settings.temperature, "axis_name": context.axis_name}
    total = losses.wscat_regularizer(
        clean.logits, attacked.logits, *views, beta=settings.beta, contrast=contrast, **options
    )
    # The two parts are only logged. The compiler computes them once for both uses.
    return Outcome(total.mean(), {"kl": kl, "con": contrast(*views, **options).mean()}, (attacked,))


def _perturb(weights: Any, grads: Any, size: Scalar, axis_name: str | None) -> Any:
    """Adversarial weight perturbation (Wu, Xia and Wang 2020).

    Each kernel moves up the loss by `size` times its own norm. The move is a constant, so the
    gradient at the moved weights is applied to the unmoved ones.
    """

    def move(weight: Array, grad: Array) -> Array:
        if weight.ndim < 2:
            return weight
        if axis_name is not None:
            grad = lax.pmean(grad, axis_name)
        length = size * optax.safe_norm(weight, 0.0)
        return weight + lax.stop_gradient(length * grad / optax.safe_norm(grad, 1e-20))

    return jax.tree.map(move, weights, grads)
