"""Finds the files of a pretrained model, in a local folder or on the Hugging Face hub."""

import functools
import json
from pathlib import Path
from typing import Any

from wscat_jax.models.architectures import is_built_in
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.plugins import is_plugin

CONFIG, WEIGHTS, PREPROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"


def is_pretrained(name: str | None) -> bool:
    """Whether a model's name is one on the hub, such as facebook/dinov2-small, or a folder."""
    if not name or is_plugin(name) or is_built_in(name):
        return False
    return "/" in name or files.user_path(name).is_dir()


def absolute(name: str) -> str:
    """The name of a model, in a form that holds from any folder."""
    is_folder = is_pretrained(name) and files.user_path(name).is_dir()
    return str(files.user_path(name).resolve()) if is_folder else name


def folder(name: str) -> Path:
    """The folder `name`, or else that of the hub's model, which is downloaded once."""
    return files.user_path(name) if files.user_path(name).is_dir() else _download(name)


def read_config(name: str) -> dict[str, Any]:
    """Empty, if the model has none that can be read. Whatever loads the model then says why."""
    try:
        return dict(json.loads((folder(name) / CONFIG).read_bytes()))
    except (OSError, json.JSONDecodeError, TypeError):
        return {}


def class_names(name: str) -> list[str]:
    """Those of a classifier, in the order of its logits. Unnamed ones go by their numbers."""
    labels = read_config(name).get("id2label") or {"0": "0", "1": "1"}  # Two need not be listed.
    return [labels[key].removeprefix("LABEL_") for key in sorted(labels, key=int)]


@functools.cache
def _download(name: str) -> Path:
    import huggingface_hub  # Slow to import, and only pretrained models need it.

    wanted = [CONFIG, WEIGHTS, PREPROCESSOR]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # Its HTTP clients fail in ways of their own.
        raise UserError(
            f"The model {name} is no folder, is not cached, and cannot be downloaded "
            f"({type(error).__name__}). Try again or, where there is a network, run `hf download "
            f"{name} {' '.join(wanted)} --local-dir DIR` and give DIR in place of the name."
        ) from error


def revision(name: str) -> str | None:
    """The commit that `folder` has downloaded. A local folder has none."""
    import huggingface_hub

    if files.user_path(name).is_dir():
        return None
    cached = huggingface_hub.try_to_load_from_cache(name, CONFIG)
    return Path(cached).parent.name if isinstance(cached, str) else None
