"""The record in a work directory's `config.json`, which identifies its run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from wscat_jax import config
from wscat_jax.data.sources import LoadMode
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import files


class StoredConfig(NamedTuple):
    """The content of `config.json`.

    Attributes:
        config: the values of the config keys, nested by section.
        data: a fingerprint of the training images.
        test: a fingerprint of the test images, or None if none is recorded.
        test_order: stored for `migration`, which alone interprets it. A new run has the default.
        weights: for an audit, the external model's name or a fingerprint of its weights. It is
            None for a run that trains its own model.
        first_format: the format of the work directory when the run began. `migration` chooses the
            rules by which the run's data is read and split from this number.
        revisions: the commit of each model that came from the hub, by the model's name.
        class_names: the classes of an external model, to which the data's classes are matched.
        extra: a fingerprint of `data.extra`.
        stated: the names of the keys that the user gave.
        inputs: a fingerprint of each other file that the run trains from, by the key that names it.
    """

    config: Mapping[str, Any]
    data: str
    test: str | None = None
    test_order: str = "shuffled"
    weights: str | None = None
    first_format: int = files.WORKDIR_VERSION
    revisions: Mapping[str, str] = {}
    class_names: Sequence[str] = ()
    extra: str | None = None
    stated: Sequence[str] = ()
    inputs: Mapping[str, str] = {}

    @property
    def settings(self) -> ExperimentSettings:
        """The stored keys as frozen, typed settings."""
        return config.freeze(config.from_stored(self.config, self.stated))

    @property
    def load_mode(self) -> LoadMode:
        """How the run's data is loaded: with an external model's classes, or with its own."""
        return LoadMode.KNOWN_CLASSES if self.class_names else LoadMode.TRAIN

    def has_same_data(self, other: "StoredConfig") -> bool:
        """Returns whether both runs have the same training images, split by the same rules."""
        return self.data == other.data and self.first_format == other.first_format
