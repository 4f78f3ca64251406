"""Reads what a work directory holds into typed values, without changing it."""

import dataclasses
import logging
import shlex
from typing import Any

from wscat_jax.data.hashes import SeenImages
from wscat_jax.data.prepared import Data
from wscat_jax.experiment import legacy
from wscat_jax.experiment.workdir import StoredConfig, Workdir
from wscat_jax.models import Classifier, hub, model_file
from wscat_jax.results import ImageSet, ModelProfile, Results, RunInfo
from wscat_jax.utils import files, plugins
from wscat_jax.utils.errors import UserError

OUTCOME_PREFIX, PROFILE_PREFIX = "correct_", "profile_"

log = logging.getLogger(__name__)


def read_config(workdir: Workdir) -> StoredConfig:
    if not workdir.config.exists():
        raise UserError(
            f"{workdir.root} holds no run: it has no config.json. Start one with `train` and "
            "--config."
        )
    return legacy.upgrade_config(files.read_json(workdir.config))


def check_finished(workdir: Workdir) -> None:
    source = read_config(workdir).weights
    if source and not workdir.model.exists():
        raise UserError(
            f"{workdir.root} holds only the results of a model that lies elsewhere. To evaluate "
            f"that again, add --model={shlex.quote(source)}."
        )
    if not workdir.model.exists():
        raise UserError(f"Training has not finished in {workdir.root}. Run `train` to resume it.")


def read_model(workdir: Workdir, model: Any = None) -> Classifier:
    """The model of a finished run. A user's own network needs its factory, or that one's name."""
    check_finished(workdir)
    name, root = model_file.architecture(workdir.model), workdir.root
    given = plugins.name_of(model) if callable(model) else model or name
    if hub.absolute(given) != name and not (plugins.is_plugin(name) and plugins.is_plugin(given)):
        raise UserError(f"The model of {root} is {name}, not {given}.")
    if model and plugins.is_plugin(name):
        if given != name:  # It may have moved, from a notebook to a module, say.
            log.warning("%s was trained as %s. Be sure that %s is the same.", root, name, given)
        plugins.trust([model])
        plugins.trust(objects={name: model if callable(model) else plugins.load("model", model)})
    return legacy.with_image_shape(model_file.read(workdir.model), read_config(workdir))


def read_run_info(workdir: Workdir) -> RunInfo:
    stored = files.read_json(workdir.training)
    return RunInfo.from_dict(legacy.upgrade_run_info(stored, workdir, read_config(workdir)))


def read_seen_images(workdir: Workdir, data: Data | None = None) -> SeenImages:
    """`data` is the run's own, if it has been loaded."""
    if workdir.seen_images.exists():
        return SeenImages._make(map(files.read_arrays(workdir.seen_images).get, SeenImages._fields))
    return legacy.seen_images(workdir, data)


def read_results(workdir: Workdir) -> Results:
    """The results without their outcomes. Those of a model that has been replaced are refused."""
    results, own = _read_results(workdir), workdir.own
    is_nested = workdir.results != own.results and own.results.exists()
    if is_nested and results.identity.model != _read_results(own).identity.model:
        raise UserError(
            f"{workdir.results} and {own.results} are of different models. Run `wscat evaluate "
            f"--workdir={own.root}` again, with and without --epsilon={results.epsilon!r}."
        )
    return results


def with_outcomes(results: Results, workdir: Workdir) -> Results:
    if workdir.outcomes.exists():
        arrays = files.read_arrays(workdir.outcomes)
        shape = tuple(arrays["image_shape"])
        images = ImageSet(arrays["images"], arrays["labels"], shape, arrays.get("originals"))
        parts = [arrays.get(PROFILE_PREFIX + name) for name in ModelProfile._fields]
        if parts[0] is not None:
            results = dataclasses.replace(results, profile=ModelProfile._make(parts))
        columns = (name for name in arrays if name.startswith(OUTCOME_PREFIX))
        outcomes = {name.removeprefix(OUTCOME_PREFIX): arrays[name] for name in columns}
    else:
        images, outcomes = legacy.outcomes(results, workdir, read_config(workdir))
    return dataclasses.replace(results, image_set=images, outcomes=outcomes)


def _read_results(workdir: Workdir) -> Results:
    stored = files.read_json(workdir.results)
    return Results.from_dict(legacy.upgrade_results(stored, workdir, read_config(workdir)))
