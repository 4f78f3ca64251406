"""Puts a result into plain words: how good the model is, what limits it, and what to try next."""

import math
from typing import NamedTuple

from wscat_jax.results import Baseline, Results, RunInfo, accuracy_interval

# From this natural accuracy on, in percent, the mistakes on clean images are not the main limit.
GOOD_ENOUGH = 90
# A student with less than this share of its teacher's accuracy has trained too little. Robustness
# alone does not cost a student so much.
UNDERTRAINED = 0.7
# The smallest gap, in points, between the validation and the test accuracy that counts as a shift.
# Choosing the best epoch, on pseudo-labels too, may explain a smaller gap.
MIN_SHIFT = 10

QUALIFIERS = {"estimate": "an estimated ", "upper bound": "at most "}  # By `Results.robust_kind`.
TRAIN_LONGER = "train for more epochs, from this run's weights (train.start_from)"


class _TeacherAccuracy(NamedTuple):
    """A teacher's accuracy, in percent and as a phrase that begins with "right on"."""

    percent: float
    phrase: str


def verdict(results: Results) -> list[str]:
    """Returns a short paragraph on how good the model is, and another with advice.

    The first needs the results' baseline. Only a model that wscat-jax has trained gets the second.
    """
    paragraphs = []
    if results.baseline:
        paragraphs.append(_describe_quality(results, results.baseline))
    info = results.run
    if info and info.train_seconds is not None:
        if _has_shift(results, info):
            paragraphs.append(_advise_on_shift(results.accuracy["natural"], info))
        else:
            paragraphs.append(_advise_on_training(results.accuracy["natural"], info))
    return paragraphs


def teacher_score(accuracy: float, num_images: int | None) -> str:
    """Returns a phrase that gives a teacher's accuracy on images whose labels it did not know."""
    return f"right on {accuracy:.1f}% of {num_images} labelled images without knowing their labels"


def _describe_quality(results: Results, baseline: Baseline) -> str:
    """Returns a paragraph that sets the model's accuracies against always giving one answer."""
    natural = f"{results.accuracy['natural']:.1f}% of {results.num_images['natural']}"
    worst_case = results.worst_case
    if worst_case:
        qualifier = QUALIFIERS.get(results.robust_kind, "")
        robust = f"{qualifier}{worst_case.accuracy['robust']:.1f}% of {worst_case.size}"
        accuracies = (
            f"Under attack, the model is right on {robust} test images. Without an attack, it is "
            f"right on {natural}."
        )
    else:
        accuracies = f"The model is right on {natural} test images."
    guessing = f'Always answering "{baseline["label"]}" gets {baseline["accuracy"]:.1f}%.'
    return f"{accuracies} {guessing} {_judge_against_baseline(results, baseline['accuracy'])}"


def _judge_against_baseline(results: Results, baseline_accuracy: float) -> str:
    """Returns a sentence that says whether the model beats the baseline, clean and under attack.

    The model is clearly better only if the whole 95% interval lies above the baseline.
    """
    lowest_natural, _ = results.interval["natural"]
    if lowest_natural <= baseline_accuracy:
        return "The model is not clearly better than that, so do not use it."
    worst_case = results.worst_case
    if not worst_case:
        return "The model is clearly better than that, but it has not been attacked."

    is_bound = results.robust_kind == "upper bound"
    lowest_robust, _ = worst_case.interval["robust"]
    if is_bound and results.headline:
        # The stored interval allows for the images that AutoAttack has not seen, which are no fault
        # of the model's. So the plain interval of the figure is taken.
        lowest_robust, _ = accuracy_interval(worst_case.accuracy["robust"], worst_case.size)
    if lowest_robust <= baseline_accuracy:
        return "The model is clearly better than that only while nobody attacks it."
    if is_bound and "autoattack_rand" in results.accuracy:
        return "The model is clearly better than that, but AutoAttack (rand) took only a sample."
    if is_bound:
        return "The model is clearly better than that, but AutoAttack has not tested it."
    return "The model is clearly better than that, even under attack."


def _has_shift(results: Results, info: RunInfo) -> bool:
    """Returns whether the test accuracy is below the validation accuracy by more than chance."""
    if info.validation_accuracy is None or not info.validation_num_images:
        return False
    natural = results.accuracy["natural"]
    _, highest_natural = results.interval["natural"]
    validation_noise = 100 / math.sqrt(info.validation_num_images)  # Two standard errors, at most.
    noise = math.hypot(validation_noise, highest_natural - natural)
    return info.validation_accuracy - natural >= max(MIN_SHIFT, noise)


def _advise_on_shift(natural: float, info: RunInfo) -> str:
    """Returns advice for a model whose `natural` test accuracy is far below that of validation."""
    teacher = _teacher_accuracy(info)
    teacher_note = ""
    if teacher and info.teacher_test_accuracy:
        teacher_note = f" Its teacher is {teacher.phrase}."
    return (
        "The test images differ from the training images: the model is right on "
        f"{info.validation_accuracy:.1f}% of {info.validation_num_images} validation images, and "
        f"on only {natural:.1f}% of the test images.{teacher_note} Next, add training images that "
        "were taken in the same way as the test images. Unlabelled ones help too."
    )


def _advise_on_training(natural: float, info: RunInfo) -> str:
    """Returns a paragraph that names the model's main limit, and the next thing to try.

    Args:
        natural: the model's accuracy on the clean test images, in percent.
        info: how the model was trained.
    """
    if not info.adversarial_training:
        return (
            f"The model's robustness is limited by its method: {info.method} trains without an "
            "attack. Next, try wscat."
        )
    if natural >= GOOD_ENOUGH:
        return (
            f"The model's main limit is the attack. Next, {TRAIN_LONGER}, or choose a wider model."
        )
    if not (info.num_unlabeled and info.uses_unlabeled):
        num_labeled = info.num_labeled + (info.num_extra or 0)
        remedy = "add unlabelled ones"
        if info.num_unlabeled:
            remedy = "use the unlabelled ones, with wscat"
        return (
            f"The model is limited to what {num_labeled} labelled images can teach. "
            f"Next, {remedy}, or {TRAIN_LONGER}."
        )
    return _advise_student(natural, info)


def _advise_student(natural: float, info: RunInfo) -> str:
    """Returns advice for a model that used unlabelled images, from its gap to its teacher."""
    teacher = _teacher_accuracy(info)
    if teacher is None:
        return (
            "No teacher's accuracy is known, so the model's main limit is unclear. "
            f"Next, {TRAIN_LONGER}."
        )
    if natural < UNDERTRAINED * teacher.percent:
        return (
            "The model's main limit is its training: it is far behind its teacher, which is "
            f"{teacher.phrase}. Next, {TRAIN_LONGER}, or lower epsilon."
        )
    teacher_error = 100 - teacher.percent
    gap_to_teacher = teacher.percent - natural
    if teacher_error < gap_to_teacher:
        return (
            f"The model falls short of its teacher, which is {teacher.phrase}. Robustness costs "
            "accuracy, the more so on few images. Next, add unlabelled images, "
            f"{TRAIN_LONGER}, or lower epsilon."
        )
    pretrained = "" if info.outside_data else "for photographs use custom:finetune, or "
    return (
        f"The model's main limit is its teacher, which is {teacher.phrase}. Next, {pretrained}"
        "label the first images of to_label.csv, and look through doubtful_labels.csv."
    )


def _teacher_accuracy(info: RunInfo) -> _TeacherAccuracy | None:
    """Returns the teacher's accuracy on test images, else on labelled images, else None."""
    on_test = info.teacher_test_accuracy
    if on_test is not None:
        phrase = f"right on {on_test:.1f}% of {info.teacher_test_num_images} test images"
        return _TeacherAccuracy(on_test, phrase)
    on_labeled = info.teacher_accuracy
    if on_labeled is not None:
        return _TeacherAccuracy(on_labeled, teacher_score(on_labeled, info.teacher_num_images))
    return None
