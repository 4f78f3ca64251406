"""Which config keys a run never reads. Runs that differ only in those are one experiment."""

import functools
import logging
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from wscat_jax import methods
from wscat_jax.methods import METHODS, registry
from wscat_jax.settings import KEYS, ExperimentSettings
from wscat_jax.training.state import loss_settings

LOSS_KEYS = {
    key.field: name
    for name, key in KEYS.items()
    if key.section in ("train", "teacher") and hasattr(methods.Settings, key.field)
}
PSEUDO_LABEL_KEYS = ("train.soft_labels", "train.relabel_rate", "train.pseudo_validation")

log = logging.getLogger(__name__)


def mention(settings: ExperimentSettings, explicit: Collection[str]) -> None:
    """Names the `explicit` keys that change nothing."""
    names = [name for name in find(settings) if name in explicit]
    if names:
        log.warning("With this config, %s does not read %s.", settings.method, ", ".join(names))


def find(settings: ExperimentSettings) -> list[str]:
    """Returns the keys that the run never reads. Its method must be built in, or trusted."""
    method, train = registry.find(settings.method), settings.train
    loss = methods.Settings()
    if settings.method not in METHODS:  # What it reads may depend on the values.
        loss = loss_settings(method, settings)
    teacher = METHODS.get(settings.teacher.method or method.teacher) if method.teacher else None
    read = _fields_read(method, loss, bool(method.teacher and train.soft_labels))
    read |= _fields_read(teacher, methods.Settings()) if teacher else set()
    read |= {"epsilon_ramp"} if train.weight_perturbation else set()
    relabels = method.teacher and train.relabel_rate
    is_read = {
        **{name: field in read for field, name in LOSS_KEYS.items()},
        **dict.fromkeys(PSEUDO_LABEL_KEYS, method.teacher),
        **dict.fromkeys(("teacher.epochs", "teacher.learning_rate"), teacher),
        **dict.fromkeys(
            ("teacher.method", "teacher.model"), method.teacher or train.feature_distillation
        ),
        "train.label_temperature": relabels or (method.teacher and train.soft_labels),
        "train.relabel_threshold": relabels,
        "train.unlabeled_share": method.teacher or method.uses_unlabeled,
        "train.extra_share": settings.data.extra,
    }
    return sorted(name for name, value in is_read.items() if not value)


@functools.cache
def _fields_read(
    method: methods.Method, settings: methods.Settings, is_soft: bool = False
) -> frozenset[str]:
    """Traces the loss around a stand-in for the network. If that fails, all count as read."""
    read: set[str] = set()

    class Watched(methods.Settings):
        def __getattribute__(self, name: str) -> Any:
            read.update(LOSS_KEYS if name == "__dict__" else [name])
            return super().__getattribute__(name)

    def forward(weights: Any, images: jax.Array, statistics: Any = None) -> methods.Pass:
        return methods.Pass(images[:, 0, :, 0], images[:, 0, :, 0], {})

    def loss(key: jax.Array, images: jax.Array) -> None:
        size = images.shape[2]
        params: methods.Params = {
            "model": {},
            "heads": method.init_heads and method.init_heads(key, size),
        }
        state = method.init_state and method.init_state(size, size)
        context = methods.Context(forward, {}, jnp.float32(0), None, state)
        batch = methods.Batch(images, jnp.arange(len(images)), jax.random.split(key, len(images)))
        batch = batch._replace(soft_labels=jnp.eye(len(images), size) if is_soft else None)
        method.loss(Watched(**vars(settings)), context, params, batch)

    try:
        jax.eval_shape(loss, jax.random.key(0), jax.ShapeDtypeStruct((2, 8, 8, 3), jnp.float32))
    except Exception:  # A user's loss may need its real network.
        return frozenset(LOSS_KEYS)
    return frozenset(read)
