"""Reads what a work directory holds into typed values, without changing it."""

import dataclasses
import logging
import shlex
from collections.abc import Callable
from typing import Any

from wscat_jax.data import prepared
from wscat_jax.data.dataset import Dataset
from wscat_jax.data.hashes import SeenImages
from wscat_jax.data.label_record import Label, LabelRecord
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import NO_CONTEXT, DataContext, LoadMode
from wscat_jax.models import Classifier, model_file, source
from wscat_jax.results import ImageSet, ModelProfile, Results, RunInfo
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import files, plugins
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.paths import StoredConfig, Workdir

OUTCOME_PREFIX, PROFILE_PREFIX = "correct_", "profile_"
UNKNOWN_IMAGES = SeenImages(is_complete=False)

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A run on disk, as `migration.open_run` gives it. Each file is read when it is asked for."""

    workdir: Workdir
    config: StoredConfig
    _open: Callable[[Workdir], "StoredRun"]  # Opens another run, such as its parent.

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
        elif files.public_name(given.absolute) != files.public_name(stored.name):
            raise UserError(f"The model of {root} is {stored.name}, not {given.name}.")
        return model_file.read(self.workdir.model)

    def load_data(
        self,
        settings: ExperimentSettings,
        dataset: Dataset | None = None,
        *,
        load_mode: LoadMode,
        context: DataContext = NO_CONTEXT,
    ) -> Data:
        """`prepared.prepare`, by the rules that the run began with."""
        return prepared.prepare(
            settings.data, settings.seed, dataset, load_mode=load_mode, context=context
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
        """Returns the record of the images that it trained on, or else takes them from its data."""
        if self.workdir.seen_images.exists():
            return SeenImages(**files.read_arrays(self.workdir.seen_images))  # type: ignore[arg-type]
        try:
            data = self._data()
        except UserError:
            return UNKNOWN_IMAGES
        seen = data.seen_images._replace(is_complete=data.fingerprint == self.config.data)
        return seen.union(self.seen_by_parent())

    def seen_by_parent(self) -> SeenImages:
        if not (parent := self.config.settings.train.start_from):
            return SeenImages()
        try:
            return self._open(Workdir(files.run_path(parent))).seen_images()
        except UserError:
            return UNKNOWN_IMAGES

    def results(self) -> Results:
        """The results without their outcomes. Those of a model that was replaced are refused."""
        workdir, main = self.workdir, dataclasses.replace(self, workdir=self.workdir.main)
        results = self.own_results()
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
        shown = [arrays.get(PROFILE_PREFIX + name) for name in ModelProfile._fields]
        profile = None if shown[0] is None else ModelProfile._make(shown)
        columns = (name for name in arrays if name.startswith(OUTCOME_PREFIX))
        outcomes = {name.removeprefix(OUTCOME_PREFIX): arrays[name] for name in columns}
        parts: dict[str, Any] = {"image_set": images, "outcomes": outcomes, "profile": profile}
        return dataclasses.replace(results, robust=arrays.get("robust"), **parts)

    def own_results(self) -> Results:
        """As they are stored, whichever model they are of."""
        return Results.from_dict(files.read_json(self.workdir.results))

    def _data(self) -> Data:
        names, has_record = self.config.class_names, self.workdir.seen_images.exists()
        seen = self.seen_images() if has_record else self.seen_by_parent()
        context = DataContext(class_names=names, seen=seen)
        data = self.load_data(
            self.config.settings, load_mode=self.config.load_mode, context=context
        )
        return data.with_classes(names) if names else data
