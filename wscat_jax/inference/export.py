"""Writes a trained classifier in a format that is used without JAX."""

import hashlib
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

FORMATS = ("safetensors", "onnx", "pytorch")

ONNX_OPSET = 21  # The newest that onnxruntime 1.20 loads.
ONNX_TOLERANCE = 1e-3  # How far the converted model's logits may be from ours.
ONNX_TRIAL_IMAGES = 3  # The number of random images on which the two are compared.
ONNXRUNTIME_ERRORS_ONLY = 3  # The log level at which onnxruntime shows no warnings.

# One of these two files becomes the `model.py` of an export to PyTorch.
RESNET_CODE = Path(__file__).with_name("pytorch_resnet.py")
VIT_CODE = Path(__file__).with_name("pytorch_vit.py")
# The SHA-256 digests of their earlier versions, whose unedited exports may still be replaced.
EARLIER_CODE_DIGESTS = (
    "b900bafcf92c08c41955daf3ab4998d8aa6562f2b5768010e5e6cc9865d3ef81",
    "8a6bef8c36533d38efc8694b683626c55ab927991e78c0ea636656c9e1430579",
    "5c8c8dcd6a1ba917e1c74623559cdea14637da71af66a767e79b7bccb1c569b0",
    "481d4a69befe34f1db59345dc7e100b3e3a654c9b5ee43cbae134466e4546336",
    "ff4273471174f72966a840cc26074b554fa71c651ba13c8bd0a6db03176e62ab",
)


def export(classifier: Classifier, file_format: str, path: Path) -> None:
    """Writes the classifier in one of the `FORMATS`. For "pytorch", the `path` is a folder."""
    if file_format == "pytorch":
        write_pytorch(classifier, path)
    elif file_format == "onnx":
        files.write_bytes(path, to_onnx(classifier))
    else:
        files.write_bytes(path, model_file.to_bytes(classifier))


def to_onnx(classifier: Classifier) -> bytes:
    """Returns the content of an ONNX file of the classifier, after checking its logits.

    The ONNX model maps `images`, float32 [batch, H, W, C] in [0, 1], to `logits`. It normalises the
    images itself.

    Raises:
        UserError: if the `onnx` extra is missing, or the conversion fails or gives other logits.
    """
    try:
        import jax2onnx
        import onnx
        import onnxruntime
    except ImportError as error:
        raise UserError("Export to ONNX needs the `onnx` extra: pip install '.[onnx]'.") from error
    # onnx_ir warns of shapes that it then infers, and onnxruntime of constants that it drops.
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    onnxruntime.set_default_logger_severity(ONNXRUNTIME_ERRORS_ONLY)

    name = files.public_name(classifier.network.architecture)
    shape = classifier.image_shape
    trial_images = np.random.default_rng(0).random((ONNX_TRIAL_IMAGES, *shape), np.float32)
    with jax.default_matmul_precision("float32"):
        expected_logits = jax.jit(classifier)(trial_images)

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

        (logits,) = onnxruntime.InferenceSession(content).run(None, {"images": trial_images})
        if not np.allclose(logits, expected_logits, rtol=ONNX_TOLERANCE, atol=ONNX_TOLERANCE):
            raise ValueError("the converted model gives other logits")
    return content


def write_pytorch(classifier: Classifier, folder: Path) -> None:
    """Writes the classifier into a `folder`, as PyTorch code in `model.py` and its weights.

    The `load()` of `model.py` gives a module for images in [0, 1].

    Raises:
        UserError: for a user's own network, and for a folder that is a run's or in which a file
            other than an unedited export would be replaced.
    """
    if isinstance(classifier.network, CustomNetwork):
        raise UserError("A network of your own cannot be written for PyTorch. Try --format=onnx.")
    if folder.is_file():
        raise UserError(f"{folder} is a file. For PyTorch, give --out the name of a folder.")
    if files.is_workdir(folder):
        raise UserError(f"{folder} is the work directory of a run. Give --out another folder.")
    module = folder / "model.py"
    weights = folder / "model.safetensors"
    if (module.exists() or weights.exists()) and not _is_untouched_export(module, weights):
        raise UserError(
            f"{folder} holds another model's files, or an export that has been edited. Give --out "
            "another folder."
        )

    code = VIT_CODE if isinstance(classifier.network, Vit) else RESNET_CODE
    folder.mkdir(parents=True, exist_ok=True)
    files.write_bytes(module, code.read_bytes())
    files.write_bytes(weights, model_file.to_bytes(classifier))


def _is_untouched_export(module: Path, weights: Path) -> bool:
    """Returns whether any release of wscat-jax wrote these files, and nobody has edited them."""
    our_digests = (_digest(RESNET_CODE), _digest(VIT_CODE), *EARLIER_CODE_DIGESTS)
    if not module.is_file() or _digest(module) not in our_digests:
        return False
    return not weights.exists() or own_files.is_model(weights)


def _digest(path: Path) -> str:
    """Returns the SHA-256 digest of a file's content, in hexadecimal."""
    return hashlib.sha256(path.read_bytes()).hexdigest()
