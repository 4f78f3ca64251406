"""Refuses an external model that may be read wrongly, and names the flags that would settle how.

Two rules decide:

1. If other assumptions make the model clearly more accurate, then two readings fit, and neither is
   taken.
2. If the model is no better than chance, then the assumptions that were guessed are not borne out.

An assumption that the user has stated is never doubted.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from wscat_jax.data import ordering
from wscat_jax.evaluation import chance
from wscat_jax.external import alternatives, misreading
from wscat_jax.external.alternatives import Trial, Variant
from wscat_jax.external.assumptions import Aspect, Assumption, Normalisation, Origin, classes_flag
from wscat_jax.utils.errors import UserError

# The sample has about SAMPLE_PIXELS in all, within the other three limits.
SAMPLE_PIXELS = 2**22
MIN_IMAGES = 64
MIN_IMAGES_PER_CLASS = 4  # On average. The sample is not stratified.
MAX_IMAGES = 1000


class Verdict(NamedTuple):
    """The outcome of `judge` for a model that has passed.

    Attributes:
        predictions: the model's class for each sampled image, under the assumptions in use.
        labels: the true classes of those images.
        warnings: the doubts that did not suffice to refuse the model.
    """

    predictions: np.ndarray
    labels: np.ndarray
    warnings: Sequence[str]


def sample_rows(rows: np.ndarray, image_shape: tuple[int, ...], num_classes: int) -> np.ndarray:
    """Returns a fixed random sample of `rows`, of a size that is quick to classify.

    Larger images make the sample smaller, and more classes make it larger.
    """
    height, width, _ = image_shape
    size = max(SAMPLE_PIXELS // (height * width), MIN_IMAGES, MIN_IMAGES_PER_CLASS * num_classes)
    return rows[ordering.shuffled(len(rows))[: min(size, MAX_IMAGES)]]


def judge(
    name: str,
    assumptions: Mapping[Aspect, Assumption],
    variants: Sequence[Variant],
    labels: np.ndarray,
    class_names: Sequence[str],
    normalisation: Normalisation,
) -> Verdict:
    """Runs a model on sampled images, and returns its predictions unless it may be read wrongly.

    The model is refused if other assumptions make it clearly more accurate, or if it is no better
    than chance while an assumption is guessed.

    Args:
        name: the model's name, for messages.
        assumptions: what is assumed about each aspect of the model.
        variants: first the model as it is read, and then at other sizes or with another activation.
        labels: the true classes of the variants' images.
        class_names: the class that each logit is taken for.
        normalisation: the one in use. The usual other ones are tried too.
    """
    trials = alternatives.run_trials(variants, normalisation)
    in_use = next(trials)
    warnings = []
    is_all_stated = all(each.origin is Origin.STATED for each in assumptions.values())
    if not is_all_stated and misreading.may_be_beaten(in_use.predictions == labels):
        warnings = _compare_trials(name, assumptions, [in_use, *trials], labels, class_names)
    _refuse_guesses_at_chance(name, assumptions, in_use.predictions, labels, len(class_names))
    return Verdict(in_use.predictions, labels, warnings)


def _compare_trials(
    name: str,
    assumptions: Mapping[Aspect, Assumption],
    trials: Sequence[Trial],
    labels: np.ndarray,
    class_names: Sequence[str],
) -> list[str]:
    """Refuses the model if another trial or class order is clearly better than the first trial.

    There are two exceptions. If the better way contradicts what the user has stated, it is ignored.
    If it contradicts the model's own class names, it only gets a warning. A declared size or
    normalisation has no such standing, since it is often left over from an earlier training.

    Returns:
        That warning in a list, or else an empty list.
    """
    predictions = {trial.flags: trial.predictions for trial in trials}
    better = misreading.find(predictions, labels, len(class_names))
    if better is None:
        return []
    better_trial = next(trial for trial in trials if trial.flags == better.name)
    changes = dict(better_trial.changes)
    reordered_names = [class_names[label] for label in better.order]
    if reordered_names != list(class_names):
        changes[Aspect.CLASSES] = classes_flag(reordered_names)

    if any(assumptions[aspect].origin is Origin.STATED for aspect in changes):
        return []
    accuracy = np.mean(predictions[misreading.IN_USE] == labels)
    if Aspect.CLASSES in changes and assumptions[Aspect.CLASSES].origin is Origin.DECLARED:
        return [
            f"The classes go by the model's own names. In another order, it would get "
            f"{better.accuracy:.1%} of {len(labels)} images right, and not {accuracy:.1%}."
        ]
    flags_in_use = " ".join(assumptions[aspect].flags for aspect in changes)
    better_flags = " ".join(changes.values())
    raise UserError(
        f"{name} can be read in two ways. It gets {accuracy:.1%} of {len(labels)} images right "
        f"with {flags_in_use}, and {better.accuracy:.1%} with {better_flags}. The accuracy "
        "does not show which way it was trained. Find that out, and add the flags of either one."
    )


def _refuse_guesses_at_chance(
    name: str,
    assumptions: Mapping[Aspect, Assumption],
    predictions: np.ndarray,
    labels: np.ndarray,
    num_classes: int,
) -> None:
    """Refuses a model that is no better than chance, if any assumption about it is a guess."""
    failure = chance.describe_failure(predictions, labels, num_classes)
    guesses = [each for each in assumptions.values() if each.origin is Origin.GUESSED]
    if failure and guesses:
        listed = " ".join(f"{guess.description} {guess.advice}" for guess in guesses)
        raise UserError(
            f"{name} {failure}. It may be read wrongly, so it gets no figure until these guesses "
            f"are stated or corrected. {listed}"
        )
