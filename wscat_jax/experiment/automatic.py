"""Chooses the keys that a config leaves open, to suit the data's size and the kind of device."""

from typing import Any

import jax
import numpy as np

from wscat_jax.data.prepared import Data
from wscat_jax.models import Network
from wscat_jax.presets import AUTO
from wscat_jax.settings import Settings
from wscat_jax.training import memory
from wscat_jax.utils.plugins import is_plugin

SMALL_TEACHER = "wrn-16-4"


def fill(settings: Settings, data: Data, stored: Settings | None = None) -> Settings:
    """`settings` with no open key. A run that is resumed keeps what it `stored`."""
    values = settings.values()
    if stored is None:
        chosen = _choices(data)
        if settings.teacher.model is AUTO:
            chosen["teacher.model"] = _teacher_model(settings.run.model or chosen["model"])
    else:
        chosen = stored.values()
    return Settings.of({name: chosen[name] if v is AUTO else v for name, v in values.items()})


def _teacher_model(student: str) -> str:
    """The student's network, unless that is a built-in one and `SMALL_TEACHER` is smaller."""

    def num_weights(name: str) -> int:
        return memory.sizes(Network(name, 2, (0.0,) * 3, (1.0,) * 3), (32, 32, 3))[0]

    return student if is_plugin(student) else min(student, SMALL_TEACHER, key=num_weights)


def _choices(data: Data) -> dict[str, Any]:
    height, width, _ = data.dataset.image_shape
    size, devices = len(data.seen_rows), jax.device_count()
    area = max(height * width / 32**2, 0.25)
    if jax.default_backend() == "cpu":  # Sized to end within an hour, where one epoch does.
        model, batch_size, images_seen, most_epochs = "wrn-10-1", 64, 60_000, 30
        test_sizes = (1000, 64, 128)
    else:  # The paper's five million images.
        model = "wrn-28-4" if size >= 20_000 else "wrn-16-4"
        batch_size, images_seen, most_epochs = 128, 5_000_000, 300
        test_sizes = (0, 1000, 512)
    batch_size = max(8, int(min(batch_size, size / 8, 4 * batch_size / area)) // 8 * 8)
    epochs = int(np.clip(round(images_seen / area / size), 1, most_epochs))
    unlabeled_share = len(data.split.unlabeled) / (size - len(data.split.validation))
    return {
        "model": model,
        "data.crop_padding": min(height, width) // 8,
        "teacher.epochs": epochs,
        "train.epochs": epochs,
        "train.batch_size": batch_size + -batch_size % devices,
        "train.unlabeled_share": round(min(unlabeled_share, 0.75), 6),
        "eval.num_images": test_sizes[0],
        "eval.num_slow_images": test_sizes[1],
        "eval.num_report_images": test_sizes[2],
    }
