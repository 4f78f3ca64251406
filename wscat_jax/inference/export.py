"""A trained classifier as one file that is used without JAX."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from wscat_jax.models import Classifier, model_file
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError


def to_onnx(classifier: Classifier) -> bytes:
    """Maps `images`, float32 [batch, H, W, C] in [0, 1], to `logits`. It normalises by itself."""
    try:
        import jax2onnx
        import onnx
    except ImportError as error:
        raise UserError("Export to ONNX needs the `onnx` extra: pip install jax2onnx.") from error
    portable = dataclasses.replace(classifier, network=classifier.network.clone(portable=True))
    model = jax2onnx.to_onnx(
        lambda images: portable(images),
        [("batch", *classifier.image_shape)],
        model_name=classifier.network.architecture,
        input_names=["images"],
        output_names=["logits"],
    )
    onnx.helper.set_model_props(model, model_file.metadata(classifier))
    return model.SerializeToString()


FORMATS: dict[str, Callable[[Classifier], bytes]] = {
    "safetensors": model_file.to_bytes,
    "onnx": to_onnx,
}


def export(classifier: Classifier, form: str, path: Path) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give --out the name of a file.")
    if not path.parent.is_dir():
        raise UserError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    files.write_bytes(path, FORMATS[form](classifier))
