"""Measures a random model: its chance of a right answer, for an attacker who cannot see the draw.

Each test image has one fresh draw of the model's randomness, which no attack ever gets. The clean
image and each attack's point are all scored on that draw. An attack that is judged on its own
draws would look too strong, since some of them go wrong by luck alone.

For the same reason, an image does not have to be right under several attacks at once, or clean as
well. Each of those would be another try at the same draw. So every attack takes every image, and
the robust accuracy is that under the strongest single attack.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from wscat_jax.attacks import diagnostics
from wscat_jax.attacks.criteria import is_correct
from wscat_jax.attacks.random_model import RandomModel
from wscat_jax.attacks.search import AttackBatch
from wscat_jax.evaluation import headline, scores
from wscat_jax.evaluation.cache import OnProgress
from wscat_jax.evaluation.columns import ColumnKey
from wscat_jax.evaluation.evaluator import Evaluator
from wscat_jax.results import Gate, Headline

ENSEMBLE = "autoattack_rand"
SCORING_STREAM = 2**31  # Is folded into an image's key, to give one that no attack has used.
NUM_TRIED_IMAGES = 64  # The model is tried on this many images, to see whether it is random.

NOT_RANDOM = (
    "The model gave the same logits on every draw. If it is not random, leave eval.eot_samples "
    "out, since the standard AutoAttack is stronger and quicker."
)


@dataclasses.dataclass
class RandomEvaluator(Evaluator):
    """An `Evaluator` whose batcher runs a `RandomModel`."""

    logits_entry = "natural on a fresh draw"

    @property
    def num_draws(self) -> int:
        """How many draws each gradient averages."""
        return cast(RandomModel, self.batcher.logits_fn).num_draws

    @functools.cached_property
    def is_attacked(self) -> np.ndarray:
        """Whether the attacks take each image, which they all do."""
        return np.ones(len(self.rows), bool)

    def logits_at(self, batch: AttackBatch, points: np.ndarray) -> np.ndarray:
        """Returns the logits for the `points`, each on the fresh draw of its image."""
        return self.batcher.map(_fresh_logits, (batch, points))

    def robust(self, name: str, size: int | None = None, scale: float = 1) -> np.ndarray:
        """Returns whether the model is right on each of the first `size` images, once attacked."""
        if scale * self.threat.epsilon == 0:
            return self.natural[:size]
        return super().robust(name, size, scale)

    def column_keys(self, name: str, scale: float = 1) -> dict[str, ColumnKey]:
        """Returns the key of an attack's one column, which says how many draws it averaged."""
        return {name: ColumnKey(name, scale=scale, num_draws=self.num_draws)}

    def columns(self) -> dict[ColumnKey, np.ndarray]:
        """Returns the cached outcomes at ε of each built-in or requested attack, and runs none."""
        columns = {}
        for name in self.bounded_attacks():
            (key,) = self.column_keys(name).values()
            columns[key] = self.cache.saved(key.stored_name)[: len(self.rows)]
        return columns

    def robustness(self) -> headline.Robustness:
        """Returns the lowest accuracy under an attack that has taken all the images.

        It counts as measured if the `rand` version of AutoAttack has, and else as an upper bound.
        """
        complete = {}
        for key, column in self.columns().items():
            if len(column) == len(self.rows):
                complete[key.attack] = column
        lowest = min([*complete.values(), self.natural], key=np.sum)
        summary = Headline(
            kind="measured" if ENSEMBLE in complete else "upper bound",
            attacks=list(complete),
            num_survivors=int(lowest.sum()),
            num_in_sample=0,
            sample_margins=[0.0, 0.0],
        )
        return headline.Robustness(
            worst_case=scores.score({"natural": self.natural, "robust": lowest}),
            headline=summary,
            robust=lowest.astype(float),
            unbroken=lowest,
        )

    def decide_gate(self, threshold: float) -> Gate:
        """Runs the `rand` version on all the images, and says whether it leaves `threshold` %."""
        self.robust(ENSEMBLE)
        accuracy = self.robustness()["worst_case"].accuracy["robust"]
        reason = (
            f"the model is right on {accuracy:.2f}% of the {len(self.rows)} test images under the "
            "strongest attack"
        )
        return Gate(threshold=threshold, passed=accuracy >= threshold, reason=reason)

    def randomness_warnings(self) -> list[str]:
        """Returns a warning if the first images' fresh draws equal the mean of other draws."""
        batch = self.batch(slice(NUM_TRIED_IMAGES))
        mean_logits = super().logits_at(batch, batch.images)
        is_fixed = diagnostics.logits_agree(mean_logits, self.logits[: len(mean_logits)])
        return [NOT_RANDOM] if is_fixed else []

    def _points(
        self, stages: Mapping[str, np.ndarray], rows: slice, on_progress: OnProgress
    ) -> np.ndarray:
        """Returns the attack's point for each of the `rows`, whether or not it succeeded."""
        (name,) = stages
        points, _ = self._run(name, self.batch(rows), on_progress)
        return points

    def _run(self, name: str, batch: AttackBatch, on_progress: OnProgress) -> Any:
        """Runs one attack, and returns its points and whether each is right on a fresh draw."""
        points, _ = super()._run(name, batch, on_progress)
        return points, is_correct(self.logits_at(batch, points), batch.labels)


def _fresh_logits(model: RandomModel, candidates: tuple[AttackBatch, Array]) -> Array:
    """Returns each point's logits on a draw that depends only on the seed and its image's id."""
    batch, points = candidates
    keys = jax.vmap(jax.random.fold_in, (0, None))(batch.keys(), np.uint32(SCORING_STREAM))
    with jax.default_matmul_precision("float32"):
        return model.draw(points, keys)
