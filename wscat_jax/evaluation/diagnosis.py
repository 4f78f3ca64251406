"""Signs that a model's figures are not to be trusted."""

import numpy as np

from wscat_jax.evaluation.scores import Outcomes, wilson_interval


def diagnose(
    logits: np.ndarray,
    labels: np.ndarray,
    zero_gradients: np.ndarray,
    outcomes: Outcomes,
    stages: Outcomes,
) -> list[str]:
    """Warnings of a model whose figures mislead. `stages` are AutoAttack's, if it ran."""
    warnings = []
    if np.isnan(logits).any():
        warnings.append("Some logits are NaN. Those images count as wrong.")
    if len(set(logits.argmax(axis=-1))) == 1 < len(set(labels)):
        warnings.append(
            "The model predicts one class for every image. Its robust accuracy is only that "
            "class's share of the images."
        )
    elif wilson_interval(outcomes["natural"])[0] <= 100 / logits.shape[-1]:
        warnings.append(
            "The model is not clearly better than a random guess. Check its training, its "
            "normalisation and the order of its classes."
        )
    if zero_gradients.any():
        warnings.append(
            f"Masked gradients: the cross-entropy has zero gradient at {zero_gradients.sum()} of "
            f"{len(zero_gradients)} images, so FGSM and PGD overstate the robustness."
        )
    if count := _square_wins(outcomes, stages):
        warnings.append(
            f"Masked gradients: Square, which uses no gradient, beat the gradient attacks by "
            f"{count} images. The true robustness may be far lower."
        )
    return warnings


def _square_wins(outcomes: Outcomes, stages: Outcomes) -> int:
    """By how many images Square leads, if by more than one image and 0.2% of them, or else 0."""
    if stages:
        square, rivals = stages["square"], [stages["fab_targeted"]]
    else:
        names = {"pgd", "cw", "apgd_ce", "apgd_targeted", "fab_targeted"} & set(outcomes)
        square, rivals = outcomes.get("square", np.zeros(0)), [outcomes[name] for name in names]
    lead = int(min((rival[: len(square)].sum() for rival in rivals), default=0) - square.sum())
    return lead if lead > max(1, 0.002 * len(square)) else 0
