"""The losses of the adversarial methods, which call the `objectives`, and the training attack."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jax import Array, lax

from wscat_jax import losses, objectives
from wscat_jax.attacks.gradient import MAXIMIZERS
from wscat_jax.attacks.threat import Scalar
from wscat_jax.methods import schedules
from wscat_jax.methods.interface import Batch, Context, Method, Outcome, Params, Pass, Settings

CONTRASTS = {"release": losses.supervised_contrastive, "paper": losses.contrastive_shift}

ATTACK_READS = frozenset(
    {"epsilon", "norm", "epsilon_ramp", "attack_steps", "attack_step_share", "attack_statistics"}
)
"""The settings that `attack` reads. A method that calls it has these among its `Method.reads`."""

# The `Method.reads` of each loss. PGD-AT has no clean pass whose statistics its attack could take.
PGD_AT_READS = (ATTACK_READS - {"attack_statistics"}) | {"label_smoothing", "soft_labels"}
TRADES_READS = ATTACK_READS | {"label_smoothing", "soft_labels", "attack_loss", "robust_weight"}
WSCAT_READS = TRADES_READS | {"beta", "temperature", "contrast"}


def wscat(
    positives: objectives.Positives = objectives.predicted_class,
    teacher: str | None = "mean_teacher",
) -> Method:
    """Returns WSCAT as a `Method`, with a choice of its contrastive positives and its teacher.

    Args:
        positives: `positives(clean_logits, labels)` gives each image a label. The contrastive loss
            draws the images of one such label together.
        teacher: the teacher whose pseudo-labels it trains on, or None for the labelled images only.
    """
    loss = functools.partial(wscat_loss, positives=positives)
    return Method(
        loss, adversarial=True, teacher=teacher, init_heads=objectives.init_heads, reads=WSCAT_READS
    )


def attack(
    settings: Settings,
    context: Context,
    params: Params,
    batch: Batch,
    objective: Callable[[Pass], Array],
    clean: Pass | None = None,
) -> Array:
    """Returns the batch's images as the run's attack changes them to raise an `objective`.

    No gradient flows through the result.

    Args:
        settings: give the attack's norm, its radius with its ramp, and its steps.
        context: the context that the method's loss was given.
        params: the parameters that the loss was given.
        batch: the batch that the loss was given.
        objective: maps the `Pass` of the attacked images to the values to raise.
        clean: the pass of the unchanged images. Only if it is given can the attack use that pass's
            batch statistics, as `train.attack_statistics=clean` asks.
    """

    def objective_of_images(images: Array) -> Array:
        return objective(_attack_forward(settings, context, params, images, clean))

    maximize = maximizer(settings, context)
    epsilon, step_size = _radius_and_step_size(settings, context)
    return maximize(
        batch.keys,
        objective_of_images,
        batch.images,
        epsilon=epsilon,
        step_size=step_size,
        num_steps=settings.attack_steps,
    )


def maximizer(settings: Settings, context: Context) -> Callable[..., Array]:
    """Returns the training attack's ascent: `context.maximize`, or else PGD in the run's norm."""
    if context.maximize:
        return context.maximize
    return functools.partial(MAXIMIZERS[settings.norm], unroll=False)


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
    """Returns the loss of WSCAT, in which `positives` chooses the images that attract."""
    clean_head, adv_head = objectives.linear_heads(params["heads"])
    if settings.contrast == "paper":
        # The paper's form subtracts two losses of one embedding, so both views share a head.
        adv_head = clean_head
    return apply_objective(
        objectives.wscat,
        settings,
        context,
        params,
        batch,
        robust_weight=settings.robust_weight,
        beta=settings.beta,
        temperature=settings.temperature,
        heads=(clean_head, adv_head),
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
        settings: the settings that the method's loss was given.
        context: the context that the loss was given.
        params: the parameters that the loss was given.
        batch: the batch that the loss was given.
        **options: the objective's other arguments, such as `robust_weight`.

    Returns:
        An `Outcome`. Its passes are the clean one, unless the objective is `pgd_at`, and then the
        attacked one.
    """
    if "attack_loss" in inspect.signature(objective).parameters and "attack_loss" not in options:
        options["attack_loss"] = settings.attack_loss
    epsilon, step_size = _radius_and_step_size(settings, context)
    loss, aux = objective(
        batch.keys,
        functools.partial(context.forward, params["model"]),
        batch.images,
        batch.labels if batch.soft_labels is None else batch.soft_labels,
        label_smoothing=settings.label_smoothing,
        axis_name=context.axis_name,
        attack_forward=functools.partial(_attack_forward, settings, context, params),
        maximize=maximizer(settings, context),
        epsilon=epsilon,
        step_size=step_size,
        num_steps=settings.attack_steps,
        **options,
    )
    return Outcome(loss, aux.metrics, aux.outputs)


def _attack_forward(
    settings: Settings, context: Context, params: Params, images: Array, clean: Pass | None
) -> Pass:
    """Runs the network on the attack's current `images`, with no gradient to the weights.

    Batch norm takes the statistics of the `clean` pass if there is one and the settings ask for
    that. Otherwise it takes those of the `images` themselves.
    """
    statistics = None
    if clean and settings.attack_statistics == "clean":
        statistics = clean.statistics
    weights, statistics = lax.stop_gradient((params["model"], statistics))
    return context.forward(weights, images, statistics)


def _radius_and_step_size(settings: Settings, context: Context) -> tuple[Scalar, Scalar]:
    """Returns the attack's radius at this point of its ramp, and the size of one attack step."""
    epsilon = schedules.linear_ramp(context.progress, settings.epsilon_ramp) * settings.epsilon
    return epsilon, epsilon * settings.attack_step_share
