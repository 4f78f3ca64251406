"""Trains on folders of images, exports an ONNX file, and classifies a photo with it, without JAX.

It needs the onnx extra.

python examples/folders_to_onnx.py my_images run photo.jpg [--config.KEY=VALUE ...]
"""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

folder, workdir, photo, *flags = sys.argv[1:]
onnx_file = f"{workdir}/model.onnx"
train_command = ["train", "--config=custom:fast", f"--config.data.path={folder}", *flags]
export_command = ["export", "--format=onnx", f"--out={onnx_file}"]
for command in (train_command, export_command):
    subprocess.run(["wscat", *command, f"--workdir={workdir}"], check=True)

# The model normalises the images itself. Its metadata gives their shape and the classes' names.
session = onnxruntime.InferenceSession(onnx_file)
metadata = session.get_modelmeta().custom_metadata_map
height, width, channels = json.loads(metadata["image_shape"])
class_names = json.loads(metadata["class_names"])

image = ImageOps.exif_transpose(Image.open(photo)).convert("L" if channels == 1 else "RGB")
image = image.resize((width, height), Image.Resampling.BICUBIC)
pixels = np.asarray(image, np.float32) / 255
(logits,) = session.run(None, {"images": pixels.reshape(1, height, width, channels)})
print(class_names[logits.argmax()])
