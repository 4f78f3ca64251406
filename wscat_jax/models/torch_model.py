"""A PyTorch module as a `logits_fn`. PyTorch computes its logits and gradients, by callbacks."""

import functools
import hashlib
import itertools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from wscat_jax.utils.callback import numpy_callback
from wscat_jax.utils.errors import UserError


class _Module:
    """Runs the module on host arrays.

    It keeps the graph of its last forward pass, so that a gradient does not repeat that pass.
    """

    def __init__(self, module: Any, mean: Sequence[float], std: Sequence[float]) -> None:
        import torch

        self.module, self._torch, self._lock = module, torch, threading.Lock()
        weights = (weight for weight in module.parameters() if weight.is_floating_point())
        like = next(weights, torch.zeros(()))
        self.device, self._dtype = like.device, like.dtype
        self._mean, self._std = (self._tensor(np.reshape(x, (-1, 1, 1))) for x in (mean, std))
        self._last: tuple[np.ndarray, Any, Any] | None = None  # Images, inputs and logits.
        self.num_classes = functools.cache(self._count_classes)

    def logits(self, images: Any) -> np.ndarray:
        with self._lock, self._torch.no_grad():
            return self._forward(self._tensor(images)).cpu().numpy()

    def logits_for_grad(self, images: Any) -> np.ndarray:
        with self._lock:
            return self._record(np.array(images))[2].detach().cpu().numpy()

    def grad(self, images: Any, cotangent: Any) -> np.ndarray:
        with self._lock:
            if self._last is None or not np.array_equal(self._last[0], images):
                self._record(np.array(images))
            assert self._last
            (_, inputs, logits), self._last = self._last, None
            if not logits.requires_grad:
                return np.zeros(inputs.shape, np.float32)
            (grad,) = self._torch.autograd.grad(
                logits, inputs, self._tensor(cotangent), materialize_grads=True
            )
            return grad.cpu().numpy()

    def _record(self, images: np.ndarray) -> tuple[np.ndarray, Any, Any]:
        self._last = None  # Frees the old graph first.
        with self._torch.enable_grad():
            inputs = self._tensor(images).requires_grad_()
            self._last = images, inputs, self._forward(inputs)
        return self._last

    def _forward(self, images: Any) -> Any:
        normalised = (images.permute(0, 3, 1, 2) - self._mean) / self._std
        output = self.module(normalised.to(self._dtype).contiguous())
        logits = getattr(output, "logits", output)  # As the models of `transformers` return them.
        if not self._torch.is_tensor(logits) or logits.ndim != 2:
            found = tuple(logits.shape) if self._torch.is_tensor(logits) else type(logits).__name__
            raise UserError(f"The module must return one tensor of logits [B, K], not {found}.")
        return logits.float()

    def _tensor(self, array: Any) -> Any:
        return self._torch.from_numpy(np.array(array, np.float32)).to(self.device)

    def _count_classes(self, image_shape: tuple[int, ...]) -> int:
        return self.logits(np.zeros((2, *image_shape))).shape[1]


@struct.dataclass(eq=False)
class TorchModel:
    """Maps images [B, H, W, C] in [0, 1] to logits. Its one leaf is a digest of its weights."""

    runner: _Module = struct.field(pytree_node=False)
    digest: np.ndarray

    def __call__(self, images: Any) -> Array:
        return _logits(self.runner, jnp.asarray(images, jnp.float32))

    @property
    def callback_backend(self) -> str:
        """The kind of device that runs the model, outside JAX."""
        return self.runner.device.type

    @property
    def num_parameters(self) -> int:
        return sum(weight.numel() for weight in self.runner.module.parameters())


def from_torch(
    module: Any, *, mean: Sequence[float] = (0.0,), std: Sequence[float] = (1.0,)
) -> TorchModel:
    """A PyTorch classifier as a `logits_fn`, which every attack and `evaluate` can take.

    PyTorch runs it, on the device where its weights lie. It is put in inference mode.

    Args:
        module: maps images [B, C, H, W] to logits [B, K], or to an object with `logits`.
        mean: is subtracted from each channel of the images in [0, 1], before the module.
        std: then divides each channel.
    """
    import torch

    digest = hashlib.sha256()
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return TorchModel(_Module(module.eval(), mean, std), np.frombuffer(digest.digest(), np.uint8))


def _call(function: Any, runner: _Module, images: Array) -> Array:
    shape = images.shape[0], runner.num_classes(images.shape[1:])
    return numpy_callback(function, shape, images)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _logits(runner: _Module, images: Array) -> Array:
    return _call(runner.logits, runner, images)


def _logits_fwd(runner: _Module, images: Array) -> tuple[Array, Array]:
    return _call(runner.logits_for_grad, runner, images), images


def _logits_bwd(runner: _Module, images: Array, cotangent: Array) -> tuple[Array]:
    return (numpy_callback(runner.grad, images.shape, images, cotangent),)


_logits.defvjp(_logits_fwd, _logits_bwd)
