"""When training mirrors the images, if the user has not said."""

import jax.numpy as jnp
import numpy as np
import pytest

from launch import flags
from tests.support import write_encoder
from wscat_jax import config
from wscat_jax.data.dataset import from_arrays
from wscat_jax.pipeline import resolve
from wscat_jax.utils import plugins


def by_halves():
    """Class 1 is brighter on the right, or at the bottom."""

    def logits_fn(x):
        sides = x[:, :, 4:].mean((1, 2, 3)) - x[:, :, :4].mean((1, 2, 3))
        return jnp.outer(
            sides + x[:, 4:].mean((1, 2, 3)) - x[:, :4].mean((1, 2, 3)), np.array([-9, 9])
        )

    return logits_fn


@plugins.scope()
def flips(choices, axis, root, **keys):
    labels = np.arange(60) % 2
    images = np.random.default_rng(0).integers(0, 60, (60, 8, 8))
    images += 190 * (np.arange(8) // 4 == labels[:, None, None])
    images = images if axis == "left and right" else images.swapaxes(1, 2)
    dataset = from_arrays({"x_train": images, "y_train": np.where(np.arange(60) < 50, labels, -1)})
    plugins.trust(keys.values())
    settings = config.freeze(config.update(flags.load_config(choices), {"model": "tiny", **keys}))
    return resolve.for_training(settings, root / "run", dataset).settings.data.flip


def test_only_the_papers_data_and_the_presets_for_photographs_are_mirrored(tmp_path):
    assert not flips("custom:fast", "up and down", tmp_path)
    assert flips("custom", "left and right", tmp_path, **{"data.flip": True})
    assert all(flags.load_config(name).data.flip for name in ("cifar10", "cifar100", "imagenet32"))


@pytest.mark.parametrize("axis", ["up and down", "left and right"])
@pytest.mark.parametrize("kind", ["frozen", "classifier"])
def test_photographs_are_mirrored_unless_that_misleads_the_teacher(kind, axis, tmp_path):
    teacher = write_encoder(tmp_path / "vit") if kind == "frozen" else f"{__name__}:by_halves"
    chosen = flips("custom:pretrained", axis, tmp_path, **{"teacher.model": str(teacher)})
    assert chosen == (axis == "up and down")
    stated = {"teacher.model": str(teacher), "teacher.method": kind}
    assert flips("custom:pretrained", axis, tmp_path, **stated) == chosen
