"""A run's config: its keys and their defaults, how it is checked, and how it is stored."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from wscat_jax import methods
from wscat_jax.attacks import threat
from wscat_jax.errors import UserError, check_choice
from wscat_jax.models.trunks import find_trunk

Preset = Callable[[ConfigDict], None]

ATTACKS = (
    *("fgsm", "pgd", "cw"),
    *("apgd_ce", "apgd_targeted", "fab_targeted", "square"),
    *("autoattack", "nrf"),
)
PRECISIONS = ("auto", "float32", "bfloat16")


def defaults() -> ConfigDict:
    """Every key, at the paper's setting for CIFAR-10. `docs/configuration.md` explains them."""
    paper = methods.Settings()
    keys = {
        "method": "wscat",
        "seed": 1,
        "model": "wrn-28-10",
        "epsilon": paper.epsilon,
        "precision": "auto",
        "data": {
            "name": "custom",
            "path": "",
            "num_labeled": 0,
            "validation_share": 0.2,
            "mean": (),
            "std": (),
            "crop_padding": 4,
            "flip": True,
        },
        "teacher": {
            "epochs": 100,
            "learning_rate": 0.1,
            "consistency_cost": paper.consistency_cost,
        },
        "train": {
            "epochs": 100,
            "batch_size": 128,
            "unlabeled_share": 0.92,
            "learning_rate": 0.1,
            "weight_decay": 5e-4,
            "label_smoothing": paper.label_smoothing,
            "robust_weight": paper.robust_weight,
            "beta": paper.beta,
            "temperature": paper.temperature,
            "contrast": paper.contrast,
            "attack_steps": paper.attack_steps,
            "attack_step_share": paper.attack_step_share,
        },
        "eval": {
            "attacks": "fgsm,pgd,cw,autoattack,nrf",
            "num_images": 0,
            "num_slow_images": 0,
            "num_report_images": 512,
            "batch_size": 0,
        },
    }
    return ConfigDict(keys).lock()


def supervised(config: ConfigDict) -> None:
    """The setting of the paper's Table 1: every training image keeps its label."""
    config.data.num_labeled = 0
    if config.method == "wscat":
        config.method = "wscat_sup"


def choose(config: ConfigDict, choices: str, **presets: Preset) -> ConfigDict:
    """Applies what follows the colon in --config: a method or presets, separated by commas."""
    presets = {"supervised": supervised, **presets}
    for choice in _names(choices):
        check_choice("method or preset", choice, [*methods.METHODS, *presets])
        if choice in presets:
            presets[choice](config)
        else:
            config.method = choice
    return config


def flatten(config: ConfigDict) -> dict[str, Any]:
    return traverse_util.flatten_dict(config.to_dict(), sep=".")


def from_stored(stored: Mapping[str, Any]) -> ConfigDict:
    """The config that `to_dict` gave as JSON. Keys that are newer than it keep their defaults."""
    config = defaults()
    for key, value in traverse_util.flatten_dict(dict(stored), sep=".").items():
        config.update_from_flattened_dict({key: tuple(value) if isinstance(value, list) else value})
    return config


def attack_names(config: ConfigDict) -> list[str]:
    return [name for name in _names(config.eval.attacks) if name != "natural"]


def differences(stored: ConfigDict, given: ConfigDict) -> list[str]:
    """What would make `given` another training run. Evaluation may change, and data may move."""
    before, after = flatten(stored), flatten(given)
    return [
        f"{key} is {before[key]!r} there and {after[key]!r} here"
        for key in before
        if before[key] != after[key] and key != "data.path" and not key.startswith("eval.")
    ]


_RANGES: dict[str, tuple[Callable[[Any], bool], tuple[str, ...]]] = {
    "above 0": (
        lambda value: 0 < value < math.inf,
        (
            *("teacher.epochs", "teacher.learning_rate", "train.epochs", "train.batch_size"),
            *("train.learning_rate", "train.temperature", "data.std", "eval.num_report_images"),
        ),
    ),
    "below 1": (
        lambda value: value < 1,
        ("data.validation_share", "train.unlabeled_share", "train.label_smoothing"),
    ),
    "below 2**32": (lambda value: value < 2**32, ("seed",)),
}


def check(config: ConfigDict) -> None:
    """Refuses values that are wrong whatever the data."""
    check_choice("method", config.method, methods.METHODS)
    check_choice("precision", config.precision, PRECISIONS)
    check_choice("train.contrast", config.train.contrast, methods.CONTRASTS)
    for name in attack_names(config):
        check_choice("attack", name, ATTACKS)
    find_trunk(config.model)
    threat.check_epsilon(config.epsilon)
    for key, value in flatten(config).items():
        rules = {rule: holds for rule, (holds, keys) in _RANGES.items() if key in keys}
        rules["finite and not negative"] = lambda value: 0 <= value < math.inf
        for number in (
            () if isinstance(value, str) else value if isinstance(value, tuple) else [value]
        ):
            for rule, holds in rules.items():
                if not holds(number):
                    raise UserError(f"{key} is {value}, but must be {rule}.")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
