"""Runs a user's own attack in an evaluation, and counts only the points that the threat allows."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax.attacks import gradient, search
from wscat_jax.attacks.registry import Attack
from wscat_jax.attacks.threat import Threat
from wscat_jax.runtime.batching import Batcher, take
from wscat_jax.runtime.tracing import LogitsFn
from wscat_jax.utils.plugins import reported_as_user_error

CONTRACT = (
    "attack(key, logits_fn, images, labels, *, epsilon) must return the attacked images, in the "
    "shape of its input."
)


class UserAttack:
    """Wraps a user's function with the signature of `attacks.pgd` as the `run` of an `Attack`.

    The function is called outside `jit`, with one key for a whole batch. Its randomness therefore
    depends on the batch, and it cannot be repeated later to get the attacked images.

    Attributes:
        name: the heading of the attack's column.
        num_outside: how many of its points so far lay beyond ε or the bounds.
        keeps_images: whether the adversarial images are remembered. A second call for the same
            image then returns the remembered one.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        threat: Threat,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Refuses a function that cannot be called as an attack with the keyword `options`."""
        self.name = name
        self.num_outside = 0
        self.keeps_images = False
        self._function = function
        self._adversarial_by_id: dict[int, np.ndarray] = {}
        with reported_as_user_error(f"The attack {name} cannot be used", CONTRACT):
            signature = inspect.signature(function)
            self._options = _keyword_arguments(signature, threat, options or {})
            signature.bind("key", "logits_fn", "images", "labels", **self._options)

    def as_attack(self) -> Attack:
        """Returns the `Attack` that runs this one. Its cost is taken to be that of PGD."""
        return Attack(self.name, run=self, num_gradients=gradient.NUM_STEPS)

    def warnings(self) -> list[str]:
        """Returns a warning if the attack has gone beyond ε or the bounds."""
        if not self.num_outside:
            return []
        return [
            f"The attack {self.name} went beyond epsilon or the bounds at {self.num_outside} "
            "images. Those do not count as broken, so its column overstates the robustness."
        ]

    def __call__(
        self, batcher: Batcher, batch: search.AttackBatch, on_progress: Callable[[float], object]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Attacks the images, a part at a time.

        Returns:
            The images, adversarial where the attack succeeded, and whether each withstood it.
        """
        image_ids = batch.seeds[:, 1]
        points = batch.images.copy()
        robust = np.ones(len(points), bool)
        for row, image_id in enumerate(image_ids):
            if image_id in self._adversarial_by_id:
                points[row] = self._adversarial_by_id[image_id]
                robust[row] = False

        rows_to_attack = np.flatnonzero(robust)
        part_size = batcher.sizes[0]
        for start in range(0, len(rows_to_attack), part_size):
            rows = rows_to_attack[start : start + part_size]
            part = take(batch, rows)
            attacked = self._attack(batcher.logits_fn, part)
            self.num_outside += int(np.sum(~batcher.map(_is_allowed, (part, attacked))))
            is_broken, _ = batcher.map(search.is_adversarial, (part, attacked))
            points[rows[is_broken]] = attacked[is_broken]
            robust[rows[is_broken]] = False
            on_progress(len(rows))

        if self.keeps_images:
            self._adversarial_by_id.update(zip(image_ids[~robust], points[~robust], strict=True))
        return points, robust

    def _attack(self, logits_fn: LogitsFn, batch: search.AttackBatch) -> np.ndarray:
        """Returns the points that the user's function gives. Any failure becomes a `UserError`."""
        key = batch.keys()[0]
        images, labels = jnp.array(batch.images), jnp.array(batch.labels)
        with (
            reported_as_user_error(f"The attack {self.name} failed", CONTRACT),
            # The evaluation has checked the model, so the attacks need not warn of it again.
            warnings.catch_warnings(action="ignore", category=UserWarning),
        ):
            attacked = self._function(key, logits_fn, images, labels, **self._options)
            points = np.array(attacked, np.float32)
            if points.shape != batch.images.shape:
                raise ValueError(f"it gave the shape {points.shape} for {batch.images.shape}")
        return points


def _keyword_arguments(
    signature: inspect.Signature, threat: Threat, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the `options` with `epsilon`, and `norm` and `bounds` if the function has them."""
    parameters = signature.parameters
    takes_any = any(one.kind is inspect.Parameter.VAR_KEYWORD for one in parameters.values())
    arguments = dict(options)
    arguments["epsilon"] = threat.epsilon
    if takes_any or "norm" in parameters:
        arguments["norm"] = threat.norm
    if takes_any or "bounds" in parameters:
        # A bound with a value for each channel becomes an array.
        arguments["bounds"] = tuple(
            np.float32(bound) if np.ndim(bound) else bound for bound in threat.bounds
        )
    return arguments


def _is_allowed(logits_fn: LogitsFn, candidates: tuple[search.AttackBatch, Array]) -> Array:
    """Returns whether the threat allows each point. `Batcher.map` passes the unused model."""
    batch, points = candidates
    return batch.threat.allows(points, batch.images)
