"""Runs a PyTorch module on NumPy arrays, for its outputs and their input gradient.

`torch_model.py` calls this from JAX. A callback returns one array of a known shape, so all outputs
that may be logits travel side by side in one matrix, and `output_layout` says how to split it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from wscat_jax.models import torch_inspection, torch_modes
from wscat_jax.utils import plugins
from wscat_jax.utils.errors import UserError

# XLA calls back from any of its threads, and PyTorch would start a team of workers for each.
_THREAD = ThreadPoolExecutor(1, "pytorch")

NO_SEED = np.array(-1, np.int32)  # In place of a seed, it leaves the random generators alone.


class _ForwardPass(NamedTuple):
    """A forward pass whose graph is kept for a gradient.

    Attributes:
        images: a copy of its images, by which a later call recognises the pass.
        seed: the seed of the module's randomness, which must match too.
        inputs: the same images as a tensor that requires a gradient.
        logits: the tensor that came out.
    """

    images: np.ndarray
    seed: int
    inputs: Any
    logits: Any

    def is_of(self, images: np.ndarray, seed: np.ndarray) -> bool:
        """Returns whether this pass had these images and this seed."""
        return self.seed == int(seed) and np.array_equal(self.images, images)


class TorchRunner:
    """Runs a PyTorch module on float images [B, H, W, C] in [0, 1], which it normalises first.

    It keeps the graph of its last forward pass, so that a gradient does not repeat that pass. Call
    `logits`, `logits_for_grad`, `grad` and `saved_bytes` through `run`.

    Attributes:
        module: the user's module.
        device: the device on which the module's weights lie.
        output_layout: `_find_output_layout`, computed once for each image shape.
        check_gradient: `_check_gradient`, run once for each image shape.
        takes_single_image: `_takes_single_image`, computed once for each image shape.
    """

    def __init__(self, module: Any, mean: Sequence[float], std: Sequence[float]) -> None:
        """Wraps a module whose images are normalised with this `mean` and `std`, per channel."""
        import torch

        self._torch = torch
        self.module = module
        weights = torch_inspection.weights(module)
        float_weights = (weight for weight in weights if weight.is_floating_point())
        first_weight = next(float_weights, torch.zeros(()))
        self.device = first_weight.device
        self._dtype = first_weight.dtype
        self._mean = self._to_tensor(np.reshape(mean, (-1, 1, 1)))
        self._std = self._to_tensor(np.reshape(std, (-1, 1, 1)))
        self._last_pass: _ForwardPass | None = None
        self._layers = list(module.modules())
        self._min_batch_size, self._max_batch_size = torch_inspection.batch_limits(module)
        self.output_layout = functools.cache(self._find_output_layout)
        self.check_gradient = functools.cache(self._check_gradient)
        self.takes_single_image = functools.cache(self._takes_single_image)

    def run(self, method: Callable[..., Any], allow_tf32: bool, *arguments: Any) -> Any:
        """Returns `method(*arguments)`, called on PyTorch's one thread and in inference mode.

        Products are computed in full float32, unless `allow_tf32` leaves PyTorch's own choice.
        """

        def call() -> Any:
            precision = contextlib.nullcontext() if allow_tf32 else torch_modes.full_precision()
            with precision, torch_modes.inference_mode(self.module, self._layers):
                return method(*arguments)

        return _THREAD.submit(call).result()

    def logits(self, images: np.ndarray, seed: np.ndarray) -> np.ndarray:
        """Returns the matrix of outputs, and keeps nothing for a gradient."""
        with self._torch.no_grad(), self._seeded(seed):
            return self._forward(self._to_tensor(images)).cpu().numpy()

    def logits_for_grad(self, images: np.ndarray, seed: np.ndarray) -> np.ndarray:
        """Returns the matrix of outputs, and keeps the graph for the next call of `grad`."""
        return self._record_pass(images, seed).logits.detach().cpu().numpy()

    def grad(self, images: np.ndarray, seed: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        """Returns the vector-Jacobian product of `cotangent` with respect to the images.

        It uses up the kept graph if that is of these images, and otherwise runs a forward pass.
        """
        if self._last_pass is None or not self._last_pass.is_of(images, seed):
            self._record_pass(images, seed)
        forward = self._last_pass
        assert forward
        self._last_pass = None
        if not forward.logits.requires_grad:
            return np.zeros(forward.inputs.shape, np.float32)
        (grad,) = self._torch.autograd.grad(
            forward.logits, forward.inputs, self._to_tensor(cotangent), materialize_grads=True
        )
        return grad.cpu().numpy()

    def saved_bytes(self, images: np.ndarray) -> int:
        """Returns how many bytes a forward pass keeps for the gradient, beside the weights."""
        bytes_by_address = {}

        def count(tensor: Any) -> Any:
            if tensor.layout == self._torch.strided:  # A sparse tensor has no storage to ask.
                storage = tensor.untyped_storage()
                bytes_by_address[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        with self._torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            self._forward(self._to_tensor(images).requires_grad_())
        for weight in torch_inspection.weights(self.module):
            if weight.layout == self._torch.strided:
                bytes_by_address.pop(weight.untyped_storage().data_ptr(), None)
        return sum(bytes_by_address.values())

    def output_width(self, image_shape: tuple[int, ...]) -> int:
        """Returns how many numbers all outputs together have for one image."""
        return sum(output.size for output in jax.tree.leaves(self.output_layout(image_shape)))

    def _seeded(self, seed: np.ndarray) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the module's randomness follows from the seed, if any."""
        if seed == NO_SEED:
            return contextlib.nullcontext()
        return torch_modes.seeded(int(seed), self.device)

    def _record_pass(self, images: np.ndarray, seed: np.ndarray) -> _ForwardPass:
        """Runs a forward pass with gradients on, and keeps it in place of the last one."""
        self._last_pass = None  # Frees the old graph first.
        images = np.array(images)
        with self._torch.enable_grad(), self._seeded(seed):
            inputs = self._to_tensor(images).requires_grad_()
            self._last_pass = _ForwardPass(images, int(seed), inputs, self._forward(inputs))
        return self._last_pass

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
        """Calls the module once on normalised images [B, C, H, W], and returns its output.

        A batch that is too small for the module is padded. Any part of the output that is not a
        float or a row of floats for each image becomes None.
        """
        num_images = len(batch)
        if num_images < self._min_batch_size:
            padding = batch[-1:].expand(self._min_batch_size - num_images, -1, -1, -1)
            batch = self._torch.cat([batch, padding])

        def as_rows(leaf: Any) -> Any:
            if not (self._torch.is_tensor(leaf) and leaf.is_floating_point()):
                return None
            is_per_image = leaf.shape[:1] == batch.shape[:1]
            num_long_axes = sum(size != 1 for size in leaf.shape[1:])
            if not is_per_image or num_long_axes > 1:
                return None
            rows = leaf.flatten(1) if leaf.ndim > 2 else leaf  # As for logits [B, K, 1, 1].
            return rows[:num_images].float()

        output = _as_pytree(_named_logits(self.module(batch.contiguous())))
        return jax.tree.map(as_rows, output)

    def _to_tensor(self, array: Any) -> Any:
        """Returns a float32 copy of the array on the module's device."""
        return self._torch.from_numpy(np.array(array, np.float32)).to(self.device)

    def _find_output_layout(self, image_shape: tuple[int, ...], batch_size: int = 2) -> Any:
        """Returns the output's structure, with the shape that each array has for one image."""

        def output_shapes() -> Any:
            with self._torch.no_grad():
                outputs = self._outputs(self._to_tensor(np.zeros((batch_size, *image_shape))))
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], np.float32), outputs)

        layout = self.run(output_shapes, allow_tf32=False)
        if not jax.tree.leaves(layout):
            raise UserError("The module must return logits [B, K], but returns no such tensor.")
        return layout

    def _takes_single_image(self, image_shape: tuple[int, ...]) -> bool:
        """Returns whether the module handles a batch of one, which a `squeeze()` would spoil."""
        with contextlib.suppress(Exception):
            layout_for_one = self._find_output_layout(image_shape, batch_size=1)
            return bool(layout_for_one == self.output_layout(image_shape))
        return False

    def _check_gradient(self, image_shape: tuple[int, ...]) -> None:
        """Refuses a module whose gradient fails on two black images.

        This runs outside any callback, so that the error comes as the module raised it.
        """
        images = np.zeros((2, *image_shape), np.float32)
        cotangent = np.ones((2, self.output_width(image_shape)))
        allow_tf32 = False
        with plugins.reported_as_user_error("The module's gradient fails", ""):
            self.run(self.grad, allow_tf32, images, NO_SEED, cotangent)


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
