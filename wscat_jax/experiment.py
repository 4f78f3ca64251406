"""Runs one config in one work directory, from its data to its report."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from wscat_jax import config as configuration
from wscat_jax import files, hosts, prepare, report, stages
from wscat_jax.assess import Assessment
from wscat_jax.data.dataset import Dataset, to_arrays
from wscat_jax.errors import UserError
from wscat_jax.models import Classifier, load_wide_resnet, state_dict
from wscat_jax.prepare import Data
from wscat_jax.tailor import tailor
from wscat_jax.workdir import Workdir

Subject = dict[str, str | None]  # Fingerprints of the training "data", and of audited "weights".

log = logging.getLogger(__name__)


def train(config: ConfigDict, root: Path, dataset: Dataset | None = None) -> dict[str, Any] | None:
    """Trains, or resumes, and then evaluates. Returns the results, on the leading host only.

    A `dataset` takes the place of the config's. It is stored, so that later commands find it.
    """
    workdir = Workdir(root)
    with hosts.together():
        config, data = _load(config, workdir, dataset)
        subject = {"data": data.fingerprint(), "weights": None}
        _check_same_run(config, workdir, subject)
        plan = None if workdir.model.exists() else stages.plan(config, data, workdir)
    with contextlib.ExitStack() as claim:
        with hosts.together():
            if hosts.is_leader():
                claim.enter_context(workdir.claim())
                _register(config, workdir, subject)
                if dataset:
                    files.write_arrays(workdir.data, to_arrays(dataset))
        with hosts.together():
            if not workdir.config.exists():
                raise UserError(f"Every host must see the same {root}. Put it on a shared disk.")
            _check_same_run(config, workdir, subject)
        log.info("%s", prepare.describe(data))
        if plan:
            log.info("%s", stages.describe(plan))
            for warning in data.warnings:
                log.warning("%s", warning)
            classifier, facts = stages.run(plan, data, workdir)
            if hosts.is_leader():
                _keep(classifier, facts, data, workdir)
        hosts.leave()
        return _assess(config, data, workdir) if hosts.is_leader() else None


def evaluate(config: ConfigDict, root: Path) -> dict[str, Any]:
    """Evaluates a finished run. What was measured before is not measured again."""
    workdir = _finished(root)
    config, data = _load(config, workdir)
    with workdir.claim():
        weights = files.read_json(workdir.config).get("weights")
        _register(config, workdir, {"data": data.fingerprint(), "weights": weights})
        return _assess(config, data, workdir)


def audit(config: ConfigDict, root: Path, checkpoint: Path) -> dict[str, Any]:
    """Evaluates a PyTorch WideResNet on the config's data, with the config's normalisation."""
    workdir = Workdir(root)
    config, data = _load(config, workdir)
    classifier, names = load_wide_resnet(checkpoint, mean=data.mean, std=data.std), data.class_names
    if len(classifier.class_names) != len(names):
        raise UserError(
            f"{checkpoint} has {len(classifier.class_names)} classes, but the data {len(names)}."
        )
    weights = files.fingerprint(state_dict.to_state_dict(classifier.variables).values())
    with workdir.claim():
        _register(config, workdir, {"data": data.fingerprint(), "weights": weights})
        facts = {"method": "external", "device": stages.device_name(), "train_seconds": None}
        _keep(classifier, facts, data, workdir)
        return _assess(config, data, workdir)


def stored_config(root: Path) -> ConfigDict:
    path = Workdir(root).config
    if not path.exists():
        raise UserError(f"{root} holds no run: it has no config.json.")
    return configuration.from_stored(files.read_json(path)["config"])


def stored_model(root: Path) -> Classifier:
    classifier = state_dict.load_classifier(_finished(root).model)
    if classifier.image_shape:
        return classifier
    # A model file need not state the images' shape. Then the run's data does.
    shape = prepare.load_data(stored_config(root)).dataset.image_shape
    return dataclasses.replace(classifier, image_shape=shape)


def _finished(root: Path) -> Workdir:
    stored_config(root)
    if not Workdir(root).model.exists():
        raise UserError(f"Training has not finished in {root}. Run `train` there to resume it.")
    return Workdir(root)


def _load(
    config: ConfigDict, workdir: Workdir, dataset: Dataset | None = None
) -> tuple[ConfigDict, Data]:
    configuration.check(config)
    stored = stored_config(workdir.root) if workdir.config.exists() else None
    data = prepare.load_data(config, dataset)
    config = tailor(config, data, stored)
    for key in ("path", "pseudo_labels"):  # So that they hold from any folder.
        config.data[key] = config.data[key] and str(files.user_path(config.data[key]).resolve())
    return config, data


def _check_same_run(config: ConfigDict, workdir: Workdir, subject: Subject) -> None:
    """Refuses a directory that is already for something else."""
    if not workdir.config.exists():
        return
    stored = files.read_json(workdir.config)
    causes = configuration.differences(stored_config(workdir.root), config)
    if stored["data"] != subject["data"]:
        causes.append("its training data differs")
    if stored.get("weights") != subject["weights"]:
        causes.append("its model came from elsewhere")
    if causes:
        raise UserError(
            f"{workdir.root} holds a run with another config: {'; '.join(causes)}. "
            "Choose another --workdir."
        )


def _register(config: ConfigDict, workdir: Workdir, subject: Subject) -> None:
    """Records what the claimed directory is for."""
    _check_same_run(config, workdir, subject)
    keys = config.to_dict()
    if workdir.config.exists():  # Other evaluation settings hold for this evaluation only.
        keys["eval"] = files.read_json(workdir.config)["config"]["eval"]
    files.write_json(workdir.config, {"config": keys, **subject})


def _keep(classifier: Classifier, facts: dict[str, Any], data: Data, workdir: Workdir) -> None:
    files.write_json(workdir.training, facts)
    named = dataclasses.replace(
        classifier, class_names=data.class_names, image_shape=data.dataset.image_shape
    )
    files.write_bytes(workdir.model, state_dict.to_safetensors(named))  # It marks the run finished.


def _assess(config: ConfigDict, data: Data, workdir: Workdir) -> dict[str, Any]:
    classifier = state_dict.load_classifier(workdir.model)
    assessment = Assessment(config, data, classifier, workdir)
    training, measured = files.read_json(workdir.training), assessment.results()
    results = {
        "method": config.method,
        "seed": config.seed,
        "epsilon": config.epsilon,
        "model": classifier.network.architecture,
        "dataset": config.data.name,
        "num_labeled": len(data.split.labeled) + len(data.split.validation),
        "num_unlabeled": len(data.split.unlabeled),
        **training,
        "eval": config.eval.to_dict(),
        **measured,
        "warnings": [*data.warnings, *training.get("warnings", ()), *measured["warnings"]],
    }
    files.write_json(workdir.results, results)
    files.write_bytes(workdir.report, report.render(results, assessment.exhibits()).encode())
    return results
