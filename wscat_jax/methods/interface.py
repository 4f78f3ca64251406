"""Defines a training method, the arguments that its loss is given, and the loss's result."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

from jax import Array
from jax.typing import ArrayLike

from wscat_jax.methods import schedules
from wscat_jax.settings import ExperimentSettings, TeacherSettings, TrainSettings

Params = dict[str, Any]
"""The trained parameters: the network's under "model", and the method's own under "heads"."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """The config keys that a method's loss is given. `wscat_jax/settings.py` explains each.

    `epsilon` and `norm` are top-level keys of the config, `consistency_cost` and `threshold` are
    keys under `teacher`, and the others are keys under `train`.

    Attributes:
        own: an instance of the method's `Method.settings` class, or None if it has no such class.
    """

    epsilon: float = ExperimentSettings.epsilon
    label_smoothing: float = TrainSettings.label_smoothing
    robust_weight: float = TrainSettings.robust_weight
    beta: float = TrainSettings.beta
    temperature: float = TrainSettings.temperature
    contrast: str = TrainSettings.contrast
    attack_steps: int = TrainSettings.attack_steps
    attack_step_share: float = TrainSettings.attack_step_share
    attack_statistics: str = TrainSettings.attack_statistics
    epsilon_ramp: float = TrainSettings.epsilon_ramp
    consistency_cost: float = TeacherSettings.consistency_cost
    threshold: float = TeacherSettings.threshold
    own: Any = None
    norm: str = ExperimentSettings.norm
    attack_loss: str = TrainSettings.attack_loss


# The names that `Method.reads` may hold.
READABLE = (*(field.name for field in dataclasses.fields(Settings)), "soft_labels")


class Pass(NamedTuple):
    """The outputs of one forward pass of the network over b images.

    Attributes:
        logits: float32 [b, K].
        features: float32 [b, D], the input of the network's last layer.
        statistics: the means and variances that the batch norm layers used in this pass.
    """

    logits: Array
    features: Array
    statistics: Any


class Batch(NamedTuple):
    """This device's part of the batch.

    Attributes:
        images: float32 [b, H, W, C] in [0, 1], augmented.
        labels: [b]. The label, the pseudo-label, or -1 where there is neither.
        keys: a PRNG key for each image.
        soft_labels: [b, K], class probabilities to use as the cross-entropy's targets. They are
            None unless `train.soft_labels` is set and a teacher has labelled images.
        is_labeled: bool [b], whether the image has a true label in the training data. It is False
            for an unlabelled image, whatever its pseudo-label, for a view and for `data.extra`.
        rows: int32 [b], each image's index among the data's N training images, as in the `rows` of
            `pseudo_labels.npz`. Any views are numbered from N on, and the images of `data.extra`
            after those. A row may occur twice.

    The training step always gives `is_labeled` and `rows`. A batch made by hand may leave them out.
    """

    images: Array
    labels: Array
    keys: Array
    soft_labels: Array | None = None
    is_labeled: Array | None = None
    rows: Array | None = None


class Context(NamedTuple):
    """Everything that a loss is given besides its settings, its parameters and its batch.

    Attributes:
        forward: `forward(weights, images)` returns a `Pass` in training mode. Given the statistics
            of another pass as a third argument, it runs in inference mode on those statistics.
        average: the moving average of the network's weights.
        progress: the fraction of the training that is done, from 0 to 1.
        axis_name: the device axis to gather or average over, or None on one device.
        state: the method's own state, as the last step left it.
        maximize: the attack's ascent, which `attack` calls as it would `attacks.maximize_linf`.
    """

    forward: Callable[..., Pass]
    average: Any
    progress: Array
    axis_name: str | None
    state: Any = None
    maximize: Callable[..., Array] | None = None


class Outcome(NamedTuple):
    """The result of a method's loss on one device's batch.

    Attributes:
        loss: a scalar, whose mean over the devices is the loss of the whole batch.
        metrics: further such scalars, which are logged for each epoch.
        passes: the forward passes that update batch norm's running statistics, in order.
        state: the method's own state for the next step. Its floats are averaged over the devices.
    """

    loss: Array
    metrics: dict[str, Array]
    passes: tuple[Pass, ...]
    state: Any = None


class _MethodFields(NamedTuple):
    """The fields of `Method`. They stand apart since a `NamedTuple` cannot define `_replace`."""

    loss: Callable[[Settings, Context, Params, Batch], Outcome]
    adversarial: bool = False
    teacher: str | None = None
    uses_unlabeled: bool = False
    settings: type | None = None
    init_heads: Callable[[Array, int], Any] | None = None
    init_state: Callable[[int, int], Any] | None = None
    schedule: Callable[[float, ArrayLike], schedules.Schedule] | None = None
    reads: Collection[str] | None = None


class Method(_MethodFields):
    """A way to train a network. It is a named tuple, so `_replace` derives another method from it.

    Attributes:
        loss: `loss(settings, context, params, batch)` returns an `Outcome`.
        adversarial: whether to keep the epoch with the best CW accuracy, and not the last epoch.
        teacher: the teacher whose pseudo-labels it trains on, as `teacher.method` would name it.
        uses_unlabeled: whether batches hold unlabelled images even though it has no teacher.
        settings: a frozen dataclass of `setting`s. The loss finds their values in `settings.own`.
        init_heads: `init_heads(key, num_features)` gives `params["heads"]`, which is trained too.
        init_state: `init_state(num_classes, num_features)` gives the first `context.state`, a
            pytree of arrays. It is checkpointed, and no gradient reaches it.
        schedule: gives the learning rate and the weight average's decay, in place of
            `train.schedule` and `train.ema_decay`. Only the built-in methods are meant to set it.
        reads: the names of all the `Settings` fields that the loss reads, itself or through the
            functions that it calls, and "soft_labels" if it reads `batch.soft_labels`. Runs that
            differ only in other fields count as one experiment. With None, every field counts as
            read.
    """

    __slots__ = ()

    def _replace(self, /, **changes: Any) -> Self:
        """Returns a copy with the `changes`. A new `loss` resets `reads`, unless that is given too.

        `reads` describes one loss, and would be a false statement about another.
        """
        if "loss" in changes:
            changes.setdefault("reads", None)
        return super()._replace(**changes)

    __replace__ = _replace  # `copy.replace` calls this, from Python 3.13 on.

    def may_read(self, name: str) -> bool:
        """Returns whether `reads` holds the `name`, or is None and so rules nothing out."""
        return self.reads is None or name in self.reads
