"""Our AutoAttack beside the PyTorch `pyautoattack`, on the same weights and images.

Both run in float32 at their framework's default precision (TF32 convolutions on NVIDIA GPUs) and
default batch size. Our time includes compilation, with no cache. The last line is JSON.
"""

import json
import os
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU too.

import inputs
import jax
import numpy as np
import torch
from pyautoattack import AutoAttack
from torch_model import WideResNet

from wscat_jax import attacks
from wscat_jax.training import devices
from wscat_jax.utils.pixels import to_float


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    parser = inputs.parser(__doc__)
    parser.add_argument("--num-images", type=int, default=1000 if on_gpu else 256)
    args = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    classifier, test = inputs.load(args)
    pixels, labels = test.take(slice(args.num_images))
    images = to_float(pixels)

    device = "cuda" if on_gpu else "cpu"
    model = WideResNet(classifier).to(device).eval()
    tensors = torch.tensor(images).permute(0, 3, 1, 2).contiguous(), torch.tensor(labels).long()
    their_logits = model(tensors[0][:16].to(device)).detach().cpu()
    np.testing.assert_allclose(their_logits, classifier(images[:16]), atol=2e-2 if on_gpu else 1e-4)

    def ours() -> np.ndarray:
        key = jax.random.key(args.seed)
        return np.asarray(
            attacks.autoattack(key, classifier, images, labels, epsilon=inputs.EPSILON)
        )

    def theirs() -> np.ndarray:
        attack = AutoAttack(model, eps=inputs.EPSILON, seed=args.seed, device=device)
        return attack.run_standard_evaluation(*tensors)[0].permute(0, 2, 3, 1).numpy()

    robust, seconds = {}, {}
    for name, attack in (("wscat_jax", ours), ("pyautoattack", theirs)):
        start = time.perf_counter()
        points = attack()
        seconds[name] = round(time.perf_counter() - start, 1)
        np.testing.assert_array_less(np.abs(points - images), inputs.EPSILON + 1e-6)
        robust[name] = int(inputs.correct(classifier, points, labels).sum())
        print(f"{name}: {robust[name]} of {len(labels)} robust, {seconds[name]} s", flush=True)
    speedup = round(seconds["pyautoattack"] / seconds["wscat_jax"], 2)
    facts = {"device": devices.describe(), "num_images": len(labels), "seed": args.seed}
    print(json.dumps({**facts, "robust": robust, "seconds": seconds, "speedup": speedup}))


if __name__ == "__main__":
    main()
