"""Runs attacks over a set of images, on all hosts, and says of each whether it stays correct."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from wscat_jax import losses
from wscat_jax.attacks import diagnostics, search, variants
from wscat_jax.attacks.criteria import is_correct
from wscat_jax.attacks.registry import ATTACKS, Attack, bounded
from wscat_jax.attacks.threat import Threat
from wscat_jax.data.dataset import Examples
from wscat_jax.evaluation.cache import EvalCache, OnProgress
from wscat_jax.runtime import hosts
from wscat_jax.runtime.batching import Batcher, take
from wscat_jax.runtime.tracing import LogitsFn
from wscat_jax.utils.pixels import to_float

BATCHES_PER_SAVE = 8  # For the quick attacks. The slow ones save after every batch.
NUM_RECHECKED = 16  # Images whose cached logits are computed again.
OTHER = "attack "  # Begins the cache's columns of the attacks that are not in the table.


@dataclasses.dataclass
class Evaluator:
    """Measures images in one order, so that every sample is the first so many of them.

    An image counts as robust if it is classified correctly both clean and attacked. All that it
    returns is in the order of its `rows`.
    """

    batcher: Batcher
    examples: Examples  # The images are uint8, or floats within the threat's bounds.
    threat: Threat
    seed: int = 0
    cache: EvalCache = dataclasses.field(default_factory=EvalCache)
    attacks: Mapping[str, Attack] = dataclasses.field(default_factory=dict)  # Those asked for.
    order: np.ndarray | None = None  # The rows of the examples to take. By default, all in turn.

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """Returns the rows of the examples that are measured, in their order."""
        return np.arange(len(self.examples.labels)) if self.order is None else self.order

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """Returns the labels of those rows."""
        return self.examples.labels[self.rows]

    def drop_outdated_cache(self) -> None:
        """Empties the cache, unless the model still gives the logits that it holds.

        This sees every logit of some real images, and also guards a cache whose identity is of an
        earlier release and saw only noise.
        """
        saved = self.cache.saved("natural")[: min(NUM_RECHECKED, len(self.rows))]
        if len(saved):
            batch = self.batch(slice(len(saved)))
            if not diagnostics.agree(saved, self.logits_at(batch, batch.images)):
                self.cache.clear()

    def attack(self, name: str) -> Attack:
        return self.attacks.get(name) or variants.by_name(name, self.threat)

    def shared_capacity(self) -> int:
        """Returns how many images every host can work on at once. Every host must call it.

        A host's own capacity depends on its free memory, and halves whenever that runs out.
        """
        return hosts.smallest(self.batcher.capacity)

    def column_names(self, name: str, scale: float = 1) -> dict[str, str]:
        """The cache's column for each member of the attack `name`, at `scale` times ε."""
        column = OTHER * (name not in ATTACKS) + _title(name, scale)
        members = self.attack(name).members
        return {member: f"{column}: {member}" for member in members} or {name: column}

    @functools.cached_property
    def logits(self) -> np.ndarray:
        def measure(rows: slice, on_progress: OnProgress) -> np.ndarray:
            batch = self.batch(rows)
            return self.logits_at(batch, batch.images)

        size = len(self.rows)
        chunk = min(BATCHES_PER_SAVE * self.batcher.capacity, _per_host(size))
        return self.cache.column("natural", size, chunk, measure)

    @functools.cached_property
    def natural(self) -> np.ndarray:
        return is_correct(self.logits, self.labels)

    def batch(self, rows: slice, scale: float = 1) -> search.AttackBatch:
        """Returns a part of the images. Each one's randomness is the same in any order."""
        ids = self.rows[rows]
        images, labels = self.examples.take(ids)
        images = to_float(images) if images.dtype == np.uint8 else images
        threat = dataclasses.replace(self.threat, epsilon=scale * self.threat.epsilon)
        key = jax.random.key(self.seed)
        return search.make_batch(key, images, labels, threat, ids)

    def logits_at(self, batch: search.AttackBatch, points: np.ndarray) -> np.ndarray:
        return self.batcher.map(search.is_adversarial, (batch, points))[1]

    def robust(self, name: str, size: int | None = None, scale: float = 1) -> np.ndarray:
        """Which of the first `size` images survive the attack `name` at `scale` times ε."""
        return [*self.stages(name, size, scale).values()][-1]

    def stages(
        self,
        name: str,
        size: int | None = None,
        scale: float = 1,
        on_finished: Callable[[np.ndarray], object] = lambda survivors: None,
    ) -> dict[str, np.ndarray]:
        """The survivors after each member of the attack. A plain attack is its own only member.

        A member takes the survivors of the one before it as soon as they fill its batches. So a
        stop loses little work, and the first images are finished first. Each time that the last
        member has done more images, `on_finished` gets its survivors.
        """
        attack, natural = self.attack(name), self.natural[:size]
        title, columns = _title(name, scale), self.column_names(name, scale)
        batches = jax.process_count() * (1 if attack.slow else BATCHES_PER_SAVE)
        last = list(columns.values())[-1]
        stages = {}
        with self.cache.bar(title, list(columns.values()), len(natural)) as on_progress:
            while True:
                wanted = batches * self.shared_capacity()
                alive, num_finished = natural, self.cache.length(last)
                for member, column in columns.items():
                    start = min(self.cache.length(column), len(alive))
                    count = _num_ready(alive[start:], wanted, len(alive) == len(natural))
                    measure = functools.partial(self._survivors, member, alive, scale)
                    alive = self.cache.extend(
                        column, start + count, _per_host(count), measure, on_progress
                    )
                    stages[member] = alive
                if len(alive) > num_finished:
                    on_finished(alive)
                if len(alive) == len(natural):
                    return stages

    def columns(self) -> dict[str, np.ndarray]:
        """What every attack within the threat has found so far, in this evaluation or an earlier.

        An ensemble has a column of its own, beside those of its members.
        """
        found = {
            name.removeprefix(OTHER): self.cache.saved(name) for name in self.cache.names(OTHER)
        }
        for name in bounded({**ATTACKS, **self.attacks}):
            for column in self.column_names(name).values():
                found[column.removeprefix(OTHER)] = found[name] = self.cache.saved(column)
        return {name: column[: len(self.natural)] for name, column in found.items()}

    def adversarial_images(self, name: str, size: int) -> np.ndarray:
        """The first images: adversarial where the attack broke them, and clean elsewhere.

        The cache holds no images. But each image has its own randomness, so an attack repeats.
        """
        stages = self.stages(name, size)

        def measure(rows: slice, on_progress: OnProgress) -> np.ndarray:
            batch, before = self.batch(rows), self.natural[rows]
            images = batch.images.copy()
            for member, alive in stages.items():
                if (broken := before & ~alive[rows]).any():
                    images[broken] = self._run(member, take(batch, broken), on_progress)[0]
                before = alive[rows]
            return images

        return EvalCache().column(name, size, _per_host(size), measure)

    def _survivors(
        self, member: str, alive: np.ndarray, scale: float, rows: slice, on_progress: OnProgress
    ) -> np.ndarray:
        """Attacks those of the `rows` that are `alive`."""
        survivors = alive[rows].copy()
        if scale * self.threat.epsilon and survivors.any():
            batch, weight = take(self.batch(rows, scale), survivors), 1 / survivors.mean()
            _, correct = self._run(member, batch, lambda n: on_progress(n * weight))
            survivors[alive[rows]] = correct
        return survivors

    def _run(self, member: str, batch: search.AttackBatch, on_progress: OnProgress) -> Any:
        return self.attack(member).run(self.batcher, batch, on_progress)


def measure_gradients(batcher: Batcher) -> diagnostics.Measure:
    """The identity, the check and the forecast share this one compiled program."""
    return functools.partial(batcher.map, diagnostics.logits_and_grad_norms(losses.cross_entropy))


def _title(name: str, scale: float) -> str:
    return name if scale == 1 else f"{name} at {scale:g} epsilon"


def validate(
    logits_fn: LogitsFn, examples: Examples, *, threat: Threat | None, seed: int, batch_size: int
) -> dict[str, float]:
    """An epoch's figures, in percent: natural accuracy and, with a `threat`, that under CW."""
    batcher = Batcher(logits_fn, examples.images.shape[1:], batch_size)
    evaluator = Evaluator(batcher, examples, threat or Threat(0.0), seed)
    outcomes = {"val_natural": evaluator.natural}
    if threat:
        outcomes["val_cw"] = evaluator.robust("cw")
    return {name: 100 * float(correct.mean()) for name, correct in outcomes.items()}


def coupled_batch_size(image_shape: tuple[int, ...]) -> int:
    """The batch size of NRF and the theory, whose figures depend on the batch.

    It is the paper's 128 up to 64×64 pixels. Larger images take no more memory than those.
    """
    return int(np.clip(128 * 64**2 // (image_shape[0] * image_shape[1]), 2, 128))


def _num_ready(alive: np.ndarray, wanted: int, is_last: bool) -> int:
    """How many of the waiting images to take, so that `wanted` of them are `alive`."""
    rows = np.flatnonzero(alive)
    return int(rows[wanted]) if len(rows) > wanted else len(alive) if is_last else 0


def _per_host(count: int) -> int:
    return -(-count // jax.process_count())
