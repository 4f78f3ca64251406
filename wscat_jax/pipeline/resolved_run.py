"""A config with every key chosen, its data and its work directory."""

import contextlib
import dataclasses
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
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import StoredConfig, Workdir


@dataclasses.dataclass(frozen=True)
class Run:
    """`resolve` makes it.

    Attributes:
        config: what `config.json` holds, or will hold once the run is registered.
        teacher: a classifier that had to be loaded to learn the run's classes.
        is_audit: whether its model is read from elsewhere by this very command. Its settings then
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
        return Threat(self.settings.epsilon, norm=self.settings.norm)

    def source(self, name: str, *, is_trained: bool = False) -> source.Source:
        """The model of that name, at the revision that the run began with."""
        return source.parse(name, self.config.revisions, is_trained=is_trained)

    def recording(self, **fields: Any) -> "Run":
        """The same run, with these fields in its `config.json`."""
        return dataclasses.replace(self, config=self.config._replace(**fields))

    def check_same(self) -> None:
        """Refuses a directory that holds another run."""
        if not self.workdir.config.exists():
            return
        before, root = open_run(self.workdir).config, self.workdir.root
        causes = [] if self.is_audit and before.weights else self._differences(before)
        if before.weights != self.config.weights:
            causes.append("its model came from elsewhere")
        if not causes:
            return
        when = "" if self.workdir.model.exists() or before.weights else " once it has finished"
        advice = f"To go on from its weights{when}, add --config.train.start_from={root}."
        if self.config.weights:
            advice = "Each model from elsewhere needs its own."
        if not when and len(causes) == 1 and causes[0].startswith("epsilon "):
            advice += " To attack it at another radius, use evaluate --epsilon."
        raise UserError(
            f"{root} holds a run with another config: {'; '.join(causes)}. Choose another "
            f"--workdir. {advice}"
        )

    def _differences(self, before: StoredConfig) -> list[str]:
        """Says in words what makes this another training run than the stored one."""
        causes = differences(before.settings.values(), self.settings.values())
        if (before.data, before.extra) != (self.config.data, self.config.extra):
            causes.append("its training data differs")
        for name, fingerprint in before.inputs.items():
            if self.config.inputs.get(name) != fingerprint:
                causes.append(f"what {name} names has changed")
        return causes

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """The leader keeps other runs out, on behalf of all hosts, which must agree on the run."""
        shaping = {name: v for name, v in self.settings.values().items() if shapes_training(name)}
        stated = repr((shaping, self.settings.eval, self.data.fingerprint))
        if len(set(map(str, hosts.exchange(np.array(stated))))) > 1:
            raise UserError("The hosts differ in their config or data. Give all the same command.")
        with contextlib.ExitStack() as stack:
            with hosts.together():
                if hosts.is_leader():
                    stack.enter_context(self.workdir.lock())
            yield

    def register(self) -> None:
        """Writes `config.json`, and checks that every host sees it."""
        with hosts.together():
            if hosts.is_leader():
                self.check_same()
                if self.is_audit:
                    self._set_aside_other_threat()
                content = {"format_version": files.WORKDIR_VERSION, **self.config._asdict()}
                files.write_json(self.workdir.config, content)
        with hosts.together():
            files.refresh_listing(root := self.workdir.root)
            if not self.workdir.config.exists():
                raise UserError(f"Every host must see the same {root}. Put it on a shared disk.")
            self.check_same()

    def _set_aside_other_threat(self) -> None:
        """Moves the results to the folder of their threat, if the audit's own is another now."""
        workdir = self.workdir
        if not workdir.config.exists():
            return
        before = open_run(workdir).config.settings
        threat = Threat(before.epsilon, norm=before.norm)
        if threat == self.threat:
            return
        aside = workdir.at(threat)
        for place in (workdir, aside):
            place.check_own_results()
        for path in (workdir.evaluation, workdir.outcomes, workdir.report, workdir.results):
            if path.exists():
                aside.results_dir.mkdir(exist_ok=True)
                files.write_bytes(aside.results_dir / path.name, path.read_bytes())
                path.unlink()

    def save_labels(self) -> None:
        """The record is for later runs. The table is for the user, who may edit it."""
        workdir, manifest = self.workdir, self.data.dataset.manifest
        if not (manifest and hosts.is_leader()) or workdir.label_record.exists():
            return
        record = label_record.from_manifest(manifest)
        if not workdir.all_labels.exists():
            rows = [(name, label.name, label.source) for name, label in sorted(record.items())]
            table = as_csv([label_record.HEADER, *rows])
            files.write_bytes(workdir.all_labels, f"{table}\n".encode("utf-8-sig"))
        files.write_json(workdir.label_record, {"labels": record})

    def save_model(self, model: Classifier, info: RunInfo, seen: SeenImages) -> None:
        """The model's file comes last, since it marks the run as finished."""
        named = dataclasses.replace(
            model, class_names=self.data.class_names, image_shape=self.data.dataset.image_shape
        )
        with hosts.together():
            if hosts.is_leader():
                files.write_json(self.workdir.training, info.to_dict())
                files.write_arrays(self.workdir.seen_images, seen._asdict())
                files.write_bytes(self.workdir.model, model_file.to_bytes(named))
        files.refresh_listing(self.workdir.root)
