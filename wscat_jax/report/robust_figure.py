"""Explains the robust accuracy in words: its worst class, its interval and its sample."""

from wscat_jax.report.text import TITLES, join_names
from wscat_jax.results import Headline, Results, accuracy_interval


def explain(results: Results) -> list[str]:
    """Returns a short paragraph for each thing that a reader of the robust accuracy should know."""
    paragraphs = []
    if results.eot_samples:
        paragraphs.append(
            f"The model is random. Each gradient averaged at least {results.eot_samples} draws, "
            "and each image was then scored on a fresh draw that no attack had seen."
        )
    if results.per_class and "robust" in results.per_class:
        paragraphs += _name_worst_class(results, results.per_class["robust"])
    if results.headline and results.robust_kind == "estimate":
        paragraphs.append(_explain_interval(results, results.headline))
        if results.headline.get("broken_in_sample"):
            paragraphs.append(_name_stronger_attacks(results, results.headline))
    return paragraphs


def follow_up_attacks(results: Results) -> list[str]:
    """Returns the attacks to ask for, so that those which broke sampled survivors take all images.

    The list begins with the built-in attacks that have taken all the images already, whose outcomes
    are cached. It is empty if no survivor was broken, or if none is left that could be.
    """
    if not results.headline or results.robust_kind != "estimate":
        return []
    stronger = list(results.headline.get("broken_in_sample", {}))
    if not stronger:
        return []
    complete = []
    for name in results.headline["attacks"]:
        if name in TITLES and results.num_images.get(name) == results.num_images["natural"]:
            complete.append(name)
    return complete + stronger


def follow_up_flags(results: Results) -> str:
    """Returns the flags of `wscat evaluate` that run the `follow_up_attacks` on all the images."""
    attacks = ",".join(follow_up_attacks(results)).replace(" ", "")
    if "(" in attacks:
        attacks = f"'{attacks}'"
    return (
        f"--config.eval.attacks={attacks} --config.eval.num_slow_images=0 "
        "--config.eval.num_pgd_images=0"
    )


def _name_worst_class(results: Results, by_class: list[float | None]) -> list[str]:
    """Returns a sentence on the class of the lowest robust accuracy, unless all are equal."""
    accuracies = {
        number: accuracy for number, accuracy in enumerate(by_class) if accuracy is not None
    }
    lowest = min(accuracies.values())
    if lowest == max(accuracies.values()):
        return []
    worst, *equally_bad = [number for number, value in accuracies.items() if value == lowest]
    sentence = f'Under attack, the worst class is "{results.class_names[worst]}", at {lowest:.1f}%.'
    if len(equally_bad) == 1:
        sentence += f' "{results.class_names[equally_bad[0]]}" does no better.'
    elif equally_bad:
        sentence += f" {len(equally_bad)} other classes do no better."
    return [sentence]


def _explain_interval(results: Results, headline: Headline) -> str:
    """Returns a paragraph that splits the interval's width between the test set and the sample."""
    assert results.worst_case
    num_images = results.worst_case.size
    low, high = results.worst_case.interval["robust"]
    plain_low, plain_high = accuracy_interval(results.worst_case.accuracy["robust"], num_images)
    from_test_set = plain_high - plain_low
    from_sample = max(high - low - from_test_set, 0)
    return (
        f"The robust figure's interval is {high - low:.1f} points wide. Of those, "
        f"{from_test_set:.1f} come from the test set, which has {num_images} images. The other "
        f"{from_sample:.1f} come from AutoAttack's sample, which held only "
        f"{headline['num_in_sample']} of the {headline['num_survivors']} survivors of the quicker "
        "attacks. A larger sample narrows that part."
    )


def _name_stronger_attacks(results: Results, headline: Headline) -> str:
    """Returns a paragraph on the attacks that broke survivors, and on how to run them on all."""
    counts = headline["broken_in_sample"]
    breaks = [f"{TITLES.get(name, name)} broke {count}" for name, count in counts.items()]
    if results.run:
        how = follow_up_flags(results)
    else:
        how = f"attacks={follow_up_attacks(results)} and no limit on the numbers of images"
    return (
        f"Of the survivors in that sample, {join_names(breaks)}. The figure assumes that as large "
        f"a share of the other survivors would break. To find out, evaluate again with {how}."
    )
