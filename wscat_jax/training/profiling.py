"""Compiles a stage's step and times it, on a state that is then thrown away."""

import math
import time
from typing import NamedTuple

import jax
import numpy as np

from wscat_jax.data.dataset import Examples
from wscat_jax.runtime import hosts
from wscat_jax.training import devices, memory
from wscat_jax.training.stage import Stage, Targets
from wscat_jax.training.state import TrainState, init_state
from wscat_jax.training.step import compile_train_step

MIN_STEPS = 2


class StepTiming(NamedTuple):
    """In seconds, on the slowest host."""

    step: float = 0.0
    validation: float = 0.0  # If every image is attacked.


def profile_step(stage: Stage, targets: Targets, seconds: float) -> StepTiming:
    """Compiles the step, and refuses one that the devices cannot hold.

    It then times steps for about so many `seconds`, unless that is 0.
    """
    key = jax.random.key(0)
    state = init_state(
        stage.spec,
        key,
        targets.pseudo_label_probs,
        stage.initial_variables,
        targets.teacher_features,
    )
    length = np.int32(stage.planned_steps)
    state, key, labels, length = devices.replicate((state, key, stage.all_labels(targets), length))
    step, ((images, rows),) = compile_train_step(stage.spec), stage.batches([0])
    arguments = key, images, labels, rows, length
    needed = memory.compiled_bytes(step.lower(state, *arguments).compile())
    memory.check(needed, stage.spec, stage.images.shape[1:], stage.sampler.batch_size)
    if not seconds:
        return StepTiming()

    def timed(count: int) -> float:
        nonlocal state
        start = time.monotonic()
        for _ in range(count):
            state, _ = step(state, *arguments)
        jax.block_until_ready(state)
        return hosts.gather([(time.monotonic() - start) / count]).max()

    timed(1)  # The first is slower.
    per_step = timed(MIN_STEPS)
    if seconds > MIN_STEPS * per_step:
        per_step = timed(math.ceil(seconds / per_step))
    return StepTiming(
        *hosts.gather([per_step, _validation_seconds(stage, targets.validation, state)])
        .max(axis=0)
        .tolist()
    )


def _validation_seconds(stage: Stage, validation: Examples, state: TrainState) -> float:
    """Times one batch. A network of zeros answers class 0, so all of that class are attacked."""
    size, batch_size = len(validation.labels), stage.sampler.batch_size
    images = validation.images[:batch_size]
    zeros = stage.classifier(jax.tree.map(np.zeros_like, devices.to_host(state.ema_variables())))
    for _ in range(2):  # The first compiles.
        start = time.monotonic()
        stage.validate(zeros, Examples(images, np.zeros(len(images), np.int32)))
    return (time.monotonic() - start) * math.ceil(size / batch_size) * len(state.ema_candidates())
