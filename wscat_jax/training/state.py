"""What is fixed when the training step is compiled, and what the step changes."""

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
from wscat_jax.methods.schedules import Schedule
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
    )


def loss_settings(method: methods.Method, settings: ExperimentSettings) -> methods.Settings:
    """Returns the config keys that the `method`'s loss is given."""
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
        own=keys.build(method.settings, settings.method_settings) if method.settings else None,
    )


@dataclasses.dataclass(frozen=True)
class StepSpec:
    """All that is fixed in a compiled step. Equal specs share one."""

    network: AnyNetwork
    method: methods.Method
    loss: methods.Settings
    step: StepSettings
    streams: bool = False  # Whether the step is handed its batch's images, in place of all images.

    @classmethod
    def of(
        cls, network: AnyNetwork, method: methods.Method, settings: ExperimentSettings
    ) -> "StepSpec":
        """Returns the spec that trains the `network` by the `method`, as the `settings` say."""
        return cls(network, method, loss_settings(method, settings), step_settings(settings))

    @property
    def dtype(self) -> np.dtype:
        return devices.compute_dtype(self.step.precision, isinstance(self.network, Vit))

    def schedule(self, num_steps: ArrayLike) -> Schedule:
        return self.method.schedule(self.step.learning_rate, num_steps)

    def optimizer(self, num_steps: ArrayLike) -> optax.GradientTransformation:
        learning_rate = self.schedule(num_steps).learning_rate
        name, weight_decay = self.step.optimizer, self.step.weight_decay
        optimizer = make_optimizer(name, learning_rate, weight_decay, self.network.num_classes)
        if isinstance(self.network, Vit):
            return optax.chain(optimizer, layerwise_rates(self.network))
        return optimizer


class TrainState(NamedTuple):
    step: Array
    params: methods.Params
    opt_state: optax.OptState
    ema_params: Any  # The moving average of the network's parameters.
    batch_stats: Any
    pseudo_label_probs: Any = None  # [N, K], if the pseudo-labels are soft or may change.
    slow_ema_params: Any = None
    method_state: Any = None
    teacher_features: Any = None  # [N, D], for feature distillation. They never change.

    def ema_variables(self) -> Variables:
        return self.ema_candidates()[0]

    def ema_candidates(self) -> list[Variables]:
        """The averaged networks that validation chooses between."""
        averages = (ema for ema in (self.ema_params, self.slow_ema_params) if ema is not None)
        return [{"params": ema, "batch_stats": self.batch_stats} for ema in averages]


@functools.partial(jax.jit, static_argnums=0)
def first_state(
    spec: StepSpec, key: Array, variables: Variables, teacher_features: Array | None = None
) -> TrainState:
    """The state before the first step, around a network's first `variables`."""
    images = jax.ShapeDtypeStruct((1, *spec.network.image_shape), jnp.float32)
    _, features = jax.eval_shape(spec.network.apply, variables, images)
    params = {"model": variables["params"]}
    if spec.method.init_heads:
        params["heads"] = spec.method.init_heads(key, features.shape[-1])
    if teacher_features is not None:
        params["distillation_head"] = jnp.eye(features.shape[-1], teacher_features.shape[-1])
    opt_state = spec.optimizer(num_steps=1).init(params)  # It is the same for any length.
    state = TrainState(jnp.int32(0), params, opt_state, params["model"], variables["batch_stats"])
    if spec.method.init_state:
        own = spec.method.init_state(spec.network.num_classes, features.shape[-1])
        state = state._replace(method_state=jax.tree.map(jnp.asarray, own))
    slow_ema_params = state.ema_params if spec.step.slow_average else None
    return state._replace(slow_ema_params=slow_ema_params, teacher_features=teacher_features)


def init_state(
    spec: StepSpec,
    key: Array,
    pseudo_label_probs: np.ndarray | None = None,
    start: Variables | None = None,
    teacher_features: np.ndarray | None = None,
) -> TrainState:
    """The state before the first step, on the host. Without a `start`, the weights are random."""
    model_key, heads_key = jax.random.split(key)
    variables = start or init_variables(spec.network, model_key)
    state = first_state(spec, heads_key, variables, teacher_features)
    return devices.to_host(state._replace(pseudo_label_probs=pseudo_label_probs))
