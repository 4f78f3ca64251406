"""Wraps a PyTorch module as a JAX function, whose logits and gradients come from callbacks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from wscat_jax.models import torch_inspection
from wscat_jax.models.torch_runner import NO_SEED, TorchRunner
from wscat_jax.runtime import gpus
from wscat_jax.runtime.callback import numpy_callback


@struct.dataclass(eq=False)
class TorchModel:
    """A PyTorch module that JAX can call, compile and differentiate with respect to the images.

    Attributes:
        runner: runs the module.
        digest: the SHA-256 of the module's weights. It is the model's one pytree leaf, so that the
            model is identified by its weights as a JAX model is.
    """

    runner: TorchRunner = struct.field(pytree_node=False)
    digest: np.ndarray

    def __call__(self, images: Any, key: Array | None = None) -> Any:
        """Returns the module's logits for images [B, H, W, C] in [0, 1].

        If the module has several outputs and calls none of them `logits`, it returns them all.
        With a `key`, a random module gives the same draw each time.
        """
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        allow_tf32 = precision == "tensorfloat32"
        batch = jnp.asarray(images, jnp.float32)
        num_images = len(images)
        image_shape = batch.shape[1:]
        if num_images == 1 and not self.runner.takes_single_image(image_shape):
            batch = jnp.concatenate([batch, batch])
        seed = jnp.asarray(NO_SEED) if key is None else jax.random.randint(key, (), 0, 2**31 - 1)
        joined = _joined_outputs(self.runner, allow_tf32, batch, seed)[:num_images]
        return _split_outputs(joined, self.runner.output_layout(image_shape))

    @property
    def callback_backend(self) -> str:
        """The kind of device that runs the model outside JAX, such as "cpu" or "cuda"."""
        return self.runner.device.type

    @property
    def num_parameters(self) -> int:
        """The number of values in the module's weights."""
        return sum(weight.numel() for weight in torch_inspection.weights(self.runner.module))

    def max_batch_size(self, image_shape: tuple[int, ...]) -> int:
        """Returns how many images' gradients fit in half of the accelerator's free memory.

        The other half is left for the kernels' workspace.
        """
        import torch

        torch.accelerator.empty_cache()
        free_bytes, _ = torch.accelerator.get_memory_info(self.runner.device)
        images = np.zeros((2, *image_shape), np.float32)
        allow_tf32 = False
        saved_bytes = self.runner.run(self.runner.saved_bytes, allow_tf32, images)
        bytes_per_image = (saved_bytes + images.nbytes) // len(images)
        return free_bytes // 2 // bytes_per_image


def from_torch(
    module: Any, *, mean: Sequence[float] = (0.0,), std: Sequence[float] = (1.0,)
) -> TorchModel:
    """Returns a PyTorch classifier as a `logits_fn`, which every attack and `evaluate` can take.

    PyTorch runs it, on the device where its weights lie. It is in inference mode for each call, and
    is otherwise left as it is.

    Args:
        module: maps images [B, C, H, W] to logits [B, K] or [B, K, 1, 1], or to an object with
            `logits`. Any other tuple or dict of outputs keeps its structure and its names. The
            module may be TorchScript, frozen or not, or come from `torch.export`.
        mean: is subtracted from each channel of the images in [0, 1], before the module.
        std: then divides each channel.
    """
    import torch

    if torch.cuda.is_initialized():
        gpus.allocate_on_demand()
    return TorchModel(TorchRunner(module, mean, std), torch_inspection.digest(module))


def _split_outputs(joined: Array, layout: Any) -> Any:
    """Returns the columns of `joined` as separate arrays, structured and shaped as `layout`."""
    leaves, structure = jax.tree.flatten(layout)
    ends = np.cumsum([leaf.size for leaf in leaves])
    parts = jnp.split(joined, ends[:-1], axis=1)
    outputs = [
        part.reshape(len(joined), *leaf.shape) for part, leaf in zip(parts, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, outputs)


def _call_back(
    runner: TorchRunner, method: Callable[..., Any], allow_tf32: bool, images: Array, seed: Array
) -> Array:
    """Returns the matrix of outputs that a method of the runner computes, through a callback."""
    shape = len(images), runner.output_width(images.shape[1:])
    return numpy_callback(functools.partial(runner.run, method, allow_tf32), shape, images, seed)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _joined_outputs(runner: TorchRunner, allow_tf32: bool, images: Array, seed: Array) -> Array:
    """Returns the module's outputs side by side in one matrix, with PyTorch's own gradient."""
    return _call_back(runner, runner.logits, allow_tf32, images, seed)


def _forward(
    runner: TorchRunner, allow_tf32: bool, images: Array, seed: Array
) -> tuple[Array, tuple[Array, Array]]:
    """Returns the outputs and the inputs for `_backward`, and has the runner keep its graph."""
    runner.check_gradient(images.shape[1:])
    return _call_back(runner, runner.logits_for_grad, allow_tf32, images, seed), (images, seed)


def _backward(
    runner: TorchRunner, allow_tf32: bool, inputs: tuple[Array, Array], cotangent: Array
) -> tuple[Array, None]:
    """Returns the gradient with respect to the images, which PyTorch computes in a callback."""
    images, seed = inputs
    grad = functools.partial(runner.run, runner.grad, allow_tf32)
    return numpy_callback(grad, images.shape, images, seed, cotangent), None


_joined_outputs.defvjp(_forward, _backward)
