"""Decides which attacks an evaluation runs, on how many images, and in which order."""

from collections.abc import Mapping
from typing import NamedTuple

from wscat_jax.attacks import variants
from wscat_jax.attacks.registry import ATTACKS, Attack, bounded_names
from wscat_jax.attacks.transfer import TransferAttack
from wscat_jax.utils.errors import UserError

PGD_FAMILIES = ("fgsm", "pgd", "cw")  # The attacks that `num_pgd_images` limits.
STRONGER_THAN_PGD = ("apgd_adaptive", "apgd_short")  # That limit holds if one of these runs too.

# For each attack to run, the most images that it takes. None stands for all of them.
ImageLimits = Mapping[str, int | None]


class Restriction(NamedTuple):
    """The built-in attacks that do not suit one kind of evaluation.

    Attributes:
        reason: says why they do not, as a clause.
        substitutes: for each such family of attacks, the attack that runs in its place, or None.
    """

    reason: str
    substitutes: Mapping[str, str | None]


FOR_RANDOM_MODELS = Restriction(
    "it would stop at a lucky draw of a random model",
    {
        "autoattack": "autoattack_rand",
        "apgd_adaptive": "apgd_short",
        **dict.fromkeys(("fab_targeted", "square", "ensemble", "apgd_fab", "nrf")),
    },
)
FOR_OTHER_THAN_IMAGES = Restriction(
    "it needs images [B, H, W, C], with an axis of channels even if they are grey",
    {"autoattack": "apgd_fab", **dict.fromkeys(("square", "ensemble", "nrf"))},
)


def suitable(
    requested: Mapping[str, Attack], *, is_random: bool, are_images: bool
) -> tuple[dict[str, Attack], list[str]]:
    """Returns the attacks to run, and a note on each one that is replaced or left out."""
    if is_random:
        return _restricted(requested, FOR_RANDOM_MODELS)
    if "autoattack_rand" in requested:
        raise UserError(
            "autoattack_rand is for random models. Set eval.eot_samples, such as to 20."
        )
    if not are_images:
        return _restricted(requested, FOR_OTHER_THAN_IMAGES)
    return dict(requested), []


def need_gradient(attacks: Mapping[str, Attack]) -> bool:
    """Returns whether any of the attacks within ε would mislead on a model without a gradient."""
    return any(attacks[name].needs_gradient for name in bounded_names(attacks))


def image_limits(
    attacks: Mapping[str, Attack], num_slow_images: int, num_pgd_images: int
) -> ImageLimits:
    """Returns the most images that each attack takes, or None if it takes all.

    FGSM, PGD and CW are limited only if a stronger attack covers all the images.
    """
    has_stronger_attack = any(name in attacks for name in STRONGER_THAN_PGD)
    limits = {}
    for name, attack in attacks.items():
        limit = 0
        if attack.slow:
            limit = num_slow_images
        elif isinstance(attack.run, TransferAttack):
            limit = len(attack.run.images)
        elif variants.family(name) in PGD_FAMILIES and has_stronger_attack:
            limit = num_pgd_images
        limits[name] = limit if limit else None
    return limits


def quick_on_all_images(
    attacks: Mapping[str, Attack], limits: ImageLimits, num_images: int
) -> list[str]:
    """Returns the attacks that give the first figure for all the images, and so run first."""
    names = []
    for name, limit in limits.items():
        if not attacks[name].slow and (limit is None or limit >= num_images):
            names.append(name)
    return names


def _restricted(
    requested: Mapping[str, Attack], restriction: Restriction
) -> tuple[dict[str, Attack], list[str]]:
    """Returns what `suitable` does under one restriction, or refuses if no attack is left."""
    attacks = {}
    notes = []
    for name, attack in requested.items():
        family = variants.family(name)
        if family not in restriction.substitutes:
            attacks[name] = attack
            continue
        note = f"{attack.title} is left out, since {restriction.reason}."
        substitute = restriction.substitutes[family]
        if substitute:
            attacks[substitute] = ATTACKS[substitute]
            note += f" The column {ATTACKS[substitute].title} takes its place."
        notes.append(note)
    if requested and not attacks:
        raise UserError(f"{' '.join(notes)} Choose another attack, such as pgd.")
    return attacks, notes
