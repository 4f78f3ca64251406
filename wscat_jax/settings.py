"""Every config key, once: its section, default, range and help. The defaults are the paper's.

The keys are the fields of small frozen values, one for each part that reads them. The flags, the
checks, `--help` and the manual's table all come from here.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from wscat_jax.utils import keys
from wscat_jax.utils.keys import key

PRECISIONS = ("auto", "float32", "bfloat16")
MOST_EPOCHS = 10**6


@dataclasses.dataclass(frozen=True)
class RunSettings:
    """What a run is known by."""

    method: str = key("", "wscat", "What the student trains by, or your own package.module:name.")
    model: str = key(
        "",
        "wrn-28-10",
        "wrn-, dmwrn-, patch2- or photo-DEPTH-WIDTH, up to 400 deep and 128 wide, or resnet-18, "
        "-34, -50 or -152, where the ending -silu replaces ReLU; or your own "
        "package.module:factory.",
        automatic=True,
    )
    seed: int = key("", 1, "Fixes the split, weights, batches and attacks.", below=2**32)
    start_from: str = key(
        "train", "", "A finished run, whose weights the student starts from, with no epsilon_ramp."
    )
    minutes: float = key(
        "train",
        0.0,
        "A time budget for teacher and student together. Their epochs then give only their ratio.",
        at_most=10**6,
    )
    preset_revision: int = key(
        "", 1, "A preset sets it, so that a run resumes under the revision that it began with."
    )
    cpu_devices: int = key(
        "",
        1,
        "How many devices the command line makes of a CPU, at most. 0 is one for each core.",
        at_most=1024,
        free=True,
    )


@dataclasses.dataclass(frozen=True)
class DataSettings:
    """Which images there are, and how they are split and normalised."""

    name: str = key(
        "data",
        "custom",
        "digits, imagenet32 or a name in tensorflow-datasets, if there is no path.",
    )
    path: str = key("data", "", "A folder of images, or an .npz file.", free=True)
    labels: str = key(
        "data", "", "A CSV file with the columns path, below data.path, and label.", free=True
    )
    image_size: int = key(
        "data", 0, "The side of the squares that images are stretched to. 0 goes by the data."
    )
    num_labeled: int = key(
        "data", 0, "Labels to keep, equally many per class, validation included. 0 keeps all."
    )
    validation_share: float = key("data", 0.2, "Of the labels, up to 2,000 images.", below=1)
    test_share: float = key("data", 0.2, "Of the labels, if there are no test images.", below=1)
    mean: tuple[float, ...] = key(
        "data", (), "Per channel, such as 0.5,0.5,0.5. By default, the data's.", at_most=1
    )
    std: tuple[float, ...] = key("data", (), "Per channel. By default, the data's.", above=0)


@dataclasses.dataclass(frozen=True)
class TeacherSettings:
    """Where the pseudo-labels come from."""

    pseudo_labels: str = key("data", "", "An .npz file that takes the teacher's place.")
    method: str = key("teacher", "", "By default, the one that the student's method names.")
    model: str = key(
        "teacher",
        "",
        "By default, the student's. For frozen, a DINOv2 by its Hugging Face name or its folder, "
        "and by default facebook/dinov2-small.",
        automatic=True,
    )
    epochs: int = key(
        "teacher",
        100,
        "As long as the student's epochs.",
        above=0,
        at_most=MOST_EPOCHS,
        automatic=True,
    )
    learning_rate: float = key("teacher", 0.1, "The peak.", above=0)


@dataclasses.dataclass(frozen=True)
class LoopSettings:
    """What the host feeds the step, and for how long."""

    epochs: int = key(
        "train",
        100,
        "Each has ceil(all training images / batch size) steps, for every method.",
        above=0,
        at_most=MOST_EPOCHS,
        automatic=True,
    )
    batch_size: int = key(
        "train",
        128,
        "Over all devices, whose count must divide it. The teacher uses it too.",
        above=0,
        automatic=True,
    )
    unlabeled_share: float = key(
        "train", 0.92, "Of a batch, rounded down, but at least one image.", below=1, automatic=True
    )
    validate_every: int = key(
        "train", 1, "Epochs between validations. The last epoch is always validated.", above=0
    )
    later_margin: float = key(
        "train",
        0.0,
        "A later epoch is kept unless its validation CW is more points below the best.",
    )
    pseudo_validation: float = key(
        "train",
        0.0,
        "The share of the pseudo-labelled images, up to 2,000, that joins the validation images.",
        below=1,
    )
    device_gib: float = key(
        "data", 2.0, "More training images are streamed, not copied to each device.", free=True
    )


@dataclasses.dataclass(frozen=True)
class StepSettings:
    """What the step does around the method's loss."""

    precision: str = key(
        "",
        "auto",
        "Of the convolutions in training. auto is bfloat16, except on the CPU.",
        choices=PRECISIONS,
    )
    crop_padding: int = key(
        "data", 4, "Pixels of zeros around the image before its crop.", at_most=256, automatic=True
    )
    flip: bool = key("data", True, "Whether to mirror half of the images.")
    zoom: float = key(
        "data", 0.0, "Each side is stretched or squeezed at random, by up to this share.", below=1
    )
    jitter: float = key(
        "data", 0.0, "Likewise for the brightness, the contrast and the saturation.", below=1
    )
    optimizer: str = key(
        "train",
        "sgd",
        "muon wants a learning rate near 0.008, and a weight decay near 0.2.",
        choices=("sgd", "muon"),
    )
    learning_rate: float = key("train", 0.1, "The peak.", above=0)
    weight_decay: float = key("train", 5e-4, "On every parameter. The teacher uses it too.")
    slow_average: float = key(
        "train",
        0.0,
        "The decay of a second weight average, such as 0.999. Validation chooses between the two.",
        below=1,
    )
    label_temperature: float = key(
        "train", 1.0, "Above 1, it softens the teacher's probabilities.", above=0
    )
    soft_labels: bool = key(
        "train", False, "Whether to train on the teacher's probabilities, not its likeliest class."
    )
    relabel_rate: float = key(
        "train",
        0.0,
        "How far a pseudo-label moves towards the averaged student's prediction when it is drawn.",
        at_most=1,
    )
    relabel_threshold: float = key(
        "train", 0.7, "The confidence that such a prediction needs.", below=1
    )


@dataclasses.dataclass(frozen=True)
class LossSettings:
    """The numbers that a method's loss is given, named as in the config."""

    epsilon: float = key("", 8 / 255, "The L-infinity radius, for pixels in [0, 1].", at_most=1)
    label_smoothing: float = key("train", 0.1, "Of the cross-entropy.", below=1)
    robust_weight: float = key("train", 5.0, "Lambda, the weight of KL and Con.")
    beta: float = key("train", 0.05, "The weight of the contrastive loss Con, beside KL.")
    temperature: float = key("train", 0.07, "Of the contrastive loss.", above=0)
    contrast: str = key(
        "train", "release", "Whose form the contrastive loss takes.", choices=("release", "paper")
    )
    attack_steps: int = key("train", 10, "Of the attack in each training step.", at_most=10_000)
    attack_step_share: float = key("train", 0.25, "The size of one, as a share of epsilon.")
    attack_statistics: str = key(
        "train",
        "own",
        "Batch norm in the attack takes the attacked batch's own statistics, or the clean one's.",
        choices=("own", "clean"),
    )
    epsilon_ramp: float = key(
        "train",
        0.0,
        "The share of the run over which epsilon and any weight perturbation rise from 0.",
        at_most=1,
    )
    weight_perturbation: float = key(
        "train", 0.0, "Each kernel's adversarial move, as a share of its norm, such as 0.005."
    )
    consistency_cost: float = key("teacher", 50.0, "The weight of the mean teacher's consistency.")
    threshold: float = key(
        "teacher", 0.95, "The confidence from which FixMatch trains on its guess.", below=1
    )
    own: Any = None  # The settings that the method declares for itself, if it has any.


@dataclasses.dataclass(frozen=True)
class EvalSettings:
    """What is measured of the trained model."""

    attacks: str = key("eval", "fgsm,pgd,cw,autoattack,nrf", "Joined by commas.", free=True)
    num_images: int = key(
        "eval", 0, "A fair sample of so many test images. 0 takes all.", automatic=True, free=True
    )
    num_slow_images: int = key(
        "eval", 0, "A further limit for AutoAttack, its members and NRF.", automatic=True, free=True
    )
    num_report_images: int = key(
        "eval",
        512,
        "For the curve over epsilon, the embeddings, the gradient check and the theory.",
        above=0,
        automatic=True,
        free=True,
    )
    batch_size: int = key(
        "eval",
        0,
        "Over all devices. 0 goes by the image size and the device.",
        at_most=2**16,
        free=True,
    )

    @property
    def attack_names(self) -> list[str]:
        return [name for name in split_names(self.attacks) if name != "natural"]


class Settings(NamedTuple):
    """A whole config, frozen. A key that is left open is None."""

    run: RunSettings
    data: DataSettings
    teacher: TeacherSettings
    loop: LoopSettings
    step: StepSettings
    loss: LossSettings
    eval: EvalSettings
    method_settings: Mapping[str, Any]  # The values of the method's own keys, by full name.

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Settings":
        """The inverse of `values`."""
        own = {name: value for name, value in values.items() if name not in KEYS}
        return cls._make([*(keys.build(part, values) for part in _PARTS), own])

    def values(self) -> dict[str, Any]:
        """Every key's value, by its name with dots."""
        return {
            name: getattr(part, key.field)
            for part in self[:-1]
            for name, key in keys.declared(type(part)).items()
        } | dict(self.method_settings)


_PARTS = list(Settings.__annotations__.values())[:-1]
KEYS = {name: key for part in _PARTS for name, key in keys.declared(part).items()}


def shapes_training(name: str) -> bool:
    """Evaluation may change within a run, and data may move or stream."""
    return not (name in KEYS and KEYS[name].free)


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """What would make the `given` values another training run."""
    return [
        f"{name} is {stored.get(name)!r} there and {given.get(name)!r} here"
        for name in filter(shapes_training, {**stored, **given})
        if stored.get(name) != given.get(name)
    ]


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
