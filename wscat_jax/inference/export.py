"""A trained classifier in a form that is used without JAX."""

import logging
from pathlib import Path

import jax
import numpy as np

from wscat_jax.inference.portable import portable
from wscat_jax.models import Classifier, model_file
from wscat_jax.models.custom_model import CustomNetwork
from wscat_jax.models.vit import Vit
from wscat_jax.utils import files, own_files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.plugins import reported_as_user_error

FORMATS = "safetensors", "onnx", "pytorch"
ONNX_OPSET = 21  # The newest that onnxruntime 1.20 loads.
PYTORCH_CODE = {kind: Path(__file__).with_name(f"pytorch_{kind}.py") for kind in ("resnet", "vit")}


def to_onnx(classifier: Classifier) -> bytes:
    """Maps `images`, float32 [batch, H, W, C] in [0, 1], to `logits`. It normalises by itself."""
    try:
        import jax2onnx
        import onnx
        import onnxruntime
    except ImportError as error:
        raise UserError("Export to ONNX needs the `onnx` extra: pip install '.[onnx]'.") from error
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # It warns of shapes that it then infers.
    onnxruntime.set_default_logger_severity(3)  # And this, of constants that it drops.
    name, shape = files.public_name(classifier.network.architecture), classifier.image_shape
    trial = np.random.default_rng(0).random((3, *shape), np.float32)
    with jax.default_matmul_precision("float32"):
        expected = jax.jit(classifier)(trial)
    with reported_as_user_error(
        f"Cannot convert {name} to ONNX", "--format=safetensors takes any network."
    ):
        model = jax2onnx.to_onnx(
            portable(classifier),
            [("batch", *shape)],
            model_name=name,
            opset=ONNX_OPSET,
            input_names=["images"],
            output_names=["logits"],
        )
        metadata = model_file.metadata(classifier, normalises=True)
        onnx.helper.set_model_props(model, metadata)
        model.doc_string = metadata["preprocessing"]
        content = model.SerializeToString()
        (logits,) = onnxruntime.InferenceSession(content).run(None, {"images": trial})
        if not np.allclose(logits, expected, rtol=1e-3, atol=1e-3):
            raise ValueError("the converted model gives other logits")
    return content


def write_pytorch(classifier: Classifier, folder: Path) -> None:
    """`model.py`, whose `load()` gives a module for images in [0, 1], and its weights."""
    if isinstance(classifier.network, CustomNetwork):
        raise UserError("A network of your own cannot be written for PyTorch. Try --format=onnx.")
    code = PYTORCH_CODE["vit" if isinstance(classifier.network, Vit) else "resnet"].read_bytes()
    module, weights = folder / "model.py", folder / "model.safetensors"
    if folder.is_file():
        raise UserError(f"{folder} is a file. For PyTorch, give --out the name of a folder.")
    if files.is_workdir(folder):
        raise UserError(f"{folder} is the work directory of a run. Give --out another folder.")
    if (module.exists() or weights.exists()) and not _is_untouched_export(module, weights):
        raise UserError(
            f"{folder} holds another model's files, or an export that has been edited. Give --out "
            "another folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    files.write_bytes(module, code)
    files.write_bytes(weights, model_file.to_bytes(classifier))


def _is_untouched_export(module: Path, weights: Path) -> bool:
    """Says whether `write_pytorch` wrote these files, so that replacing them loses no edit."""
    originals = [path.read_bytes() for path in PYTORCH_CODE.values()]
    if not module.is_file() or module.read_bytes() not in originals:
        return False
    return not weights.exists() or own_files.is_model(weights)


def export(classifier: Classifier, form: str, path: Path) -> None:
    if form == "pytorch":
        write_pytorch(classifier, path)
    else:
        files.write_bytes(path, (to_onnx if form == "onnx" else model_file.to_bytes)(classifier))
