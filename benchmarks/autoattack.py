"""Our AutoAttack beside the PyTorch `pyautoattack`, on the same weights and images.

Both run in float32 at their framework's default precision (TF32 convolutions on NVIDIA GPUs) and
default batch size. Our time includes compilation, with no cache. With --model or --in-torch, both
attack the very same PyTorch module. The labels for --model are its own answers. The last line is
JSON.
"""

import argparse
import json
import os
import resource
import time
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU too.

import inputs
import jax
import numpy as np
import torch
from pyautoattack import AutoAttack
from torch_model import WideResNet

from wscat_jax import attacks, models
from wscat_jax.attacks import apgd, ensemble, fab, squares
from wscat_jax.attacks.threat import NORMS
from wscat_jax.data import image_io
from wscat_jax.external import loading
from wscat_jax.models import source
from wscat_jax.teachers.classifier import input_shape, resized
from wscat_jax.training import devices
from wscat_jax.utils.keys import number
from wscat_jax.utils.pixels import to_float


def built_in(args: argparse.Namespace, device: str) -> tuple[Any, Any, np.ndarray, np.ndarray]:
    """The model in JAX and in PyTorch, the images and their labels."""
    classifier, test = inputs.load(args)
    pixels, labels = test.take(slice(args.num_images))
    module = WideResNet(classifier).to(device).eval()
    ours = models.from_torch(module) if args.in_torch else classifier
    return ours, module, to_float(pixels), labels


def hugging_face(args: argparse.Namespace, device: str) -> tuple[Any, Any, np.ndarray, np.ndarray]:
    model = loading.load(source.parse(args.model, is_trained=True))
    paths = image_io.find(args.photos)[: args.num_images]
    images = to_float(np.stack([*resized(model, paths, input_shape(model, paths, 3))]))
    module = model.logits_fn.runner.module  # type: ignore[attr-defined]
    mean, std = (torch.tensor(x, device=device).view(-1, 1, 1) for x in model.normalisation)
    labels = np.concatenate([model.logits_fn(image[None]).argmax(axis=-1) for image in images])
    return model.logits_fn, lambda x: module((x - mean) / std).logits, images, labels


def shorten(theirs: AutoAttack, share: float) -> None:
    """Cuts the steps of all four attacks, in both implementations."""
    steps, queries = round(100 * share), round(5000 * share)
    theirs.apgd.n_iter = theirs.apgd_targeted.n_iter = theirs.fab.n_iter = steps
    theirs.square.n_queries = queries
    ensemble.MEMBERS.update(
        apgd_ce=apgd.search(steps),
        apgd_targeted=apgd.search(steps, num_targets=9),
        fab_targeted=fab.search(steps),
        square=squares.search(queries),
    )


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    parser = inputs.parser(__doc__)
    parser.add_argument("--num-images", type=int, default=1000 if on_gpu else 256)
    parser.add_argument("--norm", choices=NORMS, default="linf")
    parser.add_argument("--epsilon", type=number, help="by default 8/255, or 0.5 in L2")
    parser.add_argument("--model", help="a Hugging Face classifier, in place of --weights")
    parser.add_argument("--photos", type=Path, help="a folder of images for --model")
    parser.add_argument("--in-torch", action="store_true", help="PyTorch runs our --weights too")
    parser.add_argument("--budget", type=float, default=1, help="below 1, it is not AutoAttack")
    args = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    device, ball = "cuda" if on_gpu else "cpu", NORMS[args.norm]
    epsilon = args.epsilon or ball.usual_epsilon
    classifier, model, images, labels = (hugging_face if args.model else built_in)(args, device)
    tensors = torch.tensor(images).permute(0, 3, 1, 2).contiguous(), torch.tensor(labels).long()
    their_logits = model(tensors[0][:8].to(device)).detach().cpu()
    np.testing.assert_allclose(their_logits, classifier(images[:8]), atol=2e-2 if on_gpu else 1e-4)
    peer = AutoAttack(
        model, norm=args.norm.capitalize(), eps=epsilon, seed=args.seed, device=device
    )
    shorten(peer, args.budget)

    def ours() -> np.ndarray:
        key, options = jax.random.key(args.seed), {"epsilon": epsilon, "norm": args.norm}
        return np.asarray(attacks.autoattack(key, classifier, images, labels, **options))

    def theirs() -> np.ndarray:
        return peer.run_standard_evaluation(*tensors)[0].permute(0, 2, 3, 1).numpy()

    robust, seconds, peak_gib = {}, {}, []
    for name, attack in (("wscat_jax", ours), ("pyautoattack", theirs)):
        start = time.perf_counter()
        points = attack()
        seconds[name] = round(time.perf_counter() - start, 1)
        peak_gib.append(round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2))
        np.testing.assert_array_less(ball.length(points - images), epsilon * (1 + 1e-5) + 1e-6)
        robust[name] = int(inputs.correct(classifier, points, labels).sum())
        print(f"{name}: {robust[name]} of {len(labels)} robust, {seconds[name]} s", flush=True)
    speedup = round(seconds["pyautoattack"] / seconds["wscat_jax"], 2)
    facts = {"device": devices.describe(), "num_images": len(labels), "seed": args.seed}
    facts |= {"norm": args.norm, "epsilon": epsilon, "budget": args.budget}
    facts |= {"our_peak_gib": peak_gib[0]}
    print(json.dumps({**facts, "robust": robust, "seconds": seconds, "speedup": speedup}))


if __name__ == "__main__":
    main()
