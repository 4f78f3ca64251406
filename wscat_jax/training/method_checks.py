"""Refuses a user's method that breaks the interface, or that would not train as the config says.

The checks look at the method's `reads` and at a trace of its loss. Nothing is compiled or run.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr

from wscat_jax import methods
from wscat_jax.attacks.threat import norms_in
from wscat_jax.models.classifier import init_variables
from wscat_jax.training import step
from wscat_jax.training.devices import AXIS
from wscat_jax.training.history import BOOKKEEPING
from wscat_jax.training.stage import Stage
from wscat_jax.training.state import state_from_variables
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.plugins import reported_as_user_error

CONTRACT = (
    "loss(settings, context, params, batch) must return "
    "methods.Outcome(scalar, {name: scalar}, (context.forward(...), ...))."
)


def check(stage: Stage, *, is_new_run: bool) -> None:
    """Refuses the stage's method if it is broken, or ignores the run's norm or its soft labels.

    Args:
        stage: a stage that trains by a user's method.
        is_new_run: False for a run that has begun, which may resume although its method ignores
            `train.soft_labels`.
    """
    with reported_as_user_error(f"The method {stage.method_name} cannot be used", CONTRACT):
        program = _trace_loss(stage, stage.spec.loss)
    _check_norm(stage, program)
    if is_new_run and _has_soft_labels(stage):
        _check_soft_labels(stage, program)


def _check_soft_labels(stage: Stage, program: Jaxpr) -> None:
    """Refuses a method whose traced loss does not use the soft labels, or whose `reads` omit them.

    Args:
        stage: a stage whose batches have soft labels.
        program: the result of `_trace_loss` for that stage.
    """
    if not _uses_last_input(program):
        raise UserError(
            f"The method {stage.method_name} ignores train.soft_labels. Give "
            "--config.train.soft_labels=false, or choose a method that uses it."
        )
    if not stage.spec.method.may_read("soft_labels"):
        raise UserError(
            f'train.soft_labels is set, but the method {stage.method_name} has no "soft_labels" in '
            "its reads. Add that name to them, or give --config.train.soft_labels=false."
        )


def _check_norm(stage: Stage, program: Jaxpr) -> None:
    """Refuses a method that might take the run's ε for a radius in another norm.

    L∞ is the norm of an attack that is told none, so a run in another norm may not use L∞ at all. A
    run in L∞ may add attacks in other norms, since its method must have named those.

    Args:
        stage: gives the method and the run's norm.
        program: the result of `_trace_loss` for that stage.
    """
    norm = stage.spec.loss.norm
    attack_norms = norms_in(program)
    if not attack_norms:
        if norm != "linf":
            _check_hand_written_attack(stage)
        return
    if norm == "linf" and "linf" in attack_norms:
        return
    other_norms = sorted(attack_norms - {norm})
    if other_norms:
        raise UserError(
            f"The run's norm is {norm}, but the method {stage.method_name} attacks in "
            f"{other_norms[0]}. Call methods.apply_objective or methods.attack, which pass on the "
            "run's whole attack, or give each attack norm=settings.norm."
        )


def _check_hand_written_attack(stage: Stage) -> None:
    """Refuses a method that calls none of the library's attacks, and reads ε but not the norm."""
    if _reads(stage, "epsilon") and not _reads(stage, "norm"):
        raise UserError(
            f"The run's norm is {stage.spec.loss.norm}, but the method {stage.method_name} reads "
            "settings.epsilon and not settings.norm. Call methods.apply_objective or "
            "methods.attack, which attack in the run's norm."
        )


class _Withheld:
    """Takes the place of a setting's value. Any use of it raises a `TypeError`."""

    def __eq__(self, other: object) -> bool:
        """Refuses to be compared. A class that defines only this cannot be hashed either."""
        raise TypeError("The setting was read.")

    def __bool__(self) -> bool:
        """Refuses to be tested."""
        raise TypeError("The setting was read.")


def _reads(stage: Stage, name: str) -> bool:
    """Returns whether the method reads that field of its settings.

    Its `reads` decide. A method without them reads the field if its loss fails without the value.
    """
    declared = stage.spec.method.reads
    if declared is not None:
        return name in declared
    withheld: dict[str, Any] = {name: _Withheld()}
    try:
        _trace_loss(stage, dataclasses.replace(stage.spec.loss, **withheld))
    except Exception:
        return True
    return False


def _has_soft_labels(stage: Stage) -> bool:
    """Returns whether the config asks for soft labels, and the method has a teacher for them."""
    return bool(stage.spec.step.soft_labels and stage.spec.method.teacher)


def _uses_last_input(program: Jaxpr) -> bool:
    """Returns whether any equation of a traced function takes the function's last argument."""
    last_input = program.invars[-1]
    for equation in program.eqns:
        if any(operand is last_input for operand in equation.invars):
            return True
    return False


def _trace_loss(stage: Stage, settings: methods.Settings) -> Jaxpr:
    """Returns the jaxpr of the method's loss on one device's batch, and checks the loss's result.

    The jaxpr's inputs are the pixels and the soft labels.
    """
    spec = stage.spec

    def loss(pixels: Array, soft_labels: Array) -> Array:
        key = jax.random.key(0)
        zeros = jnp.zeros(len(pixels), jnp.int32)
        state = state_from_variables(spec, key, init_variables(spec.network, key))
        batch = step.make_batch(spec.step, state, key, pixels, labels=zeros, rows=zeros)
        if _has_soft_labels(stage):
            batch = batch._replace(soft_labels=soft_labels)
        context = step.make_context(spec, state, batch, stage.planned_steps)
        outcome = spec.method.loss(settings, context, state.params, batch)
        _check_outcome(outcome, state.method_state)
        return outcome.loss

    batch_size = stage.sampler.batch_size // jax.device_count()
    inputs = [
        jax.ShapeDtypeStruct((batch_size, *stage.images.shape[1:]), jnp.uint8),
        jax.ShapeDtypeStruct((batch_size, len(stage.class_names)), jnp.float32),
    ]
    return jax.make_jaxpr(loss, axis_env=[(AXIS, jax.device_count())])(*inputs).jaxpr


def _check_outcome(outcome: Any, initial_state: Any) -> None:
    """Raises a `TypeError` if a loss's result is not an `Outcome` that the training step can use.

    Args:
        outcome: the value that the loss returned.
        initial_state: the method's state before the step, whose shapes and types must not change.
    """
    if not isinstance(outcome, methods.Outcome):
        raise TypeError("its loss gave no Outcome")
    for name, value in {**outcome.metrics, "loss": outcome.loss}.items():
        if jnp.shape(value):
            raise TypeError(f"its {name} has shape {jnp.shape(value)}")
    reserved_names = sorted({"loss", *BOOKKEEPING} & set(outcome.metrics))
    if reserved_names:
        raise TypeError(f"a metric may not be called {reserved_names[0]}")
    if not outcome.passes or not all(isinstance(item, methods.Pass) for item in outcome.passes):
        raise TypeError("its passes are not a tuple of at least one Pass")
    before = _describe_arrays(initial_state)
    after = _describe_arrays(outcome.state)
    if before != after:
        raise TypeError(f"its init_state gives {before}, but its Outcome's state is {after}")


def _describe_arrays(tree: Any) -> Any:
    """Returns the pytree with each array replaced by text such as "float32[10, 10]"."""
    return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", tree)
