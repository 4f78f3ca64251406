"""Adversarial training in one call: each objective attacks a batch, and gives the loss to descend.

They are pure functions for your own loop, under `jit`, `grad`, `pmap` and `shard_map`. The
docstring of `wscat` explains the arguments of all three.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wscat_jax import losses
from wscat_jax.attacks.gradient import MAXIMIZERS
from wscat_jax.attacks.threat import UNIT, Bounds, Scalar
from wscat_jax.utils.errors import UserError, check_choice
from wscat_jax.utils.labels import check_probabilities, widened

__all__ = [
    "Aux",
    "init_heads",
    "linear_heads",
    "other_view",
    "pgd_at",
    "predicted_class",
    "stored_label",
    "trades",
    "wscat",
]

HEAD_WIDTH = 256
NUM_STEPS = 10  # Of the attack.
ATTACK_LOSSES = ("kl", "cross_entropy")

Head = Callable[[Array], Array]
Metrics = dict[str, Array]
Positives = Callable[[Array, Array], Array]  # From the clean logits and the labels, to labels.
# Of the clean outputs, the attacked ones, and KL's target logits.
Regularizer = Callable[[Any, Any, Array], tuple[Array, Metrics]]


class Aux(NamedTuple):
    """What an objective returns beside its loss.

    Attributes:
        adversarial: the attacked images. No gradient flows through them.
        metrics: the loss's parts, before their weights: "ce", and "kl" and "con" where it has them.
        outputs: what `forward` gave for the clean images, unless the objective is `pgd_at`, and
            then for the attacked ones.
        state: the model's state after those passes, if one was given.
    """

    adversarial: Array
    metrics: Metrics
    outputs: tuple[Any, ...]
    state: Any = None


def predicted_class(logits: Array, labels: Array) -> Array:
    """Returns WSCAT's positives: images attract if the model now puts them in one class."""
    return jnp.argmax(logits, axis=-1)


def stored_label(logits: Array, labels: Array) -> Array:
    """Returns positives by which images of one label attract. A soft label gives its top class."""
    if jnp.ndim(labels) == 1:
        return widened(labels)
    check_probabilities(labels)
    return jnp.where(labels.any(axis=-1), labels.argmax(axis=-1), -1)


def other_view(logits: Array, labels: Array) -> Array:
    """Returns positives by which an image attracts only its own attacked or clean version."""
    return jnp.full(len(logits), -1)


def init_heads(key: Array, num_features: int) -> dict[str, Any]:
    """Returns parameters for the paper's two projections, drawn as PyTorch's linear layers are."""
    bound = num_features**-0.5
    weights = jax.random.uniform(
        key, (2, num_features + 1, HEAD_WIDTH), minval=-bound, maxval=bound
    )
    return {
        name: {"kernel": head[1:], "bias": head[0]}
        for name, head in zip(("clean", "adv"), weights, strict=True)
    }


def linear_heads(params: dict[str, Any]) -> tuple[Head, Head]:
    """Returns the `heads` of `wscat`, from the parameters that `init_heads` gives."""

    def project(name: str, features: Array) -> Array:
        return features @ params[name]["kernel"] + params[name]["bias"]

    return functools.partial(project, "clean"), functools.partial(project, "adv")


def wscat(
    key: Array,
    forward: Callable[..., Any],
    images: Array,
    labels: Array,
    *,
    epsilon: Scalar,
    robust_weight: float = 5.0,
    beta: float = 0.05,
    label_smoothing: float = 0.0,
    attack_loss: str = "kl",
    temperature: float = 0.07,
    heads: tuple[Head, Head] | None = None,
    positives: Positives = predicted_class,
    contrast: Callable[..., Array] = losses.supervised_contrastive,
    norm: str = "linf",
    bounds: Bounds = UNIT,
    num_steps: int = NUM_STEPS,
    step_size: Scalar | None = None,
    state: Any = None,
    where: Array | None = None,
    axis_name: str | None = None,
    attack_forward: Callable[[Array, Any], Any] | None = None,
    maximize: Callable[..., Array] | None = None,
) -> tuple[Array, Aux]:
    """Attacks a batch, and returns its WSCAT loss.

    The loss is CE(x) + λ·R(x'), where R = KL(x ‖ x') + β·Con. CE is the cross-entropy, Con is the
    contrastive loss, and the attack finds the x' within ε of the images x that maximises R.

    Args:
        key: draws the attack's start.
        forward: maps images to `(logits, features)`, [B, K] and [B, D]. It may be an NNX module.
        images: floats [B, ...], such as images [B, H, W, C] or vectors [B, D].
        labels: integers [B], or probabilities [B, K]. An image labelled -1 counts only in R.
        epsilon: the attack's radius.
        robust_weight: λ.
        beta: β.
        label_smoothing: of the cross-entropy. The paper's is 0.1.
        attack_loss: "kl" is the paper's attack. "cross_entropy" is a variant that replaces KL
            with the cross-entropy, in the attack alone. An unlabelled image takes its predicted
            class. KL has no gradient at the clean image, so the variant suits a one-step attack.
        temperature: of Con.
        heads: two functions, which project the clean and the attacked features before Con.
            The paper's are `linear_heads(init_heads(key, num_features))`.
        positives: `positives(clean_logits, labels)` gives the labels by which images attract.
            `predicted_class`, `stored_label` and `other_view` are such functions.
        contrast: Con. It is the release's by default, and `losses.contrastive_shift` the paper's.
        norm: of the radius, "linf" or "l2".
        bounds: the lowest and the highest value of a pixel, by default (0, 1). Either may be
            infinite.
        num_steps: of the attack, by default 10.
        step_size: of the attack. By default, 2.5 ε / `num_steps`.
        state: a model's changing state, such as Linen's batch statistics. `forward(images, state)`
            then gives `(outputs, new_state)`. The attack's passes leave it as it is. An NNX module
            needs no `state`, since it updates itself.
        where: booleans [B], the images that count.
        axis_name: the device axis that the batch is spread over. The loss is then that of the whole
            batch, and one key gives the same attack on any number of devices. Under `pmap`,
            average the gradients as usual.
        attack_forward: `attack_forward(images, clean_outputs)` takes the place of `forward` in the
            attack, for example to run the model in inference mode there.
        maximize: takes the place of `attacks.maximize_linf` or `maximize_l2`, and so of `norm`.

    Returns:
        The mean loss of the batch, and an `Aux`.

    Examples:
        >>> def loss(weights, key, images, labels):
        ...     def forward(images):
        ...         features = images.reshape(len(images), -1)
        ...         return features @ weights, features
        ...     return wscat(key, forward, images, labels, epsilon=8 / 255)
        >>> key, labels = jax.random.key(0), jnp.array([0, 1, 2, -1])
        >>> images = jax.random.uniform(key, (4, 2, 2, 3))
        >>> grad, aux = jax.jit(jax.grad(loss, has_aux=True))(jnp.eye(12, 3), key, images, labels)
        >>> grad.shape, aux.adversarial.shape, sorted(aux.metrics)
        ((12, 3), (4, 2, 2, 3), ['ce', 'con', 'kl'])

    Reference:
        Zhang, Wu and Yang, Weakly Supervised Contrastive Adversarial Training, CVPR 2025.
    """
    step = _Step(
        key=key,
        forward=forward,
        images=images,
        labels=labels,
        epsilon=epsilon,
        label_smoothing=label_smoothing,
        norm=norm,
        bounds=bounds,
        num_steps=num_steps,
        step_size=step_size,
        state=state,
        where=where,
        axis_name=axis_name,
        attack_forward=attack_forward,
        maximize=maximize,
    )
    shared: dict[str, Any] = {"temperature": temperature, "axis_name": step.axis_name}
    shared |= {} if step.where is None else {"where": step.where}

    def regularizer(clean: Any, attacked: Any, target: Array) -> tuple[Array, Metrics]:
        z_clean, z_adv = _features(clean), _features(attacked)
        if heads:
            z_clean, z_adv = heads[0](z_clean), heads[1](z_adv)
        views = z_clean, z_adv, positives(clean[0], labels)
        total = losses.wscat_regularizer(
            target, attacked[0], *views, beta=beta, contrast=contrast, **shared
        )
        # The two parts are only logged. The compiler computes them once for both uses.
        kl = losses.kl_divergence(attacked[0], target, where=step.where)
        return total, {"kl": kl, "con": contrast(*views, **shared)}

    return _regularized(step, regularizer, robust_weight, attack_loss)


def trades(
    key: Array,
    forward: Callable[..., Any],
    images: Array,
    labels: Array,
    *,
    epsilon: Scalar,
    robust_weight: float = 5.0,
    label_smoothing: float = 0.0,
    attack_loss: str = "kl",
    norm: str = "linf",
    bounds: Bounds = UNIT,
    num_steps: int = NUM_STEPS,
    step_size: Scalar | None = None,
    state: Any = None,
    where: Array | None = None,
    axis_name: str | None = None,
    attack_forward: Callable[[Array, Any], Any] | None = None,
    maximize: Callable[..., Array] | None = None,
) -> tuple[Array, Aux]:
    """Attacks a batch, and returns its TRADES loss, which is that of `wscat` with β = 0.

    The loss is CE(x) + λ·KL(x ‖ x'), where x' maximises that KL.

    The arguments are those of `wscat`, but `forward` may give the logits alone. The weight that
    the TRADES paper calls β is `robust_weight`.

    Examples:
        >>> images, labels = jnp.full((2, 1, 1, 2), 0.5), jnp.array([0, 1])
        >>> loss, aux = trades(jax.random.key(0), lambda x: x[:, 0, 0], images, labels, epsilon=0.2)
        >>> print(f"{aux.metrics['ce']:.3f} {aux.metrics['kl']:.3f} {loss:.2f}")
        0.693 0.020 0.79

    Reference:
        Zhang et al., Theoretically Principled Trade-off between Robustness and Accuracy, ICML 2019.
    """
    step = _Step(
        key=key,
        forward=forward,
        images=images,
        labels=labels,
        epsilon=epsilon,
        label_smoothing=label_smoothing,
        norm=norm,
        bounds=bounds,
        num_steps=num_steps,
        step_size=step_size,
        state=state,
        where=where,
        axis_name=axis_name,
        attack_forward=attack_forward,
        maximize=maximize,
    )

    def regularizer(clean: Any, attacked: Any, target: Array) -> tuple[Array, Metrics]:
        kl = losses.kl_divergence(_logits(attacked), target, where=step.where)
        return kl, {"kl": kl}

    return _regularized(step, regularizer, robust_weight, attack_loss)


def pgd_at(
    key: Array,
    forward: Callable[..., Any],
    images: Array,
    labels: Array,
    *,
    epsilon: Scalar,
    label_smoothing: float = 0.0,
    norm: str = "linf",
    bounds: Bounds = UNIT,
    num_steps: int = NUM_STEPS,
    step_size: Scalar | None = None,
    state: Any = None,
    where: Array | None = None,
    axis_name: str | None = None,
    attack_forward: Callable[[Array, Any], Any] | None = None,
    maximize: Callable[..., Array] | None = None,
) -> tuple[Array, Aux]:
    """Attacks a batch, and returns the cross-entropy of the attacked images.

    The attack maximises the cross-entropy of the label, or of a soft label's likeliest class.

    The arguments are those of `wscat`, but `forward` may give the logits alone.

    Examples:
        >>> images, labels = jnp.full((1, 1, 1, 2), 0.5), jnp.array([0])
        >>> loss, aux = pgd_at(jax.random.key(0), lambda x: x[:, 0, 0], images, labels, epsilon=0.2)
        >>> [f"{value:.3f}" for value in (*aux.adversarial.ravel(), loss)]
        ['0.300', '0.700', '0.913']

    Reference:
        Madry et al., Towards Deep Learning Models Resistant to Adversarial Attacks, ICLR 2018.
    """
    step = _Step(
        key=key,
        forward=forward,
        images=images,
        labels=labels,
        epsilon=epsilon,
        label_smoothing=label_smoothing,
        norm=norm,
        bounds=bounds,
        num_steps=num_steps,
        step_size=step_size,
        state=state,
        where=where,
        axis_name=axis_name,
        attack_forward=attack_forward,
        maximize=maximize,
    )

    def objective(attacked: Any) -> Array:
        logits = _logits(attacked)
        return losses.cross_entropy(logits, stored_label(logits, labels), where=step.where)

    adversarial = step.attack(objective)
    attacked, state = step.run(adversarial, step.state)
    metrics = step.over_devices({"ce": step.cross_entropy(attacked)})
    return metrics["ce"], Aux(adversarial, metrics, (attacked,), state)


def masked_mean(values: Array, mask: Array | None, axis_name: str | None) -> Array:
    """A value whose mean over the devices is the mean of all masked rows, however they fall."""
    if mask is None:
        return jnp.mean(values)
    count = jnp.sum(mask, dtype=jnp.float32)
    if axis_name is not None:
        count = lax.pmean(count, axis_name)
    return jnp.sum(values, where=mask) / jnp.where(count > 0, count, 1)


class _Step(NamedTuple):
    """The arguments that all objectives share."""

    key: Array
    forward: Callable[..., Any]
    images: Array
    labels: Array
    epsilon: Scalar
    label_smoothing: float
    norm: str
    bounds: Bounds
    num_steps: int
    step_size: Scalar | None
    state: Any
    where: Array | None
    axis_name: str | None
    attack_forward: Callable[[Array, Any], Any] | None
    maximize: Callable[..., Array] | None

    def run(self, images: Array, state: Any) -> tuple[Any, Any]:
        return (self.forward(images), None) if state is None else self.forward(images, state)

    def attack(self, objective: Callable[[Any], Array], clean: Any = None) -> Array:
        """The images that raise the mean `objective` of their outputs."""

        def outputs(points: Array) -> Any:
            if self.attack_forward:
                return self.attack_forward(points, clean)
            # An NNX module changes itself in each pass, so the attack gets a copy of the pytree.
            copy = self._replace(forward=jax.tree.map(lambda leaf: leaf, self.forward))
            return copy.run(points, self.state)[0]

        check_choice("norm", self.norm, MAXIMIZERS)
        return (self.maximize or MAXIMIZERS[self.norm])(
            self.keys(),
            lambda points: objective(outputs(points)).mean(),
            self.images,
            epsilon=self.epsilon,
            step_size=self.step_size,
            num_steps=self.num_steps,
            bounds=self.bounds,
        )

    def keys(self) -> Array:
        """One for each image, by its place in the batch of all devices."""
        if jax.random.key_data(self.key).ndim > 1:
            return self.key
        size = len(self.images)
        first = 0 if self.axis_name is None else size * lax.axis_index(self.axis_name)
        return jax.vmap(jax.random.fold_in, (None, 0))(self.key, first + jnp.arange(size))

    def cross_entropy(self, outputs: Any) -> Array:
        """The mean over the labelled images."""
        logits, smoothing = _logits(outputs), self.label_smoothing
        mask = (stored_label(logits, self.labels) != -1) & self.counts()
        values = losses.cross_entropy(logits, self.labels, label_smoothing=smoothing, where=mask)
        return masked_mean(values, mask, self.axis_name)

    def counts(self) -> Any:
        return True if self.where is None else jnp.asarray(self.where, bool)

    def mean(self, values: Array) -> Array:
        return masked_mean(values, None if self.where is None else self.counts(), self.axis_name)

    def over_devices(self, scalars: Any) -> Any:
        return scalars if self.axis_name is None else lax.pmean(scalars, self.axis_name)


def _regularized(
    step: _Step, regularizer: Regularizer, weight: float, attack_loss: str
) -> tuple[Array, Aux]:
    check_choice("attack_loss", attack_loss, ATTACK_LOSSES)
    clean, state = step.run(step.images, step.state)
    fixed = lax.stop_gradient(clean)
    target = _logits(fixed)
    if attack_loss == "cross_entropy":
        target = _one_hot_logits(target, step.labels)
    adversarial = step.attack(lambda attacked: regularizer(fixed, attacked, target)[0], fixed)
    attacked, state = step.run(adversarial, state)
    robust, parts = jax.tree.map(step.mean, regularizer(clean, attacked, _logits(clean)))
    ce = step.cross_entropy(clean)
    loss, metrics = step.over_devices((ce + weight * robust, {"ce": ce, **parts}))
    return loss, Aux(adversarial, metrics, (clean, attacked), state)


def _one_hot_logits(logits: Array, labels: Array) -> Array:
    """The log of the one-hot label, which turns KL into cross-entropy. -1 takes the prediction."""
    classes = stored_label(logits, labels)
    # A sum, since `jnp.where` refuses labels that a mesh splits otherwise than the logits.
    classes += (classes == -1) * (predicted_class(logits, labels) + 1)
    return jnp.log(jax.nn.one_hot(classes, logits.shape[-1]))


def _logits(outputs: Any) -> Array:
    return outputs[0] if isinstance(outputs, tuple | list) else outputs


def _features(outputs: Any) -> Array:
    if not (isinstance(outputs, tuple | list) and all(hasattr(x, "shape") for x in outputs[:2])):
        raise UserError(
            "For wscat, forward must give (logits, features). If it gives a new state too, as a "
            "Linen model with batch norm does, pass state= and write forward(images, state)."
        )
    return outputs[1]
