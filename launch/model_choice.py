"""Loads the model that a command's flags name: a run's own, or an external one."""

from pathlib import Path

from wscat_jax.models import Classifier
from wscat_jax.pipeline import audit, resolve
from wscat_jax.pipeline.evaluated_model import EvaluatedModel
from wscat_jax.runtime import hosts
from wscat_jax.settings import ExperimentSettings
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir

from . import process


def model_to_evaluate(
    settings: ExperimentSettings, root: Path, source: str | None, checkpoint: Path | None
) -> EvaluatedModel:
    """Returns the external model that a flag names, or else the model of the run in `root`.

    Args:
        settings: the evaluation's settings.
        root: the work directory.
        source: the value of --model, which may name code of the user's own.
        checkpoint: the value of --checkpoint.
    """
    if source:
        process.allow_import(source)
        return audit.of_model(settings, root, source)
    if checkpoint:
        return audit.of_checkpoint(settings, root, checkpoint)
    with hosts.together():
        return EvaluatedModel.of_finished_run(resolve.for_evaluation(settings, root))


def trained_model(root: Path, network: str | None) -> Classifier:
    """Returns the model of the finished run in `root`.

    Args:
        root: the work directory.
        network: the value of --config.model, which a network of the user's own needs.
    """
    process.allow_import(network)
    return open_run(Workdir(root)).model(network)
