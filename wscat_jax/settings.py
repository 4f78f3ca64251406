"""Declares every config key, with its default, its range and its help.

The defaults are the paper's. The types mirror the config's sections, so the key `train.beta` is
`settings.train.beta`. The flags, the checks, `--help` and the manual's table all come from here.
"""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

from wscat_jax.utils import keys
from wscat_jax.utils.keys import key

PRECISIONS = ("auto", "float32", "bfloat16")
THREAT_KEYS = ("epsilon", "norm")
MAX_VIEWS = 10**6


@dataclasses.dataclass(frozen=True)
class DataSettings:
    """Which images there are, and how they are split, normalised and augmented."""

    name: str = key(
        "custom", "Data set if there is no path: digits, imagenet32, or a name in TFDS."
    )
    path: str = key("", "A folder of images, or an .npz file.", may_change=True)
    labels: str = key("", "A CSV file that gives labels to the image files.", may_change=True)
    path_column: str = key(
        "", "The column of data.labels that names the images, if unclear.", may_change=True
    )
    label_column: str = key(
        "", "The column of data.labels that holds the labels, if unclear.", may_change=True
    )
    layout: str = key(
        "auto",
        "The axes of arrays. channels_last vouches for [N, H, W, C] where the shape leaves doubt.",
        choices=("auto", "channels_last"),
        may_change=True,
    )
    image_size: int = key(
        0, "Side that images are resized to. 0 chooses it from the data.", automatic=True
    )
    num_labeled: int = key(
        0, "Labels to keep, equally many per class, validation included. 0 keeps all."
    )
    validation_share: float = key(
        0.2, "Fraction of the labelled images to validate on, up to 2,000.", below=1
    )
    test_share: float = key(
        0.2, "Fraction of the labelled images to test on, if there is no test set.", below=1
    )
    classes: str = key(
        "",
        "The classes of an external model, in the order of its logits: names joined by "
        "commas, or a .txt file with one in each line.",
    )
    resize: str = key(
        "",
        "How the images are resized for an external model, such as bilinear-256,crop-224 "
        "or bicubic-224x224. With own, it keeps its own resizing, or none.",
    )
    mean: tuple[float, ...] = key(
        (), "Mean of each channel, such as 0.5,0.5,0.5. By default, the data's.", at_most=1
    )
    std: tuple[float, ...] = key(
        (), "Standard deviation of each channel. By default, the data's.", above=0
    )
    pseudo_labels: str = key("", "An .npz file of pseudo-labels, in place of a teacher.")
    extra: str = key(
        "", "An .npz file of further images for the student, with the arrays image and label."
    )
    num_views: int = key(
        0,
        "Number of distorted copies of the training images that the teacher labels, and that the "
        "student trains on as further unlabelled images.",
        at_most=MAX_VIEWS,
        automatic=True,
    )
    device_gib: float = key(
        2.0, "GiB of training images to keep on each device. More are streamed.", may_change=True
    )
    crop_padding: int = key(
        4, "Pixels of zero padding before the random crop.", at_most=256, automatic=True
    )
    flip: bool = key(True, "Whether to mirror half of the training images.", automatic=True)
    zoom: float = key(0.0, "Largest random change of each side, as a fraction.", below=1)
    jitter: float = key(
        0.0, "Largest random change of brightness, contrast and saturation.", below=1
    )


@dataclasses.dataclass(frozen=True)
class TeacherSettings:
    """Where the pseudo-labels come from."""

    method: str = key("", "The teacher's method. By default, the student's chooses it.")
    model: str = key(
        "",
        "The teacher's network, which is the student's by default. The frozen teacher takes a "
        "pretrained DINOv2 or ViT, which is facebook/dinov2-small by default. Or a trained "
        "classifier, as evaluate --model takes it, which then labels the images itself.",
        automatic=True,
    )
    epochs: int = key(
        100, "Number of the teacher's epochs.", above=0, at_most=10**6, automatic=True
    )
    learning_rate: float = key(0.1, "The teacher's peak learning rate.", above=0)
    consistency_cost: float = key(50.0, "Weight of the mean teacher's consistency loss.")
    threshold: float = key(
        0.95, "Confidence from which FixMatch trains on its own prediction.", below=1
    )


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    """How the student is trained. A teacher that trains takes most of these too."""

    start_from: str = key(
        "", "A finished run whose weights the student starts from, with no epsilon ramp."
    )
    minutes: float = key(
        0.0,
        "Minutes to train for, by scaling the epochs of both stages. 0 sets no limit.",
        at_most=10**6,
    )
    epochs: int = key(
        100, "Number of the student's epochs.", above=0, at_most=10**6, automatic=True
    )
    batch_size: int = key(
        128, "Batch size of both stages, over all devices.", above=0, automatic=True
    )
    unlabeled_share: float = key(
        0.92, "Fraction of each batch that is unlabelled.", below=1, automatic=True
    )
    extra_share: float = key(
        0.7, "Fraction of each of the student's batches that comes from data.extra.", below=1
    )
    validate_every: int = key(
        1,
        "Epochs between validations. The last epoch is always validated.",
        above=0,
        automatic=True,
    )
    later_margin: float = key(
        0.0,
        "The run keeps the model of a later epoch unless an earlier one beat it by more than this "
        "many points of validation accuracy under the CW attack.",
        automatic=True,
    )
    pseudo_validation: float = key(
        0.0, "Fraction of the pseudo-labelled images to validate on, up to 2,000.", below=1
    )
    optimizer: str = key(
        "sgd",
        "Optimiser of both stages. muon_conv applies Muon to convolutions only.",
        choices=("sgd", "adamw", "muon", "muon_conv"),
    )
    learning_rate: float = key(0.1, "Peak learning rate. Muon wants about 0.008.", above=0)
    schedule: str = key(
        "one_cycle",
        "The student's learning rate. one_cycle warms up and then falls to 0 as a cosine, cosine "
        "has no warm-up, and step falls tenfold at 50% and at 75% of the run.",
        choices=("one_cycle", "cosine", "step"),
    )
    weight_decay: float = key(
        5e-4, "Weight decay of both stages. Muon wants about 0.2, and decays only matrices."
    )
    ema_decay: float = key(
        0.995, "Decay of the student's weight average. 0 evaluates the weights themselves.", below=1
    )
    slow_average: float = key(
        0.0, "Decay of a second weight average, which validation may choose.", below=1
    )
    label_temperature: float = key(
        1.0, "Temperature of soft pseudo-labels. Above 1, it softens them.", above=0
    )
    soft_labels: bool = key(
        False, "Whether to train on the teacher's probabilities, not its likeliest class."
    )
    feature_distillation: float = key(
        0.0, "Weight of a cosine loss that draws the features to the frozen teacher's."
    )
    relabel_rate: float = key(
        0.0, "How far a pseudo-label moves to the student's prediction per use.", at_most=1
    )
    relabel_threshold: float = key(
        0.7, "Confidence that the student needs to change a pseudo-label.", below=1
    )
    label_smoothing: float = key(0.1, "Label smoothing of the cross-entropy.", below=1)
    robust_weight: float = key(5.0, "Lambda, the weight of the KL and contrastive terms.")
    beta: float = key(0.05, "Weight of the contrastive term, relative to the KL term.")
    temperature: float = key(0.07, "Temperature of the contrastive loss.", above=0)
    contrast: str = key(
        "release",
        "Form of the contrastive loss: the authors' code or the paper's.",
        choices=("release", "paper"),
    )
    attack_steps: int = key(10, "Number of steps of the training attack.", at_most=10_000)
    attack_step_share: float = key(0.25, "Attack step size, as a fraction of epsilon.")
    attack_loss: str = key(
        "kl",
        "What the attack of WSCAT and TRADES raises: KL, as published, or the label's "
        "cross-entropy, which suits one step.",
        choices=("kl", "cross_entropy"),
    )
    attack_statistics: str = key(
        "own",
        "Batch norm statistics in the training attack: its own or the clean batch's.",
        choices=("own", "clean"),
    )
    epsilon_ramp: float = key(
        0.0, "Fraction of the run over which epsilon rises from 0.", at_most=1
    )
    weight_perturbation: float = key(
        0.0, "Adversarial weight perturbation, relative to each kernel's norm, as 0.005."
    )


@dataclasses.dataclass(frozen=True)
class EvalSettings:
    """What is measured of the trained model."""

    attacks: str = key(
        "fgsm,pgd,cw,apgd_adaptive,autoattack,nrf",
        "Attacks to run, joined by commas. They may have parameters, as in pgd(num_steps=100), or "
        "be your package.module:name.",
        may_change=True,
    )
    eot_samples: int = key(
        0,
        "Draws that each gradient averages, such as 20. Above 0, the model of --model may be "
        "random.",
        at_most=10_000,
        may_change=True,
    )
    num_images: int = key(
        0, "Number of test images to evaluate on. 0 takes all.", automatic=True, may_change=True
    )
    num_slow_images: int = key(
        0, "Most test images for AutoAttack and NRF. 0 takes all.", automatic=True, may_change=True
    )
    num_pgd_images: int = key(
        0,
        "Most test images for FGSM, PGD and CW, if apgd_adaptive runs too. 0 takes all.",
        automatic=True,
        may_change=True,
    )
    num_report_images: int = key(
        512,
        "Images for the report's charts and the theory.",
        above=0,
        automatic=True,
        may_change=True,
    )
    batch_size: int = key(
        0, "Batch size of the attacks. 0 chooses it.", at_most=2**16, may_change=True
    )
    pictures: bool = key(
        True, "Whether reports may show test images and their files' names.", may_change=True
    )
    theory: bool = key(True, "Whether to estimate the paper's bounds.", may_change=True)


@dataclasses.dataclass(frozen=True)
class ExperimentSettings:
    """A whole config, frozen. A key that is yet to be chosen from the data is None.

    Attributes:
        method_settings: the keys of a method of the user's own, by their full names.
        stated: the keys that the user gave, and that no preset or guess may therefore change.
        choices: the presets and the method that followed the colon in --config.
    """

    method: str = key("wscat", "The student's training method, or your package.module:name.")
    model: str = key(
        "wrn-28-10",
        "The student's network: wrn-, dmwrn-, patch2- or photo-DEPTH-WIDTH, up to 400 deep and 128 "
        "wide, or resnet-18, -34, -50 or -152, or convnet, where the ending -silu replaces ReLU "
        "with SiLU. Or a pretrained DINOv2 or ViT, by its Hugging Face name or folder. Or your "
        "package.module:factory.",
        automatic=True,
    )
    num_blocks: int = key(
        0, "Number of a pretrained student's first blocks to keep. 0 keeps all.", automatic=True
    )
    seed: int = key(1, "Random seed of the split, weights, batches and attacks.", below=2**32)
    cpu_devices: int = key(
        1,
        "Most JAX devices to make of a CPU. 0 is one for each core.",
        at_most=1024,
        may_change=True,
    )
    precision: str = key(
        "auto",
        "Type of the layers' products in training and in the frozen teacher. auto is bfloat16 on "
        "an accelerator, and for a ViT on a CPU that has instructions for it. Else it is float32.",
        choices=PRECISIONS,
    )
    epsilon: float = key(8 / 255, "Radius of the attacks, for pixels in [0, 1].")
    norm: str = key(
        "linf",
        "Norm of the radius. Setting l2 also sets epsilon to 0.5, unless that is given too.",
        choices=("linf", "l2"),
    )
    data: DataSettings = DataSettings()
    teacher: TeacherSettings = TeacherSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    method_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    stated: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    choices: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    @property
    def stated_normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
        """The mean and the std of each channel if the user stated them, and otherwise None.

        Those of a packaged config do not count, since they say nothing of an external model.
        """
        if self.data.mean and not self.stated.isdisjoint({"data.mean", "data.std"}):
            return self.data.mean, self.data.std
        return None

    def values(self) -> dict[str, Any]:
        """Returns every key's value, by its name with dots."""
        values = {name: operator.attrgetter(name)(self) for name in KEYS}
        return values | dict(self.method_settings)

    def updated(self, values: Mapping[str, Any]) -> "ExperimentSettings":
        """Returns a copy with these `values`, which go by their names with dots."""
        values = {**self.values(), **values}
        sections = {name: keys.build(kind, values, name) for name, kind in SECTIONS.items()}
        method_settings = {name: value for name, value in values.items() if name not in KEYS}
        top_level = sections.pop("")
        return dataclasses.replace(
            top_level,
            **sections,
            method_settings=method_settings,
            stated=self.stated,
            choices=self.choices,
        )


SECTIONS = {
    "": ExperimentSettings,
    "data": DataSettings,
    "teacher": TeacherSettings,
    "train": TrainSettings,
    "eval": EvalSettings,
}
KEYS = {
    name: key
    for section, kind in SECTIONS.items()
    for name, key in keys.declared(kind, section).items()
}


def shapes_training(name: str) -> bool:
    """Returns whether the key affects training, so that a resumed run must keep its value."""
    return not (name in KEYS and KEYS[name].may_change)


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """Returns a phrase for each key that affects training, and whose two values differ."""

    def show(name: str, value: Any) -> str:
        return repr(value) if isinstance(value, str) else keys.format_value(name, value)

    phrases = []
    for name in {**stored, **given}:
        there, here = stored.get(name), given.get(name)
        if shapes_training(name) and there != here:
            phrases.append(f"{name} is {show(name, there)} there and {show(name, here)} here")
    return phrases
