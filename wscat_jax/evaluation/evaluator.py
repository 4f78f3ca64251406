"""Runs attacks over a set of images, and says of each whether it stays correct."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from wscat_jax import attacks, losses
from wscat_jax.attacks import checks, ensemble, search, threat
from wscat_jax.attacks.batching import Batcher, take
from wscat_jax.attacks.threat import LogitsFn
from wscat_jax.data.dataset import Examples
from wscat_jax.evaluation.ledger import Ledger, Measure, OnProgress
from wscat_jax.utils.pixels import to_float

BATCHES_PER_SAVE = 8

# `attack(key, logits_fn, images, labels, epsilon=...)`, as the library's are called. It runs under
# `jit`, with one key for each image and one `epsilon` [B, 1, 1, 1].
PureAttack = Callable[..., Array]
Survive = Callable[[search.Problem, OnProgress], np.ndarray]  # Which images stay correct.
OnOutcomes = Callable[[np.ndarray], object]

PGD = functools.partial(attacks.pgd, unroll=False)  # Twenty steps written out are slow to compile.
CW = functools.partial(attacks.cw, unroll=False)


class Evaluator:
    """An image counts as robust if it is classified correctly both clean and attacked.

    While AutoAttack runs, `on_autoattack` gets its outcomes for the first images, as they finish.
    """

    def __init__(
        self,
        logits_fn: LogitsFn,
        examples: Examples,
        *,
        epsilon: float,
        seed: int,
        batch_size: int | None = None,
        ledger: Ledger | None = None,
        on_autoattack: OnOutcomes = lambda survivors: None,
    ) -> None:
        self.model, self.examples, self.epsilon = logits_fn, examples, epsilon
        self.key, self.ledger = jax.random.key(seed), ledger or Ledger()
        self.batcher = Batcher(logits_fn, examples.images.shape[1:], batch_size)
        self._batch_rows = self.batcher.sizes[0] * self.batcher.at_once
        self._on_autoattack = on_autoattack
        self._searches = ensemble.standard_searches(examples.images.shape[1:])

    @functools.cached_property
    def logits(self) -> np.ndarray:
        def measure(rows: slice, on_progress: OnProgress) -> np.ndarray:
            problem = self._pose(rows, 0.0)
            return self.batcher.map(search.judge, (problem, problem.images))[1]

        return self._column("natural", len(self.examples.labels), measure)

    def natural(self) -> np.ndarray:
        return threat.is_correct(self.logits, self.examples.labels)

    def robust(
        self, name: str, attack: PureAttack, size: int | None = None, scale: float = 1.0
    ) -> np.ndarray:
        """Which of the first images survive `attack` at `scale` times ε."""

        def survive(problem: search.Problem, on_progress: OnProgress) -> np.ndarray:
            points = self.batcher.map(on_problem(attack), problem)
            return ~self.batcher.map(search.judge, (problem, points))[0]

        name = name if scale == 1 else f"{name} at {scale:g} epsilon"
        alive = self.natural()[:size]
        return self._column(name, len(alive), self._survivors(survive, alive, scale * self.epsilon))

    def member(self, name: str, size: int | None = None) -> np.ndarray:
        """Which of the first images survive one member of AutoAttack alone."""
        return self._in_turn(name, {name: name}, size, lambda survivors: None)[name]

    def autoattack(self, size: int | None = None) -> dict[str, np.ndarray]:
        """The survivors after each member. The last are AutoAttack's."""
        columns = {member: f"autoattack: {member}" for member in self._searches}
        return self._in_turn("autoattack", columns, size, self._on_autoattack)

    def attacked_images(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The first images under PGD, and their logits."""
        problem = self._pose(slice(0, size), self.epsilon)
        points = self.batcher.map(on_problem(PGD), problem)
        return points, self.batcher.map(search.judge, (problem, points))[1]

    def slopes(self, size: int) -> checks.Slopes:
        """Of the cross-entropy, at the first images."""

        def measure(rows: slice, on_progress: OnProgress) -> np.ndarray:
            images, labels = self.examples.take(rows)
            examine = checks.examiner(losses.cross_entropy)
            return np.stack(self.batcher.map(examine, (to_float(images), labels))[1], axis=1)

        return checks.Slopes(*self._column("gradients", size, measure).T)

    def images_by_ascent(self, attack: PureAttack, broken: np.ndarray) -> np.ndarray:
        """The first images, of which those that are `broken` are attacked once more."""
        return self._images(broken, lambda problem: self.batcher.map(on_problem(attack), problem))

    def images_by_search(self, member: str, broken: np.ndarray) -> np.ndarray:
        """Likewise, for a member of AutoAttack. It stops early, since all of them break."""
        searching = self._searches[member]
        return self._images(broken, lambda problem: search.run(searching, self.batcher, problem)[0])

    def is_correct_on(self, points: np.ndarray) -> np.ndarray:
        """For `points` in place of the first images."""
        problem = self._pose(slice(0, len(points)), self.epsilon)
        logits = self.batcher.map(search.judge, (problem, points))[1]
        return threat.is_correct(logits, problem.labels)

    def _images(
        self, broken: np.ndarray, attack: Callable[[search.Problem], np.ndarray]
    ) -> np.ndarray:
        """The ledger keeps no images. But each has its own randomness, so an attack repeats."""

        def measure(rows: slice, on_progress: OnProgress) -> np.ndarray:
            problem = self._pose(rows, self.epsilon)
            if broken[rows].any():
                problem.images[broken[rows]] = attack(take(problem, broken[rows]))
            return problem.images

        return Ledger().column("", len(broken), -(-len(broken) // jax.process_count()), measure)

    def _column(self, name: str, size: int, measure: Measure) -> np.ndarray:
        """Few images are cut finer, so that every host gets some."""
        chunk = min(BATCHES_PER_SAVE * self._batch_rows, -(-size // jax.process_count()))
        return self.ledger.column(name, size, chunk, measure)

    def _pose(self, rows: slice, epsilon: float) -> search.Problem:
        images, labels = self.examples.take(rows)
        return search.pose(self.key, to_float(images), labels, epsilon, rows.start)

    def _in_turn(
        self,
        title: str,
        columns: dict[str, str],
        size: int | None,
        on_finished: OnOutcomes,
    ) -> dict[str, np.ndarray]:
        """Runs members of AutoAttack, each on the survivors of the one before it.

        A member takes one batch of survivors as soon as so many wait for it. So batches are full,
        a stop loses the work of one member on one batch, and the first images are finished first.

        Args:
            title: of the progress bar.
            columns: the members in their order, each with its column of the ledger.
            size: how many of the first images to attack.
            on_finished: gets the last member's survivors, each time that it has done more images.
        """
        natural, stages, length = self.natural()[:size], {}, self.ledger.length
        *_, last = columns.values()
        with self.ledger.bar(title, list(columns.values()), len(natural)) as on_progress:
            while True:
                alive, finished = natural, length(last)
                for member, name in columns.items():
                    start = min(length(name), len(alive))
                    end = start + self._ready(alive[start:], len(alive) == len(natural))
                    measure = self._survivors(self._searcher(member), alive, self.epsilon)
                    chunk = -(-(end - start) // jax.process_count())
                    alive = self.ledger.extend(name, end, chunk, measure, on_progress)
                    stages[member] = alive
                if len(alive) > finished:
                    on_finished(alive)
                if len(alive) == len(natural):
                    return stages

    def _ready(self, waiting: np.ndarray, is_last: bool) -> int:
        """How many of the `waiting` images to take, so that their survivors fill one batch."""
        rows, wanted = np.flatnonzero(waiting), self._batch_rows * jax.process_count()
        return int(rows[wanted]) if len(rows) > wanted else len(waiting) if is_last else 0

    def _searcher(self, member: str) -> Survive:
        searching = self._searches[member]
        return lambda problem, tell: search.run(searching, self.batcher, problem, tell)[1]

    def _survivors(self, survive: Survive, alive: np.ndarray, epsilon: float) -> Measure:
        """Attacks only the images that are `alive`."""

        def measure(rows: slice, on_progress: OnProgress) -> np.ndarray:
            survivors = alive[rows].copy()
            if epsilon == 0 or not survivors.any():
                return survivors
            problem = take(self._pose(rows, epsilon), survivors)
            weight = len(survivors) / len(problem.labels)
            survivors[alive[rows]] = survive(problem, lambda n: on_progress(n * weight))
            return survivors

        return measure


def validate(
    logits_fn: LogitsFn, examples: Examples, *, epsilon: float | None, seed: int, batch_size: int
) -> dict[str, float]:
    """An epoch's figures, in percent: natural accuracy and, with an `epsilon`, CW's."""
    judged = Evaluator(logits_fn, examples, epsilon=epsilon or 0, seed=seed, batch_size=batch_size)
    flags = {"val_natural": judged.natural()}
    if epsilon is not None:
        flags["val_cw"] = judged.robust("cw", CW)
    return {name: 100 * float(correct.mean()) for name, correct in flags.items()}


def coupled_batch_size(image_shape: tuple[int, ...]) -> int:
    """For NRF and the theory, whose figures depend on the batch, and which run on one device.

    It is the paper's 128 up to 64×64 pixels. Larger images take no more memory than those.
    """
    return int(np.clip(128 * 64**2 // (image_shape[0] * image_shape[1]), 2, 128))


@functools.cache  # The same function each time, so that it is compiled once.
def on_problem(attack: PureAttack) -> Callable[[LogitsFn, search.Problem], Array]:
    return lambda logits_fn, problem: attack(
        problem.keys(), logits_fn, problem.images, problem.labels, epsilon=problem.epsilon
    )
