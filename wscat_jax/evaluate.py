"""Runs attacks over a data set, image by image, and resumes where it was interrupted."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax import attacks, files, losses, progress
from wscat_jax.attacks import ensemble, gradient, search, threat
from wscat_jax.attacks.batching import Batcher, take
from wscat_jax.attacks.threat import LogitsFn
from wscat_jax.data.augment import to_float
from wscat_jax.data.dataset import Examples

BATCHES_PER_SAVE = 8

OnProgress = Callable[[float], object]
Measure = Callable[[slice, OnProgress], np.ndarray]  # A slow one reports images part-way.


class Ascent(NamedTuple):
    """FGSM, PGD or CW as plain numbers, so that one compiled program serves all three."""

    on_margin: bool
    start_share: float
    step_share: float
    num_steps: int


ASCENTS = {
    "fgsm": Ascent(False, 0.0, 1.0, 1),
    "pgd": Ascent(False, 1.0, gradient.STEP_SHARE, gradient.NUM_STEPS),
    "cw": Ascent(True, 1.0, gradient.STEP_SHARE, gradient.NUM_STEPS),
}


class Ledger:
    """Per-image measurements, saved as they are made. Those of another `subject` are dropped."""

    def __init__(self, path: Path | None = None, subject: str = "") -> None:
        self._path, self._columns = path, {"subject": np.array(subject)}
        if path and path.exists() and (saved := files.read_arrays(path))["subject"] == subject:
            self._columns = saved

    def column(self, name: str, size: int, chunk: int, measure: Measure) -> np.ndarray:
        """The values of the first `size` images. Missing ones are measured, `chunk` at a time."""
        done = len(self._columns.get(name, ()))
        if done < size:
            with progress.bar(name, size, done, hidden=not self._path) as bar:
                for start in range(done, size, chunk):
                    rows = slice(start, min(start + chunk, size))
                    values = measure(rows, lambda images: bar.update(min(images, size - bar.n)))
                    earlier = self._columns.get(name, values[:0])
                    self._columns[name] = np.concatenate([earlier, values])
                    if self._path:
                        files.write_arrays(self._path, self._columns)
                    bar.update(rows.stop - bar.n)
        return self._columns[name][:size]


class Evaluator:
    """Says of each image whether it is classified correctly, both clean and attacked."""

    def __init__(
        self,
        logits_fn: LogitsFn,
        examples: Examples,
        *,
        epsilon: float,
        seed: int,
        batch_size: int | None = None,
        ledger: Ledger | None = None,
    ) -> None:
        self.examples, self.epsilon, self.ledger = examples, epsilon, ledger or Ledger()
        self._key = jax.random.key(seed)
        self._batcher = Batcher(logits_fn, examples.images.shape[1:], batch_size)
        self._chunk = BATCHES_PER_SAVE * self._batcher.sizes[0] * self._batcher.at_once
        self._searches = ensemble.standard_searches(examples.images.shape[1:])

    @functools.cached_property
    def logits(self) -> np.ndarray:
        def measure(rows: slice, on_progress: OnProgress) -> np.ndarray:
            problem = self._pose(rows, 0.0)
            return self._batcher.map(search.judge, (problem, problem.images))[1]

        return self.ledger.column("natural", len(self.examples.labels), self._chunk, measure)

    def natural(self) -> np.ndarray:
        return threat.is_correct(self.logits, self.examples.labels)

    def robust(self, attack: str, size: int | None = None, scale: float = 1.0) -> np.ndarray:
        """One attack of `ASCENTS`, or one member of AutoAttack, at `scale` times ε."""
        name = attack if scale == 1 else f"{attack} at {scale:g} epsilon"
        return self._survivors(name, attack, self.natural()[:size], scale * self.epsilon)

    def autoattack(self, size: int | None = None) -> dict[str, np.ndarray]:
        """The survivors after each member. The last are AutoAttack's."""
        stages, alive = {}, self.natural()[:size]
        for member in self._searches:
            alive = self._survivors(f"autoattack: {member}", member, alive, self.epsilon)
            stages[member] = alive
        return stages

    def attacked_images(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The first images under PGD, and their logits."""
        problem = self._pose(slice(0, size), self.epsilon)
        points = self._batcher.map(_ascend, problem, ASCENTS["pgd"])
        return points, self._batcher.map(search.judge, (problem, points))[1]

    def zero_gradients(self, size: int) -> np.ndarray:
        """Which of the first images a step on the cross-entropy leaves where they are."""
        problem = self._pose(slice(0, size), 0.5)
        points = self._batcher.map(_ascend, problem, ASCENTS["fgsm"])
        return np.all(points == problem.images, axis=(1, 2, 3))

    def _pose(self, rows: slice, epsilon: float) -> search.Problem:
        images, labels = self.examples.take(rows)
        return search.pose(self._key, to_float(images), labels, epsilon, rows.start)

    def _survivors(self, name: str, attack: str, alive: np.ndarray, epsilon: float) -> np.ndarray:
        def measure(rows: slice, on_progress: OnProgress) -> np.ndarray:
            survivors = alive[rows].copy()
            if epsilon == 0 or not survivors.any():
                return survivors
            problem = take(self._pose(rows, epsilon), survivors)
            weight = len(survivors) / len(problem.labels)
            survivors[alive[rows]] = self._attack(
                attack, problem, lambda n: on_progress(n * weight)
            )
            return survivors

        return self.ledger.column(name, len(alive), self._chunk, measure)

    def _attack(self, attack: str, problem: search.Problem, on_progress: OnProgress) -> np.ndarray:
        if attack in self._searches:
            return search.run(self._searches[attack], self._batcher, problem, on_progress)[1]
        points = self._batcher.map(_ascend, problem, ASCENTS[attack])
        return ~self._batcher.map(search.judge, (problem, points))[0]


def _ascend(logits_fn: LogitsFn, problem: search.Problem, ascent: Any) -> Array:
    def objective(points: Array) -> Array:
        logits = logits_fn(points)
        margin = threat.margin(logits, problem.labels)
        return jnp.where(ascent.on_margin, margin, losses.cross_entropy(logits, problem.labels))

    keys = problem.keys()
    noise = ascent.start_share * threat.uniform_noise(keys, problem.images)
    return attacks.maximize_linf(
        keys[0],
        objective,
        problem.images,
        epsilon=problem.epsilon,
        step_size=ascent.step_share * problem.epsilon,
        num_steps=ascent.num_steps,
        init=problem.images + problem.epsilon * noise,
        unroll=False,
    )
