"""A stage is one network's training: the teacher's, or the student's."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax import methods
from wscat_jax.data.dataset import Examples
from wscat_jax.models import Classifier
from wscat_jax.models.classifier import init_variables
from wscat_jax.models.network import Variables
from wscat_jax.training import inputs, memory, step
from wscat_jax.training.devices import AXIS
from wscat_jax.training.history import BOOKKEEPING
from wscat_jax.training.sampler import Sampler
from wscat_jax.training.state import Recipe, first_state
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.plugins import explained, is_plugin

CONTRACT = (
    "loss(settings, context, params, batch) must return "
    "methods.Outcome(scalar, {name: scalar}, (context.forward(...), ...))."
)


class Storage(NamedTuple):
    """Where a stage writes."""

    checkpoints: Path
    history: Path  # It is shared with the run's other stage.
    tensorboard: Path


class Course(Protocol):
    """Keeps a stage to a time budget. It is asked once, half-way."""

    def steps(self, done: int, seconds: float) -> int:
        """The stage's whole length, given what it has taken so far. All hosts get the same."""

    def keep(self, num_steps: int) -> None:
        """Stores another length."""


class Stage(NamedTuple):
    name: str
    method_name: str
    recipe: Recipe
    sampler: Sampler
    num_steps: int
    steps_per_epoch: int
    seed: int
    images: np.ndarray  # uint8
    labels: np.ndarray  # Only those that this stage may see.
    class_names: tuple[str, ...]
    validation: Examples
    validate: Callable[[Classifier, Examples], dict[str, float]]  # val_natural, and perhaps val_cw.
    validate_every: int  # Epochs.
    later_margin: float
    storage: Storage
    table: np.ndarray | None = None  # The first value of `TrainState.table`.
    start: Variables | None = None  # The network's first variables, if they are not random.
    seconds_spent: float = 0.0  # On compiling and timing it. They count as its training time.
    course: Course | None = None

    def describe(self) -> str:
        return (
            f"{self.method_name} with {self.recipe.network.architecture}, in batches of "
            f"{self.sampler.num_labeled} labelled and {self.sampler.num_unlabeled} unlabelled "
            "images"
        )

    def judged(self, variables: Variables) -> Classifier:
        """What validation attacks. It only chooses, so it runs in the precision of training."""
        network = self.recipe.network.clone(dtype=self.recipe.dtype)
        return Classifier(network, variables, self.class_names)

    def batches(self, steps: Iterable[int]) -> inputs.Batches:
        source = inputs.streamed if self.recipe.streams else inputs.resident
        return source(self.images, map(self.sampler.rows, steps))

    def check(self) -> None:
        """Refuses what would fail at the first step, without running or compiling it."""
        if self.num_steps >= 2**31:
            raise UserError(
                f"The {self.name} would take {self.num_steps:,} steps, and at most 2^31 can "
                "be counted. Give it fewer epochs."
            )
        size, devices = self.sampler.batch_size, jax.device_count()
        if size % devices:
            larger = size + -size % devices
            raise UserError(
                f"train.batch_size is {size}, which {devices} devices cannot share equally. Use a "
                f"multiple of {devices}, such as --config.train.batch_size={larger}."
            )
        memory.check_shapes(self.recipe, self.images.shape[1:], size)
        if is_plugin(self.method_name):
            pixels = jax.ShapeDtypeStruct((size // devices, *self.images.shape[1:]), np.uint8)
            with explained(f"The method {self.method_name} cannot be used", CONTRACT):
                jax.make_jaxpr(self._try_loss, axis_env=[(AXIS, devices)])(pixels)

    def _try_loss(self, pixels: Array) -> None:
        recipe, key, rows = self.recipe, jax.random.key(0), jnp.zeros(len(pixels), jnp.int32)
        state = first_state(recipe, key, init_variables(recipe.network, key))
        batch = step.make_batch(recipe.step, state, key, pixels, rows, rows)
        if recipe.step.soft_labels and recipe.method.teacher:
            batch = batch._replace(soft_labels=jax.nn.one_hot(rows, len(self.class_names)))
        context = step.make_context(recipe, state, batch, self.num_steps)
        outcome = recipe.method.loss(recipe.loss, context, state.params, batch)
        if not isinstance(outcome, methods.Outcome):
            raise TypeError("its loss gave no Outcome")
        for name, value in {**outcome.metrics, "loss": outcome.loss}.items():
            if jnp.shape(value):
                raise TypeError(f"its {name} has shape {jnp.shape(value)}")
        if taken := sorted({"loss", *BOOKKEEPING} & set(outcome.metrics)):
            raise TypeError(f"a metric may not be called {taken[0]}")
        if not outcome.passes or not all(isinstance(one, methods.Pass) for one in outcome.passes):
            raise TypeError("its passes are not a tuple of at least one Pass")
