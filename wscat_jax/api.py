"""Trains and loads models from Python, as `wscat_jax.fit` and `wscat_jax.load`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from wscat_jax import config, presets
from wscat_jax.data.dataset import from_arrays
from wscat_jax.models import Classifier
from wscat_jax.models.custom_model import Factory
from wscat_jax.pipeline.request import Request, to_settings
from wscat_jax.pipeline.train import train_and_evaluate
from wscat_jax.utils import files, plugins, progress
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir


@plugins.scope()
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
    model: Factory | str | None = None,
) -> Classifier:
    """Trains a robust classifier on arrays, evaluates it, and returns it.

    This is `wscat train --config=custom` for arrays in place of files. A second call with the same
    `workdir` resumes. The settings that are chosen from the data are printed, unless the caller has
    set up logging.

    Args:
        x_train: [N, H, W, C] or [N, H, W], as integers in 0..255 or floats in [0, 1].
        y_train: class numbers [N], with -1 for an unlabelled image.
        x_test: like `x_train`. By default, some labelled images are held out to test on.
        y_test: the class numbers of `x_test`.
        workdir: gets the checkpoints, `results.json`, `report.html` and a copy of the arrays.
        class_names: a name for each class number.
        preset: a preset or a method, as after the colon in --config: "fast" or "trades", say.
        settings: config keys, such as `{"epsilon": 4 / 255, "train.epochs": 20}`.
        model: the network, for teacher and student: a name as in the config, or a function
            `factory(num_classes)` that gives a linen module. `module(images, train=...)` takes
            normalised images [B, H, W, C], and returns `(logits, features)`.
    """
    arrays: dict[str, Any] = {"x_train": x_train, "y_train": y_train}
    if x_test is not None:
        arrays["x_test"] = x_test
    if y_test is not None:
        arrays["y_test"] = y_test
    if class_names is not None:
        arrays["class_names"] = class_names

    root = files.run_path(workdir)
    request = Request(_custom_config(preset), _stated_keys(settings or {}, model, root))
    if callable(model):
        plugins.trust(objects={request.flags["model"]: model})
    if not progress.log.hasHandlers():
        progress.show_messages()
    run_settings = to_settings(request, root)
    train_and_evaluate(run_settings, root, from_arrays(arrays, run_settings.data.layout))
    return load(root, model=model or run_settings.model)


@plugins.scope()
def load(workdir: str | os.PathLike[str], *, model: Factory | str | None = None) -> Classifier:
    """Returns the model of a finished run: a `logits_fn`, with `class_names` and `image_shape`.

    Args:
        workdir: the run's work directory or, for the model of the last epoch, its `last-epoch/`.
        model: if the run trained a network of your own, that network's factory, or its name as
            package.module:factory. Opening a run imports no code by itself.
    """
    return open_run(Workdir(files.run_path(workdir))).model(model)


def _custom_config(preset: str) -> config.Config:
    """Returns the config that --config=custom:PRESET names."""
    custom = config.defaults()
    presets.own_data(custom)
    custom.stated.clear()  # These values are the config's own, so a preset may override them.
    config.choose(custom, preset)
    return custom


def _stated_keys(
    settings: Mapping[str, Any], model: Factory | str | None, root: Path
) -> dict[str, Any]:
    """Returns the config keys that a call of `fit` states, by their names with dots.

    These are the caller's `settings`, the name of the `model`, and the path in the work directory
    `root` where the arrays are kept.
    """
    stated = config.with_dots(settings) | {"data.path": str(Workdir(root).data)}
    if model is not None:
        if stated.get("model") is not None:
            raise UserError("The model is given twice: as `model`, and in `settings`. Keep one.")
        stated["model"] = plugins.name_of(model) if callable(model) else model
    return stated
