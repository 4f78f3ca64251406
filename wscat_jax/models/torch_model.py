"""A PyTorch module as a `logits_fn`. PyTorch computes its logits and gradients, by callbacks."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from wscat_jax.utils import gpus, plugins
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
        self._layers = list(module.modules())
        self.layout = functools.cache(self._find_layout)
        self.check_gradient = functools.cache(self._try_gradient)
        self.takes_one = functools.cache(self._try_one)

    def run(self, method: Callable[..., Any], allow_tf32: bool, *arguments: Any) -> Any:
        """Calls one of the methods below. Only one call runs at a time."""

        def call() -> Any:
            precision = contextlib.nullcontext() if allow_tf32 else self._without_tf32()
            with precision, self._in_inference_mode():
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
    def _in_inference_mode(self) -> Iterator[None]:
        """The user may go on training the module between two calls."""
        modes = [layer.training for layer in self._layers]
        if not any(modes):
            yield
            return
        self.module.eval()
        try:
            yield
        finally:
            self.module.train(modes[0])
            for layer, mode in zip(self._layers, modes, strict=True):
                layer.training = mode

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
        """Its outputs that may be logits, side by side."""
        outputs = jax.tree.leaves(self._outputs(images))
        return outputs[0] if len(outputs) == 1 else self._torch.cat(outputs, dim=1)

    def _outputs(self, images: Any) -> Any:
        """The module's output, with None for whatever is not some numbers for each image."""
        normalised = (images.permute(0, 3, 1, 2) - self._mean) / self._std
        output, size = self.module(normalised.to(self._dtype).contiguous()), len(images)
        if isinstance(output, Mapping):
            output = output["logits"] if "logits" in output else dict(output)

        def as_rows(leaf: Any) -> Any:
            is_float = self._torch.is_tensor(leaf) and leaf.is_floating_point()
            fits = is_float and leaf.ndim in (1, 2) and len(leaf) == size
            return leaf.float().reshape(size, -1) if fits else None

        return jax.tree.map(as_rows, getattr(output, "logits", output))

    def _tensor(self, array: Any) -> Any:
        return self._torch.from_numpy(np.array(array, np.float32)).to(self.device)

    def _find_layout(self, image_shape: tuple[int, ...], size: int = 2) -> Any:
        """The output's structure, with the width of each array."""

        def widths() -> Any:
            with self._torch.no_grad():
                outputs = self._outputs(self._tensor(np.zeros((size, *image_shape))))
            return jax.tree.map(lambda output: output.shape[1], outputs)

        if not jax.tree.leaves(layout := self.run(widths, False)):
            raise UserError("The module must return logits [B, K], but returns no such tensor.")
        return layout

    def _try_one(self, image_shape: tuple[int, ...]) -> bool:
        """Whether it takes a batch of one image, which a `squeeze()` would spoil."""
        with contextlib.suppress(Exception):
            return bool(self._find_layout(image_shape, 1) == self.layout(image_shape))
        return False

    def _try_gradient(self, image_shape: tuple[int, ...]) -> None:
        """Outside any callback, so that an error comes as the module raised it."""
        cotangent = np.ones((2, sum(jax.tree.leaves(self.layout(image_shape)))))
        with plugins.reported_as_user_error("The module's gradient fails", ""):
            self.run(self.grad, False, np.zeros((2, *image_shape), np.float32), cotangent)


@struct.dataclass(eq=False)
class TorchModel:
    """Maps images [B, H, W, C] in [0, 1] to logits. Its one leaf is a digest of its weights."""

    runner: _Module = struct.field(pytree_node=False)
    digest: np.ndarray

    def __call__(self, images: Any) -> Any:
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        batch, size = jnp.asarray(images, jnp.float32), len(images)
        if size == 1 and not self.runner.takes_one(batch.shape[1:]):
            batch = jnp.concatenate([batch, batch])
        joined = _logits(self.runner, precision == "tensorfloat32", batch)[:size]
        widths, structure = jax.tree.flatten(self.runner.layout(batch.shape[1:]))
        return jax.tree.unflatten(structure, jnp.split(joined, np.cumsum(widths)[:-1], axis=1))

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

    PyTorch runs it, on the device where its weights lie. It is in inference mode for each call, and
    is otherwise left as it is.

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
    return TorchModel(_Module(module, mean, std), np.frombuffer(digest.digest(), np.uint8))


def _call(runner: _Module, method: Callable[..., Any], allow_tf32: bool, images: Array) -> Array:
    shape = images.shape[0], sum(jax.tree.leaves(runner.layout(images.shape[1:])))
    return numpy_callback(functools.partial(runner.run, method, allow_tf32), shape, images)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _logits(runner: _Module, allow_tf32: bool, images: Array) -> Array:
    return _call(runner, runner.logits, allow_tf32, images)


def _logits_fwd(runner: _Module, allow_tf32: bool, images: Array) -> tuple[Array, Array]:
    runner.check_gradient(images.shape[1:])
    return _call(runner, runner.logits_for_grad, allow_tf32, images), images


def _logits_bwd(runner: _Module, allow_tf32: bool, images: Array, cotangent: Array) -> tuple[Array]:
    grad = functools.partial(runner.run, runner.grad, allow_tf32)
    return (numpy_callback(grad, images.shape, images, cotangent),)


_logits.defvjp(_logits_fwd, _logits_bwd)
