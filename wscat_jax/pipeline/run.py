"""A run that is ready to start: a config with every key chosen, its data and its work directory."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from wscat_jax.attacks.threat import Threat
from wscat_jax.data import label_record
from wscat_jax.data.hashes import SeenImages
from wscat_jax.data.prepared import Data
from wscat_jax.external.loading import ExternalModel
from wscat_jax.models import Classifier, model_file, source
from wscat_jax.report.text import as_csv
from wscat_jax.results import RunInfo
from wscat_jax.runtime import hosts
from wscat_jax.settings import ExperimentSettings, differences, shapes_training
from wscat_jax.utils import files, io_errors
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir
from wscat_jax.workdir.stored_config import StoredConfig

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    """A run whose keys are all chosen and whose data is loaded. The module `resolve` makes it.

    Attributes:
        workdir: the paths of the run's files, which need not exist yet.
        settings: the value of every config key for this command.
        data: the images, split for this run.
        config: what `config.json` holds, or will hold once the run is registered.
        teacher: the external model that teaches, if it had to be loaded to learn the run's classes.
        is_audit: whether this very command loads an external model to evaluate. Its settings then
            replace the stored ones, since they say how to read that model.
    """

    workdir: Workdir
    settings: ExperimentSettings
    data: Data
    config: StoredConfig
    teacher: ExternalModel | None = None
    is_audit: bool = False

    @property
    def threat(self) -> Threat:
        """The radius and the norm that the run's settings give to the attacks."""
        return Threat(self.settings.epsilon, norm=self.settings.norm)

    def source(self, name: str, *, is_trained: bool = False) -> source.Source:
        """Returns where the model of that name comes from, at the revision that the run began with.

        Args:
            name: a model's name, as the config gives it.
            is_trained: whether only a trained model can be meant, even by a built-in name.
        """
        return source.parse(name, self.config.revisions, is_trained=is_trained)

    def with_config_fields(self, **fields: Any) -> "Run":
        """Returns a copy of the run with these fields of its `config` replaced. It writes nothing.

        Args:
            **fields: new values for fields of `StoredConfig`.
        """
        return dataclasses.replace(self, config=self.config._replace(**fields))

    def check_same(self) -> None:
        """Refuses a work directory that holds a run with another config, data or model."""
        if not self.workdir.config.exists():
            return
        stored = open_run(self.workdir).config
        causes = []
        is_repeated_audit = self.is_audit and stored.weights  # Its new settings replace the old.
        if not is_repeated_audit:
            causes += self._training_differences(stored)
        if stored.weights != self.config.weights:
            causes.append("its model came from elsewhere")
        if causes:
            raise UserError(
                f"{self.workdir.root} holds a run with another config: {'; '.join(causes)}. Choose "
                f"another --workdir. {self._advice_on_conflict(stored, causes)}"
            )

    def _training_differences(self, stored: StoredConfig) -> list[str]:
        """Returns a phrase for each key or input by which this run differs from the stored one."""
        causes = differences(stored.settings.values(), self.settings.values())
        if stored.data != self.config.data or stored.extra != self.config.extra:
            causes.append("its training data differs")
        for key, fingerprint in stored.inputs.items():
            if self.config.inputs.get(key) != fingerprint:
                causes.append(f"the file or run that {key} names has changed")
        return causes

    def _advice_on_conflict(self, stored: StoredConfig, causes: list[str]) -> str:
        """Returns what a user may do whose work directory holds another run, for these causes."""
        is_finished = self.workdir.model.exists() or bool(stored.weights)
        start_flag = f"--config.train.start_from={self.workdir.root}"
        if self.config.weights:
            advice = "Each external model needs a work directory of its own."
        elif is_finished:
            advice = f"To go on from its weights, add {start_flag}."
        else:
            advice = f"To go on from its weights once it has finished, add {start_flag}."
        is_same_model = stored.weights == self.config.weights
        has_other_epsilon = stored.settings.epsilon != self.settings.epsilon
        if is_finished and is_same_model and has_other_epsilon and len(causes) == 1:
            advice += " To attack it at another radius, use evaluate --epsilon."
        return advice

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keeps other runs out of the work directory during the `with` block.

        Every host must call it. The leader takes the lock on behalf of all, after a check that all
        have the same config and data.
        """
        self._check_hosts_agree()
        with contextlib.ExitStack() as stack:
            with hosts.together():
                if hosts.is_leader():
                    stack.enter_context(self.workdir.lock())
            yield

    def _check_hosts_agree(self) -> None:
        """Refuses hosts that differ in their settings of training or evaluation, or in data."""
        values = self.settings.values()
        training_keys = {name: value for name, value in values.items() if shapes_training(name)}
        description = repr((training_keys, self.settings.eval, self.data.fingerprint))
        descriptions = {str(of_host) for of_host in hosts.exchange(np.array(description))}
        if len(descriptions) > 1:
            raise UserError("The hosts differ in their config or data. Give all the same command.")

    def register(self) -> None:
        """Writes `config.json`, and checks that every host sees it. Every host must call it.

        Raises:
            UserError: if the directory holds another run, or is not shared by the hosts.
        """
        with hosts.together():
            if hosts.is_leader():
                self.check_same()
                if self.is_audit:
                    self._move_results_of_earlier_threat()
                content = {"format_version": files.WORKDIR_VERSION, **self.config._asdict()}
                files.write_json(self.workdir.config, content)
        with hosts.together():
            root = self.workdir.root
            files.refresh_listing(root)
            if not self.workdir.config.exists():
                raise UserError(f"Every host must see the same {root}. Put it on a shared disk.")
            self.check_same()

    def _move_results_of_earlier_threat(self) -> None:
        """Moves an audit's main results to a subfolder, if its threat has changed since.

        The subfolder is that of the threat under which they were measured.
        """
        workdir = self.workdir
        if not workdir.config.exists():
            return
        earlier_settings = open_run(workdir).config.settings
        earlier_threat = Threat(earlier_settings.epsilon, norm=earlier_settings.norm)
        if earlier_threat == self.threat:
            return
        target = workdir.at(earlier_threat)
        workdir.check_own_results()
        target.check_own_results()
        for path in (workdir.evaluation, workdir.outcomes, workdir.report, workdir.results):
            if path.exists():
                target.results_dir.mkdir(exist_ok=True)
                files.write_bytes(target.results_dir / path.name, path.read_bytes())
                path.unlink()

    def save_labels(self) -> None:
        """Writes the label of each image file to `label_record.json` and `all_labels.csv`.

        The record is for later runs. The table is for the user, who may edit it, so neither is
        ever replaced. Only the leader writes, and only if the data is a folder of image files.
        """
        workdir = self.workdir
        manifest = self.data.dataset.manifest
        if not manifest or not hosts.is_leader() or workdir.label_record.exists():
            return
        record = label_record.from_manifest(manifest)
        if not workdir.all_labels.exists():
            rows = [(name, label.name, label.source) for name, label in sorted(record.items())]
            table = as_csv([label_record.HEADER, *rows])
            files.write_bytes(workdir.all_labels, f"{table}\n".encode("utf-8-sig"))
        files.write_json(workdir.label_record, {"labels": record})

    def save_model(self, model: Classifier, info: RunInfo, seen: SeenImages) -> None:
        """Writes the trained model, the record of its training, and the images that it has seen.

        Every host must call it, and the leader writes. The model's file comes last, since it marks
        the run as finished.
        """
        with hosts.together():
            if hosts.is_leader():
                files.write_arrays(self.workdir.seen_images, seen._asdict())
                self._write_model(model, info, self.workdir)
        files.refresh_listing(self.workdir.root)

    def save_last_epoch(self, model: Classifier, info: RunInfo) -> None:
        """Writes the model of the last epoch and its record. Every host must call it."""
        last_epoch = self.workdir.last_epoch
        with hosts.together():
            if not last_epoch.is_last_epoch:
                log.warning("The last epoch is not kept, since %s is another run.", last_epoch.root)
            elif hosts.is_leader():
                with io_errors.writing(last_epoch.root):
                    last_epoch.root.mkdir(exist_ok=True)
                self._write_model(model, info, last_epoch)

    def _write_model(self, model: Classifier, info: RunInfo, workdir: Workdir) -> None:
        """Writes a model's record, and then its file, with the data's classes and image shape."""
        described_model = dataclasses.replace(
            model, class_names=self.data.class_names, image_shape=self.data.dataset.image_shape
        )
        files.write_json(workdir.training, info.to_dict())
        files.write_bytes(workdir.model, model_file.to_bytes(described_model))
