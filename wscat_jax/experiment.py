"""Runs one config in one work directory, from its data to its report."""

import logging
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from wscat_jax import config as configuration
from wscat_jax import files, report, stages
from wscat_jax.assess import Assessment
from wscat_jax.errors import UserError
from wscat_jax.models import Classifier, load_wide_resnet, state_dict
from wscat_jax.workdir import Workdir

log = logging.getLogger(__name__)


def train(config: ConfigDict, root: Path) -> dict[str, Any]:
    """Trains, or resumes, and then evaluates. Returns the results."""
    stages.check_batch_size(config)
    data, workdir = _load(config), Workdir(root)
    with workdir.claim():
        _register(config, workdir, data=data.fingerprint())
        log.info(stages.describe(config, data))
        if not workdir.model.exists():
            _keep(*stages.run(config, data, workdir), workdir)
        return _assess(config, data, workdir)


def evaluate(config: ConfigDict, root: Path) -> dict[str, Any]:
    """Evaluates a finished run. What was measured before is not measured again."""
    data, workdir = _load(config), Workdir(root)
    with workdir.claim():
        if not workdir.model.exists():
            raise UserError(f"Training has not finished in {root}. Run `train` there to resume it.")
        weights = files.read_json(workdir.config).get("weights")
        _register(config, workdir, data=data.fingerprint(), weights=weights)
        return _assess(config, data, workdir)


def audit(config: ConfigDict, root: Path, checkpoint: Path) -> dict[str, Any]:
    """Evaluates a PyTorch WideResNet on the config's data, with the config's normalisation."""
    data, workdir = _load(config), Workdir(root)
    classifier, names = load_wide_resnet(checkpoint, mean=data.mean, std=data.std), data.class_names
    if len(classifier.class_names) != len(names):
        raise UserError(
            f"{checkpoint} has {len(classifier.class_names)} classes, but the data {len(names)}."
        )
    weights = files.fingerprint(state_dict.to_state_dict(classifier.variables).values())
    with workdir.claim():
        _register(config, workdir, data=data.fingerprint(), weights=weights)
        facts = {"method": "external", "device": stages.device_name(), "train_seconds": None}
        _keep(Classifier(classifier.network, classifier.variables, names), facts, workdir)
        return _assess(config, data, workdir)


def stored_config(root: Path) -> ConfigDict:
    path = Workdir(root).config
    if not path.exists():
        raise UserError(f"{root} holds no run: it has no config.json. Start one with --config.")
    return configuration.from_stored(files.read_json(path)["config"])


def _load(config: ConfigDict) -> stages.Data:
    configuration.check(config)
    return stages.load_data(config)


def _register(config: ConfigDict, workdir: Workdir, data: str, weights: str | None = None) -> None:
    """Records what the directory is for, unless it is already for something else.

    `data` and `weights` are fingerprints: of the training images, and of an audited model.
    """
    keys = config.to_dict()
    if workdir.config.exists():
        stored = files.read_json(workdir.config)
        keys["eval"] = stored["config"]["eval"]  # Other settings hold for one evaluation only.
        causes = configuration.differences(stored_config(workdir.root), config)
        if stored["data"] != data:
            causes.append("its training data differs")
        if stored.get("weights") != weights:
            causes.append("its model came from elsewhere")
        if causes:
            raise UserError(
                f"{workdir.root} holds a run with another config: {'; '.join(causes)}. "
                "Choose another --workdir."
            )
    if config.data.path:
        keys["data"]["path"] = str(Path(config.data.path).expanduser().resolve())
    files.write_json(workdir.config, {"config": keys, "data": data, "weights": weights})


def _keep(classifier: Classifier, facts: dict[str, Any], workdir: Workdir) -> None:
    files.write_json(workdir.training, facts)
    state_dict.save_classifier(workdir.model, classifier)  # Last, since it marks the run finished.


def _assess(config: ConfigDict, data: stages.Data, workdir: Workdir) -> dict[str, Any]:
    classifier = state_dict.load_classifier(workdir.model)
    assessment = Assessment(config, data, classifier, workdir)
    results = {
        "method": config.method,
        "seed": config.seed,
        "epsilon": config.epsilon,
        "model": classifier.network.architecture,
        "dataset": config.data.name,
        "num_labeled": len(data.split.labeled) + len(data.split.validation),
        "num_unlabeled": len(data.split.unlabeled),
        **files.read_json(workdir.training),
        "eval": config.eval.to_dict(),
        **assessment.results(),
    }
    files.write_json(workdir.results, results)
    files.write_bytes(workdir.report, report.render(results, assessment.exhibits()).encode())
    return results
