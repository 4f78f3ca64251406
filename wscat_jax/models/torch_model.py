"""A PyTorch module as a `logits_fn`. PyTorch computes its logits and gradients, by callbacks."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from wscat_jax.utils import gpus
from wscat_jax.utils.callback import numpy_callback
from wscat_jax.utils.errors import UserError

# XLA calls back from any of its threads, and PyTorch would start a team of workers for each.
_THREAD = ThreadPoolExecutor(1, "pytorch")


class _Module:
    """Runs the module on host arrays.

    It keeps the graph of its last forward pass, so that a gradient does not repeat that pass.
    """

    def __init__(self, module: Any, mean: Sequence[float], std: Sequence[float]) -> None:
        import torch

        self.module, self._torch = module, torch
        weights = (weight for weight in module.parameters() if weight.is_floating_point())
        like = next(weights, torch.zeros(()))
        self.device, self._dtype = like.device, like.dtype
        self._mean, self._std = (self._tensor(np.reshape(x, (-1, 1, 1))) for x in (mean, std))
        self._last: tuple[np.ndarray, Any, Any] | None = None  # Images, inputs and logits.
        self.num_classes = functools.cache(self._count_classes)

    def run(self, method: Callable[..., Any], allow_tf32: bool, *arguments: Any) -> Any:
        """Calls one of the methods below. Only one call runs at a time."""

        def call() -> Any:
            with contextlib.nullcontext() if allow_tf32 else self._without_tf32():
                return method(*arguments)

        return _THREAD.submit(call).result()

    def logits(self, images: np.ndarray) -> np.ndarray:
        with self._torch.no_grad():
            return self._forward(self._tensor(images)).cpu().numpy()

    def logits_for_grad(self, images: np.ndarray) -> np.ndarray:
        return self._record(np.array(images))[2].detach().cpu().numpy()

    def grad(self, images: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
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

    def saved_bytes(self, images: np.ndarray) -> int:
        """What a forward pass keeps for the gradient, beside the weights."""
        saved = {}

        def keep(tensor: Any) -> Any:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with self._torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            self._forward(self._tensor(images).requires_grad_())
        for weight in self.module.parameters():
            saved.pop(weight.untyped_storage().data_ptr(), None)
        return sum(saved.values())

    @contextlib.contextmanager
    def _without_tf32(self) -> Iterator[None]:
        cudnn, matmul = self._torch.backends.cudnn, self._torch.backends.cuda.matmul
        with contextlib.ExitStack() as restore:
            for backend, kernel in ((cudnn, cudnn.conv), (matmul, matmul)):
                if kernel.fp32_precision == "tf32":
                    restore.callback(setattr, backend, "allow_tf32", True)
                    # PyTorch has two switches, and raises an error if they disagree.
                    backend.allow_tf32, kernel.fp32_precision = False, "ieee"
            yield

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
        return self.run(self.logits, False, np.zeros((2, *image_shape))).shape[1]


@struct.dataclass(eq=False)
class TorchModel:
    """Maps images [B, H, W, C] in [0, 1] to logits. Its one leaf is a digest of its weights."""

    runner: _Module = struct.field(pytree_node=False)
    digest: np.ndarray

    def __call__(self, images: Any) -> Array:
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        return _logits(self.runner, precision == "tensorfloat32", jnp.asarray(images, jnp.float32))

    @property
    def callback_backend(self) -> str:
        """The kind of device that runs the model, outside JAX."""
        return self.runner.device.type

    def max_batch_size(self, image_shape: tuple[int, ...]) -> int:
        """How many images' gradients fit in its accelerator, with half left for the workspace."""
        import torch

        torch.accelerator.empty_cache()
        free, _ = torch.accelerator.get_memory_info(self.runner.device)
        images = np.zeros((2, *image_shape), np.float32)
        per_image = (self.runner.run(self.runner.saved_bytes, False, images) + images.nbytes) // 2
        return free // 2 // per_image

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

    if torch.cuda.is_initialized():
        gpus.allocate_on_demand()
    digest = hashlib.sha256()
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return TorchModel(_Module(module.eval(), mean, std), np.frombuffer(digest.digest(), np.uint8))


def _call(runner: _Module, method: Callable[..., Any], allow_tf32: bool, images: Array) -> Array:
    shape = images.shape[0], runner.num_classes(images.shape[1:])
    return numpy_callback(functools.partial(runner.run, method, allow_tf32), shape, images)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _logits(runner: _Module, allow_tf32: bool, images: Array) -> Array:
    return _call(runner, runner.logits, allow_tf32, images)


def _logits_fwd(runner: _Module, allow_tf32: bool, images: Array) -> tuple[Array, Array]:
    return _call(runner, runner.logits_for_grad, allow_tf32, images), images


def _logits_bwd(runner: _Module, allow_tf32: bool, images: Array, cotangent: Array) -> tuple[Array]:
    grad = functools.partial(runner.run, runner.grad, allow_tf32)
    return (numpy_callback(grad, images.shape, images, cotangent),)


_logits.defvjp(_logits_fwd, _logits_bwd)
