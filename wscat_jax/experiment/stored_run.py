"""Reads what a work directory holds into typed values, without changing it."""

import dataclasses
import logging
import shlex
from typing import Any

import numpy as np

from wscat_jax.data import prepared
from wscat_jax.data.dataset import Dataset
from wscat_jax.data.hashes import SeenImages
from wscat_jax.data.label_record import EMPTY, Label, LabelRecord
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import Purpose
from wscat_jax.experiment.workdir import StoredConfig, Workdir
from wscat_jax.models import Classifier, model_file, source
from wscat_jax.results import ImageSet, ModelProfile, Results, RunInfo
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import files, plugins
from wscat_jax.utils.errors import UserError

OUTCOME_PREFIX, PROFILE_PREFIX = "correct_", "profile_"
UNKNOWN_IMAGES = SeenImages(np.zeros(0, np.uint64), is_complete=False)

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A run on disk, as `migration.open_run` gives it. Each file is read when it is asked for."""

    workdir: Workdir
    config: StoredConfig

    def check_finished(self) -> None:
        root, origin = self.workdir.root, self.config.weights
        if self.workdir.model.exists():
            return
        if origin:
            raise UserError(
                f"{root} holds only the results of a model that lies elsewhere. To evaluate that "
                f"again, add --model={shlex.quote(origin)}."
            )
        raise UserError(f"Training has not finished in {root}. Run `train` to resume it.")

    def model(self, network: Any = None) -> Classifier:
        """A user's own `network` must be given again, as its factory or as that one's name."""
        self.check_finished()
        stored, root = source.parse(model_file.architecture(self.workdir.model)), self.workdir.root
        given = source.parse(
            plugins.name_of(network) if callable(network) else network or stored.name
        )
        if network and stored.kind is given.kind is source.Kind.FACTORY:
            if given != stored:  # It may have moved, from a notebook to a module, say.
                message = "%s was trained as %s. Be sure that %s is the same."
                log.warning(message, root, stored.name, given.name)
            plugins.trust([network])
            factory = network if callable(network) else plugins.load("model", network)
            plugins.trust(objects={stored.name: factory})
        elif given.absolute != stored.absolute:
            raise UserError(f"The model of {root} is {stored.name}, not {given.name}.")
        return model_file.read(self.workdir.model)

    def load_data(
        self,
        settings: ExperimentSettings,
        dataset: Dataset | None = None,
        *,
        purpose: Purpose,
        shape: tuple[int, ...] = (),
        inherited: LabelRecord = EMPTY,
    ) -> Data:
        """`prepared.prepare`, by the rules that the run began with."""
        return prepared.prepare(
            settings.data, settings.seed, dataset, purpose=purpose, shape=shape, inherited=inherited
        )

    def has_test(self, data: Data) -> bool:
        """Whether these are the test images that the run has had."""
        return self.config.test == data.test_fingerprint

    def info(self) -> RunInfo:
        return RunInfo.from_dict(files.read_json(self.workdir.training))

    def labels(self) -> LabelRecord:
        """Those of its image files, with the ones that it has inherited."""
        path = self.workdir.label_record
        stored = files.read_json(path)["labels"] if path.exists() else {}
        return {name: Label(*fields) for name, fields in stored.items()}

    def seen_images(self) -> SeenImages:
        if self.workdir.seen_images.exists():
            arrays = files.read_arrays(self.workdir.seen_images)
            return SeenImages._make(map(arrays.get, SeenImages._fields))
        try:
            data, parent = self._data(), self.config.settings.train.start_from
        except UserError:
            return UNKNOWN_IMAGES
        seen = data.seen_images._replace(is_complete=data.fingerprint == self.config.data)
        return seen.union(self._seen_by(parent)) if parent else seen

    def results(self) -> Results:
        """The results without their outcomes. Those of a model that was replaced are refused."""
        workdir, main = self.workdir, dataclasses.replace(self, workdir=self.workdir.main)
        results = self._read_results()
        is_nested = not workdir.is_main and main.workdir.results.exists()
        if is_nested and results.identity.model != main.results().identity.model:
            raise UserError(
                f"{workdir.results} and {main.workdir.results} are of different models. Run `wscat "
                f"evaluate --workdir={workdir.root}` again, with and without "
                f"--epsilon={results.epsilon!r}."
            )
        return results

    def with_outcomes(self, results: Results) -> Results:
        arrays = files.read_arrays(self.workdir.outcomes)
        shape = tuple(arrays["image_shape"])
        images = ImageSet(arrays["images"], arrays["labels"], shape, arrays.get("originals"))
        parts = [arrays.get(PROFILE_PREFIX + name) for name in ModelProfile._fields]
        profile = None if parts[0] is None else ModelProfile._make(parts)
        columns = (name for name in arrays if name.startswith(OUTCOME_PREFIX))
        outcomes = {name.removeprefix(OUTCOME_PREFIX): arrays[name] for name in columns}
        return dataclasses.replace(results, image_set=images, outcomes=outcomes, profile=profile)

    def _read_results(self) -> Results:
        return Results.from_dict(files.read_json(self.workdir.results))

    def _data(self) -> Data:
        data = self.load_data(self.config.settings, purpose=self.config.purpose)
        return data.with_classes(self.config.class_names) if self.config.class_names else data

    def _seen_by(self, parent: str) -> SeenImages:
        return UNKNOWN_IMAGES
