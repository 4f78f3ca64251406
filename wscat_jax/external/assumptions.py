"""Lists what is assumed about an external model, and where each assumption comes from.

Each assumption also has the flags that state it, so that a refusal can tell the user what to type.
"""

import enum
import shlex
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from wscat_jax.evaluation.outputs import HOW_TO_CHOOSE, Output
from wscat_jax.models import resizing
from wscat_jax.settings import ExperimentSettings

Normalisation = tuple[Sequence[float], Sequence[float]]  # Each channel's mean and std.

MAX_LISTED_CLASSES = 50  # A message does not spell out more classes than this.


class Aspect(enum.StrEnum):
    """Something that must be known about a model in order to use it."""

    CLASSES = "classes"  # The class that each logit stands for.
    SIZE = "size"  # How the images are resized.
    NORMALISATION = "normalisation"
    OUTPUT = "output"  # Which output holds the logits. Only a model with several has this aspect.
    ACTIVATION = "activation"  # ReLU or SiLU. Only bare weights have this aspect.


class Origin(enum.Enum):
    """Where an assumption comes from."""

    STATED = enum.auto()  # By the user, in a flag or a config file.
    DECLARED = enum.auto()  # By the model, in its files or its attributes.
    GUESSED = enum.auto()


class Assumption(NamedTuple):
    """What is assumed about one aspect of a model.

    Attributes:
        origin: where the assumption comes from.
        flags: the command-line flags that would state it as it is now.
        description: a sentence that calls it a guess, for the refusal of a model at chance.
        advice: a sentence that says how to state it.
    """

    origin: Origin
    flags: str
    description: str
    advice: str


def stated_aspects(settings: ExperimentSettings, *, is_teacher: bool) -> set[Aspect]:
    """Returns the aspects of the model that the user has stated in the settings.

    For a teacher, `data.image_size` does not state the size, since it is the student's.
    """
    stated = set()
    if settings.data.classes:
        stated.add(Aspect.CLASSES)
    if settings.data.resize or (settings.data.image_size and not is_teacher):
        stated.add(Aspect.SIZE)
    if settings.stated_normalisation:
        stated.add(Aspect.NORMALISATION)
    if "model" in settings.stated:
        stated.add(Aspect.ACTIVATION)
    return stated


def about_classes_and_preprocessing(
    stated: Collection[Aspect],
    declared: Collection[Aspect],
    class_names: Sequence[str],
    image_shape: tuple[int, ...],
    normalisation: Normalisation,
) -> dict[Aspect, Assumption]:
    """Returns the assumptions about a model's classes, input size and normalisation.

    Args:
        stated: the aspects that the user has stated.
        declared: the aspects that the model itself gives. An aspect in neither counts as guessed.
        class_names: the class that each logit is taken for.
        image_shape: the (H, W, C) of the images that the model gets.
        normalisation: the mean and std that are applied to those images.
    """

    def origin(aspect: Aspect) -> Origin:
        if aspect in stated:
            return Origin.STATED
        return Origin.DECLARED if aspect in declared else Origin.GUESSED

    height, width, channels = image_shape
    flag_of_classes = classes_flag(class_names)
    flag_of_size = f"--config.data.resize={resizing.OWN}"
    flags_of_normalisation = normalisation_flags(normalisation, channels)
    return {
        Aspect.CLASSES: Assumption(
            origin=origin(Aspect.CLASSES),
            flags=flag_of_classes,
            description=f"The order of its {len(class_names)} classes is a guess.",
            advice=f"It is now {flag_of_classes}.",
        ),
        Aspect.SIZE: Assumption(
            origin=origin(Aspect.SIZE),
            flags=flag_of_size,
            description=f"Its input size of {height} x {width} is a guess.",
            advice=(
                f"Keep it with {flag_of_size}, or give another with data.resize or data.image_size."
            ),
        ),
        Aspect.NORMALISATION: Assumption(
            origin=origin(Aspect.NORMALISATION),
            flags=flags_of_normalisation,
            description="Its normalisation is a guess.",
            advice=f"It is now {flags_of_normalisation}.",
        ),
    }


def about_activation(architecture: str, *, is_stated: bool) -> Assumption:
    """Returns the assumption that a file of weights is for the activation of this architecture.

    Weights do not show whether they were trained with ReLU or SiLU. `is_stated` says whether the
    user has named the architecture. If not, the assumption counts as a guess.
    """
    flag = f"--config.model={architecture}"
    origin = Origin.STATED if is_stated else Origin.GUESSED
    return Assumption(origin, flag, "Its activation is a guess.", f"It is now {flag}.")


def about_output(chosen: Output) -> Assumption:
    """Returns the guess that, of a model's several outputs, the `chosen` one holds the logits."""
    description = f"That its output {chosen.description} holds the logits is a guess."
    return Assumption(Origin.GUESSED, "", description, HOW_TO_CHOOSE)


def classes_flag(names: Sequence[str]) -> str:
    """Returns the flag that states these classes or, for many, says how to list them in a file."""
    if len(names) > MAX_LISTED_CLASSES:
        return (
            f"--config.data.classes=FILE.txt, for a file whose lines begin {', '.join(names[:3])}"
        )
    separator = ";" if any("," in name for name in names) else ","
    return f"--config.data.classes={shlex.quote(separator.join(names))}"


def normalisation_flags(normalisation: Normalisation, channels: int) -> str:
    """Returns the two flags that state this mean and std, with a value for each channel."""

    def listed(values: Sequence[float]) -> str:
        # Adding 0.0 turns -0.0 into 0.0, which prints without a sign.
        return ",".join(f"{value + 0.0:g}" for value in np.broadcast_to(values, channels))

    mean, std = normalisation
    return f"--config.data.mean={listed(mean)} --config.data.std={listed(std)}"
