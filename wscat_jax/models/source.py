"""What a model's name stands for. No other module tells a model's kind by its name."""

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
    BUILT_IN = enum.auto()  # Also any bare word, which `find_trunk` then refuses.
    FACTORY = enum.auto()
    HUB = enum.auto()
    FOLDER = enum.auto()  # With the files of a Hugging Face model.
    WEIGHTS_FILE = enum.auto()
    RUN = enum.auto()


class Source(NamedTuple):
    """A model's origin.

    Attributes:
        name: as the user gave it.
        kind: what the name stands for.
        revision: the commit of a model on the hub. None is the cached one, or else the newest.
    """

    name: str
    kind: Kind
    revision: str | None = None

    @property
    def is_pretrained(self) -> bool:
        """Whether it has files, unlike a network that starts from random weights."""
        return self.kind not in (Kind.BUILT_IN, Kind.FACTORY)

    @property
    def absolute(self) -> str:
        """The name, in a form that holds from any folder."""
        is_local = self.is_pretrained and self.kind is not Kind.HUB
        return str(files.user_path(self.name).resolve()) if is_local else self.name

    def file(self, name: str) -> Path:
        """One of a Hugging Face model's files. All are of the same commit."""
        if self.kind is Kind.HUB:
            return hub.fetch(self.name, name, self.commit())
        return files.user_path(self.name) / name

    def weight_files(self) -> list[Path]:
        """The one file, or else the shards that an index lists."""
        with contextlib.suppress(hub.MissingFile):
            if not self._has(hub.INDEX) or self._has(hub.WEIGHTS):
                return [self.file(hub.WEIGHTS)]
        shards = json.loads(self.file(hub.INDEX).read_bytes())["weight_map"].values()
        return [self.file(Path(shard).name) for shard in sorted(set(shards))]

    def _has(self, name: str) -> bool:
        """Without the network."""
        if self.kind is Kind.HUB:
            return bool(hub.cached(self.name, name, self.commit()))
        return self.file(name).exists()

    def commit(self) -> str | None:
        if self.kind is not Kind.HUB:
            return None
        return self.revision or hub.fetch(self.name, hub.CONFIG, None).parent.name

    def config(self) -> dict[str, Any]:
        """Empty, if it has none that can be read. Whatever loads the model then says why."""
        try:
            return dict(json.loads(self.file(hub.CONFIG).read_bytes()))
        except (OSError, json.JSONDecodeError, TypeError):
            return {}

    def preprocessor_config(self) -> dict[str, Any]:
        """Empty, if the model has none. Offline, that is so if only its weights are cached."""
        try:
            return dict(json.loads(self.file(hub.PREPROCESSOR).read_bytes()))
        except (FileNotFoundError, hub.MissingFile):
            return {}
        except UserError:
            if not (self._has(hub.WEIGHTS) or self._has(hub.INDEX)):
                raise
            return {}

    def class_names(self) -> list[str]:
        """Returns a name for each class of a Hugging Face classifier, by logit.

        They come from `id2label` or, if that only numbers the classes, from `label2id`. Classes
        that neither names go by their numbers.
        """
        config = self.config()
        names = _without_prefix(by_logit(config.get("id2label"), f"id2label of {self.name}"))
        if not all(name.isdecimal() for name in names):
            return names
        others = _without_prefix(by_logit(config.get("label2id"), f"label2id of {self.name}"))
        # A single logit stands for two classes, and two classes need not be listed.
        if others and (not names or len(others) == max(len(names), 2)):
            return names if all(name.isdecimal() for name in others) and names else others
        return names or ["0", "1"]


def _without_prefix(names: Sequence[str]) -> list[str]:
    """Returns the names with the placeholders of `transformers`, such as LABEL_0, as numbers."""
    return [name.removeprefix("LABEL_") for name in names]


def parse(
    text: str, revisions: Mapping[str, str] | None = None, *, is_trained: bool = False
) -> Source:
    """It looks at the disk, and never at the network.

    Args:
        text: the value of `model`, `teacher.model` or --model.
        revisions: the commits that a run has stored, by name.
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
        return Source(text, Kind.HUB, (revisions or {}).get(text))
    return Source(text, Kind.BUILT_IN)
