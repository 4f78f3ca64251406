"""Refuses a method that breaks the interface, or that ignores an option, by tracing its loss."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr

from wscat_jax import methods
from wscat_jax.attacks.threat import norms_in
from wscat_jax.models.classifier import init_variables
from wscat_jax.training import step
from wscat_jax.training.devices import AXIS
from wscat_jax.training.history import BOOKKEEPING
from wscat_jax.training.stage import Stage
from wscat_jax.training.state import StepSpec, first_state
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.plugins import reported_as_user_error

CONTRACT = (
    "loss(settings, context, params, batch) must return "
    "methods.Outcome(scalar, {name: scalar}, (context.forward(...), ...))."
)
USE_THE_RUNS_ATTACK = (
    "Call methods.apply_objective or methods.attack, which pass on the run's whole attack, or give "
    "each attack norm=settings.norm."
)


def check(stage: Stage, *, with_options: bool) -> None:
    """Refuses the stage's method if it is broken, or would not train as the config says.

    An option is ignored if the loss is the same program without it.
    """
    spec, replace = stage.spec, dataclasses.replace
    with reported_as_user_error(f"The method {stage.method_name} cannot be used", CONTRACT):
        program = _trace(stage, spec)
    _check_norm(stage, program)
    if with_options and spec.method.teacher and spec.step.soft_labels:
        without = replace(spec, step=replace(spec.step, soft_labels=False))
        if str(_trace(stage, without)) == str(program):
            raise UserError(
                f"The method {stage.method_name} ignores train.soft_labels. Give "
                "--config.train.soft_labels=false, or choose a method that uses it."
            )


def _check_norm(stage: Stage, program: ClosedJaxpr) -> None:
    """Refuses a method that would take the run's ε for a radius in another norm.

    L∞ is what an attack takes when it is told no norm, so a run in another norm may not use it at
    all. A run in L∞ may add attacks in other norms, since its method must have named those.
    """
    name, settings = stage.method_name, stage.spec.loss
    used = norms_in(program.jaxpr)
    if settings.norm == "linf" and "linf" in used:
        return
    others = sorted(used - {settings.norm})
    if others:
        raise UserError(
            f"The run's norm is {settings.norm}, but the method {name} attacks in {others[0]}. "
            f"{USE_THE_RUNS_ATTACK}"
        )
    if used or settings.norm == "linf":
        return
    # The method calls none of the library's attacks, but it may have written out one of its own.
    uses_epsilon = _depends_on(stage, program, epsilon=settings.epsilon / 2)
    if uses_epsilon and not _depends_on(stage, program, norm="linf"):
        raise UserError(
            f"The run's norm is {settings.norm}, but the method {name} uses settings.epsilon and "
            f"ignores settings.norm. {USE_THE_RUNS_ATTACK}"
        )


def _depends_on(stage: Stage, program: ClosedJaxpr, **changes: Any) -> bool:
    """Returns whether the loss is another program, or fails, with those `changes` of settings."""
    settings = dataclasses.replace(stage.spec.loss, **changes)
    try:
        changed = _trace(stage, dataclasses.replace(stage.spec, loss=settings))
    except Exception:  # The method has looked at the value, and refuses it in its own way.
        return True
    return str(changed) != str(program)


def _trace(stage: Stage, spec: StepSpec) -> ClosedJaxpr:
    """Returns the program of the method's loss on one device's batch."""
    size = stage.sampler.batch_size // jax.device_count()
    pixels = jax.ShapeDtypeStruct((size, *stage.images.shape[1:]), jnp.uint8)
    soft_labels = jax.ShapeDtypeStruct((size, len(stage.class_names)), jnp.float32)
    loss = functools.partial(_checked_loss, spec, stage.planned_steps)
    return jax.make_jaxpr(loss, axis_env=[(AXIS, jax.device_count())])(pixels, soft_labels)


def _checked_loss(spec: StepSpec, num_steps: int, pixels: Array, soft_labels: Array) -> Array:
    key, rows = jax.random.key(0), jnp.zeros(len(pixels), jnp.int32)
    state = first_state(spec, key, init_variables(spec.network, key))
    batch = step.make_batch(spec.step, state, key, pixels, rows, rows)
    if spec.step.soft_labels and spec.method.teacher:
        batch = batch._replace(soft_labels=soft_labels)
    context = step.make_context(spec, state, batch, num_steps)
    outcome = spec.method.loss(spec.loss, context, state.params, batch)
    if not isinstance(outcome, methods.Outcome):
        raise TypeError("its loss gave no Outcome")
    for name, value in {**outcome.metrics, "loss": outcome.loss}.items():
        if jnp.shape(value):
            raise TypeError(f"its {name} has shape {jnp.shape(value)}")
    taken = sorted({"loss", *BOOKKEEPING} & set(outcome.metrics))
    if taken:
        raise TypeError(f"a metric may not be called {taken[0]}")
    if not outcome.passes or not all(isinstance(item, methods.Pass) for item in outcome.passes):
        raise TypeError("its passes are not a tuple of at least one Pass")
    before, after = map(_shapes, (state.method_state, outcome.state))
    if before != after:
        raise TypeError(f"its init_state gives {before}, but its Outcome's state is {after}")
    return outcome.loss


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", tree)
