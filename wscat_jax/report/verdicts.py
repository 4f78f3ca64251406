"""A result in plain words: how good the model is, what limits it, and what to try next."""

import math

from wscat_jax.results import Baseline, Results, RunInfo, accuracy_interval

GOOD_ENOUGH = 90  # Percent. From here on, the mistakes on clean images are not the main limit.
UNDERTRAINED = 0.7  # Of its teacher's accuracy. Robustness alone costs a student less than that.
MIN_SHIFT = 10  # Points. Choosing the best epoch, on pseudo-labels too, may explain a smaller gap.


def verdict(results: Results) -> list[str]:
    """Short paragraphs. Only a model that was trained here gets advice."""
    paragraphs = [_quality(results, results.baseline)] if results.baseline else []
    if results.run and results.run.train_seconds is not None:
        natural, run = results.accuracy["natural"], results.run
        paragraphs.append(_shift(results, run) or _advice(natural, run))
    return paragraphs


def teacher_score(accuracy: float, num_images: int | None) -> str:
    return f"right on {accuracy:.1f}% of {num_images} labelled images without knowing their labels"


def _quality(results: Results, baseline: Baseline) -> str:
    worst, size = results.worst_case, results.num_images["natural"]
    natural = f"{results.accuracy['natural']:.1f}% of {size}"
    text = f"The model is right on {natural} test images"
    if worst:
        qualifier = {"estimate": "an estimated ", "upper bound": "at most "}.get(
            results.robust_kind, ""
        )
        text = (
            f"Under attack, the model is right on {qualifier}{worst.accuracy['robust']:.1f}% of "
            f"{worst.size} test images. Without an attack, it is right on {natural}"
        )
    text += f'. Always answering "{baseline["label"]}" gets {baseline["accuracy"]:.1f}%. '
    if results.interval["natural"][0] <= baseline["accuracy"]:
        return text + "The model is not clearly better than that, so do not use it."
    if not worst:
        return text + "The model is clearly better than that, but it has not been attacked."
    is_bound = results.robust_kind == "upper bound"
    lowest = worst.interval["robust"][0]
    if is_bound and results.headline:  # What AutoAttack has not seen is no fault of the model's.
        lowest = accuracy_interval(worst.accuracy["robust"], worst.size)[0]
    if lowest <= baseline["accuracy"]:
        return text + "The model is clearly better than that only while nobody attacks it."
    if is_bound:
        return text + "The model is clearly better than that, but AutoAttack has not tested it."
    return text + "The model is clearly better than that, even under attack."


def _shift(results: Results, run: RunInfo) -> str:
    """Says so if validation promised more than the test images give, by more than chance."""
    validation, count = run.validation_accuracy, run.validation_num_images
    natural, (_, upper_end) = results.accuracy["natural"], results.interval["natural"]
    if validation is None or not count:
        return ""
    noise = 100 / math.sqrt(count)  # Two standard errors of the validation accuracy, at most.
    if validation - natural < max(MIN_SHIFT, math.hypot(noise, upper_end - natural)):
        return ""
    teacher = f" Its teacher is {_teacher(run)[1]}." if run.teacher_test_accuracy else ""
    return (
        f"The test images differ from the training images: the model is right on {validation:.1f}% "
        f"of {count} validation images, and on only {natural:.1f}% of the test images.{teacher} "
        "Next, add images that were taken as the test images were. Unlabelled ones help too."
    )


def _teacher(run: RunInfo) -> tuple[float | None, str]:
    """The teacher's accuracy, as a number and in words. That on the test images is preferred."""
    if (accuracy := run.teacher_test_accuracy) is not None:
        return accuracy, f"right on {accuracy:.1f}% of {run.teacher_test_num_images} test images"
    if (accuracy := run.teacher_accuracy) is not None:
        return accuracy, teacher_score(accuracy, run.teacher_num_images)
    return None, ""


def _advice(natural: float, run: RunInfo) -> str:
    longer = "train for more epochs, from this run's weights (train.start_from)"
    if not run.adversarial_training:
        return (
            f"Its robustness is limited by its method: {run.method} trains without an attack. "
            "Next, try wscat."
        )
    if natural >= GOOD_ENOUGH:
        return f"What limits it is the attack. Next, {longer}, or choose a wider model."
    if not (run.num_unlabeled and run.uses_unlabeled):
        more = "use the unlabelled ones, with wscat" if run.num_unlabeled else "add unlabelled ones"
        count = run.num_labeled + (run.num_extra or 0)
        limit = f"It is limited to what {count} labelled images can teach."
        return f"{limit} Next, {more}, or {longer}."
    teacher_accuracy, score = _teacher(run)
    if teacher_accuracy is None:
        return f"No teacher's accuracy is known, so the limit is unclear. Next, {longer}."
    if natural < UNDERTRAINED * teacher_accuracy:
        return (
            f"What limits it most is its training: it is far behind its teacher, which is {score}. "
            f"Next, {longer}, or lower epsilon."
        )
    if 100 - teacher_accuracy < teacher_accuracy - natural:
        return (
            f"It falls short of its teacher, which is {score}. Robustness costs accuracy, the more "
            f"so on few images. Next, add unlabelled images, {longer}, or lower epsilon."
        )
    pretrained = "" if run.outside_data else "for photographs use custom:finetune, or "
    return (
        f"What limits it most is its teacher, which is {score}. Next, {pretrained}label the first "
        "images of to_label.csv, and look through doubtful_labels.csv."
    )
