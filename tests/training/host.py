"""One host of a run: the command line, watched, and killed for good after one chosen step.

python -m tests.training.host FOLDER "STAGE STEP" ARGUMENTS...
"""

import functools
import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import tests.support  # noqa: F401  It names the tiny architecture.
import wscat_jax
from launch import main
from wscat_jax.attacks.threat import Threat
from wscat_jax.evaluation.cache import EvalCache
from wscat_jax.evaluation.evaluator import Evaluator
from wscat_jax.evaluation.identity import identify
from wscat_jax.pipeline import evaluate
from wscat_jax.runtime.batching import Batcher
from wscat_jax.training import devices, input_pipeline, loop
from wscat_jax.training.state import init_state
from wscat_jax.training.step import compile_train_step


def train_and_keep_gradient(folder, stage, targets, duration, train=loop.train):
    """Saves the gradient of a first step, which is what the momentum then holds."""
    key = jax.random.key(0)
    state, key, labels = devices.replicate((init_state(stage.spec, key), key, targets.labels))
    images, rows = next(input_pipeline.resident(stage.images, [stage.sampler.rows(0)]))
    state, _ = compile_train_step(stage.spec)(state, key, images, labels, rows, duration.num_steps)
    gradient = jax.tree.leaves(devices.to_host(optax.tree.get(state.opt_state, "trace")))
    np.save(folder / f"{stage.name} {jax.process_index()}", np.concatenate(gradient, axis=None))
    return train(stage, targets, duration)


def evaluate_briefly(model, *rest):
    run = model.run
    batcher, test = Batcher(wscat_jax.load(run.workdir.root), (8, 8, 1), 16), run.data.test
    cache = EvalCache(run.workdir.evaluation, identify(batcher, test, Threat(0.0)))
    evaluator, taken = Evaluator(batcher, test, Threat(0.0), 0, cache), []
    evaluator.batch = lambda rows, batch=evaluator.batch: taken.append(rows) or batch(rows)
    print("Evaluated", len(evaluator.natural), "images, here", taken, flush=True)
    if sys.argv[2] == "evaluation":
        os.kill(os.getpid(), signal.SIGTERM)


def collect_or_die(self, keep_pending=0, collect=loop._Loop._collect):
    collect(self, keep_pending)
    if f"{self._stage.name} {self.loop_state.step}" == sys.argv[2]:
        self._checkpoints._manager.wait_until_finished()
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    loop.train = functools.partial(train_and_keep_gradient, Path(sys.argv[1]))
    loop._Loop._collect, evaluate.evaluate_model = collect_or_die, evaluate_briefly
    main.commands._summary = lambda *args: ""
    sys.exit(main.main(sys.argv[3:]))
