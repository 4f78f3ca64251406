"""Chooses the automatic keys of a config, to suit the data's size and the kind of device."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from wscat_jax.data.prepared import Data
from wscat_jax.methods import registry
from wscat_jax.models import Network, pretrained, source
from wscat_jax.presets import AUTO
from wscat_jax.settings import MAX_VIEWS, ExperimentSettings
from wscat_jax.training import devices, memory


class EvalSizes(NamedTuple):
    """The numbers of test images that an evaluation takes, named as the keys under `eval` are."""

    num_images: int
    num_slow_images: int
    num_pgd_images: int
    num_report_images: int

    def as_keys(self) -> dict[str, int]:
        """Returns the sizes by the names of their config keys."""
        return {
            "eval.num_images": self.num_images,
            "eval.num_slow_images": self.num_slow_images,
            "eval.num_pgd_images": self.num_pgd_images,
            "eval.num_report_images": self.num_report_images,
        }


class Budget(NamedTuple):
    """How much training and evaluation a kind of device can afford.

    Attributes:
        batch_size: the largest batch size.
        images_seen: how many images each stage trains on in all, if they have a relative cost of 1.
        max_epochs: the most epochs, however few the images are.
        eval_sizes: the numbers of test images.
        small_network: the network for small images, unless the config names one.
        photo_network: the network for photographs, unless the config names one.
    """

    batch_size: int
    images_seen: int
    max_epochs: int
    eval_sizes: EvalSizes
    small_network: str = ""
    photo_network: str = ""


# On a CPU, a run ends within an hour, provided that a single epoch does.
CPU = Budget(
    batch_size=64,
    images_seen=60_000,
    max_epochs=30,
    eval_sizes=EvalSizes(1000, num_slow_images=64, num_pgd_images=0, num_report_images=128),
    small_network="wrn-10-1",
    photo_network="photo-10-2",
)
# A teacher that does not train leaves all of that hour to the student.
CPU_STUDENT_ALONE = Budget(
    batch_size=64,
    images_seen=240_000,
    max_epochs=150,
    eval_sizes=EvalSizes(1000, num_slow_images=256, num_pgd_images=0, num_report_images=128),
    small_network="wrn-10-1",
    photo_network="photo-16-2",
)
# On an accelerator, a stage sees five million images, as in the paper.
ACCELERATOR = Budget(
    batch_size=128,
    images_seen=5_000_000,
    max_epochs=300,
    eval_sizes=EvalSizes(0, num_slow_images=1000, num_pgd_images=0, num_report_images=512),
    small_network="wrn-16-4",
    photo_network="photo-16-4",
)
ACCELERATOR_MANY_IMAGES = ACCELERATOR._replace(small_network="wrn-28-4", photo_network="photo-28-4")
# These two are for a pretrained student. The CPU's is for one that costs `CPU_VIT_COST`.
CPU_FINETUNING = Budget(
    batch_size=32,
    images_seen=34_000,
    max_epochs=40,
    eval_sizes=EvalSizes(1000, num_slow_images=32, num_pgd_images=32, num_report_images=32),
)
ACCELERATOR_FINETUNING = Budget(
    batch_size=128, images_seen=1_500_000, max_epochs=40, eval_sizes=ACCELERATOR.eval_sizes
)
# This is for the audit on a CPU of an external model that takes large images.
CPU_LARGE_IMAGES = EvalSizes(256, num_slow_images=32, num_pgd_images=0, num_report_images=16)

# A CPU with bfloat16 instructions runs a ViT on about this many times as many images a minute.
BFLOAT16_SPEEDUP = 1.9
BUDGET_CORE_MINUTES = 80  # A CPU's budget takes about this long, summed over its cores.

# A run with fewer epochs than this gets no views. It cannot memorise its images, and it learns less
# from views than from the images themselves.
EPOCHS_WITHOUT_VIEWS = 16
PASSES_PER_VIEW = 8  # Beyond those epochs, a run gets one view for this many training examples.
VIEW_COST = 1.5  # The time to label a view on a CPU, relative to fine-tuning on one image.
MAX_VIEWS_PER_IMAGE = 64
MAX_AUTO_VIEW_BYTES = 4 * 2**30
# The most images and views, taken together, that a pretrained teacher has the time to label.
CPU_TEACHER_IMAGES = 7_000
ACCELERATOR_TEACHER_IMAGES = 20_000
NUM_VALIDATIONS = 3  # Where `train.validate_every` is automatic.

MANY_IMAGES = 20_000
SMALL_TEACHER = "wrn-16-4"
PHOTO_SIDE = 48  # Images with at least this side get a network that shrinks them first.
MIN_COST = 0.25  # Below this relative cost, smaller images are not expected to train any faster.

# A pretrained student on a CPU gets this many patches along each side, and this many blocks.
CPU_PATCHES = 7
CPU_BLOCKS = 8
CPU_VIT_COST = CPU_PATCHES**2 * CPU_BLOCKS * 384**2  # The cost of DINOv2-small at that size.
# A time budget of fewer minutes than this, summed over the cores, gets a student of half that cost.
SHORT_CORE_MINUTES = 50
SHORT_PATCHES = 5
ACCELERATOR_SIDE = 224


def with_model_sizes(settings: ExperimentSettings) -> ExperimentSettings:
    """Returns the settings with `data.image_size` and `num_blocks` chosen, if they are automatic.

    Both follow from a pretrained student, and must be known before the images are read. For any
    other student they become 0, which leaves the size to the data and keeps the whole network.
    """
    unset = [name for name in ("data.image_size", "num_blocks") if settings.values()[name] is AUTO]
    student = source.parse(settings.model or "")
    side, num_blocks = 0, 0
    if unset and student.is_pretrained:
        is_short = 0 < settings.train.minutes * jax.device_count() < SHORT_CORE_MINUTES
        side, num_blocks = finetuning_size(student, is_short=is_short)
    chosen = {"data.image_size": side, "num_blocks": num_blocks}
    return settings.updated({name: chosen[name] for name in unset})


def finetuning_size(student: source.Source, *, is_short: bool = False) -> tuple[int, int]:
    """Returns the image side and the number of blocks with which to fine-tune a ViT on this device.

    The number of blocks is 0 if all are kept. `is_short` asks for smaller images on a CPU, to suit
    a short time budget.
    """
    config = pretrained.read_network(student).config
    num_patches = ACCELERATOR_SIDE // config.patch_size
    num_blocks = 0
    if jax.default_backend() == "cpu":
        num_patches = min(SHORT_PATCHES if is_short else CPU_PATCHES, num_patches)
        num_blocks = min(CPU_BLOCKS, config.num_hidden_layers)
    return num_patches * config.patch_size, num_blocks


def choose(settings: ExperimentSettings, data: Data) -> dict[str, Any]:
    """Returns the network, schedule and evaluation sizes that suit the data and the device.

    The values go by the names of their config keys. The caller takes those that are automatic.
    """
    height, width, _ = data.dataset.image_shape
    side = min(height, width)
    num_images = max(len(data.training_rows), 1)
    teacher_trains = settings.teacher.method not in ("frozen", "classifier")

    budget = _budget(num_images, teacher_trains)
    model = settings.model or (budget.photo_network if side >= PHOTO_SIDE else budget.small_network)
    student = source.parse(model)
    if student.is_pretrained:
        budget, cost = _finetuning_budget(student, settings, height * width)
    else:
        reference_side = 64 if _is_photo_network(model) else 32  # Such images have a cost of 1.
        cost = max(height * width / reference_side**2, MIN_COST)
    images_seen = budget.images_seen / cost

    num_views = settings.data.num_views
    if num_views is AUTO:
        num_views = 0 if teacher_trains else _num_views(settings, data, images_seen)
        if student.is_pretrained and jax.default_backend() == "cpu":
            images_seen -= VIEW_COST * num_views / cost
    # An epoch is as long as a pass over the images alone, so views allow further epochs.
    max_epochs = budget.max_epochs + PASSES_PER_VIEW * num_views // num_images
    epochs = int(np.clip(round(images_seen / num_images), 1, max_epochs))

    # A teacher that trains needs labels in each batch. A student needs the true class shares.
    max_unlabeled_share = 0.75 if teacher_trains else 0.95
    num_unlabeled = data.num_unlabeled + num_views
    unlabeled_share = num_unlabeled / (num_images - len(data.split.validation) + num_views)
    chosen = {
        "model": model,
        "data.flip": False,  # For a run that trains, `mirroring` has chosen this key already.
        "data.crop_padding": side // (16 if settings.data.zoom else 8),
        "data.num_views": num_views,
        "teacher.epochs": epochs,
        "train.epochs": epochs,
        "train.batch_size": _batch_size(budget, num_images, cost),
        "train.unlabeled_share": round(min(unlabeled_share, max_unlabeled_share), 6),
        "train.validate_every": math.ceil((settings.train.epochs or epochs) / NUM_VALIDATIONS),
        "train.later_margin": _validation_noise(settings, data),
        **budget.eval_sizes.as_keys(),
    }
    if settings.teacher.model is AUTO:
        chosen["teacher.model"] = _teacher_model(student) if teacher_trains else ""
    return chosen


def _num_views(settings: ExperimentSettings, data: Data, images_seen: float) -> int:
    """Returns the number of views that suits the length of the training. Fewer images get more.

    Args:
        settings: may state a length, in epochs or in minutes.
        data: the run's data.
        images_seen: how many images the student trains on in all, if no length is stated.
    """
    if not registry.find(settings.method).teacher or settings.data.pseudo_labels:
        return 0  # No teacher is there to label them.
    num_images = len(data.training_rows)
    affordable: float = ACCELERATOR_TEACHER_IMAGES
    if jax.default_backend() == "cpu":
        affordable = CPU_TEACHER_IMAGES * _vit_speedup(settings)
    if settings.train.minutes:
        # The steps are timed later, so this goes by the speed that the budgets assume.
        fraction_of_budget = settings.train.minutes * jax.device_count() / BUDGET_CORE_MINUTES
        images_seen *= fraction_of_budget
        affordable *= fraction_of_budget
    elif settings.train.epochs is not AUTO:
        images_seen = settings.train.epochs * num_images
    wanted = (images_seen - EPOCHS_WITHOUT_VIEWS * num_images) / PASSES_PER_VIEW
    wanted = round(min(wanted, affordable - num_images))
    fits_in_memory = MAX_AUTO_VIEW_BYTES // math.prod(data.dataset.image_shape)
    return max(0, min(wanted, MAX_VIEWS_PER_IMAGE * num_images, fits_in_memory, MAX_VIEWS))


def _vit_speedup(settings: ExperimentSettings) -> float:
    """Returns how many times as fast a ViT runs on this CPU as the budgets assume."""
    is_float32 = devices.compute_dtype(settings.precision, is_vit=True) == np.float32
    return 1.0 if is_float32 else BFLOAT16_SPEEDUP


def _validation_noise(settings: ExperimentSettings, data: Data) -> float:
    """Returns the standard error, in points, of an accuracy near 50% on the validation images."""
    num_pseudo_labeled = settings.train.pseudo_validation * data.num_unlabeled
    return round(50 / math.sqrt(max(1, len(data.split.validation) + num_pseudo_labeled)), 1)


def external_test_sizes(image_shape: tuple[int, ...], backend: str) -> dict[str, int]:
    """Returns the `eval` keys that say how many test images an external model is attacked on.

    Args:
        image_shape: the shape of one image, as the model takes it.
        backend: the kind of device that the model runs on, such as "cpu".
    """
    if backend != "cpu":
        return ACCELERATOR.eval_sizes.as_keys()
    if min(image_shape[:2]) > 2 * PHOTO_SIDE:
        return CPU_LARGE_IMAGES.as_keys()
    return CPU.eval_sizes.as_keys()


def _budget(num_images: int, teacher_trains: bool) -> Budget:
    """Returns this device's budget for a student that is trained from scratch."""
    if jax.default_backend() == "cpu":
        return CPU if teacher_trains else CPU_STUDENT_ALONE
    return ACCELERATOR_MANY_IMAGES if num_images >= MANY_IMAGES else ACCELERATOR


def _finetuning_budget(
    student: source.Source, settings: ExperimentSettings, num_pixels: int
) -> tuple[Budget, float]:
    """Returns this device's budget for a pretrained student, and the relative cost of one image.

    On a CPU, a larger model is evaluated on fewer images, so that its evaluation takes no longer.
    """
    config = pretrained.read_network(student).config
    if jax.default_backend() != "cpu":
        return ACCELERATOR_FINETUNING, 1.0
    num_blocks = settings.num_blocks or config.num_hidden_layers
    num_patches = num_pixels / config.patch_size**2
    cost = num_patches * num_blocks * config.hidden_size**2 / CPU_VIT_COST
    eval_sizes = EvalSizes(*(math.ceil(size / max(cost, 1)) for size in CPU_FINETUNING.eval_sizes))
    images_seen = round(CPU_FINETUNING.images_seen * _vit_speedup(settings))
    budget = CPU_FINETUNING._replace(images_seen=images_seen, eval_sizes=eval_sizes)
    return budget, max(cost, MIN_COST)


def _batch_size(budget: Budget, num_images: int, cost: float) -> int:
    """Returns the budget's batch size, lowered for few or costly images, that all devices share."""
    largest = min(budget.batch_size, num_images / 8, 4 * budget.batch_size / cost)
    multiple_of_eight = max(8, int(largest) // 8 * 8)
    return math.ceil(multiple_of_eight / jax.device_count()) * jax.device_count()


def _teacher_model(student: source.Source) -> str:
    """Returns the name of the teacher's network, which is usually the student's own.

    If the student is a built-in network for small images, and has more weights than
    `SMALL_TEACHER`, the teacher is that smaller network.
    """

    def num_weights(name: str) -> int:
        return memory.count_weights_and_activations(
            Network(name, 2, (0.0,) * 3, (1.0,) * 3), (32, 32, 3)
        )[0]

    if student.kind is not source.Kind.BUILT_IN or _is_photo_network(student.name):
        return student.name
    return min(student.name, SMALL_TEACHER, key=num_weights)


def _is_photo_network(model: str) -> bool:
    """Returns whether `model` names one of the built-in networks that shrink their input first."""
    return model.startswith("photo-")
