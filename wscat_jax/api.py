"""Training and loading from Python. `wscat_jax` offers both functions under its own name."""

import os
from collections.abc import Mapping, Sequence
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
        model: the network, for teacher and student: a name as in the config, or a function
            `factory(num_classes)` that gives a linen module. `module(images, train=...)` takes
            normalised images [B, H, W, C], and returns `(logits, features)`.
    """
    given = {"x_test": x_test, "y_test": y_test, "class_names": class_names}
    optional = {name: value for name, value in given.items() if value is not None}
    dataset = from_arrays({"x_train": x_train, "y_train": y_train, **optional})
    root, custom = files.run_path(workdir), config.defaults()
    presets.own_data(custom)
    custom.stated.clear()
    config.choose(custom, preset)
    stated = config.with_dots(settings or {}) | {"data.path": str(Workdir(root).data)}
    if model is not None:
        if stated.get("model") is not None:
            raise UserError("The model is given twice: as `model`, and in `settings`. Keep one.")
        stated["model"] = plugins.name_of(model) if callable(model) else model
    if callable(model):
        plugins.trust(objects={stated["model"]: model})
    if not progress.log.hasHandlers():
        progress.show_messages()
    frozen = to_settings(Request(custom, stated), root)
    train_and_evaluate(frozen, root, dataset)
    return load(root, model=model or frozen.model)


@plugins.scope()
def load(workdir: str | os.PathLike[str], *, model: Factory | str | None = None) -> Classifier:
    """The model of a finished run: a `logits_fn`, with `class_names` and `image_shape`.

    Opening a run imports nothing by itself. If it trained a network of your own, give that one's
    factory, or its package.module:factory, as `model`.
    """
    return open_run(Workdir(files.run_path(workdir))).model(model)
