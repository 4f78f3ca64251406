"""What a method is given, and what it returns."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array
from jax.typing import ArrayLike

from wscat_jax.methods import schedules
from wscat_jax.settings import ExperimentSettings, TeacherSettings, TrainSettings

Params = dict[str, Any]  # The network's under "model", and the method's own under "heads".


@dataclasses.dataclass(frozen=True)
class Settings:
    """The config keys that a method's loss is given. `settings.py` explains each."""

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
    own: Any = None  # The settings that the method declares for itself, if it has any.
    norm: str = ExperimentSettings.norm
    attack_loss: str = TrainSettings.attack_loss


class Pass(NamedTuple):
    """One forward pass: float32 logits [b, K] and features [b, D], and batch norm's statistics."""

    logits: Array
    features: Array
    statistics: Any


class Batch(NamedTuple):
    """This device's part of the batch.

    Attributes:
        images: float32 [b, H, W, C] in [0, 1], augmented.
        labels: [b]. The label, the pseudo-label, or -1 where there is neither.
        keys: a PRNG key for each image.
        soft_labels: [b, K], with `train.soft_labels`: the cross-entropy's targets.
    """

    images: Array
    labels: Array
    keys: Array
    soft_labels: Array | None = None


class Context(NamedTuple):
    """What a loss may know besides its parameters and its batch.

    Attributes:
        forward: `forward(weights, images)` is a `Pass` in training mode. Given the statistics of
            another pass as a third argument, it is one in inference mode on those.
        average: the averaged weights of the network.
        progress: from 0 to 1 over the training.
        axis_name: the device axis to gather or average over, or None on one device.
        state: the method's own, as the last step left it.
        maximize: the attack's ascent, which `attack` calls as it would `attacks.maximize_linf`.
    """

    forward: Callable[..., Pass]
    average: Any
    progress: Array
    axis_name: str | None
    state: Any = None
    maximize: Callable[..., Array] | None = None


class Outcome(NamedTuple):
    """What a loss returns.

    Attributes:
        loss: a scalar, whose mean over the devices is the loss of the whole batch.
        metrics: more such scalars, which are logged for each epoch.
        passes: those that update the running statistics, in order.
        state: the method's own, for the next step. Its floats are averaged over the devices.
    """

    loss: Array
    metrics: dict[str, Array]
    passes: tuple[Pass, ...]
    state: Any = None


class Method(NamedTuple):
    """A way to train a network.

    Attributes:
        loss: `loss(settings, context, params, batch)` gives an `Outcome`.
        adversarial: whether to keep the epoch with the best CW accuracy, and not the last.
        teacher: the one whose pseudo-labels it trains on, as `teacher.method` would name it.
        uses_unlabeled: whether batches hold unlabelled images even though it has no teacher.
        settings: a frozen dataclass of `setting`s. The loss finds their values in `settings.own`.
        init_heads: `init_heads(key, num_features)` gives `params["heads"]`, which is trained too.
        init_state: `init_state(num_classes, num_features)` gives the first `context.state`, a
            pytree of arrays. It is checkpointed, and no gradient reaches it.
        schedule: of the learning rate and the weight average. It is not for use from outside.
    """

    loss: Callable[[Settings, Context, Params, Batch], Outcome]
    adversarial: bool = False
    teacher: str | None = None
    uses_unlabeled: bool = False
    settings: type | None = None
    init_heads: Callable[[Array, int], Any] | None = None
    init_state: Callable[[int, int], Any] | None = None
    schedule: Callable[[float, ArrayLike], schedules.Schedule] = schedules.one_cycle
