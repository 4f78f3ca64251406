"""The adversarial methods, each of which is one of the `objectives`, and their attack."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jax import Array, lax

from wscat_jax import losses, objectives
from wscat_jax.attacks.gradient import MAXIMIZERS
from wscat_jax.methods import schedules
from wscat_jax.methods.interface import Batch, Context, Method, Outcome, Params, Pass, Settings

CONTRASTS = {"release": losses.supervised_contrastive, "paper": losses.contrastive_shift}


def wscat(
    positives: objectives.Positives = objectives.predicted_class,
    teacher: str | None = "mean_teacher",
) -> Method:
    """WSCAT, in which the images attract to which `positives(logits, labels)` gives one label."""
    loss = functools.partial(wscat_loss, positives=positives)
    return Method(loss, adversarial=True, teacher=teacher, init_heads=objectives.init_heads)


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
    forward = functools.partial(_attack_forward, settings, context, params, clean=clean)
    maximize, budget = maximizer(settings, context), _budget(settings, context)
    return maximize(batch.keys, lambda images: objective(forward(images)), batch.images, **budget)


def maximizer(settings: Settings, context: Context) -> Callable[..., Array]:
    """Returns the ascent of the training attack, in the run's norm."""
    return context.maximize or functools.partial(MAXIMIZERS[settings.norm], unroll=False)


def pgd_at_loss(settings: Settings, context: Context, params: Params, batch: Batch) -> Outcome:
    """Returns the cross-entropy under attack."""
    return apply_objective(objectives.pgd_at, settings, context, params, batch)


def trades_loss(settings: Settings, context: Context, params: Params, batch: Batch) -> Outcome:
    """Returns the loss of TRADES."""
    return apply_objective(
        objectives.trades, settings, context, params, batch, robust_weight=settings.robust_weight
    )


def wscat_loss(
    settings: Settings,
    context: Context,
    params: Params,
    batch: Batch,
    positives: objectives.Positives,
) -> Outcome:
    """Returns the loss of WSCAT, with those `positives`."""
    clean_head, adv_head = objectives.linear_heads(params["heads"])
    return apply_objective(
        objectives.wscat,
        settings,
        context,
        params,
        batch,
        robust_weight=settings.robust_weight,
        beta=settings.beta,
        temperature=settings.temperature,
        # The paper's form subtracts two losses of one embedding, so both views share a head.
        heads=(clean_head, clean_head if settings.contrast == "paper" else adv_head),
        positives=positives,
        contrast=CONTRASTS[settings.contrast],
    )


def apply_objective(
    objective: Callable[..., tuple[Array, objectives.Aux]],
    settings: Settings,
    context: Context,
    params: Params,
    batch: Batch,
    **options: Any,
) -> Outcome:
    """Calls one of the `objectives` on the batch, with the run's whole attack.

    The objective gets the norm, the radius with its ramp, the steps and their size, and
    `train.attack_statistics`. It gets `train.attack_loss` if it takes one. It also gets the label
    smoothing, the soft labels if the batch has them, and the device axis.

    Args:
        objective: `objectives.wscat`, `objectives.trades` or `objectives.pgd_at`.
        settings: as the method's loss was given them.
        context: likewise.
        params: likewise.
        batch: likewise.
        **options: the objective's other arguments, such as `robust_weight`.

    Returns:
        An `Outcome`. Its passes are the clean one, unless the objective is `pgd_at`, and then the
        attacked one.
    """
    if "attack_loss" in inspect.signature(objective).parameters and "attack_loss" not in options:
        options["attack_loss"] = settings.attack_loss
    loss, aux = objective(
        batch.keys,
        functools.partial(context.forward, params["model"]),
        batch.images,
        batch.labels if batch.soft_labels is None else batch.soft_labels,
        label_smoothing=settings.label_smoothing,
        axis_name=context.axis_name,
        attack_forward=functools.partial(_attack_forward, settings, context, params),
        maximize=maximizer(settings, context),
        **_budget(settings, context),
        **options,
    )
    return Outcome(loss, aux.metrics, aux.outputs)


def _attack_forward(
    settings: Settings, context: Context, params: Params, images: Array, clean: Pass | None
) -> Pass:
    statistics = clean.statistics if clean and settings.attack_statistics == "clean" else None
    weights, statistics = lax.stop_gradient((params["model"], statistics))
    return context.forward(weights, images, statistics)


def _budget(settings: Settings, context: Context) -> dict[str, Any]:
    epsilon = schedules.linear_ramp(context.progress, settings.epsilon_ramp) * settings.epsilon
    step_size = epsilon * settings.attack_step_share
    return {"epsilon": epsilon, "step_size": step_size, "num_steps": settings.attack_steps}
