"""Presents a random model to the attacks, as an average over many draws of its randomness.

That is expectation over transformation, or EOT (Athalye et al. 2018). A random model is called as
`model(images, key)`. The attacks know nothing of keys, so the draws for a point follow from a hash
of its pixels. Every step of an attack thus gets new draws, and an image's draws do not depend on
the rest of its batch.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wscat_jax.runtime.tracing import LogitsFn, as_pytree, callback_backend

LossOfLogits = Callable[[Array], Array]  # From logits [B, K] to one value for each image.

# A wrapper of a model offers these attributes of that model.
FORWARDED_ATTRIBUTES = ("callback_backend", "class_names", "max_batch_size", "num_parameters")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class WithDefaultKey:
    """A random model that may also be called without a key, and then always takes the same one.

    Loading, checking and identifying a model all need one that gives the same logits each time.
    """

    model: Any

    def __call__(self, images: Array, key: Array | None = None) -> Any:
        """Returns the model's output for the draw of this key."""
        return self.model(images, jax.random.key(0) if key is None else key)

    def __getattr__(self, name: str) -> Any:
        """Returns one of the `FORWARDED_ATTRIBUTES` of the wrapped model."""
        if name not in FORWARDED_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self.model, name)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RandomModel:
    """A random model as a `logits_fn`, whose logits are the mean over `num_draws` draws.

    Attributes:
        model: a pytree that maps `(images, key)` to logits, for a batch of one image at least.
        num_draws: how many draws each result averages.
        callback_backend: the kind of device that runs the model outside JAX, or None.
        draws_for_batch: whether the attacks call the model on a whole batch with one key. That is
            far faster for a PyTorch module, which cannot be vectorised over keys.
        loss_keys: if they are given, the value of `mean_loss` comes from the draws of these keys,
            and only its gradient from new ones. The losses of two points can then be compared.
    """

    model: Any
    num_draws: int = dataclasses.field(metadata={"static": True})
    callback_backend: str | None = dataclasses.field(metadata={"static": True})
    draws_for_batch: bool = dataclasses.field(metadata={"static": True})
    loss_keys: Array | None = None

    @classmethod
    def of(cls, model: Any, image_shape: tuple[int, ...], num_draws: int) -> "RandomModel":
        """Returns the average of a model that gives logits, and that has a default key."""
        one_image = jax.ShapeDtypeStruct((1, *image_shape), np.float32)
        backend = callback_backend(model, one_image)
        pytree = as_pytree(model, one_image, jax.random.key(0))
        takes_any_batch = pytree is model
        return cls(pytree, num_draws, backend, draws_for_batch=bool(backend) and takes_any_batch)

    def __call__(self, images: Array) -> Array:
        """Returns the mean logits. Their gradient keeps only one draw in memory at a time."""
        draw = jax.checkpoint(lambda keys: self._draw_for_attack(images, keys))
        return lax.map(draw, self.keys_for(images)).mean(axis=0)

    def max_batch_size(self, image_shape: tuple[int, ...]) -> int:
        """Returns how many images fit the GPU on which PyTorch runs the model."""
        return self.model.max_batch_size(image_shape)

    def draw(self, images: Array, keys: Array) -> Array:
        """Returns the logits of a single draw, for which each image has its own key."""

        def of_one_image(image_and_key: tuple[Array, Array]) -> Array:
            image, key = image_and_key
            return self.model(image[None], key)[0].astype(jnp.float32)

        if self.callback_backend:
            return lax.map(of_one_image, (images, keys))
        return jax.vmap(of_one_image)((images, keys))

    def keys_for(self, images: Array) -> Array:
        """Returns the keys [draws, B] that an attack gets for these images."""
        hashes = _hashes(images)
        if self.draws_for_batch:  # The one key must change even if the first image does not.
            hashes = jnp.full_like(hashes, hashes.sum())
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), hashes)
        return jax.vmap(lambda key: jax.random.split(key, self.num_draws), out_axes=1)(keys)

    def draws(self, images: Array, all_keys: Array) -> Array:
        """Returns the logits [draws, B, K] for keys such as those of `keys_for`."""
        return lax.map(lambda keys: self._draw_for_attack(images, keys), all_keys)

    def mean_loss(self, loss: LossOfLogits, images: Array) -> tuple[Array, Array]:
        """Returns each image's mean loss over the draws, and its mean logits.

        The gradient of that loss is the mean of the draws' gradients. The logits have none.
        """
        constant = lax.stop_gradient(images)

        def total_loss(points: Array, keys: Array) -> tuple[Array, tuple[Array, Array]]:
            logits = self._draw_for_attack(points, keys)
            values = loss(logits)
            return values.sum(), (values, logits)

        def add_grad(grad_sum: Array, keys: Array) -> tuple[Array, Any]:
            grad, values_and_logits = jax.grad(total_loss, has_aux=True)(constant, keys)
            return grad_sum + grad, values_and_logits

        all_keys = self.keys_for(images)
        grad_sum, (values, logits) = lax.scan(add_grad, jnp.zeros_like(images), all_keys)
        if self.loss_keys is not None:
            values = jax.vmap(loss)(self.draws(constant, self.loss_keys))
        mean_grad = jnp.nan_to_num(grad_sum) / self.num_draws
        # This term is zero, but its gradient is `mean_grad`. So no draw is computed twice.
        linear_term = (mean_grad * (images - constant)).reshape(len(images), -1).sum(axis=1)
        return values.mean(axis=0) + linear_term, logits.mean(axis=0)

    def _draw_for_attack(self, images: Array, keys: Array) -> Array:
        """Returns what `draw` does, but with the first key for all if the model needs that."""
        if self.draws_for_batch:
            return self.model(images, keys[0]).astype(jnp.float32)
        return self.draw(images, keys)


def loss_and_logits(logits_fn: LogitsFn, loss: LossOfLogits, images: Array) -> tuple[Array, Array]:
    """Returns each image's loss and its logits. For a `RandomModel`, both are means over draws."""
    if isinstance(logits_fn, RandomModel):
        return logits_fn.mean_loss(loss, images)
    logits = logits_fn(images)
    return loss(logits), logits


def _hashes(images: Array) -> Array:
    """Returns a uint32 for each image, which changes whenever one of its pixels does."""
    pixels = lax.stop_gradient(images).astype(jnp.float32).reshape(len(images), -1)
    bits = lax.bitcast_convert_type(pixels, jnp.uint32)
    odd_factors = jax.random.bits(jax.random.key(0), bits.shape[1:], jnp.uint32) | 1
    return jnp.sum(bits * odd_factors, axis=1, dtype=jnp.uint32)
