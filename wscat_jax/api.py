"""Training and loading from Python. `wscat_jax` offers both functions under its own name."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from wscat_jax import config as configuration
from wscat_jax import experiment, files, presets, progress
from wscat_jax.data.dataset import from_arrays
from wscat_jax.models import Classifier
from wscat_jax.workdir import Workdir


def fit(
    x_train: ArrayLike,
    y_train: ArrayLike,
    x_test: ArrayLike | None = None,
    y_test: ArrayLike | None = None,
    *,
    workdir: str | os.PathLike[str],
    class_names: Sequence[str] | None = None,
    preset: str = "",
    settings: Mapping[str, Any] | None = None,
) -> Classifier:
    """Does for arrays what `wscat train --config=custom` does for files, and returns the model.

    Called again, it resumes. What it chose is printed, unless logging has been set up.

    Args:
        x_train: [N, H, W, C] or [N, H, W], as integers in 0..255 or floats in [0, 1].
        y_train: class numbers [N], with -1 for an unlabelled image.
        x_test: like `x_train`. By default, some labelled images are held out to test on.
        y_test: class numbers.
        workdir: gets the checkpoints, `results.json`, `report.html` and a copy of the arrays.
        class_names: one for each class number.
        preset: what follows the colon in --config, such as "fast" or "trades".
        settings: config keys, such as `{"epsilon": 4 / 255, "train.epochs": 20}`.
    """
    given = {"x_test": x_test, "y_test": y_test, "class_names": class_names}
    optional = {name: value for name, value in given.items() if value is not None}
    dataset = from_arrays({"x_train": x_train, "y_train": y_train, **optional})
    root, config = files.user_path(workdir), configuration.defaults()
    presets.own_data(config)
    configuration.choose(config, preset)
    configuration.update(config, {**(settings or {}), "data.path": str(Workdir(root).data)})
    if not progress.log.hasHandlers():
        progress.show_messages()
    experiment.train(config, root, dataset)
    return load(root)


def load(workdir: str | os.PathLike[str]) -> Classifier:
    """The model of a finished run: a `logits_fn`, with `class_names` and `image_shape`."""
    return experiment.stored_model(files.user_path(workdir))
