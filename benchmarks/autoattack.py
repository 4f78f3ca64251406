"""Times our AutoAttack beside the PyTorch `pyautoattack`, on the same weights and images.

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
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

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
from wscat_jax.external import loading, preprocessing
from wscat_jax.models import source
from wscat_jax.training import devices
from wscat_jax.utils.numbers import number
from wscat_jax.utils.pixels import to_float

# AutoAttack's standard budget.
NUM_STEPS = 100
NUM_QUERIES = 5000
NUM_TARGETS = 9


class Problem(NamedTuple):
    """One model in the form that each implementation takes, and the images to attack.

    Attributes:
        logits_fn: the model for our attacks, which takes images [B, H, W, C].
        torch_model: the model for `pyautoattack`, which takes tensors [B, C, H, W].
        images: floats [N, H, W, C] in [0, 1].
        labels: their classes.
    """

    logits_fn: Any
    torch_model: Any
    images: np.ndarray
    labels: np.ndarray


class Measurement(NamedTuple):
    """The outcome of one implementation's attack.

    Attributes:
        num_robust: the number of images that the model still gets right.
        seconds: the time of the attack.
        peak_gib: the most memory that the process has held so far.
    """

    num_robust: int
    seconds: float
    peak_gib: float


def wide_resnet_problem(args: argparse.Namespace, device: str) -> Problem:
    """Returns the WideResNet of --weights, with the first test images."""
    classifier, test = inputs.load(args)
    pixels, labels = test.take(slice(args.num_images))
    module = WideResNet(classifier).to(device).eval()
    logits_fn = models.from_torch(module) if args.in_torch else classifier
    return Problem(logits_fn, module, to_float(pixels), labels)


def hugging_face_problem(args: argparse.Namespace, device: str) -> Problem:
    """Returns the classifier of --model, with the --photos and its own answers as their labels."""
    model = loading.load(source.parse(args.model, is_trained=True))
    paths = image_io.find(args.photos)[: args.num_images]
    shape = preprocessing.input_shape(model, paths, data_channels=3)
    images = to_float(preprocessing.resize_to_batch(model, paths, shape))
    labels = np.concatenate([model.logits_fn(image[None]).argmax(axis=-1) for image in images])
    module = model.logits_fn.runner.module  # type: ignore[attr-defined]
    mean, std = (torch.tensor(x, device=device).view(-1, 1, 1) for x in model.normalisation)

    def torch_model(batch: Any) -> Any:
        return module((batch - mean) / std).logits

    return Problem(model.logits_fn, torch_model, images, labels)


def scale_budget(peer: AutoAttack, share: float) -> None:
    """Cuts the steps of all four attacks to this share, in the peer and in our implementation."""
    steps = round(NUM_STEPS * share)
    queries = round(NUM_QUERIES * share)
    peer.apgd.n_iter = peer.apgd_targeted.n_iter = peer.fab.n_iter = steps
    peer.square.n_queries = queries
    ensemble.MEMBERS.update(
        apgd_ce=apgd.search(steps),
        apgd_targeted=apgd.search(steps, num_targets=NUM_TARGETS),
        fab_targeted=fab.search(steps),
        square=squares.search(queries),
    )


def measure(
    name: str, attack: Callable[[], np.ndarray], problem: Problem, norm: str, epsilon: float
) -> Measurement:
    """Runs an attack, checks that it keeps within epsilon, and prints and returns the outcome."""
    start = time.perf_counter()
    adversarial = attack()
    seconds = round(time.perf_counter() - start, 1)
    peak_gib = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2)
    distances = NORMS[norm].length(adversarial - problem.images)
    np.testing.assert_array_less(distances, epsilon * (1 + 1e-5) + 1e-6)
    num_robust = int(inputs.correct(problem.logits_fn, adversarial, problem.labels).sum())
    print(f"{name}: {num_robust} of {len(problem.labels)} robust, {seconds} s", flush=True)
    return Measurement(num_robust, seconds, peak_gib)


def parse_arguments(on_gpu: bool) -> argparse.Namespace:
    """Returns the command line's arguments. A GPU attacks more images by default."""
    parser = inputs.parser(__doc__)
    parser.add_argument("--num-images", type=int, default=1000 if on_gpu else 256)
    parser.add_argument("--norm", choices=NORMS, default="linf")
    parser.add_argument("--epsilon", type=number, help="by default 8/255, or 0.5 in L2")
    parser.add_argument("--model", help="a Hugging Face classifier, in place of --weights")
    parser.add_argument("--photos", type=Path, help="a folder of images for --model")
    parser.add_argument("--in-torch", action="store_true", help="PyTorch runs our --weights too")
    parser.add_argument("--budget", type=float, default=1, help="below 1, it is not AutoAttack")
    return parser.parse_args()


def main() -> None:
    """Checks that both forms of the model agree, runs both attacks, and prints the results."""
    on_gpu = jax.default_backend() == "gpu"
    args = parse_arguments(on_gpu)
    jax.config.update("jax_enable_compilation_cache", False)
    device = "cuda" if on_gpu else "cpu"
    epsilon = args.epsilon or NORMS[args.norm].usual_epsilon
    load_problem = hugging_face_problem if args.model else wide_resnet_problem
    problem = load_problem(args, device)
    logits_fn, torch_model, images, labels = problem

    torch_images = torch.tensor(images).permute(0, 3, 1, 2).contiguous()
    torch_labels = torch.tensor(labels).long()
    their_logits = torch_model(torch_images[:8].to(device)).detach().cpu()
    np.testing.assert_allclose(their_logits, logits_fn(images[:8]), atol=2e-2 if on_gpu else 1e-4)
    peer = AutoAttack(
        torch_model, norm=args.norm.capitalize(), eps=epsilon, seed=args.seed, device=device
    )
    scale_budget(peer, args.budget)

    def our_attack() -> np.ndarray:
        key = jax.random.key(args.seed)
        return np.asarray(
            attacks.autoattack(key, logits_fn, images, labels, epsilon=epsilon, norm=args.norm)
        )

    def their_attack() -> np.ndarray:
        adversarial = peer.run_standard_evaluation(torch_images, torch_labels)[0]
        return adversarial.permute(0, 2, 3, 1).numpy()

    # Ours goes first, so that the peak of memory is its own.
    ours = measure("wscat_jax", our_attack, problem, args.norm, epsilon)
    theirs = measure("pyautoattack", their_attack, problem, args.norm, epsilon)
    summary = {
        "device": devices.describe(),
        "num_images": len(labels),
        "seed": args.seed,
        "norm": args.norm,
        "epsilon": epsilon,
        "budget": args.budget,
        "our_peak_gib": ours.peak_gib,
        "robust": {"wscat_jax": ours.num_robust, "pyautoattack": theirs.num_robust},
        "seconds": {"wscat_jax": ours.seconds, "pyautoattack": theirs.seconds},
        "speedup": round(theirs.seconds / ours.seconds, 2),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
