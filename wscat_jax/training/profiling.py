"""Compiles a stage's step and times it, on a state that is then thrown away."""

import math
import time
from typing import NamedTuple

import jax
import numpy as np

from wscat_jax.data.dataset import Examples
from wscat_jax.runtime import hosts
from wscat_jax.training import devices, memory
from wscat_jax.training.initialization import unfitted_state
from wscat_jax.training.stage import Stage, Targets
from wscat_jax.training.state import TrainState
from wscat_jax.training.step import compile_train_step

MIN_STEPS = 2  # The fewest steps that a timing averages over.


class StepTiming(NamedTuple):
    """The seconds that a stage's work takes on the slowest host. They are 0 if it was not timed.

    Attributes:
        step: one training step.
        validation: one validation, in the worst case that every image has to be attacked.
    """

    step: float = 0.0
    validation: float = 0.0


def profile_step(stage: Stage, targets: Targets, seconds: float) -> StepTiming:
    """Compiles the stage's step, refuses it if the devices cannot hold it, and returns its timing.

    Args:
        stage: the stage whose step is compiled.
        targets: targets with the shapes of those that the stage will train on.
        seconds: about how long to spend on timing steps. With 0, nothing is run or timed.
    """
    key = jax.random.key(0)
    state = unfitted_state(stage, targets, key)
    state, key, labels, num_steps = devices.replicate(
        (state, key, stage.all_labels(targets), np.int32(stage.planned_steps))
    )
    train_step = compile_train_step(stage.spec)
    [(images, rows)] = stage.batches([0])

    compiled = train_step.lower(state, key, images, labels, rows, num_steps).compile()
    needed_bytes = memory.compiled_bytes(compiled)
    memory.check(needed_bytes, stage.spec, stage.images.shape[1:], stage.sampler.batch_size)
    if not seconds:
        return StepTiming()

    def time_steps(count: int) -> float:
        """Takes `count` steps, and returns the seconds for each on the slowest host."""
        nonlocal state
        start = time.monotonic()
        for _ in range(count):
            state, _ = train_step(state, key, images, labels, rows, num_steps)
        jax.block_until_ready(state)
        return hosts.gather([(time.monotonic() - start) / count]).max()

    time_steps(1)  # The first step is slower than the others.
    step_seconds = time_steps(MIN_STEPS)
    if seconds > MIN_STEPS * step_seconds:
        step_seconds = time_steps(math.ceil(seconds / step_seconds))
    validation_seconds = _validation_seconds(stage, targets.validation, state)

    by_host = hosts.gather([step_seconds, validation_seconds])
    slowest_step, slowest_validation = by_host.max(axis=0).tolist()
    return StepTiming(step=slowest_step, validation=slowest_validation)


def _validation_seconds(stage: Stage, validation: Examples, state: TrainState) -> float:
    """Returns an estimate of the seconds that one validation takes at most, by timing one batch.

    Only correctly classified images are attacked. A network of zeros always answers class 0, so the
    timed batch is given that label throughout.
    """
    batch_size = stage.sampler.batch_size
    images = validation.images[:batch_size]
    batch = Examples(images, np.zeros(len(images), np.int32))
    zero_variables = jax.tree.map(np.zeros_like, devices.to_host(state.ema_variables()))
    classifier = stage.classifier(zero_variables)

    stage.validate(classifier, batch)  # The first call compiles.
    start = time.monotonic()
    stage.validate(classifier, batch)
    batch_seconds = time.monotonic() - start

    num_batches = math.ceil(len(validation.labels) / batch_size)
    return batch_seconds * num_batches * len(state.ema_candidates())
