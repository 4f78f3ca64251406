"""Takes a model's files from the Hugging Face hub, each by its name. A mirror may list nothing."""

from pathlib import Path

from wscat_jax.utils.errors import UserError

CONFIG, WEIGHTS, PREPROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"
INDEX = f"{WEIGHTS}.index.json"  # Of weights in several files.


def cached(name: str, file: str, revision: str | None) -> Path | None:
    import huggingface_hub  # Slow to import, and only pretrained models need it.

    path = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
    return Path(path) if isinstance(path, str) else None


def fetch(name: str, file: str, revision: str | None) -> Path:
    """The file, in a folder that is named after its commit. A cached one needs no network."""
    import huggingface_hub

    try:
        return cached(name, file, revision) or Path(
            huggingface_hub.hf_hub_download(name, file, revision=revision)
        )
    except Exception as error:  # Its HTTP clients fail in ways of their own.
        cause = error.__cause__ or error  # Many a failure is wrapped in "not in the local cache".
        status = getattr(getattr(cause, "response", None), "status_code", None)
        detail = f"HTTP status {status}" if status else str(cause).strip().partition("\n")[0]
        at = f" --revision {revision}" if revision else ""
        raise (MissingFile if status == 404 else UserError)(
            f"{name} is no folder, and its {file} cannot be downloaded ({type(cause).__name__}: "
            f"{detail.rstrip('.')}). Check the name and the network. Or run `hf download {name} "
            f"{CONFIG} {WEIGHTS} {PREPROCESSOR}{at} --local-dir DIR` elsewhere, and give DIR."
        ) from error


class MissingFile(UserError):
    """The hub has answered, and has no such file."""
