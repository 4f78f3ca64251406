"""Reads the files of a work directory into typed values, without changing them."""

import dataclasses
import logging
import shlex
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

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
from wscat_jax.workdir.paths import Workdir
from wscat_jax.workdir.stored_config import StoredConfig

# In `outcomes.npz`, these begin the names of each column's outcomes, and of the model's profile.
OUTCOME_PREFIX = "correct_"
PROFILE_PREFIX = "profile_"
UNKNOWN_IMAGES = SeenImages(is_complete=False)

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A run on disk, in the current format. Each file is read when it is asked for.

    Get one from `migration.open_run`, which returns a subclass for a run of any other format.

    Attributes:
        workdir: the paths of the run's files, and of one folder of its results.
        config: the content of its `config.json`.
        _open_run: opens another run, such as the one that this run started from.
    """

    workdir: Workdir
    config: StoredConfig
    _open_run: Callable[[Workdir], "StoredRun"]

    def check_finished(self) -> None:
        """Refuses a run that holds no trained model, because it is unfinished or is an audit."""
        if self.workdir.model.exists():
            return
        root = self.workdir.run_root
        own_model = Workdir(root).model
        if own_model.exists():  # So it is the model of the last epoch that is missing.
            message = f"{root} holds no model of its last epoch."
            if self.workdir.stage_paths("student").checkpoints.exists():
                message += f" Move {own_model} away, and `train` makes both from the checkpoint."
            raise UserError(message)
        if self.config.weights:
            raise UserError(
                f"{root} holds only the results of an external model, and not the model. To "
                f"evaluate that model again, add --model={shlex.quote(self.config.weights)}."
            )
        raise UserError(f"Training has not finished in {root}. Run `train` to resume it.")

    def model(self, network: Any = None) -> Classifier:
        """Returns the trained model, or refuses a run that has none.

        Args:
            network: for a run with a user's own network, the factory of that network or the
                factory's package.module:name. It must be given again, since opening a run imports
                no code by itself. For any other run it is None, or the name of the run's model.
        """
        self.check_finished()
        root = self.workdir.root
        stored = source.parse(model_file.architecture(self.workdir.model))
        if callable(network):
            requested = source.parse(plugins.name_of(network))
        else:
            requested = source.parse(network or stored.name)

        are_factories = stored.kind is source.Kind.FACTORY and requested.kind is source.Kind.FACTORY
        if network and are_factories:
            if requested != stored:  # The factory may have moved, from a notebook to a module, say.
                message = "%s was trained as %s. Be sure that %s is the same."
                log.warning(message, root, stored.name, requested.name)
            plugins.trust([network])
            factory = network if callable(network) else plugins.load("model", network)
            plugins.trust(objects={stored.name: factory})
        elif files.public_name(requested.absolute) != files.public_name(stored.name):
            raise UserError(f"The model of {root} is {stored.name}, not {requested.name}.")
        return model_file.read(self.workdir.model)

    def load_data(
        self,
        settings: ExperimentSettings,
        dataset: Dataset | None = None,
        *,
        load_mode: LoadMode,
        context: DataContext = NO_CONTEXT,
    ) -> Data:
        """Returns the data that `settings` name, read and split by the rules of this run.

        Args:
            settings: the run's settings, in which the data may have moved or be other data.
            dataset: images that take the place of those that the settings name.
            load_mode: what the data is read for.
            context: what a model or a parent run brings to the data, such as its classes.
        """
        return prepared.prepare(
            settings.data, settings.seed, dataset, load_mode=load_mode, context=context
        )

    def is_own_data(self, other: StoredConfig) -> bool:
        """Returns whether the `other` config records this run's training and test images."""
        return other.data == self.config.data and other.test == self.config.test

    def has_same_test_images(self, data: Data) -> bool:
        """Returns whether the test images of `data` are the ones that the run has recorded."""
        return self.config.test == data.test_fingerprint

    def info(self) -> RunInfo:
        """Returns the record of how the model was trained, from `training.json`."""
        return RunInfo.from_dict(files.read_json(self.workdir.training))

    def labels(self) -> LabelRecord:
        """Returns the label of each image file, including those inherited from a parent run.

        The record is empty if the run has none, as when its data is not a folder of image files.
        """
        if not self.workdir.label_record.exists():
            return {}
        stored = files.read_json(self.workdir.label_record)["labels"]
        return {name: Label(*fields) for name, fields in stored.items()}

    def seen_images(self) -> SeenImages:
        """Returns the record of the images that the model, and its parents, were trained on.

        A user is told to delete a damaged `seen_images.npz`. Without that file, the images are
        taken from the run's data, and are marked as incomplete if the data is gone or has changed.
        """
        if self.workdir.seen_images.exists():
            arrays: dict[str, Any] = files.read_arrays(self.workdir.seen_images)
            return SeenImages(**arrays)
        try:
            data = self._load_own_data()
        except UserError:
            return UNKNOWN_IMAGES
        is_unchanged = data.fingerprint == self.config.data
        seen = data.seen_images._replace(is_complete=is_unchanged)
        return seen.union(self._seen_by_parent())

    def results(self) -> Results:
        """Returns the stored figures, without the outcome of each image.

        Raises:
            UserError: if the results are in a subfolder, and are of another model than the run's
                main results. One of the two is then of a model that has been replaced.
        """
        workdir = self.workdir
        results = self.unchecked_results()
        if workdir.is_main or not workdir.main.results.exists():
            return results
        main_results = dataclasses.replace(self, workdir=workdir.main).results()
        if results.identity.model != main_results.identity.model:
            raise UserError(
                f"{workdir.results} and {workdir.main.results} are of different models. Run `wscat "
                f"evaluate --workdir={workdir.root}` again, with and without "
                f"--epsilon={results.epsilon!r}."
            )
        return results

    def unchecked_results(self) -> Results:
        """Returns the content of `results.json`, without checking which model it is of."""
        return Results.from_dict(files.read_json(self.workdir.results))

    def has_comparable_identity(self, results: Results) -> bool:
        """Returns whether the identity of these results can be compared with a new evaluation's.

        That is always so for results of the current format.
        """
        return True

    def with_outcomes(self, results: Results) -> Results:
        """Returns the results with the arrays of `outcomes.npz`, which a comparison needs."""
        arrays = files.read_arrays(self.workdir.outcomes)
        outcomes = {}
        for name, array in arrays.items():
            if name.startswith(OUTCOME_PREFIX):
                outcomes[name.removeprefix(OUTCOME_PREFIX)] = array
        return dataclasses.replace(
            results,
            image_set=self._image_set(arrays),
            outcomes=outcomes,
            profile=self._model_profile(arrays),
            robust=arrays.get("robust"),  # Results without a robust figure have none.
        )

    def _image_set(self, arrays: Mapping[str, np.ndarray]) -> ImageSet:
        """Returns the description of the test images among the arrays of `outcomes.npz`."""
        shape = tuple(arrays["image_shape"])
        return ImageSet(arrays["images"], arrays["labels"], shape, arrays["originals"])

    def _model_profile(self, arrays: Mapping[str, np.ndarray]) -> ModelProfile | None:
        """Returns the model's size, latency and pictures among the arrays of `outcomes.npz`."""
        return ModelProfile._make(arrays[PROFILE_PREFIX + name] for name in ModelProfile._fields)

    def _seen_by_parent(self) -> SeenImages:
        """Returns the images that the run of `train.start_from` has seen, or none without one."""
        parent = self.config.settings.train.start_from
        if not parent:
            return SeenImages()
        try:
            return self._open_run(Workdir(files.run_path(parent))).seen_images()
        except UserError:
            return UNKNOWN_IMAGES

    def _load_own_data(self) -> Data:
        """Returns the data that the stored config names, as the run has split and labelled it."""
        has_record = self.workdir.seen_images.exists()
        seen = self.seen_images() if has_record else self._seen_by_parent()
        class_names = self.config.class_names
        context = DataContext(class_names=class_names, seen=seen)
        data = self.load_data(
            self.config.settings, load_mode=self.config.load_mode, context=context
        )
        return data.with_classes(class_names) if class_names else data
