"""What a method is given, and what it returns."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from wscat_jax import optim

Params = dict[str, Any]  # The network's under "model", and the method's own under "heads".


@dataclasses.dataclass(frozen=True)
class Settings:
    """The numbers that the losses need, named as in the config. The defaults are the paper's."""

    epsilon: float = 8 / 255
    epsilon_ramp: float = 0.0
    attack_steps: int = 10
    attack_step_share: float = 0.25
    attack_statistics: str = "own"
    weight_perturbation: float = 0.0
    robust_weight: float = 5.0
    beta: float = 0.05
    temperature: float = 0.07
    contrast: str = "release"
    label_smoothing: float = 0.1
    consistency_cost: float = 50.0
    threshold: float = 0.95


class Pass(NamedTuple):
    """One forward pass, and the statistics that its batch norm used."""

    logits: Array
    features: Array
    statistics: Any


class Batch(NamedTuple):
    """This device's part of the batch."""

    images: Array  # float32 [b, H, W, C], augmented
    labels: Array  # [b]: the label, the pseudo-label, or -1 where there is neither
    keys: Array  # [b]
    soft_labels: Array | None = None  # [b, K]: if given, the cross-entropy's targets


class Context(NamedTuple):
    """What a loss may know besides its parameters and its batch."""

    # Takes the network's parameters, images and, optionally, statistics to use for the batch's.
    forward: Callable[..., Pass]
    average: Any  # The averaged parameters of the network.
    progress: Array  # From 0 to 1 over the stage.
    axis_name: str | None


class Outcome(NamedTuple):
    loss: Array  # Its mean over the devices is the loss of the global batch.
    metrics: dict[str, Array]
    passes: tuple[Pass, ...]  # Those that update the running statistics, in order.


class Method(NamedTuple):
    loss: Callable[[Settings, Context, Params, Batch], Outcome]
    schedule: Callable[[float, int], optim.Schedule] = optim.one_cycle
    adversarial: bool = False
    has_heads: bool = False
    uses_unlabeled: bool = False
    teacher: str | None = None  # The method whose pseudo-labels it trains on.
