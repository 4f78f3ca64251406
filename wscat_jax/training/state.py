"""Defines `StepSpec`, which is compiled into the step, and `TrainState`, which it updates."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from wscat_jax import methods
from wscat_jax.methods import schedules
from wscat_jax.models.classifier import AnyNetwork, init_variables
from wscat_jax.models.network import Variables
from wscat_jax.models.vit import Vit
from wscat_jax.settings import DataSettings, ExperimentSettings, TrainSettings
from wscat_jax.training import devices
from wscat_jax.training.optimizers import layerwise_rates, make_optimizer
from wscat_jax.utils import keys


@dataclasses.dataclass(frozen=True)
class StepSettings:
    """The config keys that the step reads around the loss. No other key is compiled into it."""

    precision: str = ExperimentSettings.precision
    crop_padding: int = DataSettings.crop_padding
    flip: bool = DataSettings.flip
    zoom: float = DataSettings.zoom
    jitter: float = DataSettings.jitter
    optimizer: str = TrainSettings.optimizer
    learning_rate: float = TrainSettings.learning_rate
    weight_decay: float = TrainSettings.weight_decay
    weight_perturbation: float = TrainSettings.weight_perturbation
    slow_average: float = TrainSettings.slow_average
    label_temperature: float = TrainSettings.label_temperature
    soft_labels: bool = TrainSettings.soft_labels
    feature_distillation: float = TrainSettings.feature_distillation
    relabel_rate: float = TrainSettings.relabel_rate
    relabel_threshold: float = TrainSettings.relabel_threshold
    schedule: str = TrainSettings.schedule
    ema_decay: float = TrainSettings.ema_decay


def step_settings(settings: ExperimentSettings) -> StepSettings:
    """Returns the config keys that the step reads around the loss."""
    return StepSettings(
        precision=settings.precision,
        crop_padding=settings.data.crop_padding,
        flip=settings.data.flip,
        zoom=settings.data.zoom,
        jitter=settings.data.jitter,
        optimizer=settings.train.optimizer,
        learning_rate=settings.train.learning_rate,
        weight_decay=settings.train.weight_decay,
        weight_perturbation=settings.train.weight_perturbation,
        slow_average=settings.train.slow_average,
        label_temperature=settings.train.label_temperature,
        soft_labels=settings.train.soft_labels,
        feature_distillation=settings.train.feature_distillation,
        relabel_rate=settings.train.relabel_rate,
        relabel_threshold=settings.train.relabel_threshold,
        schedule=settings.train.schedule,
        ema_decay=settings.train.ema_decay,
    )


def loss_settings(method: methods.Method, settings: ExperimentSettings) -> methods.Settings:
    """Returns the config keys that the `method`'s loss is given."""
    own_settings = None
    if method.settings:
        own_settings = keys.build(method.settings, settings.method_settings)
    return methods.Settings(
        epsilon=settings.epsilon,
        norm=settings.norm,
        label_smoothing=settings.train.label_smoothing,
        robust_weight=settings.train.robust_weight,
        beta=settings.train.beta,
        temperature=settings.train.temperature,
        contrast=settings.train.contrast,
        attack_loss=settings.train.attack_loss,
        attack_steps=settings.train.attack_steps,
        attack_step_share=settings.train.attack_step_share,
        attack_statistics=settings.train.attack_statistics,
        epsilon_ramp=settings.train.epsilon_ramp,
        consistency_cost=settings.teacher.consistency_cost,
        threshold=settings.teacher.threshold,
        own=own_settings,
    )


@dataclasses.dataclass(frozen=True)
class StepSpec:
    """Everything that is fixed in a compiled training step. Equal specs share one compiled step.

    Attributes:
        network: the network to train, without its weights.
        method: gives the loss.
        loss: the config keys that the method's loss is given.
        step: the config keys that the step reads around the loss.
        streams: whether the step is handed only its batch's images, in place of all the images.
    """

    network: AnyNetwork
    method: methods.Method
    loss: methods.Settings
    step: StepSettings
    streams: bool = False

    @classmethod
    def of(
        cls, network: AnyNetwork, method: methods.Method, settings: ExperimentSettings
    ) -> "StepSpec":
        """Returns the spec that trains the `network` by the `method`, as the `settings` say."""
        return cls(network, method, loss_settings(method, settings), step_settings(settings))

    @property
    def dtype(self) -> np.dtype:
        """The type in which the network computes its products during training."""
        return devices.compute_dtype(self.step.precision, isinstance(self.network, Vit))

    def schedule(self, num_steps: ArrayLike) -> schedules.Schedule:
        """Returns the method's own schedule, or else the config's, for `num_steps` steps."""
        peak = self.step.learning_rate
        if self.method.schedule:
            return self.method.schedule(peak, num_steps)
        return schedules.named(self.step.schedule, peak, self.step.ema_decay, num_steps)

    def optimizer(self, num_steps: ArrayLike) -> optax.GradientTransformation:
        """Returns the optimiser for a run of `num_steps` steps, with a ViT's layerwise rates."""
        optimizer = make_optimizer(
            self.step.optimizer,
            learning_rate=self.schedule(num_steps).learning_rate,
            weight_decay=self.step.weight_decay,
            num_classes=self.network.num_classes,
        )
        if isinstance(self.network, Vit):
            return optax.chain(optimizer, layerwise_rates(self.network))
        return optimizer


class TrainState(NamedTuple):
    """The arrays that the training step takes and returns. Every device holds the same values.

    Attributes:
        step: the number of steps taken so far.
        params: the network's weights under "model", and any "heads" and "distillation_head".
        opt_state: the optimiser's state.
        ema_params: the moving average of the network's weights.
        batch_stats: batch norm's running statistics.
        pseudo_label_probs: [N, K], if the pseudo-labels are soft or may change.
        slow_ema_params: a second, slower average of the weights, with `train.slow_average`.
        method_state: the method's own state, if it has one.
        teacher_features: [N, D], the targets of feature distillation. They never change.
        is_labeled: bool [N], whether each training image's label is a true one. It never changes.
            None means that no label is a pseudo-label, and that there is no `data.extra`.
    """

    step: Array
    params: methods.Params
    opt_state: optax.OptState
    ema_params: Any
    batch_stats: Any
    pseudo_label_probs: Any = None
    slow_ema_params: Any = None
    method_state: Any = None
    teacher_features: Any = None
    is_labeled: Any = None

    def ema_variables(self) -> Variables:
        """Returns the network's variables, with the moving average in place of its weights."""
        return {"params": self.ema_params, "batch_stats": self.batch_stats}

    def ema_candidates(self) -> list[Variables]:
        """Returns the variables that validation chooses between: the average, then any slow one."""
        candidates = [self.ema_variables()]
        if self.slow_ema_params is not None:
            candidates.append({"params": self.slow_ema_params, "batch_stats": self.batch_stats})
        return candidates


@functools.partial(jax.jit, static_argnums=0)
def state_from_variables(
    spec: StepSpec, key: Array, variables: Variables, teacher_features: Array | None = None
) -> TrainState:
    """Returns the state before the first step, for a network that starts with these `variables`.

    Args:
        spec: gives the network, the method and the optimiser.
        key: draws the method's heads.
        variables: the network's initial weights and batch statistics.
        teacher_features: [N, D], if the network also learns an encoder's features.
    """
    images = jax.ShapeDtypeStruct((1, *spec.network.image_shape), jnp.float32)
    _, features = jax.eval_shape(spec.network.apply, variables, images)
    num_features = features.shape[-1]

    weights = variables["params"]
    params = {"model": weights}
    if spec.method.init_heads:
        params["heads"] = spec.method.init_heads(key, num_features)
    if teacher_features is not None:
        params["distillation_head"] = jnp.eye(num_features, teacher_features.shape[-1])
    opt_state = spec.optimizer(num_steps=1).init(params)  # It is the same for any length of run.

    method_state = None
    if spec.method.init_state:
        method_state = spec.method.init_state(spec.network.num_classes, num_features)
        method_state = jax.tree.map(jnp.asarray, method_state)
    return TrainState(
        step=jnp.int32(0),
        params=params,
        opt_state=opt_state,
        ema_params=weights,
        batch_stats=variables["batch_stats"],
        slow_ema_params=weights if spec.step.slow_average else None,
        method_state=method_state,
        teacher_features=teacher_features,
    )


def init_state(
    spec: StepSpec,
    key: Array,
    pseudo_label_probs: np.ndarray | None = None,
    initial_variables: Variables | None = None,
    teacher_features: np.ndarray | None = None,
) -> TrainState:
    """Returns the state before the first step, as arrays on the host.

    Args:
        spec: gives the network, the method and the optimiser.
        key: draws the random weights of the network and of the method's heads.
        pseudo_label_probs: [N, K], if the pseudo-labels are soft or may change.
        initial_variables: the network's first weights. None means random ones.
        teacher_features: [N, D], if the network also learns an encoder's features.
    """
    model_key, heads_key = jax.random.split(key)
    variables = initial_variables or init_variables(spec.network, model_key)
    state = state_from_variables(spec, heads_key, variables, teacher_features)
    return devices.to_host(state._replace(pseudo_label_probs=pseudo_label_probs))
