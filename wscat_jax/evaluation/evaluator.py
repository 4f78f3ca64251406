"""Runs attacks over a set of images, on all hosts, and records which images stay correct."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from wscat_jax import losses
from wscat_jax.attacks import diagnostics, search, variants
from wscat_jax.attacks.criteria import is_correct
from wscat_jax.attacks.registry import ATTACKS, Attack, bounded_names
from wscat_jax.attacks.threat import Threat
from wscat_jax.data.dataset import Examples
from wscat_jax.evaluation.cache import EvalCache, OnProgress
from wscat_jax.evaluation.columns import CUSTOM_PREFIX, ColumnKey, custom_key
from wscat_jax.runtime import hosts
from wscat_jax.runtime.batching import Batcher, take
from wscat_jax.runtime.tracing import LogitsFn
from wscat_jax.utils.pixels import as_floats

BATCHES_PER_SAVE = 8  # For the quick attacks. The slow ones save after every batch.
NUM_RECHECKED = 16  # The cached logits of this many images are computed again, as a check.

# NRF and the theory take the paper's batch size, for images of up to this many pixels.
COUPLED_BATCH_SIZE = 128
COUPLED_MAX_PIXELS = 64 * 64


@dataclasses.dataclass
class Evaluator:
    """Attacks images in one fixed order, and keeps the outcomes in a cache.

    Every sample is the first n images of that order, and every array that is returned is in
    that order. An image counts as robust if it is classified correctly both clean and attacked.

    Attributes:
        batcher: runs the model.
        examples: the labels, and the images as uint8 or as floats within the threat's bounds.
        threat: the limits on the attacks.
        seed: fixes the attacks' randomness.
        cache: keeps the outcomes, so that no image is attacked twice.
        attacks: the attacks that were asked for. Any other is looked up by its name.
        order: the rows of the examples to take. With None, all are taken in turn.
    """

    batcher: Batcher
    examples: Examples
    threat: Threat
    seed: int = 0
    cache: EvalCache = dataclasses.field(default_factory=EvalCache)
    attacks: Mapping[str, Attack] = dataclasses.field(default_factory=dict)
    order: np.ndarray | None = None
    logits_entry = "natural"  # The cache's column for the logits of the clean images.

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """The rows of the examples that are measured, in their order."""
        return np.arange(len(self.examples.labels)) if self.order is None else self.order

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """The labels of the measured images."""
        return self.examples.labels[self.rows]

    @functools.cached_property
    def logits(self) -> np.ndarray:
        """The model's logits [N, K] for the clean images."""

        def measure(rows: slice, on_progress: OnProgress) -> np.ndarray:
            batch = self.batch(rows)
            return self.logits_at(batch, batch.images)

        size = len(self.rows)
        chunk = min(BATCHES_PER_SAVE * self.batcher.capacity, _per_host(size))
        return self.cache.column(self.logits_entry, size, chunk, measure)

    @functools.cached_property
    def natural(self) -> np.ndarray:
        """Whether each clean image is classified correctly."""
        return is_correct(self.logits, self.labels)

    @functools.cached_property
    def is_attacked(self) -> np.ndarray:
        """Whether the attacks take each image. One that is wrong already needs no attack."""
        return self.natural

    def drop_outdated_cache(self) -> None:
        """Empties the cache, unless the model still gives the cached logits for the first images.

        This compares every logit of some real images, and so can see a change of the model that
        the cache's identity does not show.
        """
        cached = self.cache.saved(self.logits_entry)[: min(NUM_RECHECKED, len(self.rows))]
        if len(cached):
            batch = self.batch(slice(len(cached)))
            if not diagnostics.logits_agree(cached, self.logits_at(batch, batch.images)):
                self.cache.clear()

    def attack(self, name: str) -> Attack:
        """Returns the requested attack of this name, or else the one that the name describes."""
        if name in self.attacks:
            return self.attacks[name]
        return variants.by_name(name, self.threat)

    def bounded_attacks(self) -> list[str]:
        """Returns the names of the built-in and the requested attacks that keep within ε."""
        return bounded_names({**ATTACKS, **self.attacks})

    def shared_capacity(self) -> int:
        """Returns how many images every host can work on at once. Every host must call it.

        A host's own capacity depends on its free memory, and halves whenever that runs out.
        """
        return hosts.smallest(self.batcher.capacity)

    def batch(self, rows: slice, scale: float = 1) -> search.AttackBatch:
        """Returns a slice of the measured images as a batch to attack at `scale` times ε.

        An image's randomness follows from its row in the examples, so it is the same in any order.
        """
        ids = self.rows[rows]
        images, labels = self.examples.take(ids)
        images = as_floats(images)
        threat = dataclasses.replace(self.threat, epsilon=scale * self.threat.epsilon)
        return search.make_batch(jax.random.key(self.seed), images, labels, threat, ids)

    def logits_at(self, batch: search.AttackBatch, points: np.ndarray) -> np.ndarray:
        """Returns the model's logits for the `points`, one for each image of the batch."""
        _, logits = self.batcher.map(search.is_adversarial, (batch, points))
        return logits

    def robust(self, name: str, size: int | None = None, scale: float = 1) -> np.ndarray:
        """Returns whether each of the first `size` images survives an attack at `scale` times ε."""
        *_, after_last_member = self.stages(name, size, scale).values()
        return after_last_member

    def stages(
        self,
        name: str,
        size: int | None = None,
        scale: float = 1,
        on_finished: Callable[[np.ndarray], object] = lambda survivors: None,
    ) -> dict[str, np.ndarray]:
        """Runs an attack, and returns for each of its members which images are left after it.

        An attack that is no ensemble is its own only member. A member takes the survivors of the
        one before it as soon as they fill its batches. So a stop loses little work, and the first
        images are finished first. Images that the cache has are not attacked again.

        Args:
            name: the attack.
            size: how many images to take. With None, all are taken.
            scale: the multiple of ε to attack at.
            on_finished: is called with the last member's survivors so far, each time that this
                member has done more images.
        """
        batches_per_host = 1 if self.attack(name).slow else BATCHES_PER_SAVE
        is_attacked = self.is_attacked[:size]
        keys = self.column_keys(name, scale)
        title = ColumnKey(name, scale=scale).title
        stored_names = [key.stored_name for key in keys.values()]
        with self.cache.bar(title, stored_names, len(is_attacked)) as on_progress:
            while True:
                num_per_round = jax.process_count() * batches_per_host * self.shared_capacity()
                num_finished = self.num_finished(name, scale)
                stages = {}
                alive = is_attacked
                for member, key in keys.items():
                    is_complete = len(alive) == len(is_attacked)
                    alive = self._advance(key, alive, num_per_round, is_complete, on_progress)
                    stages[member] = alive
                if len(alive) > num_finished:
                    on_finished(alive)
                if len(alive) == len(is_attacked):
                    return stages

    def adversarial_images(self, name: str, size: int) -> np.ndarray:
        """Returns the first `size` images: adversarial if the attack broke them, and else clean.

        The cache holds no images, so the broken ones are attacked again. The attack repeats
        exactly, because each image has its own randomness.
        """
        measure = functools.partial(self._points, self.stages(name, size))
        # A temporary cache shares the work out among the hosts, and joins their images.
        return EvalCache().column(name, size, _per_host(size), measure)

    def column_keys(self, name: str, scale: float = 1) -> dict[str, ColumnKey]:
        """Returns the key of the cache's column for each member of an attack, in their order.

        An attack that is no ensemble is its own only member.
        """
        members = self.attack(name).members
        if not members:
            return {name: ColumnKey(name, scale=scale)}
        return {member: ColumnKey(name, member, scale) for member in members}

    def num_finished(self, name: str, scale: float = 1) -> int:
        """Returns how many images the cache has for an attack, or for an ensemble's last member."""
        *_, last_key = self.column_keys(name, scale).values()
        return self.cache.length(last_key.stored_name)

    def columns(self) -> dict[ColumnKey, np.ndarray]:
        """Returns the cached outcomes at ε of every attack that keeps within ε, and runs none.

        They may come from this evaluation or from an earlier one, and a column may be empty. An
        ensemble that is built in or was requested also has a column as a whole, which is the same
        as that of its last member.
        """
        columns = {}
        for stored_name in self.cache.names(CUSTOM_PREFIX):
            columns[custom_key(stored_name)] = self.cache.saved(stored_name)
        for name in self.bounded_attacks():
            for key in self.column_keys(name).values():
                columns[key] = self.cache.saved(key.stored_name)
                columns[ColumnKey(name)] = columns[key]
        return {key: column[: len(self.natural)] for key, column in columns.items()}

    def restart(self, name: str) -> None:
        """Makes a single attack run anew. The images that it has broken so far stay broken."""
        (key,) = self.column_keys(name).values()
        # Each restart adds one name with this prefix, so no earlier run has this number.
        number = len(self.cache.names(key.stored_name))
        self.cache.rename(key.stored_name, key._replace(earlier_run=number).stored_name)

    def _points(
        self, stages: Mapping[str, np.ndarray], rows: slice, on_progress: OnProgress
    ) -> np.ndarray:
        """Returns the images in `rows`, each attacked again by the member that has broken it."""
        batch = self.batch(rows)
        images = batch.images.copy()
        alive_before = self.natural[rows]
        for member, alive in stages.items():
            is_broken = alive_before & ~alive[rows]
            if is_broken.any():
                images[is_broken], _ = self._run(member, take(batch, is_broken), on_progress)
            alive_before = alive[rows]
        return images

    def _advance(
        self,
        key: ColumnKey,
        alive: np.ndarray,
        num_wanted: int,
        is_complete: bool,
        on_progress: OnProgress,
    ) -> np.ndarray:
        """Attacks the next images of one column, and returns the column as far as it then goes.

        Args:
            key: the column.
            alive: whether each image has survived the members before this one, as far as those
                have got.
            num_wanted: how many survivors to attack. If fewer are waiting, none is attacked.
            is_complete: whether `alive` has all the images, so that even a few are attacked.
            on_progress: is called with the work just done, in images.
        """
        start = min(self.cache.length(key.stored_name), len(alive))
        count = _num_ready(alive[start:], num_wanted, is_complete)
        measure = functools.partial(self._attack_rows, key, alive)
        return self.cache.extend(
            key.stored_name, start + count, _per_host(count), measure, on_progress
        )

    def _attack_rows(
        self, key: ColumnKey, alive: np.ndarray, rows: slice, on_progress: OnProgress
    ) -> np.ndarray:
        """Attacks those of the `rows` that are `alive`, and returns which of the rows survive."""
        survivors = alive[rows].copy()
        radius = key.scale * self.threat.epsilon
        if radius == 0 or not survivors.any():
            return survivors
        batch = take(self.batch(rows, key.scale), survivors)
        rows_per_image = 1 / survivors.mean()  # The progress bar also counts the skipped rows.
        _, is_robust = self._run(
            key.member or key.attack,
            batch,
            lambda num_images: on_progress(num_images * rows_per_image),
        )
        survivors[alive[rows]] = is_robust
        return survivors

    def _run(self, name: str, batch: search.AttackBatch, on_progress: OnProgress) -> Any:
        """Runs a single attack, and returns its images and whether each is still correct."""
        return self.attack(name).run(self.batcher, batch, on_progress)


def measure_gradients(batcher: Batcher) -> diagnostics.Measure:
    """Returns a function from `(images, labels)` to logits and the cross-entropy's gradient norms.

    The identity, the check of the model and the forecast share this one compiled program. For a
    model that cannot be differentiated, the norms are 0.
    """
    if not batcher.gradient_error:
        step = diagnostics.logits_and_grad_norms(losses.cross_entropy)
        return functools.partial(batcher.map, step)

    def measure(images_and_labels: tuple[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
        logits, _ = batcher.map(diagnostics.logits_and_grad_norms(None), images_and_labels)
        return logits, np.zeros(len(logits), np.float32)

    return measure


def validate(
    logits_fn: LogitsFn, examples: Examples, *, threat: Threat | None, seed: int, batch_size: int
) -> dict[str, float]:
    """Returns a model's accuracies on validation images during training, in percent.

    "val_natural" is the clean accuracy. With a `threat`, "val_cw" is the accuracy under CW.
    """
    batcher = Batcher(logits_fn, examples.images.shape[1:], batch_size)
    evaluator = Evaluator(batcher, examples, threat or Threat(0.0), seed)
    outcomes = {"val_natural": evaluator.natural}
    if threat:
        outcomes["val_cw"] = evaluator.robust("cw")
    return {name: 100 * float(correct.mean()) for name, correct in outcomes.items()}


def coupled_batch_size(image_shape: tuple[int, ...]) -> int:
    """Returns the batch size of NRF and the theory, whose figures depend on the batch.

    It is the paper's 128 up to 64×64 pixels. Larger images get a batch of no more memory than that.
    """
    height, width = image_shape[:2]
    size = COUPLED_BATCH_SIZE * COUPLED_MAX_PIXELS // (height * width)
    return int(np.clip(size, 2, COUPLED_BATCH_SIZE))


def _num_ready(alive: np.ndarray, num_wanted: int, is_complete: bool) -> int:
    """Returns how many of the waiting images to take, so that `num_wanted` of them are `alive`.

    Unless more than that are alive, it returns 0 to wait for further images, or takes them all if
    `is_complete` says that no further ones will come.
    """
    rows = np.flatnonzero(alive)
    if len(rows) > num_wanted:
        return int(rows[num_wanted])
    return len(alive) if is_complete else 0


def _per_host(count: int) -> int:
    """Returns each host's share of this many images, rounded up."""
    return math.ceil(count / jax.process_count())
