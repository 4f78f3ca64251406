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


class ExternalAttack:
    """The `run` of an `Attack` whose points come from the user, and so must be checked.

    It runs anew in each evaluation, since nothing would show that its code or its images have
    changed. A subclass says where the points come from.

    Attributes:
        name: the heading of the attack's column.
        num_outside: how many of its points so far lay beyond ε or the bounds.
        num_gradients: the work that it is thought to spend on one image.
    """

    num_gradients: float = gradient.NUM_STEPS

    def __init__(self, name: str) -> None:
        """Starts with no point counted."""
        self.name = name
        self.num_outside = 0
        self._points_by_id: dict[int, np.ndarray] | None = None

    def propose(self, logits_fn: LogitsFn, batch: search.AttackBatch) -> np.ndarray:
        """Returns a float32 point for each image of the batch, which has yet to be checked."""
        raise NotImplementedError

    def keep_points(self) -> None:
        """Makes the attack remember its points, so that a second call gives the same ones."""
        self._points_by_id = {}

    def as_attack(self) -> Attack:
        """Returns the `Attack` that runs this one."""
        return Attack(self.name, run=self, num_gradients=self.num_gradients, needs_gradient=False)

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
            The attack's points, with the clean image in place of each that the threat does not
            allow, and whether the model is right on each.
        """
        kept = self._points_by_id or {}
        points = batch.images.copy()
        is_kept = np.array([image_id in kept for image_id in batch.ids])
        for row in np.flatnonzero(is_kept):
            points[row] = kept[batch.ids[row]]

        rows_to_attack = np.flatnonzero(~is_kept)
        part_size = batcher.sizes[0]
        for start in range(0, len(rows_to_attack), part_size):
            rows = rows_to_attack[start : start + part_size]
            part = take(batch, rows)
            proposed = self.propose(batcher.logits_fn, part)
            is_allowed = batcher.map(_is_allowed, (part, proposed))
            self.num_outside += int(np.sum(~is_allowed))
            points[rows[is_allowed]] = proposed[is_allowed]
            on_progress(len(rows))

        if self._points_by_id is not None:
            self._points_by_id.update(zip(batch.ids, points, strict=True))
        is_broken, _ = batcher.map(search.is_adversarial, (batch, points))
        return points, ~is_broken


class UserAttack(ExternalAttack):
    """An attack by a user's function with the signature of `attacks.pgd`.

    The function is called outside `jit`, with one key for a whole batch. Its randomness therefore
    depends on the batch, and it cannot be repeated later to get the attacked images.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        threat: Threat,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Refuses a function that cannot be called as an attack with the keyword `options`."""
        super().__init__(name)
        self._function = function
        with reported_as_user_error(f"The attack {name} cannot be used", CONTRACT):
            signature = inspect.signature(function)
            self._options = _keyword_arguments(signature, threat, options or {})
            signature.bind("key", "logits_fn", "images", "labels", **self._options)

    def propose(self, logits_fn: LogitsFn, batch: search.AttackBatch) -> np.ndarray:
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
