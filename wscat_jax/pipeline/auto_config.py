"""Chooses the automatic keys of a config, to suit the data's size and the kind of device."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from wscat_jax.data.prepared import Data
from wscat_jax.models import Network, pretrained, source
from wscat_jax.presets import AUTO
from wscat_jax.settings import ExperimentSettings
from wscat_jax.training import memory

SMALL_TEACHER = "wrn-16-4"
PHOTO_SIDE = 48  # From here on, images get a network that shrinks them first.


class Defaults(NamedTuple):
    batch_size: int
    images_seen: int  # By each stage, at the cost of 32×32 pixels.
    max_epochs: int
    test_sizes: tuple[int, ...]  # The values of `TEST_SIZE_KEYS`.
    networks: tuple[str, str]  # For small images, and for photographs.


# On a CPU a run ends within an hour, where one epoch does. A frozen teacher leaves it all to the
# student. An accelerator sees the paper's five million images.
CPU = Defaults(64, 60_000, 30, (1000, 64, 0, 128), ("wrn-10-1", "photo-10-2"))
CPU_STUDENT_ALONE = Defaults(64, 240_000, 150, (1000, 256, 0, 128), ("wrn-10-1", "photo-16-2"))
ACCELERATOR = Defaults(128, 5_000_000, 300, (0, 1000, 0, 512), ("wrn-16-4", "photo-16-4"))
ACCELERATOR_MANY_IMAGES = ACCELERATOR._replace(networks=("wrn-28-4", "photo-28-4"))
# For a pretrained student. On a CPU, the figures are for one that costs `CPU_VIT_COST`.
CPU_FINETUNING = Defaults(32, 34_000, 40, (1000, 32, 32, 32), ("", ""))
ACCELERATOR_FINETUNING = Defaults(128, 1_500_000, 40, (0, 1000, 0, 512), ("", ""))
CPU_LARGE_IMAGES = 256, 32, 0, 16  # The test sizes for a user's classifier of large images.
TEST_SIZE_KEYS = (
    "eval.num_images",
    "eval.num_slow_images",
    "eval.num_pgd_images",
    "eval.num_report_images",
)

CPU_PATCHES, CPU_BLOCKS = 7, 8  # A side's patches and the blocks of a pretrained student on a CPU.
CPU_VIT_COST = CPU_PATCHES**2 * CPU_BLOCKS * 384**2  # That of DINOv2-small, so reduced.
# A time budget of fewer minutes, summed over the cores, gets a student of half that cost.
SHORT_CORE_MINUTES, SHORT_PATCHES = 50, 5
ACCELERATOR_SIDE = 224


def with_model_sizes(settings: ExperimentSettings) -> ExperimentSettings:
    """Chooses the keys that follow from a pretrained student, before the images are read."""
    unset = [name for name in ("data.image_size", "num_blocks") if settings.values()[name] is AUTO]
    student = source.parse(settings.model or "")
    side, num_blocks = 0, 0
    if unset and student.is_pretrained:
        is_short = 0 < settings.train.minutes * jax.device_count() < SHORT_CORE_MINUTES
        side, num_blocks = finetuning_size(student, is_short=is_short)
    chosen = {"data.image_size": side, "num_blocks": num_blocks}
    return settings.updated({name: chosen[name] for name in unset})


def finetuning_size(student: source.Source, *, is_short: bool = False) -> tuple[int, int]:
    """The side of the images, and the number of blocks or 0 for all, that suit this device."""
    config = pretrained.read_network(student).config
    num_patches, num_blocks = ACCELERATOR_SIDE // config.patch_size, 0
    if jax.default_backend() == "cpu":
        num_patches = min(SHORT_PATCHES if is_short else CPU_PATCHES, num_patches)
        num_blocks = min(CPU_BLOCKS, config.num_hidden_layers)
    return num_patches * config.patch_size, num_blocks


def choose(settings: ExperimentSettings, data: Data) -> dict[str, Any]:
    """A value for each other key that may be automatic."""
    height, width, _ = data.dataset.image_shape
    size, devices, side = max(len(data.training_rows), 1), jax.device_count(), min(height, width)
    is_frozen = settings.teacher.method in ("frozen", "classifier")
    defaults = _defaults(size, is_frozen)
    student = source.parse(model := settings.model or defaults.networks[side >= PHOTO_SIDE])
    cost = max(height * width / (64 if _is_photo(model) else 32) ** 2, 0.25)
    if student.is_pretrained:
        defaults, cost = _finetuning_defaults(student, settings.num_blocks, height * width)
    largest_batch = min(defaults.batch_size, size / 8, 4 * defaults.batch_size / cost)
    batch_size = max(8, int(largest_batch) // 8 * 8)
    epochs = int(np.clip(round(defaults.images_seen / cost / size), 1, defaults.max_epochs))
    unlabeled_fraction = len(data.split.unlabeled) / (size - len(data.split.validation))
    chosen = {
        "model": model,
        "data.flip": False,  # A run that trains has had it chosen by `mirroring`.
        "data.crop_padding": side // (16 if settings.data.zoom else 8),
        "teacher.epochs": epochs,
        "train.epochs": epochs,
        "train.batch_size": batch_size + -batch_size % devices,
        # A teacher that trains needs labels in each batch. A student needs the true class shares.
        "train.unlabeled_share": round(min(unlabeled_fraction, 0.95 if is_frozen else 0.75), 6),
        **dict(zip(TEST_SIZE_KEYS, defaults.test_sizes, strict=True)),
    }
    if settings.teacher.model is AUTO:
        chosen["teacher.model"] = "" if is_frozen else _teacher_model(student)
    return chosen


def external_test_sizes(image_shape: tuple[int, ...], backend: str) -> dict[str, int]:
    """The sizes of the evaluation of a user's own classifier, which runs on `backend`."""
    sizes = ACCELERATOR.test_sizes
    if backend == "cpu":
        sizes = CPU_LARGE_IMAGES if min(image_shape[:2]) > 2 * PHOTO_SIDE else CPU.test_sizes
    return dict(zip(TEST_SIZE_KEYS, sizes, strict=True))


def _defaults(size: int, is_frozen: bool) -> Defaults:
    if jax.default_backend() == "cpu":
        return CPU_STUDENT_ALONE if is_frozen else CPU
    return ACCELERATOR_MANY_IMAGES if size >= 20_000 else ACCELERATOR


def _finetuning_defaults(
    student: source.Source, num_blocks: int, num_pixels: int
) -> tuple[Defaults, float]:
    """A larger model is evaluated on fewer images on a CPU, so that it takes no longer."""
    config = pretrained.read_network(student).config
    num_blocks = num_blocks or config.num_hidden_layers
    cost = num_pixels / config.patch_size**2 * num_blocks * config.hidden_size**2 / CPU_VIT_COST
    if jax.default_backend() != "cpu":
        return ACCELERATOR_FINETUNING, 1.0
    sizes = tuple(math.ceil(size / max(cost, 1)) for size in CPU_FINETUNING.test_sizes)
    return CPU_FINETUNING._replace(test_sizes=sizes), max(cost, 0.25)


def _teacher_model(student: source.Source) -> str:
    """The student's network, unless that is one for small images and `SMALL_TEACHER` is smaller."""

    def num_weights(name: str) -> int:
        return memory.sizes(Network(name, 2, (0.0,) * 3, (1.0,) * 3), (32, 32, 3))[0]

    if student.kind is not source.Kind.BUILT_IN or _is_photo(student.name):
        return student.name
    return min(student.name, SMALL_TEACHER, key=num_weights)


def _is_photo(model: str) -> bool:
    return model.startswith("photo-")
