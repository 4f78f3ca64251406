"""Compiles a stage and times a few of its steps, on a state that is then thrown away."""

import math
import time
from typing import NamedTuple

import jax
import numpy as np

from wscat_jax.data.dataset import Examples
from wscat_jax.training import devices, memory
from wscat_jax.training.stage import Stage
from wscat_jax.training.state import TrainState, init_state
from wscat_jax.training.step import compile_train_step
from wscat_jax.utils import hosts

FEWEST_STEPS = 2


class Pace(NamedTuple):
    """Seconds, on the slowest host."""

    step: float
    validation: float  # If every image is attacked.


def rehearse(stage: Stage, seconds: float) -> Pace:
    """Times steps for about so many `seconds`. It refuses a step that the devices cannot hold."""
    key = jax.random.key(0)
    state = init_state(stage.recipe, key, stage.table)
    length = np.int32(stage.num_steps)
    state, key, labels, length = devices.replicate((state, key, stage.labels, length))
    step, ((images, rows),) = compile_train_step(stage.recipe), stage.batches([0])
    arguments = key, images, labels, rows, length
    needed = memory.compiled_bytes(step.lower(state, *arguments).compile())
    memory.check(needed, stage.recipe, stage.images.shape[1:], stage.sampler.batch_size)

    def timed(count: int) -> float:
        nonlocal state
        start = time.monotonic()
        for _ in range(count):
            state, _ = step(state, *arguments)
        jax.block_until_ready(state)
        return hosts.gather([(time.monotonic() - start) / count]).max()

    timed(1)  # The first is slower.
    each = timed(FEWEST_STEPS)
    if seconds > FEWEST_STEPS * each:
        each = timed(math.ceil(seconds / each))
    return Pace(*hosts.gather([each, _validation(stage, state)]).max(axis=0).tolist())


def _validation(stage: Stage, state: TrainState) -> float:
    """From one batch. A network of zeros answers class 0, so all of that class are attacked."""
    size, batch_size = len(stage.validation.labels), stage.sampler.batch_size
    images = stage.validation.images[:batch_size]
    zeros = stage.judged(jax.tree.map(np.zeros_like, devices.to_host(state.averaged_variables())))
    for _ in range(2):  # The first compiles.
        start = time.monotonic()
        stage.validate(zeros, Examples(images, np.zeros(len(images), np.int32)))
    return (time.monotonic() - start) * math.ceil(size / batch_size) * len(state.candidates())
