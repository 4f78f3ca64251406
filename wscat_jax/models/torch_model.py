"""A PyTorch module as a `logits_fn`. PyTorch computes its logits and gradients, by callbacks."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from wscat_jax.models import torch_inspection, torch_modes
from wscat_jax.runtime import gpus
from wscat_jax.runtime.callback import numpy_callback
from wscat_jax.utils import plugins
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
        floats = (x for x in torch_inspection.weights(module) if x.is_floating_point())
        like = next(floats, torch.zeros(()))
        self.device, self._dtype = like.device, like.dtype
        self._mean, self._std = (self._tensor(np.reshape(x, (-1, 1, 1))) for x in (mean, std))
        self._last: tuple[np.ndarray, Any, Any] | None = None  # Images, inputs and logits.
        self._layers = list(module.modules())
        self._min_batch_size, self._max_batch_size = torch_inspection.batch_limits(module)
        self.layout = functools.cache(self._find_layout)
        self.check_gradient = functools.cache(self._try_gradient)
        self.takes_one = functools.cache(self._try_one)

    def run(self, method: Callable[..., Any], allow_tf32: bool, *arguments: Any) -> Any:
        """Calls one of the methods below. Only one call runs at a time."""

        def call() -> Any:
            precision = contextlib.nullcontext() if allow_tf32 else torch_modes.full_precision()
            with precision, torch_modes.inference_mode(self.module, self._layers):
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
            if tensor.layout == self._torch.strided:  # A sparse one has no storage to ask.
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with self._torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            self._forward(self._tensor(images).requires_grad_())
        for weight in torch_inspection.weights(self.module):
            if weight.layout == self._torch.strided:
                saved.pop(weight.untyped_storage().data_ptr(), None)
        return sum(saved.values())

    def _record(self, images: np.ndarray) -> tuple[np.ndarray, Any, Any]:
        self._last = None  # Frees the old graph first.
        with self._torch.enable_grad():
            inputs = self._tensor(images).requires_grad_()
            self._last = images, inputs, self._forward(inputs)
        return self._last

    def _forward(self, images: Any) -> Any:
        """Returns all outputs that may be logits, side by side in one matrix."""
        outputs = jax.tree.leaves(self._outputs(images))
        return self._torch.cat([output.reshape(len(images), -1) for output in outputs], dim=1)

    def _outputs(self, images: Any) -> Any:
        """Returns the module's output for any number of images, in batches that it takes."""
        normalised = ((images.permute(0, 3, 1, 2) - self._mean) / self._std).to(self._dtype)
        batches = normalised.split(min(self._max_batch_size, max(len(images), 1)))
        outputs = [self._outputs_of_batch(batch) for batch in batches]
        return jax.tree.map(lambda *parts: self._torch.cat(parts), *outputs)

    def _outputs_of_batch(self, batch: Any) -> Any:
        """Calls the module once. Whatever is not a number or a row for each image becomes None."""
        num_images = len(batch)
        if num_images < self._min_batch_size:
            padding = batch[-1:].expand(self._min_batch_size - num_images, -1, -1, -1)
            batch = self._torch.cat([batch, padding])

        def as_rows(leaf: Any) -> Any:
            if not (self._torch.is_tensor(leaf) and leaf.is_floating_point()):
                return None
            if leaf.shape[:1] != batch.shape[:1] or sum(size != 1 for size in leaf.shape[1:]) > 1:
                return None
            rows = leaf.flatten(1) if leaf.ndim > 2 else leaf  # As for logits [B, K, 1, 1].
            return rows[:num_images].float()

        output = _as_pytree(_named_logits(self.module(batch.contiguous())))
        return jax.tree.map(as_rows, output)

    def _tensor(self, array: Any) -> Any:
        return self._torch.from_numpy(np.array(array, np.float32)).to(self.device)

    def _find_layout(self, image_shape: tuple[int, ...], size: int = 2) -> Any:
        """Returns the output's structure, with the shape that each array has for one image."""

        def shapes() -> Any:
            with self._torch.no_grad():
                outputs = self._outputs(self._tensor(np.zeros((size, *image_shape))))
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], np.float32), outputs)

        layout = self.run(shapes, False)
        if not jax.tree.leaves(layout):
            raise UserError("The module must return logits [B, K], but returns no such tensor.")
        return layout

    def width(self, image_shape: tuple[int, ...]) -> int:
        """Returns how many numbers all outputs together have for one image."""
        return sum(output.size for output in jax.tree.leaves(self.layout(image_shape)))

    def _try_one(self, image_shape: tuple[int, ...]) -> bool:
        """Whether it takes a batch of one image, which a `squeeze()` would spoil."""
        with contextlib.suppress(Exception):
            return bool(self._find_layout(image_shape, 1) == self.layout(image_shape))
        return False

    def _try_gradient(self, image_shape: tuple[int, ...]) -> None:
        """Outside any callback, so that an error comes as the module raised it."""
        cotangent = np.ones((2, self.width(image_shape)))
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
        shapes, structure = jax.tree.flatten(self.runner.layout(batch.shape[1:]))
        ends = np.cumsum([shape.size for shape in shapes])
        parts = zip(jnp.split(joined, ends[:-1], axis=1), shapes, strict=True)
        outputs = [part.reshape(size, *shape.shape) for part, shape in parts]
        return jax.tree.unflatten(structure, outputs)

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
        return sum(weight.numel() for weight in torch_inspection.weights(self.runner.module))


def from_torch(
    module: Any, *, mean: Sequence[float] = (0.0,), std: Sequence[float] = (1.0,)
) -> TorchModel:
    """A PyTorch classifier as a `logits_fn`, which every attack and `evaluate` can take.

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
    return TorchModel(_Module(module, mean, std), torch_inspection.digest(module))


def _named_logits(output: Any) -> Any:
    """Returns the part of a module's output that is called `logits`, or else all of it."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)


def _as_pytree(output: Any) -> Any:
    """Turns the mappings and dataclasses in an output into dicts, which JAX can look into."""

    def convert(node: Any) -> Any:
        if isinstance(node, Mapping):
            return _as_pytree(dict(node))
        if dataclasses.is_dataclass(node):
            fields = dataclasses.fields(node)
            return _as_pytree({field.name: getattr(node, field.name) for field in fields})
        return node

    return jax.tree.map(convert, output)


def _call(runner: _Module, method: Callable[..., Any], allow_tf32: bool, images: Array) -> Array:
    shape = images.shape[0], runner.width(images.shape[1:])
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
