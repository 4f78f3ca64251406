"""How somebody else's model is read, part by part, and where each part comes from.

The parts are its "classes", its "size" and its "normalisation". A model with several outputs also
has its "output", and bare weights have their "activation".
"""

import enum
import shlex
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from wscat_jax.evaluation.outputs import HOW_TO_CHOOSE, Output
from wscat_jax.external.loading import Normalisation
from wscat_jax.models import resizing
from wscat_jax.settings import ExperimentSettings

MAX_LISTED_CLASSES = 50


class Origin(enum.Enum):
    """Where a part of the reading comes from."""

    STATED = enum.auto()  # By the user, in a flag or a config file.
    DECLARED = enum.auto()  # By the model, in its files or its attributes.
    GUESSED = enum.auto()


class Part(NamedTuple):
    """One part of the reading.

    Attributes:
        origin: where it comes from.
        flags: those that state it as it is.
        description: a sentence that says what it is.
        advice: a sentence that says how to state it.
    """

    origin: Origin
    flags: str
    description: str
    advice: str


def stated_parts(settings: ExperimentSettings, *, is_teacher: bool) -> set[str]:
    """Returns the parts that the user has stated. `data.image_size` is not a teacher's size."""
    data = settings.data
    values = {
        "classes": data.classes,
        "size": data.resize or (data.image_size and not is_teacher),
        "normalisation": settings.stated_normalisation,
        "activation": "model" in settings.stated,
    }
    return {part for part, value in values.items() if value}


def describe(
    stated: Collection[str],
    declared: Collection[str],
    class_names: Sequence[str],
    shape: tuple[int, ...],
    normalisation: Normalisation,
) -> dict[str, Part]:
    """Returns the three parts that every model has.

    Args:
        stated: the parts that the user has stated.
        declared: those that the model gives.
        class_names: the class that each logit is taken for.
        shape: that of the images that the model gets.
        normalisation: the one that it is given.
    """

    def origin(part: str) -> Origin:
        if part in stated:
            return Origin.STATED
        return Origin.DECLARED if part in declared else Origin.GUESSED

    classes, own_size = classes_flag(class_names), f"--config.data.resize={resizing.OWN}"
    mean_and_std = normalisation_flags(normalisation, shape[-1])
    return {
        "classes": Part(
            origin("classes"),
            classes,
            f"The order of its {len(class_names)} classes is a guess.",
            f"It is now {classes}.",
        ),
        "size": Part(
            origin("size"),
            own_size,
            f"Its input size of {shape[0]} x {shape[1]} is a guess.",
            f"Keep it with {own_size}, or give another with data.resize or data.image_size.",
        ),
        "normalisation": Part(
            origin("normalisation"),
            mean_and_std,
            "Its normalisation is a guess.",
            f"It is now {mean_and_std}.",
        ),
    }


def activation(architecture: str, *, is_stated: bool) -> Part:
    """Returns the part that says which activation bare weights are given."""
    flag = f"--config.model={architecture}"
    origin = Origin.STATED if is_stated else Origin.GUESSED
    return Part(origin, flag, "Its activation is a guess.", f"It is now {flag}.")


def output(chosen: Output) -> Part:
    """Returns the part that says which of several outputs is guessed to be the logits."""
    description = f"That its output {chosen.description} holds the logits is a guess."
    return Part(Origin.GUESSED, "", description, HOW_TO_CHOOSE)


def classes_flag(names: Sequence[str]) -> str:
    """Returns the flag that states these classes or, for many, says how to list them in a file."""
    if len(names) > MAX_LISTED_CLASSES:
        return (
            f"--config.data.classes=FILE.txt, for a file whose lines begin {', '.join(names[:3])}"
        )
    separator = ";" if any("," in name for name in names) else ","
    return f"--config.data.classes={shlex.quote(separator.join(names))}"


def normalisation_flags(normalisation: Normalisation, channels: int) -> str:
    """Returns the flags that state this normalisation."""
    per_channel = (np.broadcast_to(values, channels) for values in normalisation)
    mean, std = (",".join(f"{value + 0.0:g}" for value in values) for values in per_channel)
    return f"--config.data.mean={mean} --config.data.std={std}"
