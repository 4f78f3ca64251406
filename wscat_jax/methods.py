"""The training methods, each a small value made of pure functions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wscat_jax import attacks, losses, optim
from wscat_jax.attacks import threat

Params = dict[str, Any]  # The network's under "model", and the method's own under "heads".

HEAD_WIDTH = 256
CONTRASTS = {"release": losses.supervised_contrastive, "paper": losses.contrastive_shift}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The numbers that the losses need. The defaults are the paper's, for CIFAR-10."""

    epsilon: float = 8 / 255
    attack_steps: int = 10
    attack_step_share: float = 0.25
    robust_weight: float = 5.0
    beta: float = 0.05
    temperature: float = 0.07
    contrast: str = "release"
    label_smoothing: float = 0.1
    consistency_cost: float = 50.0


class Pass(NamedTuple):
    """One forward pass on batch statistics."""

    logits: Array
    features: Array
    statistics: Any


class Batch(NamedTuple):
    """This device's part of the batch."""

    images: Array  # float32 [b, H, W, C], augmented
    labels: Array  # [b]: the label, the pseudo-label, or -1 where there is neither
    keys: Array  # [b]


class Context(NamedTuple):
    """What a loss may know besides its parameters and its batch."""

    forward: Callable[[Any, Array], Pass]  # Takes the network's parameters, and images.
    average: Any  # The averaged parameters of the network.
    progress: Array  # From 0 to 1 over the stage.
    axis_name: str | None


class Outcome(NamedTuple):
    loss: Array  # Its mean over the devices is the loss of the global batch.
    metrics: dict[str, Array]
    passes: tuple[Pass, ...]  # Those that update the running statistics, in order.


class Method(NamedTuple):
    loss: Callable[[Settings, Context, Params, Batch], Outcome]
    schedule: Callable[[float, int], optim.Schedule] = optim.one_cycle
    adversarial: bool = False
    has_heads: bool = False
    uses_unlabeled: bool = False
    teacher: str | None = None  # The method whose pseudo-labels it trains on.


Positives = Callable[[Pass, Batch], Array | None]


def predicted_class(clean: Pass, batch: Batch) -> Array:
    return jnp.argmax(clean.logits, axis=-1)


def stored_label(clean: Pass, batch: Batch) -> Array:
    return batch.labels


def other_view(clean: Pass, batch: Batch) -> None:
    return None


@functools.partial(jax.jit, static_argnums=1)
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


def standard_loss(settings: Settings, context: Context, params: Params, batch: Batch) -> Outcome:
    clean = context.forward(params["model"], batch.images)
    ce = _cross_entropy(settings, context, clean, batch)
    return Outcome(ce, {"ce": ce}, (clean,))


def mean_teacher_loss(
    settings: Settings, context: Context, params: Params, batch: Batch
) -> Outcome:
    """Cross-entropy where there are labels. Elsewhere, agreement with the averaged network."""
    ce, metrics, (clean,) = standard_loss(settings, context, params, batch)
    target = lax.stop_gradient(context.forward(context.average, batch.images).logits)
    distance = jnp.mean((jax.nn.softmax(clean.logits) - jax.nn.softmax(target)) ** 2, axis=-1)
    consistency = _masked_mean(distance, batch.labels < 0, context.axis_name)
    weight = settings.consistency_cost * optim.consistency_ramp(context.progress)
    return Outcome(ce + weight * consistency, {**metrics, "consistency": consistency}, (clean,))


def robust_loss(
    settings: Settings, context: Context, params: Params, batch: Batch, positives: Positives | None
) -> Outcome:
    """CE + λ·R, at the images that maximise R. With no `positives`, R is TRADES' KL alone."""
    ce, metrics, (clean,) = standard_loss(settings, context, params, batch)
    regularizer = functools.partial(regularize, settings, context, batch, positives)
    frozen_params, frozen_clean = lax.stop_gradient((params, clean))
    adversarial = attacks.maximize_linf(
        batch.keys[0],
        lambda images: regularizer(frozen_params, frozen_clean, images).loss,
        batch.images,
        epsilon=settings.epsilon,
        step_size=settings.epsilon * settings.attack_step_share,
        num_steps=settings.attack_steps,
        init=batch.images + settings.epsilon * threat.uniform_noise(batch.keys, batch.images),
        unroll=False,
    )
    robust = regularizer(params, clean, adversarial)
    loss = ce + settings.robust_weight * robust.loss
    return Outcome(loss, metrics | robust.metrics, (clean, *robust.passes))


def regularize(
    settings: Settings,
    context: Context,
    batch: Batch,
    positives: Positives | None,
    params: Params,
    clean: Pass,
    images: Array,
) -> Outcome:
    """R(x') = KL + β·Con, at the adversarial `images`."""
    attacked = context.forward(params["model"], images)
    kl = jnp.mean(losses.kl_divergence(attacked.logits, clean.logits))
    if positives is None:
        return Outcome(kl, {"kl": kl}, (attacked,))
    heads = params["heads"]
    # The paper's form subtracts two losses of one embedding, so both views share a head.
    adv_head = heads["clean" if settings.contrast == "paper" else "adv"]
    con = CONTRASTS[settings.contrast](
        clean.features @ heads["clean"]["kernel"] + heads["clean"]["bias"],
        attacked.features @ adv_head["kernel"] + adv_head["bias"],
        positives(clean, batch),
        temperature=settings.temperature,
        axis_name=context.axis_name,
    ).mean()
    return Outcome(kl + settings.beta * con, {"kl": kl, "con": con}, (attacked,))


def _cross_entropy(settings: Settings, context: Context, clean: Pass, batch: Batch) -> Array:
    ce = losses.cross_entropy(clean.logits, batch.labels, label_smoothing=settings.label_smoothing)
    return _masked_mean(ce, batch.labels >= 0, context.axis_name)


def _masked_mean(values: Array, mask: Array, axis_name: str | None) -> Array:
    """A value whose mean over the devices is the mean of all masked rows, however they fall."""
    count = jnp.sum(mask, dtype=jnp.float32)
    if axis_name is not None:
        count = lax.pmean(count, axis_name)
    return jnp.sum(values, where=mask) / jnp.where(count > 0, count, 1)


def _robust(positives: Positives | None, teacher: str | None = None) -> Method:
    return Method(
        functools.partial(robust_loss, positives=positives),
        adversarial=True,
        has_heads=positives is not None,
        uses_unlabeled=teacher is not None,
        teacher=teacher,
    )


METHODS = {
    "standard": Method(standard_loss),
    "trades": _robust(None),
    "wscat_sup": _robust(predicted_class),
    "mean_teacher": Method(mean_teacher_loss, optim.mean_teacher_cosine, uses_unlabeled=True),
    "rst": _robust(None, teacher="standard"),
    "wscat": _robust(predicted_class, teacher="mean_teacher"),
    "wscat_fixed": _robust(stored_label, teacher="mean_teacher"),
    "wscat_self": _robust(other_view, teacher="mean_teacher"),
    "wscat_std": _robust(predicted_class, teacher="standard"),
}
