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
from wscat_jax.models import Classifier, Network, pretrained, source
from wscat_jax.models.classifier import AnyNetwork
from wscat_jax.models.torch_import import CIFAR10
from wscat_jax.pipeline import auto_config
from wscat_jax.training.devices import AXIS, to_host
from wscat_jax.training.input_pipeline import FlatImages
from wscat_jax.training.state import StepSettings, StepSpec, init_state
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


def _model(name: str, rng: np.random.Generator) -> tuple[AnyNetwork, Any, StepSettings]:
    """Returns the network of that name, any pretrained variables, and the settings of its step.

    A pretrained network is that of a short `custom:finetune` run, with a random head.
    """
    student = source.parse(name)
    if not student.is_pretrained:
        return Network(name, 10, *CIFAR10), None, StepSettings()
    side, num_blocks = auto_config.finetuning_size(student, is_short=True)
    network, variables = pretrained.for_finetuning(student, 10, (side, side, 3), num_blocks)
    head = variables["params"]["fc"]
    head["kernel"] = rng.normal(0, 0.02, head["kernel"].shape).astype(np.float32)
    return network, variables, StepSettings(optimizer="adamw", learning_rate=2e-4)


class Ours:
    """The step that training runs, augmentation included, on one accelerator or the whole CPU."""

    def __init__(self, model: str, batch_size: int, attack_steps: int, seed: int) -> None:
        self.device = jax.devices()[0]
        used = jax.devices() if self.device.platform == "cpu" else [self.device]
        rng, key = np.random.default_rng(seed), jax.random.key(seed)
        network, variables, settings = _model(model, rng)
        loss = methods.Settings(attack_steps=attack_steps)
        self.spec = StepSpec(network, methods.METHODS["wscat"], loss, settings)
        side = network.image_shape[0] if variables else 64 if model.startswith("photo-") else 32
        self.shape = (batch_size, side, side, 3)
        images = rng.integers(0, 256, self.shape, np.uint8)
        placed = NamedSharding(Mesh(used, (AXIS,)), PartitionSpec())
        labels = rng.integers(0, 10, batch_size, np.int32)
        self.inputs = jax.device_put((key, FlatImages.of(images), labels), placed)
        self.num_steps = jax.device_put(np.int32(PAPER_STEPS), placed)
        self.rows = np.arange(batch_size, dtype=np.int32).reshape(len(used), -1)
        self.state = jax.device_put(init_state(self.spec, key, initial_variables=variables), placed)
        self.compiled = compile_train_step(self.spec)

    def start(self) -> Start:
        """Returns what a peer needs in order to repeat our first step."""
        key, images, labels = self.inputs
        rows = jnp.arange(self.rows.size)
        make = functools.partial(make_batch, self.spec.step, self.state, key, images[rows], labels)
        batch = jax.tree.map(lambda x: x[0], jax.vmap(make, axis_name=AXIS)(rows[None]))
        noise = threat.LINF.sample(batch.keys, batch.images)
        classifier = Classifier(self.spec.network, self.state.ema_variables(), ())
        weights = to_host((classifier, self.state.params["heads"]))
        arrays = to_host((batch.images, batch.labels, noise))
        return Start(weights[0], weights[1], self.spec.loss, *arrays)

    def step(self) -> Any:
        """Takes one training step, and returns its losses without waiting for them."""
        self.state, figures = self.compiled(self.state, *self.inputs, self.rows, self.num_steps)
        return figures

    def device_bytes(self) -> int | None:
        """Returns the peak memory of the device, or None if the device does not report it."""
        return (self.device.memory_stats() or {}).get("peak_bytes_in_use")

    def flops(self) -> float:
        """Returns the floating-point operations in the convolutions and products of one step.

        The two losses cost 6 forward passes, and each step of the attack costs 2.
        """
        network = self.spec.network.clone(portable=True)
        classifier = Classifier(network, self.state.ema_variables(), ())
        forward = jax.make_jaxpr(lambda x: classifier(x))(jnp.zeros(self.shape))
        products = sum(math.prod(e.outvars[0].aval.shape) * _depth(e) for e in forward.eqns)
        return 2 * products * (6 + 2 * self.spec.loss.attack_steps)

    def matrix_peak(self) -> float:
        """Returns the best FLOP/s of a large matrix product, in the precision of our step."""
        side = 2048 if self.device.platform == "cpu" else 8192
        matrix = jax.random.normal(jax.random.key(0), (side, side), self.spec.dtype)
        seconds = []
        for _ in range(12):
            begun = time.perf_counter()
            jnp.matmul(matrix, matrix, preferred_element_type=jnp.float32).block_until_ready()
            seconds.append(time.perf_counter() - begun)
        return 2 * side**3 / min(seconds)


def _depth(equation: Any) -> int:
    """Returns how many products an output of a convolution or matrix product sums, and else 0."""
    if equation.primitive.name == "conv_general_dilated":
        return math.prod(equation.invars[1].aval.shape[:3])
    if equation.primitive.name == "dot_general":
        (axes, _), _ = equation.params["dimension_numbers"]
        return math.prod(equation.invars[0].aval.shape[axis] for axis in axes)
    return 0


class Peer:
    """The PyTorch step. It is handed its batch already augmented and on the device."""

    def __init__(self, start: Start, device: str, kind: str) -> None:
        import torch
        from torch_step import Step

        cores.keep_freed_memory()  # It helps PyTorch too.
        self.torch, self.device = torch, device
        step = Step(start.classifier, start.heads, start.settings, device, kind)
        labels = torch.tensor(start.labels, device=device).long()
        self.step = functools.partial(
            step, step.place(start.images), labels, step.place(start.noise)
        )

    def device_bytes(self) -> int | None:
        """Returns the peak memory of the GPU, or None on the CPU."""
        return self.torch.cuda.max_memory_allocated() if self.device == "cuda" else None


def set_up(batch_size: int) -> tuple[str, str]:
    """Sets the process up as the command line does. Returns the devices' platform and kind."""
    cores.keep_freed_memory()
    cores.split(0, batch_size)
    return jax.default_backend(), jax.devices()[0].device_kind


def create(kind: type, *arguments: Any) -> None:
    """Makes `kind(*arguments)` this process's contender."""
    global _contender
    _contender = kind(*arguments)


def call(name: str) -> Any:
    """Calls the method of that name on this process's contender, and returns its result."""
    return getattr(_contender, name)()


def run(num_steps: int) -> tuple[float, dict[str, float]]:
    """Runs steps back to back, and returns the seconds per step and the last step's losses."""
    begun = time.perf_counter()
    for _ in range(num_steps):
        figures = _contender.step()
    losses = {name: float(value) for name, value in figures.items()}
    return (time.perf_counter() - begun) / num_steps, losses


def peak_bytes() -> int:
    """Returns the peak memory of the device or, for the CPU, of the whole process."""
    return _contender.device_bytes() or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
