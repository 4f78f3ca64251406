"""All that is measured of a trained classifier: its results, and what the report draws."""

import functools
import json
from typing import Any, cast

import jax
import numpy as np

from wscat_jax.data import sampling
from wscat_jax.data.dataset import UNLABELED, Examples, identities
from wscat_jax.data.prepared import Data
from wscat_jax.evaluation import diagnosis, scores, theory
from wscat_jax.evaluation.columns import ATTACKS, Column
from wscat_jax.evaluation.evaluator import PGD, Evaluator, OnOutcomes
from wscat_jax.evaluation.ledger import Ledger
from wscat_jax.evaluation.record import Record
from wscat_jax.models.classifier import Classifier, logits_and_features
from wscat_jax.report import Exhibits
from wscat_jax.settings import EvalSettings
from wscat_jax.utils import files
from wscat_jax.utils.pixels import to_float

EPSILON_SCALES = (0, 0.25, 0.5, 0.75, 1, 1.5, 2)


def subject(classifier: Classifier, data: Data) -> str:
    return files.fingerprint([*jax.tree.leaves(classifier), *data.test])


def conditions(classifier: Classifier, epsilon: float, seed: int) -> str:
    """What decides an attack's outcome, besides the `subject`."""
    network = classifier.network
    return json.dumps([float(epsilon), seed, network.architecture, network.mean, network.std])


class Evaluation:
    """One classifier on the test images. What the `ledger` holds is not measured again."""

    def __init__(
        self,
        classifier: Classifier,
        data: Data,
        settings: EvalSettings,
        ledger: Ledger,
        *,
        epsilon: float,
        seed: int,
        on_autoattack: OnOutcomes = lambda survivors: None,
    ) -> None:
        self._classifier, self._data = jax.device_put(classifier), data
        self._settings, self._seed, self._ledger = settings, seed, ledger
        test = data.test.take(slice(settings.num_images or None))
        self._sample = test.take(slice(settings.num_report_images))
        self._slow_size = len(test.labels[: settings.num_slow_images or None])
        self._evaluator = Evaluator(
            self._classifier,
            test,
            epsilon=epsilon,
            seed=seed,
            batch_size=settings.batch_size,
            ledger=ledger,
            on_autoattack=on_autoattack,
        )

    @functools.cached_property
    def _columns(self) -> dict[str, Column]:
        columns = {"natural": Column(self._evaluator.natural())}
        for name in self._settings.attack_names:
            size = self._slow_size if ATTACKS[name].slow else len(self._evaluator.examples.labels)
            if column := ATTACKS[name].measure(self._evaluator, name, size):
                columns[name] = column
        return columns

    def _bounded(self) -> list[str]:
        """The attacks that ran, and that keep within ε."""
        return [name for name in self._columns if name in ATTACKS and ATTACKS[name].images]

    def outcomes(self) -> dict[str, np.ndarray]:
        """An image that any attack broke within ε is not robust, even if AutoAttack missed it."""
        outcomes = {name: column.correct for name, column in self._columns.items()}
        if "autoattack" in outcomes:
            prefixes = [outcomes[name][: self._slow_size] for name in self._bounded()]
            outcomes["autoattack"] = np.all(prefixes, axis=0)
        return outcomes

    def record(self) -> Record:
        images, labels = self._evaluator.examples
        return Record(identities(images), labels, images.shape[1:], self.outcomes())

    def accuracies(self) -> dict[str, Any]:
        """Under each attack that was asked for, with the warnings that they give rise to."""
        evaluator, labels = self._evaluator, self._evaluator.examples.labels
        outcomes, names = self.outcomes(), self._classifier.class_names
        stages = evaluator.autoattack(self._slow_size) if "autoattack" in outcomes else {}
        slopes = evaluator.slopes(len(self._sample.labels))
        warnings = diagnosis.diagnose(evaluator.logits, labels, slopes, outcomes, stages)
        size, every = min(map(len, outcomes.values())), self._data.test.labels
        if size < len(every) and sampling.is_grouped(every):
            warnings.append(
                f"The test images come nearly class by class, so the first {size} are no fair "
                "sample. This run keeps that order. Evaluate it on all of them."
            )
        return {
            **scores.summarize(outcomes, labels, len(names)),
            **{key: value for one in self._columns.values() for key, value in one.extras.items()},
            "class_names": names,
            "baseline": scores.baseline(labels, names),
            "by_confidence": scores.by_confidence(evaluator.logits, outcomes["natural"]),
            "warnings": warnings,
        }

    def adversarial(self) -> dict[str, Any]:
        """The test images under each attack: adversarial where it broke one, and else clean."""
        evaluator, (pixels, labels) = self._evaluator, self._evaluator.examples
        found, columns = {}, self._columns
        for name in self._bounded():
            broken = evaluator.natural()[: len(columns[name].correct)] & ~columns[name].correct
            found[name] = cast(Any, ATTACKS[name].images)(evaluator, name, broken)
        for name in found if "autoattack" in found else ():
            missed = columns["autoattack"].correct & ~columns[name].correct[: self._slow_size]
            found["autoattack"][missed] = found[name][: self._slow_size][missed]
        return {
            "clean": to_float(pixels),
            "labels": labels,
            "names": self._data.test_names(len(labels)),
            "rows": self._data.test_rows[: len(labels)],
            "class_names": self._classifier.class_names,
            "epsilon": evaluator.epsilon,
            **found,
            **{f"{name}_correct": evaluator.is_correct_on(found[name]) for name in found},
        }

    def data_warnings(self) -> list[str]:
        return [
            *self._ledger.once("repeated images", lambda: self._data.leak_warnings),
            *self._ledger.once("grey levels", lambda: self._data.range_warnings),
        ]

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
            file_names=self._data.test_names(len(labels)),
            confusion=scores.confusion(
                evaluator.logits.argmax(axis=-1),
                evaluator.examples.labels,
                evaluator.logits.shape[-1],
            ),
        )
