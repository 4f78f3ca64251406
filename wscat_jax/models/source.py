"""Works out what a model's name stands for. No other module tells a model's kind by its name."""

import contextlib
import enum
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wscat_jax.models import hub
from wscat_jax.models.architectures import is_built_in
from wscat_jax.utils import files, plugins
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.logit_names import by_logit


class Kind(enum.Enum):
    """The kinds of thing that a model's name may stand for."""

    BUILT_IN = enum.auto()  # An architecture's name, or any bare word, which `find_trunk` refuses.
    FACTORY = enum.auto()  # A user's package.module:factory.
    HUB = enum.auto()  # A model on the Hugging Face hub.
    FOLDER = enum.auto()  # A folder with the files of a Hugging Face model.
    WEIGHTS_FILE = enum.auto()
    RUN = enum.auto()  # A work directory of wscat-jax.


class Source(NamedTuple):
    """Where a model comes from, with access to its files if it has any.

    Attributes:
        name: the model's name as the user gave it.
        kind: what the name stands for.
        revision: the commit of a model on the hub. None is the cached one, or else the newest.
    """

    name: str
    kind: Kind
    revision: str | None = None

    @property
    def is_pretrained(self) -> bool:
        """Whether the model has files, unlike a built-in network or a factory."""
        return self.kind not in (Kind.BUILT_IN, Kind.FACTORY)

    @property
    def absolute(self) -> str:
        """The absolute path of a local file or folder, and any other name as it is."""
        is_local = self.is_pretrained and self.kind is not Kind.HUB
        return str(files.user_path(self.name).resolve()) if is_local else self.name

    def commit(self) -> str | None:
        """Returns the commit that a hub model's files come from, or None for any other model.

        Without a `revision`, it downloads the model's config unless that is cached.
        """
        if self.kind is not Kind.HUB:
            return None
        return self.revision or hub.fetch(self.name, hub.CONFIG, None).parent.name

    def file(self, name: str) -> Path:
        """Returns the local path of one of a Hugging Face model's files.

        A hub model's file is downloaded if need be. All its files are of the same commit.
        """
        if self.kind is Kind.HUB:
            return hub.fetch(self.name, name, self.commit())
        return files.user_path(self.name) / name

    def weight_files(self) -> list[Path]:
        """Returns the model's one file of weights, or else the shards that its index lists."""
        with contextlib.suppress(hub.MissingFile):
            if not self._has_locally(hub.INDEX) or self._has_locally(hub.WEIGHTS):
                return [self.file(hub.WEIGHTS)]
        index = json.loads(self.file(hub.INDEX).read_bytes())
        shards = sorted(set(index["weight_map"].values()))
        return [self.file(Path(shard).name) for shard in shards]

    def config(self) -> dict[str, Any]:
        """Returns the content of the model's `config.json`, or {} if that cannot be read.

        The code that goes on to load the model then says what is wrong. A failed download is
        raised here.
        """
        try:
            return dict(json.loads(self.file(hub.CONFIG).read_bytes()))
        except (OSError, json.JSONDecodeError, TypeError):
            return {}

    def preprocessor_config(self) -> dict[str, Any]:
        """Returns the options of the model's image processor, or {} if it has none.

        If the hub cannot be reached, a model whose weights are cached without them has none.
        """
        try:
            return dict(json.loads(self.file(hub.PREPROCESSOR).read_bytes()))
        except (FileNotFoundError, hub.MissingFile):
            return {}
        except UserError:
            if not (self._has_locally(hub.WEIGHTS) or self._has_locally(hub.INDEX)):
                raise
            return {}

    def class_names(self) -> list[str]:
        """Returns a name for each class of a Hugging Face classifier, in the order of the logits.

        They come from `id2label` or, if that only numbers the classes, from `label2id`. Classes
        that neither names go by their numbers.
        """
        config = self.config()
        from_id2label = self._listed_names(config, "id2label")
        if not _are_numbers(from_id2label):
            return from_id2label
        from_label2id = self._listed_names(config, "label2id")
        if not from_id2label:
            return from_label2id or ["0", "1"]  # Two classes need not be listed.
        num_classes = max(len(from_id2label), 2)  # A single logit stands for two classes.
        if len(from_label2id) == num_classes and not _are_numbers(from_label2id):
            return from_label2id
        return from_id2label

    def _listed_names(self, config: Mapping[str, Any], key: str) -> list[str]:
        """Returns the class names under a key of the config, with LABEL_0 and so on as numbers."""
        names = by_logit(config.get(key), f"{key} of {self.name}")
        return [name.removeprefix("LABEL_") for name in names]

    def _has_locally(self, name: str) -> bool:
        """Returns whether this file is in the model's folder, or in the local cache of the hub."""
        if self.kind is Kind.HUB:
            return bool(hub.cached(self.name, name, self.commit()))
        return self.file(name).exists()


def _are_numbers(names: Sequence[str]) -> bool:
    """Returns whether every name is a whole number, which also holds if there is none."""
    return all(name.isdecimal() for name in names)


def parse(
    text: str, revisions: Mapping[str, str] | None = None, *, is_trained: bool = False
) -> Source:
    """Returns the source that a model's name stands for. It looks at the disk, and never online.

    Args:
        text: the value of `model`, `teacher.model` or --model.
        revisions: the commits that a run has stored, by the model's name.
        is_trained: whether only a trained model can be meant, even by a name such as resnet-50.
    """
    if plugins.is_plugin(text):
        return Source(text, Kind.FACTORY)
    if not text or (is_built_in(text) and not is_trained):
        return Source(text, Kind.BUILT_IN)
    path = files.user_path(text)
    if path.is_dir():
        return Source(text, Kind.RUN if files.is_workdir(path) else Kind.FOLDER)
    if path.is_file():
        return Source(text, Kind.WEIGHTS_FILE)
    if "/" in text or is_trained:
        return Source(text, Kind.HUB, revisions.get(text) if revisions else None)
    return Source(text, Kind.BUILT_IN)
