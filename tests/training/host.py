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
from wscat_jax.evaluation.evaluator import Evaluator
from wscat_jax.evaluation.ledger import Ledger
from wscat_jax.experiment import findings
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.training import devices, inputs, loop
from wscat_jax.training.state import init_state
from wscat_jax.training.step import compile_train_step


def train_and_keep_gradient(folder, stage, train=loop.train):
    """Saves the gradient of a first step, which is what the momentum then holds."""
    key = jax.random.key(0)
    state, key, labels = devices.replicate((init_state(stage.recipe, key), key, stage.labels))
    images, rows = next(inputs.resident(stage.images, [stage.sampler.rows(0)]))
    state, _ = compile_train_step(stage.recipe)(state, key, images, labels, rows, stage.num_steps)
    gradient = jax.tree.leaves(devices.to_host(optax.tree.get(state.opt_state, "trace")))
    np.save(folder / f"{stage.name} {jax.process_index()}", np.concatenate(gradient, axis=None))
    return train(stage)


def evaluate_briefly(settings, data, root, *rest):
    model, ledger, posed = wscat_jax.load(root), Ledger(Workdir(root).evaluation), []
    judged = Evaluator(model, data.test, epsilon=0, seed=0, batch_size=16, ledger=ledger)
    pose = judged._pose
    judged._pose = lambda rows, epsilon: posed.append(rows) or pose(rows, epsilon)
    print("Evaluated", len(judged.natural()), "images, here", posed, flush=True)
    if sys.argv[2] == "evaluation":
        os.kill(os.getpid(), signal.SIGTERM)


def collect_or_die(self, leave=0, collect=loop._Loop._collect):
    collect(self, leave)
    if f"{self._stage.name} {self.record.step}" == sys.argv[2]:
        self._checkpoints._manager.wait_until_finished()
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    loop.train = functools.partial(train_and_keep_gradient, Path(sys.argv[1]))
    loop._Loop._collect, findings.publish = collect_or_die, evaluate_briefly
    sys.exit(main.main(sys.argv[3:]))
