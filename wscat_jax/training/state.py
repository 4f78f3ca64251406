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
from wscat_jax.settings import LossSettings, StepSettings
from wscat_jax.training import devices
from wscat_jax.training.optimizers import OPTIMIZERS


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Equal recipes share one compiled step."""

    network: AnyNetwork
    method: methods.Method
    loss: LossSettings
    step: StepSettings
    streams: bool = False  # Whether the step is handed its batch's images, in place of all images.

    @property
    def dtype(self) -> np.dtype:
        asked = self.step.precision
        return jnp.dtype(devices.automatic_precision() if asked == "auto" else asked)

    def schedule(self, num_steps: ArrayLike) -> Schedule:
        return self.method.schedule(self.step.learning_rate, num_steps)

    def optimizer(self, num_steps: ArrayLike) -> optax.GradientTransformation:
        learning_rate = self.schedule(num_steps).learning_rate
        return OPTIMIZERS[self.step.optimizer](learning_rate, self.step.weight_decay)


class TrainState(NamedTuple):
    step: Array
    params: methods.Params
    opt_state: optax.OptState
    average: Any  # Of the network's parameters.
    batch_stats: Any
    table: Any = None  # [N, K]: pseudo-labels as probabilities, if they are soft or may change.
    slow_average: Any = None

    def averaged_variables(self) -> Variables:
        return self.candidates()[0]

    def candidates(self) -> list[Variables]:
        """The averaged networks that validation chooses between."""
        averages = (one for one in (self.average, self.slow_average) if one is not None)
        return [{"params": one, "batch_stats": self.batch_stats} for one in averages]


@functools.partial(jax.jit, static_argnums=0)
def first_state(recipe: Recipe, key: Array, variables: Variables) -> TrainState:
    """The state before the first step, around a network's first `variables`."""
    params = {"model": variables["params"]}
    if recipe.method.init_heads:
        images = jax.ShapeDtypeStruct((1, *recipe.network.image_shape), jnp.float32)
        _, features = jax.eval_shape(recipe.network.apply, variables, images)
        params["heads"] = recipe.method.init_heads(key, features.shape[-1])
    opt_state = recipe.optimizer(num_steps=1).init(params)  # It is the same for any length.
    state = TrainState(jnp.int32(0), params, opt_state, params["model"], variables["batch_stats"])
    return state._replace(slow_average=state.average) if recipe.step.slow_average else state


def init_state(
    recipe: Recipe, key: Array, table: np.ndarray | None = None, start: Variables | None = None
) -> TrainState:
    """The state before the first step, on the host. Without a `start`, the weights are random."""
    model_key, heads_key = jax.random.split(key)
    state = first_state(recipe, heads_key, start or init_variables(recipe.network, model_key))
    return devices.to_host(state._replace(table=table))
