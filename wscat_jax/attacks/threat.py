"""The threat model: the norm, the radius ε and the pixel bounds that limit an attacker."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr

from wscat_jax.runtime.tracing import equations, is_traced
from wscat_jax.utils.numbers import format_epsilon

Scalar = float | Array
Bounds = tuple[Any, Any]  # The lowest and the highest value of a pixel, or of each channel.

UNIT = (0.0, 1.0)
ROUNDING = 1e-6  # The float32 error that is tolerated in a pixel of size 1.
PROJECTION_SCOPE = "wscat_project_{}"  # Names a norm's projection in a traced program.


class Norm(NamedTuple):
    """What the attacks need to know of a norm. Each function takes a batch [B, ...].

    Attributes:
        length: `length(perturbations)` gives each one's norm, as [B, 1, ..., 1].
        project: `project(points, images, epsilon)` gives the nearest points within ε of the images.
        steepest_ascent: `steepest_ascent(grad)` gives the step of length 1 that gains most.
        sample: `sample(key, images)` draws perturbations of length at most 1.
        largest_epsilon: the largest ε that is accepted, for pixels in [0, 1].
        usual_epsilon: the radius at which the field attacks CIFAR-10.
    """

    length: Callable[[Array], Array]
    project: Callable[[Array, Array, Scalar], Array]
    steepest_ascent: Callable[[Array], Array]
    sample: Callable[[Array, Array], Array]
    largest_epsilon: float
    usual_epsilon: float


def image_axes(batch: Any) -> tuple[int, ...]:
    """Returns all the axes of a batch but its first, which are those of one image."""
    return tuple(range(1, batch.ndim))


def per_image(values: Any, batch: Any) -> Any:
    """Returns one value for each image [B] as [B, 1, ..., 1], to broadcast against the batch."""
    return values.reshape(values.shape + (1,) * (batch.ndim - 1))


def sign(grad: Array) -> Array:
    """Returns the sign of each value, and 0 for NaN, so that no gradient can leave the ε-ball."""
    return (grad > 0).astype(grad.dtype) - (grad < 0).astype(grad.dtype)


def l2_length(vectors: Array) -> Array:
    """Returns the L2 norm of each image in a batch, as [B, 1, ..., 1]."""
    return jnp.sqrt(jnp.sum(vectors**2, axis=image_axes(vectors), keepdims=True))


def _linf_length(vectors: Array) -> Array:
    """Returns the L∞ norm of each image in a batch, as [B, 1, ..., 1]."""
    return jnp.abs(vectors).max(axis=image_axes(vectors), keepdims=True)


def _l2_direction(grad: Array) -> Array:
    """Returns each image's gradient scaled to length 1, or 0 where there is no gradient.

    The gradient is first divided by its largest value, since the square of a tiny one underflows.
    """
    finite = jnp.nan_to_num(grad.astype(jnp.float32), posinf=0, neginf=0)
    largest = _linf_length(finite)
    scaled = finite / jnp.where(largest > 0, largest, 1)
    return scaled / jnp.maximum(l2_length(scaled), 1)


def _l2_project(points: Array, images: Array, epsilon: Scalar) -> Array:
    """Returns the nearest points that lie within an L2 distance of ε from the images."""
    length = l2_length(points - images)
    return jnp.where(length > epsilon, images + (points - images) * (epsilon / length), points)


def _noise(draw: Callable[..., Array], key: Array, images: Array) -> Array:
    """Returns noise in the shape of the images, which `draw(key, shape, dtype)` samples.

    `key` is one key, or one for each image. In the second case, an image's noise does not depend
    on its batch.
    """
    if jax.random.key_data(key).ndim == 1:
        return draw(key, images.shape, images.dtype)
    size = math.prod(images.shape[1:])
    return jax.vmap(lambda key: draw(key, (size,), images.dtype))(key).reshape(images.shape)


LINF = Norm(
    length=_linf_length,
    project=lambda points, images, epsilon: jnp.clip(points, images - epsilon, images + epsilon),
    steepest_ascent=sign,
    sample=functools.partial(_noise, functools.partial(jax.random.uniform, minval=-1, maxval=1)),
    largest_epsilon=1.0,
    usual_epsilon=8 / 255,
)
L2 = Norm(
    length=l2_length,
    project=_l2_project,
    steepest_ascent=_l2_direction,
    sample=lambda key, images: _l2_direction(_noise(jax.random.normal, key, images)),
    largest_epsilon=1e6,
    usual_epsilon=0.5,
)
NORMS = {"linf": LINF, "l2": L2}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Threat:
    """The limits on the points that an attack may use. Its numbers broadcast against the images.

    Attributes:
        epsilon: the largest distance of a point from its image.
        bounds: the lowest and the highest value of a pixel, or of each channel, which is the last
            axis. They may be infinite.
        norm: the norm of that distance, "linf" or "l2".
    """

    epsilon: Any
    bounds: tuple[Any, Any] = UNIT
    norm: str = dataclasses.field(default="linf", metadata={"static": True})

    @classmethod
    def plain(cls, epsilon: Any, bounds: Bounds, norm: str) -> "Threat":
        """Returns a threat of floats and tuples, which can be hashed, compared and put in JSON."""
        ends = (np.asarray(end, float).squeeze().tolist() for end in bounds)
        low, high = (tuple(end) if isinstance(end, list) else end for end in ends)
        return cls(float(epsilon), (low, high), norm)

    @property
    def ball(self) -> Norm:
        """The functions of this threat's norm."""
        return NORMS[self.norm]

    @property
    def largest_epsilon(self) -> float:
        """The largest ε that is accepted for this norm and these bounds."""
        return self.ball.largest_epsilon * float(np.subtract(*self.bounds[::-1]).max())

    def describe(self) -> str:
        """Returns the radius as the field writes it, such as "8/255" in L∞, or "0.5 in L2"."""
        norm = "" if self.norm == "linf" else f" in {self.norm.upper()}"
        return format_epsilon(self.epsilon) + norm

    def widened_for(self, images: Any) -> "Threat":
        """Returns the threat with bounds for each image, widened where the image exceeds them.

        Inside `jit`, an image beyond the bounds cannot be refused. It then widens them for itself,
        so that no pixel is pulled further than ε.
        """
        low, high = (end if is_traced(end) else np.asarray(end) for end in self.bounds)
        within_channel = image_axes(images)[:-1]
        low = images.min(axis=within_channel, keepdims=True).clip(None, low.astype(images.dtype))
        high = images.max(axis=within_channel, keepdims=True).clip(high.astype(images.dtype), None)
        return dataclasses.replace(self, bounds=(low, high))

    def random_start(self, key: Array, images: Array) -> Array:
        """Returns a random point near each image that the threat allows."""
        return self.project(images + self.epsilon * self.ball.sample(key, images), images)

    def step(self, points: Array, grad: Array, step_size: Scalar, images: Array) -> Array:
        """Returns the points after one step of projected steepest ascent along `grad`."""
        direction = self.ball.steepest_ascent(grad).astype(points.dtype)
        return self.project(points + step_size * direction, images)

    def project(self, points: Array, images: Array) -> Array:
        """Returns the `points` moved to within ε of the `images`, and inside the bounds."""
        with jax.named_scope(PROJECTION_SCOPE.format(self.norm)):
            inside = jnp.clip(self.ball.project(points, images, self.epsilon), *self.bounds)
        return inside.astype(images.dtype)

    def allows(self, points: Array, images: Array) -> Array:
        """Returns whether each point is within ε of its image and the bounds, up to rounding."""
        largest_bound = jnp.maximum(-self.bounds[0], self.bounds[1])
        scale = jnp.where(
            jnp.isfinite(largest_bound), largest_bound, jnp.abs(images) + self.epsilon
        )
        is_inside = jnp.abs(points - self.project(points, images)) <= ROUNDING * scale
        return jnp.all(is_inside, axis=image_axes(points))

    def finite_bounds(self, images: np.ndarray) -> Bounds:
        """Returns the bounds, with any infinite one replaced by how far the images can be moved."""
        low, high = map(np.asarray, self.bounds)
        low = np.where(np.isfinite(low), low, images.min() - self.epsilon)
        high = np.where(np.isfinite(high), high, images.max() + self.epsilon)
        return low, high


def norms_in(program: Jaxpr) -> set[str]:
    """Returns the norms in which a traced `program` runs any of the library's attacks."""
    scopes = " ".join({str(eqn.source_info.name_stack) for eqn in equations(program)})
    return {norm for norm in NORMS if PROJECTION_SCOPE.format(norm) in scopes}
