"""Downloads a model's files from the Hugging Face hub.

Each file is asked for by its name, since a mirror may serve files without being able to list them.
"""

from pathlib import Path

from wscat_jax.utils.errors import UserError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
PREPROCESSOR = "preprocessor_config.json"
INDEX = f"{WEIGHTS}.index.json"  # Lists the shards of weights that come in several files.

HTTP_NOT_FOUND = 404


class MissingFile(UserError):
    """The hub has answered, and has no such file."""


def cached(name: str, file: str, revision: str | None) -> Path | None:
    """Returns the path of a model's file in the local cache, or None. It never uses the network."""
    import huggingface_hub  # Slow to import, and only pretrained models need it.

    path = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
    return Path(path) if isinstance(path, str) else None


def fetch(name: str, file: str, revision: str | None) -> Path:
    """Returns the local path of a model's file, which is downloaded unless it is cached.

    The file's folder is named after its commit.

    Args:
        name: the model's name on the hub.
        file: the file's name.
        revision: the commit. None stands for the cached one, or else the newest.

    Raises:
        MissingFile: if the hub has no such file.
        UserError: if the download fails for any other reason.
    """
    import huggingface_hub

    try:
        path = cached(name, file, revision)
        return path or Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:  # Its HTTP clients fail in ways of their own.
        raise _download_error(name, file, revision, error) from error


def _download_error(name: str, file: str, revision: str | None, error: Exception) -> UserError:
    """Returns the error that tells the user why a download failed, and how to do without it."""
    cause = error.__cause__ or error  # Many failures are wrapped in "not in the local cache".
    response = getattr(cause, "response", None)
    status = getattr(response, "status_code", None)
    first_line = str(cause).strip().partition("\n")[0]
    detail = f"HTTP status {status}" if status else first_line.rstrip(".")
    revision_flag = f" --revision {revision}" if revision else ""
    error_type = MissingFile if status == HTTP_NOT_FOUND else UserError
    return error_type(
        f"{name} is no folder, and its {file} cannot be downloaded ({type(cause).__name__}: "
        f"{detail}). Check the name and the network. Or run `hf download {name} {CONFIG} "
        f"{WEIGHTS} {PREPROCESSOR}{revision_flag} --local-dir DIR` elsewhere, and give DIR."
    )
