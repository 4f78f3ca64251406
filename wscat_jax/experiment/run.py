"""Runs one config in one work directory, from its data to its report.

Each function takes the `plugins` that its caller has named, and imports no others.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from wscat_jax import config, presets, report
from wscat_jax.data.dataset import Dataset, to_arrays
from wscat_jax.data.prepared import Data, prepare
from wscat_jax.evaluation.results import Evaluation
from wscat_jax.experiment import automatic, plan
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.models import Classifier, load_wide_resnet, model_file, state_dict
from wscat_jax.settings import Settings, differences, shapes_training
from wscat_jax.training import devices, history
from wscat_jax.utils import files, hosts
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.plugins import Plugins, is_plugin, name_of

log = logging.getLogger(__name__)


class _Run:
    """A config with its data loaded and its open keys chosen, and the directory that it is for."""

    def __init__(
        self, settings: Settings, root: Path, plugins: Plugins, dataset: Dataset | None = None
    ) -> None:
        self.workdir, self.plugins = Workdir(root), plugins
        needed = ["model"] if self.workdir.model.exists() else config.PLUGIN_KEYS
        plugins.require({key: settings.values()[key] for key in needed})
        stored = stored_settings(root, plugins) if self.workdir.config.exists() else None
        settings = presets.as_begun(settings, stored) if stored else settings
        self.data = prepare(settings.data, settings.run.seed, dataset)
        self.settings = _with_absolute_paths(automatic.fill(settings, self.data, stored))

    def check_same(self, weights: str | None) -> None:
        """Refuses a directory that is for something else. `weights` are an audit's fingerprint."""
        if not self.workdir.config.exists():
            return
        stored = self.workdir.read_config()
        before = stored_settings(self.workdir.root, self.plugins)
        causes = differences(before.values(), self.settings.values())
        if stored["data"] != self.data.fingerprint:
            causes.append("its training data differs")
        if stored.get("weights") != weights:
            causes.append("its model came from elsewhere")
        if causes:
            root = self.workdir.root
            when = "" if self.workdir.model.exists() else " once it has finished"
            raise UserError(
                f"{root} holds a run with another config: {'; '.join(causes)}. Choose another "
                f"--workdir. To go on from its weights{when}, add --config.train.start_from={root}."
            )

    def _check_alike(self) -> None:
        """Hosts that differ would wait for each other in different programs."""
        shaping = {name: v for name, v in self.settings.values().items() if shapes_training(name)}
        stated = repr((shaping, self.settings.eval, self.data.fingerprint))
        if len(set(map(str, hosts.exchange(np.array(stated))))) > 1:
            raise UserError("The hosts differ in their config or data. Give all the same command.")

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """The leader keeps other runs out, on behalf of all hosts."""
        self._check_alike()
        with contextlib.ExitStack() as stack:
            with hosts.together():
                if hosts.is_leader():
                    stack.enter_context(self.workdir.claim())
            yield

    def register(self, weights: str | None) -> None:
        """Records what the claimed directory is for, and checks that every host sees that."""
        with hosts.together():
            if hosts.is_leader():
                self._record(weights)
        with hosts.together():
            files.look_again(root := self.workdir.root)
            if not self.workdir.config.exists():
                raise UserError(f"Every host must see the same {root}. Put it on a shared disk.")
            self.check_same(weights)

    def _record(self, weights: str | None) -> None:
        self.check_same(weights)
        keys = config.as_stored(self.settings)
        if self.workdir.config.exists():  # Other evaluation settings hold for this evaluation only.
            keys["eval"] = self.workdir.read_config()["config"]["eval"]
        subject = {"data": self.data.fingerprint, "weights": weights}
        files.write_json(self.workdir.config, {"config": keys, **subject})

    def keep(self, classifier: Classifier, facts: dict[str, Any]) -> None:
        """Stores the model, which marks the run as finished."""
        named = dataclasses.replace(
            classifier, class_names=self.data.class_names, image_shape=self.data.dataset.image_shape
        )
        with hosts.together():
            if hosts.is_leader():
                files.write_json(self.workdir.training, facts)
                files.write_bytes(self.workdir.model, model_file.to_bytes(named))
        files.look_again(self.workdir.root)


def train(
    settings: Settings, root: Path, plugins: Plugins, dataset: Dataset | None = None
) -> dict[str, Any] | None:
    """Trains, or resumes, and then evaluates. Returns the results, on the leading host only.

    A `dataset` takes the place of the config's. It is stored, so that later commands find it.
    """
    with hosts.together():
        run = _Run(settings, root, plugins, dataset)
        data, workdir = run.data, run.workdir
        run.check_same(None)
        left = None if workdir.model.exists() else plan.make(run.settings, data, workdir, plugins)
    with run.claim():
        log.info("%s", data.describe())
        if left:
            log.info("%s", left.describe())
            for warning in data.leak_warnings:
                log.warning("%s", warning)
        # A step that proves too large is refused before the directory is tied to its config.
        timed = plan.rehearse(left, data) if left else []
        run.register(None)
        if dataset and hosts.is_leader():
            files.update_arrays(workdir.data, to_arrays(dataset))
        if left:
            run.keep(*plan.follow(left, timed, data, workdir))
        return _publish(run.settings, data, workdir, plugins)


def evaluate(settings: Settings, root: Path, plugins: Plugins) -> dict[str, Any] | None:
    """Evaluates a finished run. What was measured before is not measured again."""
    with hosts.together():
        Workdir(root).check_finished()
        run = _Run(settings, root, plugins)
    with run.claim():
        run.register(run.workdir.read_config().get("weights"))
        return _publish(run.settings, run.data, run.workdir, plugins)


def audit(
    settings: Settings, root: Path, plugins: Plugins, checkpoint: Path
) -> dict[str, Any] | None:
    """Evaluates a PyTorch WideResNet on the config's data, with the config's normalisation."""
    run = _Run(settings, root, plugins)
    (mean, std), names = run.data.normalisation, run.data.class_names
    classifier = load_wide_resnet(checkpoint, mean=mean, std=std)
    if len(classifier.class_names) != len(names):
        raise UserError(
            f"{checkpoint} has {len(classifier.class_names)} classes, but the data {len(names)}."
        )
    with run.claim():
        run.register(files.fingerprint(state_dict.to_state_dict(classifier.variables).values()))
        facts = {"method": "external", "device": devices.describe(), "train_seconds": None}
        run.keep(classifier, facts)
        return _publish(run.settings, run.data, run.workdir, plugins)


def stored_settings(root: Path, plugins: Plugins | None = None) -> Settings:
    stored = config.from_stored(Workdir(root).read_config()["config"])
    return config.freeze(stored, plugins or Plugins())


def stored_model(root: Path, model: Any = None) -> Classifier:
    """The model of a finished run. A user's own network needs its factory, or that one's name."""
    workdir = Workdir(root)
    workdir.check_finished()
    name, plugins = model_file.architecture(workdir.model), Plugins()
    given = name_of(model) if callable(model) else model or name
    if given != name and not (is_plugin(name) and is_plugin(given)):
        raise UserError(f"The model of {root} is {name}, not {given}.")
    if model and is_plugin(name):
        if given != name:  # It may have moved, from a notebook to a module, say.
            log.warning("%s was trained as %s. Be sure that %s is the same.", root, name, given)
        factory = model if callable(model) else Plugins([model]).find("model", model)
        plugins = Plugins(objects={name: factory})
    classifier = model_file.read(workdir.model, plugins)
    if classifier.image_shape:
        return classifier
    # A model file need not state the images' shape. Then the run's data does.
    settings = stored_settings(root)
    shape = prepare(settings.data, settings.run.seed).dataset.image_shape
    return dataclasses.replace(classifier, image_shape=shape)


def _with_absolute_paths(settings: Settings) -> Settings:
    """So that they hold from any folder."""
    values = settings.values()
    for name in ("data.path", "data.labels", "data.pseudo_labels", "train.start_from"):
        values[name] = values[name] and str(files.absolute(files.run_path(values[name])))
    return Settings.of(values)


def _publish(
    settings: Settings, data: Data, workdir: Workdir, plugins: Plugins
) -> dict[str, Any] | None:
    """All hosts attack the stored model. The leader writes the results and the report."""
    classifier, loss = model_file.read(workdir.model, plugins), settings.loss
    evaluation = Evaluation(
        classifier,
        data,
        settings.eval,
        workdir.evaluation,
        epsilon=loss.epsilon,
        seed=settings.run.seed,
    )
    training, measured = files.read_json(workdir.training), evaluation.accuracies()
    curve = evaluation.epsilon_curve()
    if not hosts.is_leader():
        return None
    warnings = [*evaluation.leak_warnings(), *training.get("warnings", ()), *measured["warnings"]]
    results = {
        "method": settings.run.method,
        "seed": settings.run.seed,
        "epsilon": loss.epsilon,
        "model": classifier.network.architecture,
        "dataset": settings.data.name,
        "num_labeled": len(data.split.labeled) + len(data.split.validation),
        "num_unlabeled": len(data.split.unlabeled),
        **training,
        "eval": dataclasses.asdict(settings.eval),
        **measured,
        "epsilon_curve": curve,
        "theory": evaluation.theory(loss.beta, loss.temperature),
        "warnings": warnings,
    }
    epochs = history.read(workdir.history)
    results["verdict"] = report.verdict(results, defended=any("val_cw" in e for e in epochs))
    files.write_json(workdir.results, results)
    pseudo = files.read_arrays(workdir.pseudo_labels) if workdir.pseudo_labels.exists() else {}
    page = report.render(results, evaluation.exhibits(), epochs, pseudo.get("probabilities"))
    files.write_bytes(workdir.report, page.encode())
    return results
