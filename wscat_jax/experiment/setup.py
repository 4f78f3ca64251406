"""Ties a config and its data to a work directory, and refuses one that is for something else."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from wscat_jax import config
from wscat_jax.attacks.threat import Threat
from wscat_jax.data.dataset import Dataset
from wscat_jax.data.hashes import SeenImages
from wscat_jax.data.prepared import prepare
from wscat_jax.data.sources import Purpose
from wscat_jax.experiment import auto_config, labels, legacy, reading, teacher_classes
from wscat_jax.experiment.workdir import OTHER_TEST, StoredConfig, Workdir
from wscat_jax.models import Classifier, hub, model_file
from wscat_jax.results import RunInfo
from wscat_jax.settings import ExperimentSettings, differences, shapes_training
from wscat_jax.utils import files, hosts, plugins
from wscat_jax.utils.errors import UserError

PATH_KEYS = ("data.path", "data.labels", "data.pseudo_labels", "train.start_from")

log = logging.getLogger(__name__)


class Run:
    """A config with its data loaded and its automatic keys chosen, and its work directory.

    Attributes:
        stored: what `config.json` holds, or will hold once the run is registered.
    """

    def __init__(
        self,
        settings: ExperimentSettings,
        root: Path,
        dataset: Dataset | None = None,
        image_shape: tuple[int, ...] = (),
        *,
        purpose: Purpose = Purpose.TRAIN,
    ) -> None:
        self.workdir = workdir = Workdir(root)
        needed = ["model"] if workdir.model.exists() else config.PLUGIN_KEYS
        plugins.require({key: settings.values()[key] for key in needed})
        before = reading.read_config(workdir) if workdir.config.exists() else None
        settings = legacy.as_begun(settings, before.settings) if before else settings
        settings = auto_config.with_model_sizes(settings, before and before.settings)
        order, verbatim = (before.test_order, before.verbatim) if before else ("shuffled", False)
        if before and verbatim:
            load = functools.partial(legacy.prepare, before, settings, dataset, shape=image_shape)
        else:
            start_from = "" if purpose is Purpose.TEST else settings.run.start_from
            load = functools.partial(
                prepare,
                settings.data,
                settings.run.seed,
                dataset,
                shape=image_shape,
                inherited=labels.inherited(workdir, start_from),
            )
        class_names: Sequence[str] = ()
        if purpose is Purpose.TRAIN:
            settings, data, class_names = teacher_classes.load_data(settings, before, load)
        else:
            data = load(purpose=purpose)
        self.data = data
        chosen = before.settings.values() if before else auto_config.choose(settings, data)
        values = {name: chosen[name] if v is None else v for name, v in settings.values().items()}
        for name in PATH_KEYS:  # So that they hold from any folder.
            values[name] = values[name] and str(files.absolute(files.run_path(values[name])))
        for name in ("model", "teacher.model"):
            if not before or values[name] != chosen[name]:  # A run keeps the name that it has.
                values[name] = hub.absolute(values[name])
        self.settings = ExperimentSettings.of(values)
        # A run keeps its first evaluation keys. Others hold for one command only.
        kept = self.settings._replace(eval=before.settings.eval) if before else self.settings
        self.stored = StoredConfig(
            config=config.as_stored(kept),
            data=data.fingerprint,
            test=data.test_fingerprint,
            test_order=order,
            verbatim=verbatim,
            revisions=before.revisions if before else {},
        )
        if class_names:
            self.match_classes(class_names)

    @property
    def threat(self) -> Threat:
        return Threat(self.settings.loss.epsilon, norm=self.settings.loss.norm)

    def match_classes(self, of_model: Sequence[str]) -> None:
        """Labels the data by the classes of a model that was trained elsewhere."""
        self.data = self.data.with_classes(of_model)
        self.stored = self.stored._replace(class_names=self.data.class_names)

    @classmethod
    def finished(cls, settings: ExperimentSettings, root: Path) -> "Run":
        """A run to evaluate. Its training images may have changed, if its test images have not."""
        workdir = Workdir(root)
        reading.check_finished(workdir)
        run = cls(settings, root, image_shape=model_file.image_shape(workdir.model))
        before = reading.read_config(workdir)
        run.stored = run.stored._replace(weights=before.weights)
        if before.data != run.stored.data and (
            before.test == run.stored.test
            if before.test
            else legacy.has_same_test(run.data, workdir)
        ):
            log.info("The training images have changed since the run. Its test images have not.")
            run.stored = run.stored._replace(data=before.data)
        return run

    @classmethod
    def on_other_test(cls, settings: ExperimentSettings, root: Path) -> "Run":
        """A finished run with the test images of another `data.path`, whose results go apart."""
        workdir = Workdir(root)
        before, values = reading.read_config(workdir), settings.values() | {"eval.theory": False}
        if values["data.labels"] == before.settings.data.labels:  # It is the other data's table.
            values["data.labels"] = ""
        settings, shape = ExperimentSettings.of(values), model_file.image_shape(workdir.model)
        run = cls(settings, root, image_shape=shape, purpose=Purpose.TEST)
        run.match_classes(model_file.class_names(workdir.model))
        log.info("%s", run.data.class_matching)
        run.stored = run.stored._replace(data=before.data, weights=before.weights)
        run.workdir = Workdir(root, root / f"{OTHER_TEST}{run.data.test_fingerprint[:8]}")
        return run

    def check_same(self) -> None:
        """Refuses a directory that holds another run."""
        if not self.workdir.config.exists():
            return
        before, root = reading.read_config(self.workdir), self.workdir.root
        causes = differences(before.settings.values(), self.settings.values())
        if before.data != self.stored.data:
            causes.append("its training data differs")
        if before.weights != self.stored.weights:
            causes.append("its model came from elsewhere")
        if not causes:
            return
        when = "" if self.workdir.model.exists() or before.weights else " once it has finished"
        advice = f"To go on from its weights{when}, add --config.train.start_from={root}."
        if self.stored.weights:
            advice = "Each audit needs its own."
        if not when and len(causes) == 1 and causes[0].startswith("epsilon "):
            advice += " To attack it at another radius, use evaluate --epsilon."
        raise UserError(
            f"{root} holds a run with another config: {'; '.join(causes)}. Choose another "
            f"--workdir. {advice}"
        )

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
                content = {"format_version": files.WORKDIR_VERSION, **self.stored._asdict()}
                files.write_json(self.workdir.config, content)
        with hosts.together():
            files.refresh_listing(root := self.workdir.root)
            if not self.workdir.config.exists():
                raise UserError(f"Every host must see the same {root}. Put it on a shared disk.")
            self.check_same()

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
