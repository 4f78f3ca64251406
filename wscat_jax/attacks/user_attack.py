"""Runs a user's attack in an evaluation, and counts only what the threat allows."""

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

CONTRACT = "attack(key, logits_fn, images, labels, *, epsilon) must return images like those given."


class UserAttack:
    """A function with the signature of `attacks.pgd`, which is called outside `jit`.

    It gets `norm` and `bounds` only if it takes them. Its randomness depends on its batch, so it
    cannot be repeated to get the attacked images. With `keeps_images`, it remembers them.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        threat: Threat,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self._function, self.num_outside = name, function, 0
        self.keeps_images = False
        self._found: dict[int, np.ndarray] = {}
        with reported_as_user_error(f"The attack {name} cannot be used", CONTRACT):
            signature = inspect.signature(function)
            takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
            bounds = tuple(np.float32(end) if np.ndim(end) else end for end in threat.bounds)
            offered = {"norm": threat.norm, "bounds": bounds}
            taken = {k: v for k, v in offered.items() if takes_any or k in signature.parameters}
            self._options = {**(options or {}), "epsilon": threat.epsilon, **taken}
            signature.bind("key", "logits_fn", "images", "labels", **self._options)

    def as_attack(self) -> Attack:
        return Attack(self.name, run=self, num_gradients=gradient.NUM_STEPS)

    def warnings(self) -> list[str]:
        warning = (
            f"The attack {self.name} went beyond epsilon or the bounds at {self.num_outside} "
            "images. Those do not count as broken, so its column overstates the robustness."
        )
        return [warning] if self.num_outside else []

    def __call__(
        self, batcher: Batcher, batch: search.AttackBatch, on_progress: Callable[[float], object]
    ) -> tuple[np.ndarray, np.ndarray]:
        ids, size = batch.seeds[:, 1], batcher.sizes[0]
        points = np.array([self._found.get(n, x) for n, x in zip(ids, batch.images, strict=True)])
        robust = ~np.isin(ids, list(self._found))
        new = np.flatnonzero(robust)
        for rows in (new[start : start + size] for start in range(0, len(new), size)):
            part = take(batch, rows)
            attacked = self._attack(batcher.logits_fn, part)
            self.num_outside += int(np.sum(~batcher.map(_is_allowed, (part, attacked))))
            broken = batcher.map(search.is_adversarial, (part, attacked))[0]
            points[rows[broken]], robust[rows[broken]] = attacked[broken], False
            on_progress(len(rows))
        if self.keeps_images:
            self._found.update(zip(ids[~robust], points[~robust], strict=True))
        return points, robust

    def _attack(self, logits_fn: LogitsFn, batch: search.AttackBatch) -> np.ndarray:
        arguments = batch.keys()[0], logits_fn, jnp.array(batch.images), jnp.array(batch.labels)
        with (
            reported_as_user_error(f"The attack {self.name} failed", CONTRACT),
            warnings.catch_warnings(action="ignore", category=UserWarning),  # The model is checked.
        ):
            points = np.array(self._function(*arguments, **self._options), np.float32)
            if points.shape != batch.images.shape:
                raise ValueError(f"it gave the shape {points.shape} for {batch.images.shape}")
        return points


def _is_allowed(logits_fn: LogitsFn, candidates: tuple[search.AttackBatch, Array]) -> Array:
    batch, points = candidates
    return batch.threat.allows(points, batch.images)
