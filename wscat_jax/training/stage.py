"""A stage is one network's training: the teacher's, or the student's.

A `Stage` holds what is known before any work starts, and never changes. What is found out later
is handed to the training loop beside it: the `Targets` once the teacher has labelled the images,
and the `Duration` once the step has been timed.
"""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from wscat_jax.data.dataset import Examples
from wscat_jax.data.extra import Extra
from wscat_jax.data.views import Views
from wscat_jax.models import Classifier
from wscat_jax.models.network import Variables
from wscat_jax.training import input_pipeline, memory
from wscat_jax.training.input_pipeline import Sampler
from wscat_jax.training.state import StepSpec
from wscat_jax.utils.errors import UserError


class StagePaths(NamedTuple):
    """The paths that a stage writes to. Both stages of a run share one `history` file."""

    checkpoints: Path
    history: Path
    tensorboard: Path


class Targets(NamedTuple):
    """What a stage learns to predict, and what it is validated on.

    N counts the training images and then any views.

    Attributes:
        labels: [N]. The label or hard pseudo-label of each image, or -1 if it has neither.
        validation: the images and labels that choose the best epoch.
        pseudo_label_probs: [N, K], if the pseudo-labels are soft or may change during training.
        teacher_features: [N, D], if the network also learns an encoder's features.
    """

    labels: np.ndarray
    validation: Examples
    pseudo_label_probs: np.ndarray | None = None
    teacher_features: np.ndarray | None = None


class Duration(NamedTuple):
    """How long a stage trains.

    Attributes:
        num_steps: the number of steps to take in all, counting those of earlier commands.
        setup_seconds: the time that has been spent on preparing. It counts as training time.
    """

    num_steps: int
    setup_seconds: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    """The network, the images and the schedule of one training.

    Attributes:
        name: "teacher" or "student".
        method_name: the method, as the config names it.
        spec: everything that is compiled into the training step.
        sampler: chooses the rows of each batch.
        planned_steps: the number of steps, unless a time budget has yet to scale it.
        steps_per_epoch: the number of steps after which metrics are logged.
        seed: seeds the initial weights, the augmentation and the attack.
        images: uint8 [N, H, W, C], all the training images.
        class_names: the name of each logit.
        validate: returns a model's `val_natural` and, for an adversarial method, its `val_cw`.
        validate_every: the number of epochs between two validations.
        later_margin: a later epoch is kept if its `val_cw` is within this many points of the best.
        paths: where the stage writes.
        views: distorted copies of the `images`, whose rows are numbered after theirs.
        extra: further labelled images, whose rows are numbered after those of any views.
        initial_variables: pretrained weights or those of an earlier run. None means random ones.
        is_warm_start: whether `initial_variables` come from an earlier run.
    """

    name: str
    method_name: str
    spec: StepSpec
    sampler: Sampler
    planned_steps: int
    steps_per_epoch: int
    seed: int
    images: np.ndarray
    class_names: tuple[str, ...]
    validate: Callable[[Classifier, Examples], dict[str, float]]
    validate_every: int
    later_margin: float
    paths: StagePaths
    views: Views | None = None
    extra: Extra | None = None
    initial_variables: Variables | None = None
    is_warm_start: bool = False

    @property
    def num_views(self) -> int:
        """The number of views that the stage trains on."""
        return len(self.views) if self.views else 0

    def all_images(self) -> input_pipeline.Joined:
        """Returns the image of each row that the sampler may draw, views and extra ones too."""
        parts = [self.images]
        if self.views:
            parts.append(self.views.pixels)
        if self.extra:
            parts.append(self.extra.examples.images)
        return input_pipeline.Joined(*parts)

    def all_labels(self, targets: Targets) -> np.ndarray:
        """Returns a label for each row that the sampler may draw, the extra images included."""
        if self.extra:
            return np.append(targets.labels, self.extra.examples.labels)
        return targets.labels

    def describe(self) -> str:
        """Returns a phrase that names the method, the network and the make-up of a batch."""
        sampler = self.sampler
        unlabeled = "unlabelled images or views" if self.views else "unlabelled images"
        extra = f", and {sampler.num_extra} from data.extra" if self.extra else ""
        return (
            f"{self.method_name} with {self.spec.network.architecture}, in batches of "
            f"{sampler.num_labeled} labelled and {sampler.num_unlabeled} {unlabeled}{extra}"
        )

    def classifier(self, variables: Variables) -> Classifier:
        """Returns the network with these weights, at the precision of training.

        That precision is enough for validation, which chooses an epoch and reports no result.
        """
        network = self.spec.network.clone(dtype=self.spec.dtype)
        return Classifier(network, variables, self.class_names)

    def batches(self, steps: Iterable[int]) -> input_pipeline.Batches:
        """Returns an iterator over the images and the rows that each of the `steps` takes."""
        rows = map(self.sampler.rows, steps)
        if not self.spec.streams:
            return input_pipeline.resident(self.images, rows)
        return input_pipeline.streamed(self.all_images(), rows)

    def check(self) -> None:
        """Refuses a stage that would fail at its first step, without running or compiling it."""
        if self.planned_steps >= 2**31:
            raise UserError(
                f"The {self.name} would take {self.planned_steps:,} steps, and at most 2^31 can "
                "be counted. Give it fewer epochs."
            )
        batch_size = self.sampler.batch_size
        num_devices = jax.device_count()
        if batch_size % num_devices:
            next_multiple = (batch_size // num_devices + 1) * num_devices
            raise UserError(
                f"train.batch_size is {batch_size}, which {num_devices} devices cannot share "
                f"equally. Use a multiple of {num_devices}, such as "
                f"--config.train.batch_size={next_multiple}."
            )
        memory.check_shapes(self.spec, self.images.shape[1:], batch_size)
