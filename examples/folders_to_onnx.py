"""From folders to an ONNX file, and from that to a prediction without JAX. Needs the onnx extra.

python examples/folders_to_onnx.py my_images run photo.jpg [--config.KEY=VALUE ...]
"""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

folder, workdir, photo, *flags = sys.argv[1:]
file = f"{workdir}/model.onnx"
for command in (
    ["train", "--config=custom:fast", f"--config.data.path={folder}", *flags],
    ["export", "--format=onnx", f"--out={file}"],
):
    subprocess.run(["wscat", *command, f"--workdir={workdir}"], check=True)

# The file normalises by itself, and says what it takes and what its classes are.
session = onnxruntime.InferenceSession(file)
metadata = session.get_modelmeta().custom_metadata_map
height, width, channels = json.loads(metadata["image_shape"])
image = ImageOps.exif_transpose(Image.open(photo)).convert("L" if channels == 1 else "RGB")
pixels = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC), np.float32) / 255
(logits,) = session.run(None, {"images": pixels.reshape(1, height, width, channels)})
print(json.loads(metadata["class_names"])[logits.argmax()])
