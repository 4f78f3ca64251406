"""A stage is one network's training: the teacher's, or the student's."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from wscat_jax.data.dataset import Examples
from wscat_jax.data.extra import Extra
from wscat_jax.models import Classifier
from wscat_jax.models.network import Variables
from wscat_jax.training import input_pipeline, memory
from wscat_jax.training.input_pipeline import Sampler
from wscat_jax.training.state import StepSpec, TrainState, init_state
from wscat_jax.utils.errors import UserError


class StagePaths(NamedTuple):
    """Where a stage writes."""

    checkpoints: Path
    history: Path  # It is shared with the run's other stage.
    tensorboard: Path


class Stage(NamedTuple):
    name: str
    method_name: str
    spec: StepSpec
    sampler: Sampler
    num_steps: int
    steps_per_epoch: int
    seed: int
    images: np.ndarray  # uint8
    labels: np.ndarray  # Only those that this stage may see.
    class_names: tuple[str, ...]
    validation: Examples
    validate: Callable[[Classifier, Examples], dict[str, float]]  # val_natural, and perhaps val_cw.
    validate_every: int  # Epochs.
    later_margin: float
    paths: StagePaths
    extra: Extra | None = None  # Its rows are numbered after those of `images`.
    pseudo_label_probs: np.ndarray | None = None  # The first value of that field of the state.
    start: Variables | None = None  # The network's first variables, if they are not random.
    teacher_features: np.ndarray | None = None
    distillation_head: np.ndarray | None = None  # Its first value, if that is not the identity.
    setup_seconds: float = 0.0  # Spent on compiling and timing it. They count as training time.

    @property
    def step_labels(self) -> np.ndarray:
        """One for each row that the sampler may draw."""
        return np.append(self.labels, self.extra.examples.labels) if self.extra else self.labels

    def describe(self) -> str:
        sampler = self.sampler
        extra = f", and {sampler.num_extra} from data.extra" if self.extra else ""
        return (
            f"{self.method_name} with {self.spec.network.architecture}, in batches of "
            f"{sampler.num_labeled} labelled and {sampler.num_unlabeled} unlabelled images{extra}"
        )

    def init_state(self, key: jax.Array) -> TrainState:
        probs, features = self.pseudo_label_probs, self.teacher_features
        state = init_state(self.spec, key, probs, self.start, features)
        if self.distillation_head is not None:
            state.params["distillation_head"] = self.distillation_head
        return state

    def classifier(self, variables: Variables) -> Classifier:
        """The model to validate. Validation only chooses, so it keeps training's precision."""
        network = self.spec.network.clone(dtype=self.spec.dtype)
        return Classifier(network, variables, self.class_names)

    def batches(self, steps: Iterable[int]) -> input_pipeline.Batches:
        rows = map(self.sampler.rows, steps)
        if self.extra:
            joined = input_pipeline.Joined(self.images, self.extra.examples.images)
            return input_pipeline.streamed(joined, rows)
        source = input_pipeline.streamed if self.spec.streams else input_pipeline.resident
        return source(self.images, rows)

    def check(self) -> None:
        """Refuses what would fail at the first step, without running or compiling it."""
        if self.num_steps >= 2**31:
            raise UserError(
                f"The {self.name} would take {self.num_steps:,} steps, and at most 2^31 can "
                "be counted. Give it fewer epochs."
            )
        size, devices = self.sampler.batch_size, jax.device_count()
        if size % devices:
            larger = size + -size % devices
            raise UserError(
                f"train.batch_size is {size}, which {devices} devices cannot share equally. Use a "
                f"multiple of {devices}, such as --config.train.batch_size={larger}."
            )
        memory.check_shapes(self.spec, self.images.shape[1:], size)
