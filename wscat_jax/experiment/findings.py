"""What is measured of a finished run and stored in it: its results, outcomes and report."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from wscat_jax import report
from wscat_jax.data.prepared import Data
from wscat_jax.evaluation.ledger import Ledger
from wscat_jax.evaluation.results import Evaluation, conditions, subject
from wscat_jax.evaluation.scores import MEAN_OF, accuracies
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.methods import registry
from wscat_jax.models import Classifier, model_file
from wscat_jax.settings import Settings
from wscat_jax.training import history
from wscat_jax.utils import files, hosts
from wscat_jax.utils.plugins import Plugins


def evaluation_of(
    classifier: Classifier,
    settings: Settings,
    data: Data,
    workdir: Workdir,
    epsilon: float | None = None,
    *,
    read_only: bool = False,
) -> Evaluation:
    """At the run's own ε, unless another is given."""
    epsilon, seed = settings.loss.epsilon if epsilon is None else epsilon, settings.run.seed
    keeper = Workdir(workdir.root) if epsilon == settings.loss.epsilon else workdir

    def of_last_results() -> str | None:
        last = files.read_json(keeper.results) if keeper.results.exists() else None
        return conditions(classifier, last["epsilon"], last["seed"]) if last else None

    keys = subject(classifier, data), conditions(classifier, epsilon, seed)
    ledger = Ledger(keeper.evaluation, *keys, of_last_results, read_only=read_only)

    def keep_partial(survivors: np.ndarray) -> None:
        if hosts.is_leader() and not read_only:
            figures = accuracies({"autoattack": survivors})
            files.write_json(workdir.partial_results, {"seed": seed, "epsilon": epsilon, **figures})

    return Evaluation(
        classifier,
        data,
        settings.eval,
        ledger,
        epsilon=epsilon,
        seed=seed,
        on_autoattack=keep_partial,
    )


def has_same_test(data: Data, workdir: Workdir, plugins: Plugins) -> bool:
    """Whether the test images are those that the run has had. Format 1 says so in its ledger."""
    if stored := workdir.read_config().get("test"):
        return stored == data.test_fingerprint
    saved = files.read_arrays(workdir.evaluation) if workdir.evaluation.exists() else {}
    return bool(saved.get("subject") == subject(model_file.read(workdir.model, plugins), data))


def counts(data: Data) -> dict[str, int]:
    split = data.split
    return {
        "num_labeled": len(split.labeled) + len(split.validation),
        "num_unlabeled": len(split.unlabeled),
    }


def publish(
    settings: Settings,
    data: Data,
    root: Path,
    plugins: Plugins,
    epsilon: float | None = None,
    adversarial: Path | None = None,
) -> dict[str, Any] | None:
    """All hosts attack the stored model. The leader writes the results and the report."""
    workdir, loss = Workdir(root, epsilon), settings.loss
    classifier, training = model_file.read(workdir.model, plugins), _training(data, Workdir(root))
    epochs = history.read(workdir.history)
    pseudo = files.read_arrays(workdir.pseudo_labels) if workdir.pseudo_labels.exists() else {}
    if hosts.is_leader():
        workdir.findings.mkdir(exist_ok=True)
    evaluation = evaluation_of(classifier, settings, data, workdir, epsilon)
    measured, curve = evaluation.accuracies(), evaluation.epsilon_curve()
    images = evaluation.adversarial() if adversarial else {}
    if not hosts.is_leader():
        return None
    results = {
        "method": settings.run.method,
        "seed": settings.run.seed,
        "epsilon": loss.epsilon if epsilon is None else epsilon,
        **({} if epsilon is None else {"own_epsilon": loss.epsilon}),
        "model": classifier.network.architecture,
        "dataset": settings.data.name,
        **training,
        "eval": dataclasses.asdict(settings.eval),
        **measured,
        "epsilon_curve": curve,
        "theory": evaluation.theory(loss.beta, loss.temperature),
        "warnings": [
            *evaluation.data_warnings(),
            *(_teacher_warnings(settings) if pseudo else ()),
            *training.get("warnings", ()),
            *measured["warnings"],
        ],
    }
    if workdir.is_in_file_order() and workdir.results.exists():
        _keep_mean(results, files.read_json(workdir.results))
    results["verdict"] = report.verdict(results, defended=any("val_cw" in e for e in epochs))
    page = report.render(results, evaluation.exhibits(), epochs, pseudo.get("probabilities"))
    files.write_bytes(workdir.report, page.encode())
    evaluation.record().save(workdir.outcomes)
    files.write_json(workdir.results, results)  # Last, since a sweep takes it to mean finished.
    workdir.partial_results.unlink(missing_ok=True)
    if adversarial:
        files.write_arrays(adversarial, images)
    return results


def _training(data: Data, workdir: Workdir) -> dict[str, Any]:
    """The facts of training. The data may have grown since, and format 1 has no counts here."""
    facts, known = files.read_json(workdir.training), counts(data)
    if workdir.read_config()["data"] != data.fingerprint and workdir.results.exists():
        last = files.read_json(workdir.results)
        known = {name: last[name] for name in known}
    return known | facts


def _keep_mean(results: dict[str, Any], last: dict[str, Any]) -> None:
    """Format 1 took the Mean of columns of unlike sizes. It stays on record while they do."""

    def parts(one: dict[str, Any]) -> list[Any]:
        return [one[key].get(name) for key in ("accuracy", "num_images") for name in MEAN_OF]

    if "mean" in last["accuracy"] and parts(last) == parts(results):
        for key in ("accuracy", "interval"):
            results[key]["mean"] = last[key]["mean"]


def _teacher_warnings(settings: Settings) -> list[str]:
    method, teacher = settings.run.method, settings.teacher.method
    own = registry.METHODS[method].teacher if method in registry.DEFINED_BY_TEACHER else teacher
    warning = f"This is not the published {method}, whose teacher is {own}: here it is {teacher}."
    return [warning] if teacher not in ("", own) else []
