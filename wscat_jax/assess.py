"""Measures a trained classifier as one config asks: the results, and what the report draws."""

import functools
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from wscat_jax import files, metrics, nrf, scores, theory
from wscat_jax.attacks.batching import Batcher
from wscat_jax.config import attack_names
from wscat_jax.data.augment import to_float
from wscat_jax.data.dataset import UNLABELED, Examples
from wscat_jax.evaluate import ASCENTS, Evaluator, Ledger, OnProgress
from wscat_jax.models import Classifier
from wscat_jax.prepare import Data
from wscat_jax.report import Exhibits
from wscat_jax.workdir import Workdir

EPSILON_SCALES = (0, 0.25, 0.5, 0.75, 1, 1.5, 2)


class Assessment:
    def __init__(
        self, config: ConfigDict, data: Data, classifier: Classifier, workdir: Workdir
    ) -> None:
        self._config, self._data, self._workdir = config, data, workdir
        self._classifier = jax.device_put(classifier)
        self._key = jax.random.key(config.seed)
        test = data.test
        subject = files.fingerprint([*jax.tree.leaves(classifier), *test])
        self._test = test.take(slice(config.eval.num_images or None))
        self._sample = self._test.take(slice(config.eval.num_report_images))
        self._evaluator = Evaluator(
            self._classifier,
            self._test,
            epsilon=config.epsilon,
            seed=config.seed,
            batch_size=config.eval.batch_size,
            ledger=Ledger(workdir.evaluation, subject),
        )

    def results(self) -> dict[str, Any]:
        evaluator, labels = self._evaluator, self._test.labels
        slow_size = len(labels[: self._config.eval.num_slow_images or None])
        outcomes, stages = {"natural": evaluator.natural()}, {}
        extras: dict[str, Any] = {}
        for name in attack_names(self._config):
            if name == "autoattack":
                stages = evaluator.autoattack(slow_size)
                outcomes[name] = stages["square"]
                extras["autoattack_stages"] = {k: scores.percent(v) for k, v in stages.items()}
            elif name == "nrf":
                distances = self._nrf_distances(slow_size)
                outcomes[name] = np.isinf(distances) & outcomes["natural"][:slow_size]
                moved = distances[np.isfinite(distances) & (distances > 0)]
                extras["nrf_distance"] = float(moved.mean()) if len(moved) else None
            else:
                outcomes[name] = evaluator.robust(name, None if name in ASCENTS else slow_size)
        flat = evaluator.zero_gradients(len(self._sample.labels))
        return {
            **scores.summarize(outcomes, labels, len(self._classifier.class_names)),
            **extras,
            "class_names": self._classifier.class_names,
            "epsilon_curve": self._epsilon_curve(),
            "theory": self._theory(),
            "warnings": scores.diagnose(evaluator.logits, labels, flat, outcomes, stages),
        }

    def exhibits(self) -> Exhibits:
        clean, labels = to_float(self._sample.images), self._sample.labels
        attacked, attacked_logits = self._evaluator.attacked_images(len(labels))
        batcher = Batcher(self._classifier, clean.shape[1:], self._config.eval.batch_size)
        pseudo_labels = self._workdir.pseudo_labels
        return Exhibits(
            history=metrics.read(self._workdir.metrics),
            labels=labels,
            images=(clean, attacked),
            logits=(self._evaluator.logits[: len(labels)], attacked_logits),
            features=(batcher.map(_features, clean), batcher.map(_features, attacked)),
            pseudo_probabilities=(
                files.read_arrays(pseudo_labels)["probabilities"]
                if pseudo_labels.exists()
                else None
            ),
        )

    def _nrf_distances(self, size: int) -> np.ndarray:
        def measure(rows: slice, on_progress: OnProgress) -> np.ndarray:
            images, labels = self._test.take(rows)
            key = jax.random.fold_in(self._key, rows.start)
            return np.asarray(nrf.attack(key, self._classifier, to_float(images), labels)[1])

        # NRF depends on how the images fall into batches, so each size is a column of its own.
        return self._evaluator.ledger.column(f"nrf on {size}", size, nrf.BATCH_SIZE, measure)

    def _epsilon_curve(self) -> dict[str, Any]:
        epsilon, size = self._config.epsilon, len(self._sample.labels)
        scales = [scale for scale in EPSILON_SCALES if scale * epsilon <= 1]
        robust = functools.partial(self._evaluator.robust, "pgd", size)
        return {
            "num_images": size,
            "epsilon": [scale * epsilon for scale in scales],
            "pgd": [scores.percent(robust(scale)) for scale in scales],
        }

    def _theory(self) -> dict[str, Any]:
        config, train, split = self._config, self._data.dataset.train, self._data.split

        def sample(*rows: np.ndarray) -> Examples:
            shuffled = np.random.default_rng(config.seed).permutation(np.concatenate(rows))
            return train.take(shuffled[: len(self._sample.labels)])

        both = sample(split.labeled, split.unlabeled)
        return theory.estimate(
            self._key,
            self._classifier,
            labeled=sample(split.labeled),
            train=both._replace(labels=np.full_like(both.labels, UNLABELED)),
            test=self._sample,
            epsilon=config.epsilon,
            beta=config.train.beta,
            temperature=config.train.temperature,
        )


def _features(classifier: Classifier, images: jax.Array) -> jax.Array:
    return classifier.head(classifier.feature_map(images))[1]
