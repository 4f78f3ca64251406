"""A run's config: its keys and their defaults, how it is checked, and how it is stored."""

import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from wscat_jax import methods, presets
from wscat_jax.attacks import threat
from wscat_jax.errors import UserError, check_choice
from wscat_jax.methods import robust
from wscat_jax.models.trunks import find_trunk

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
            "image_size": 0,
            "num_labeled": 0,
            "validation_share": 0.2,
            "test_share": 0.2,
            "pseudo_labels": "",
            "device_gib": 2.0,
            "mean": (),
            "std": (),
            "crop_padding": 4,
            "flip": True,
        },
        "teacher": {
            "method": "",
            "model": "",
            "epochs": 100,
            "learning_rate": 0.1,
            "consistency_cost": paper.consistency_cost,
            "threshold": paper.threshold,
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
            "attack_statistics": paper.attack_statistics,
            "epsilon_ramp": paper.epsilon_ramp,
            "weight_perturbation": paper.weight_perturbation,
            "soft_labels": False,
            "relabel_rate": 0.0,
            "relabel_threshold": 0.7,
            "validate_every": 1,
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


def choose(config: ConfigDict, choices: str, **own: presets.Preset) -> ConfigDict:
    """Applies what follows the colon in --config: a method or presets, separated by commas."""
    known = {"supervised": presets.supervised, "fast": presets.fast, **own}
    for choice in _names(choices):
        check_choice("method or preset", choice, [*methods.METHODS, *known])
        if choice in known:
            known[choice](config)
        else:
            config.method = choice
    return config


def flatten(config: ConfigDict) -> dict[str, Any]:
    return traverse_util.flatten_dict(config.to_dict(), sep=".")


def types() -> dict[str, type]:
    return {key: type(value) for key, value in flatten(defaults()).items()}


def update(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """Sets keys, given nested or with dots. It refuses unknown keys, and values of a wrong type."""
    kinds = types()
    accepted: dict[type, Any] = {
        int: numbers.Integral,
        float: numbers.Real,
        tuple: tuple | list | np.ndarray,
    }
    for key, value in traverse_util.flatten_dict(dict(values), sep=".").items():
        check_choice("config key", key, kinds)
        kind = kinds[key]
        if value is not presets.AUTO and not isinstance(value, accepted.get(kind, kind)):
            raise UserError(f"{key} is {value!r}, but must be of type {kind.__name__}.")
        if value is not presets.AUTO:
            value = kind(np.asarray(value).tolist())  # Plain Python, which JSON can hold.
        config.update_from_flattened_dict({key: value})
    return config


def from_stored(stored: Mapping[str, Any]) -> ConfigDict:
    """The config that `to_dict` gave. Keys that are newer than it keep their defaults."""
    return update(defaults(), stored)


def attack_names(config: ConfigDict) -> list[str]:
    return [name for name in _names(config.eval.attacks) if name != "natural"]


def shapes_training(key: str) -> bool:
    """Evaluation may change within a run, and data may move or stream."""
    return key not in ("data.path", "data.device_gib") and not key.startswith("eval.")


def differences(stored: ConfigDict, given: ConfigDict) -> list[str]:
    """What would make `given` another training run."""
    before, after = flatten(stored), flatten(given)
    return [
        f"{key} is {before[key]!r} there and {after[key]!r} here"
        for key in filter(shapes_training, before)
        if before[key] != after[key]
    ]


_CHOICES: dict[str, Collection[str]] = {
    "method": methods.METHODS,
    "precision": PRECISIONS,
    "teacher.method": methods.TEACHERS,
    "train.contrast": robust.CONTRASTS,
    "train.attack_statistics": robust.ATTACK_STATISTICS,
}
_RANGES: dict[str, tuple[Callable[[Any], bool], tuple[str, ...]]] = {
    "above 0": (
        lambda value: value > 0,
        (
            *("teacher.epochs", "teacher.learning_rate", "train.epochs", "train.batch_size"),
            *("train.learning_rate", "train.temperature", "train.validate_every", "data.std"),
            "eval.num_report_images",
        ),
    ),
    "below 1": (
        lambda value: value < 1,
        (
            *("data.validation_share", "data.test_share", "train.unlabeled_share"),
            *("train.label_smoothing", "train.relabel_threshold", "teacher.threshold"),
        ),
    ),
    "at most 1": (
        lambda value: value <= 1,
        ("data.mean", "train.epsilon_ramp", "train.relabel_rate"),
    ),
    "at most 256": (lambda value: value <= 256, ("data.crop_padding",)),
    "below 2**32": (lambda value: value < 2**32, ("seed",)),
}


def check(config: ConfigDict) -> None:
    """Refuses values that are wrong whatever the data."""
    for key, value in flatten(config).items():
        if value is presets.AUTO:
            if key not in presets.TAILORED:
                raise UserError(f"{key} is None, but it is not chosen from the data. Give a value.")
        elif value == "" and key.startswith("teacher."):
            continue
        elif key in _CHOICES:
            check_choice(key, value, _CHOICES[key])
        elif key in ("model", "teacher.model"):
            find_trunk(value)
        elif not isinstance(value, str):
            _check_range(key, value)
    for name in attack_names(config):
        check_choice("attack", name, ATTACKS)
    threat.check_epsilon(config.epsilon)


def _check_range(key: str, value: Any) -> None:
    rules = {
        "finite and not negative": lambda x: isinstance(x, int | float) and 0 <= x < math.inf,
        **{rule: holds for rule, (holds, keys) in _RANGES.items() if key in keys},
    }
    for rule, holds in rules.items():
        if not all(map(holds, value if isinstance(value, tuple) else [value])):
            raise UserError(f"{key} is {value}, but must be {rule}.")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
