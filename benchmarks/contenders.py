"""The steps that `train_step.py` times. Each lives in a process of its own, behind `call`."""

import functools
import math
import resource
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from wscat_jax.launch import cores

from wscat_jax import methods
from wscat_jax.attacks import threat
from wscat_jax.models import Classifier, Network
from wscat_jax.models.torch_import import CIFAR10
from wscat_jax.settings import StepSettings
from wscat_jax.training.devices import AXIS, to_host
from wscat_jax.training.input_pipeline import FlatImages
from wscat_jax.training.state import StepSpec, init_state
from wscat_jax.training.step import compile_train_step, make_batch

PAPER_STEPS = 39_100

_contender: Any = None


class Start(NamedTuple):
    """Our weights, and the batch and the attack's noise of our first step."""

    classifier: Classifier
    heads: Any
    settings: methods.Settings
    images: np.ndarray
    labels: np.ndarray
    noise: np.ndarray


class Ours:
    """The step that training runs, augmentation included, on one accelerator or the whole CPU."""

    def __init__(self, model: str, batch_size: int, attack_steps: int, seed: int) -> None:
        self.device = jax.devices()[0]
        used = jax.devices() if self.device.platform == "cpu" else [self.device]
        self.spec = StepSpec(
            Network(model, 10, *CIFAR10),
            methods.METHODS["wscat"],
            methods.Settings(attack_steps=attack_steps),
            StepSettings(),
        )
        rng, key = np.random.default_rng(seed), jax.random.key(seed)
        self.shape = (batch_size, *(64 if model.startswith("photo-") else 32,) * 2, 3)
        images = rng.integers(0, 256, self.shape, np.uint8)
        placed = NamedSharding(Mesh(used, (AXIS,)), PartitionSpec())
        labels = rng.integers(0, 10, batch_size, np.int32)
        self.inputs = jax.device_put((key, FlatImages.of(images), labels), placed)
        self.num_steps = jax.device_put(np.int32(PAPER_STEPS), placed)
        self.rows = np.arange(batch_size, dtype=np.int32).reshape(len(used), -1)
        self.state = jax.device_put(init_state(self.spec, key), placed)
        self.compiled = compile_train_step(self.spec)

    def start(self) -> Start:
        key, images, labels = self.inputs
        rows = jnp.arange(self.rows.size)
        make = functools.partial(make_batch, self.spec.step, self.state, key, images[rows], labels)
        batch = jax.tree.map(lambda x: x[0], jax.vmap(make, axis_name=AXIS)(rows[None]))
        noise = threat.uniform_noise(batch.keys, batch.images)
        classifier = Classifier(self.spec.network, self.state.ema_variables(), ())
        weights = to_host((classifier, self.state.params["heads"]))
        arrays = to_host((batch.images, batch.labels, noise))
        return Start(weights[0], weights[1], self.spec.loss, *arrays)

    def step(self) -> Any:
        self.state, figures = self.compiled(self.state, *self.inputs, self.rows, self.num_steps)
        return figures

    def device_bytes(self) -> int | None:
        return (self.device.memory_stats() or {}).get("peak_bytes_in_use")

    def flops(self) -> float:
        """Of the convolutions: 6 passes for the two losses, and 2 for each step of the attack."""
        classifier = Classifier(
            self.spec.network.clone(portable=True), self.state.ema_variables(), ()
        )
        forward = jax.make_jaxpr(lambda x: classifier(x))(jnp.zeros(self.shape))
        products = sum(
            math.prod(eqn.outvars[0].aval.shape) * math.prod(eqn.invars[1].aval.shape[:3])
            for eqn in forward.eqns
            if eqn.primitive.name == "conv_general_dilated"
        )
        return 2 * products * (6 + 2 * self.spec.loss.attack_steps)

    def matrix_peak(self) -> float:
        """The best FLOP/s of a large matrix product, in the precision of our convolutions."""
        side = 2048 if self.device.platform == "cpu" else 8192
        matrix = jax.random.normal(jax.random.key(0), (side, side), self.spec.dtype)
        seconds = []
        for _ in range(12):
            begun = time.perf_counter()
            jnp.matmul(matrix, matrix).block_until_ready()
            seconds.append(time.perf_counter() - begun)
        return 2 * side**3 / min(seconds)


class Peer:
    """The PyTorch step. It is handed its batch already augmented and on the device."""

    def __init__(self, start: Start, device: str, tuned: bool) -> None:
        import torch
        from torch_step import Step

        self.torch, self.device = torch, device
        step = Step(start.classifier, start.heads, start.settings, device, tuned)
        labels = torch.tensor(start.labels, device=device).long()
        self.step = functools.partial(
            step, step.place(start.images), labels, step.place(start.noise)
        )

    def device_bytes(self) -> int | None:
        return self.torch.cuda.max_memory_allocated() if self.device == "cuda" else None


def set_up(batch_size: int) -> tuple[str, str]:
    """Makes devices as the command line does. Returns their platform and their kind."""
    cores.split(0, batch_size)
    return jax.default_backend(), jax.devices()[0].device_kind


def create(kind: type, *arguments: Any) -> None:
    global _contender
    _contender = kind(*arguments)


def call(name: str) -> Any:
    return getattr(_contender, name)()


def run(num_steps: int) -> tuple[float, dict[str, float]]:
    """The seconds of a step, over steps that are sent back to back, and the last one's losses."""
    begun = time.perf_counter()
    for _ in range(num_steps):
        figures = _contender.step()
    losses = {name: float(value) for name, value in figures.items()}
    return (time.perf_counter() - begun) / num_steps, losses


def peak_bytes() -> int:
    """On the device or, for the CPU, in the whole process."""
    return _contender.device_bytes() or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
