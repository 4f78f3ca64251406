"""All that is measured of a trained classifier: its results, and what the report draws."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from wscat_jax.data.dataset import UNLABELED, Examples
from wscat_jax.data.prepared import Data
from wscat_jax.evaluation import diagnosis, scores, theory
from wscat_jax.evaluation.columns import ATTACKS
from wscat_jax.evaluation.evaluator import PGD, Evaluator
from wscat_jax.evaluation.ledger import Ledger
from wscat_jax.models.classifier import Classifier, logits_and_features
from wscat_jax.report import Exhibits
from wscat_jax.settings import EvalSettings
from wscat_jax.utils import files
from wscat_jax.utils.pixels import to_float

EPSILON_SCALES = (0, 0.25, 0.5, 0.75, 1, 1.5, 2)


class Evaluation:
    """One classifier on the test images. What the ledger at `path` holds is not measured again."""

    def __init__(
        self,
        classifier: Classifier,
        data: Data,
        settings: EvalSettings,
        path: Path,
        *,
        epsilon: float,
        seed: int,
    ) -> None:
        self._classifier, self._data = jax.device_put(classifier), data
        self._settings, self._seed = settings, seed
        self._ledger = Ledger(path, files.fingerprint([*jax.tree.leaves(classifier), *data.test]))
        test = data.test.take(slice(settings.num_images or None))
        self._sample = test.take(slice(settings.num_report_images))
        self._evaluator = Evaluator(
            self._classifier,
            test,
            epsilon=epsilon,
            seed=seed,
            batch_size=settings.batch_size,
            ledger=self._ledger,
        )

    def accuracies(self) -> dict[str, Any]:
        """Under each attack that was asked for, with the warnings that they give rise to."""
        evaluator, labels = self._evaluator, self._evaluator.examples.labels
        slow_size = len(labels[: self._settings.num_slow_images or None])
        outcomes: dict[str, np.ndarray] = {"natural": evaluator.natural()}
        extras: dict[str, Any] = {}
        for name in self._settings.attack_names:
            measure, slow = ATTACKS[name]
            if column := measure(evaluator, name, slow_size if slow else len(labels)):
                outcomes[name] = column.correct
                extras |= column.extras
        stages = evaluator.autoattack(slow_size) if "autoattack" in outcomes else {}
        flat = evaluator.zero_gradients(len(self._sample.labels))
        return {
            **scores.summarize(outcomes, labels, len(self._classifier.class_names)),
            **extras,
            "class_names": self._classifier.class_names,
            "baseline": scores.baseline(labels, self._classifier.class_names),
            "by_confidence": scores.by_confidence(evaluator.logits, outcomes["natural"]),
            "warnings": diagnosis.diagnose(evaluator.logits, labels, flat, outcomes, stages),
        }

    def leak_warnings(self) -> list[str]:
        return self._ledger.once("repeated images", lambda: self._data.leak_warnings)

    def epsilon_curve(self) -> dict[str, Any]:
        evaluator, size = self._evaluator, len(self._sample.labels)
        scales = [scale for scale in EPSILON_SCALES if scale * evaluator.epsilon <= 1]
        return {
            "num_images": size,
            "epsilon": [scale * evaluator.epsilon for scale in scales],
            "pgd": [scores.percent(evaluator.robust("pgd", PGD, size, scale)) for scale in scales],
        }

    def theory(self, beta: float, temperature: float) -> dict[str, Any]:
        train, split, size = self._data.dataset.train, self._data.split, len(self._sample.labels)
        numbers = {"epsilon": self._evaluator.epsilon, "beta": beta, "temperature": temperature}

        def sample(*rows: np.ndarray) -> Examples:
            shuffled = np.random.default_rng(self._seed).permutation(np.concatenate(rows))
            return train.take(shuffled[:size])

        def estimate() -> dict[str, Any]:
            both = sample(split.labeled, split.unlabeled)
            return theory.estimate(
                self._evaluator.key,
                self._classifier,
                labeled=sample(split.labeled),
                train=both._replace(labels=np.full_like(both.labels, UNLABELED)),
                test=self._sample,
                **numbers,
            )

        return self._ledger.once(f"theory on {size} at {list(numbers.values())}", estimate)

    def exhibits(self) -> Exhibits:
        evaluator, (pixels, labels) = self._evaluator, self._sample
        clean = to_float(pixels)
        attacked, attacked_logits = evaluator.attacked_images(len(labels))
        features = (evaluator.batcher.map(logits_and_features, x)[1] for x in (clean, attacked))
        return Exhibits(
            labels=labels,
            images=(clean, attacked),
            logits=(evaluator.logits[: len(labels)], attacked_logits),
            features=tuple(features),
            file_names=self._data.test_file_names(len(labels)),
            confusion=scores.confusion(
                evaluator.logits.argmax(axis=-1),
                evaluator.examples.labels,
                evaluator.logits.shape[-1],
            ),
        )
