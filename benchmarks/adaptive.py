"""Sets `apgd_adaptive` beside `pyautoattack`'s full AutoAttack, on the same weights and images.

    python benchmarks/adaptive.py --workdir=runs/digits

The model is that of a finished run, with the run's own test images, or else the WideResNet of
--weights. The benchmark counts the images that each attack leaves, and the gradients that ours
spends. Both run in float32, and our time includes compilation. The last line is JSON.
"""

import argparse
import json
import runpy
import tempfile
import time
from pathlib import Path

import inputs
import jax
import numpy as np
import torch
from counting import CountingBatcher
from pyautoattack import AutoAttack

from wscat_jax import models
from wscat_jax.attacks import adaptive, search
from wscat_jax.attacks.threat import NORMS, Threat
from wscat_jax.data.dataset import Examples
from wscat_jax.inference import export
from wscat_jax.pipeline import resolve
from wscat_jax.training import devices
from wscat_jax.utils.numbers import number
from wscat_jax.utils.pixels import to_float
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir


def load(args: argparse.Namespace) -> tuple[models.Classifier, Examples, Threat]:
    """Returns the model, its test images in the order of sampling, and the threat."""
    if not args.workdir:
        classifier, test = inputs.load(args)
        epsilon = args.epsilon or NORMS[args.norm].usual_epsilon
        return classifier, test, Threat(epsilon, norm=args.norm)
    stored = open_run(Workdir(args.workdir))
    run = resolve.for_evaluation(stored.config.settings, args.workdir)
    return stored.model(), run.data.test, run.threat


def run_pyautoattack(
    classifier: models.Classifier, images: np.ndarray, labels: np.ndarray, threat: Threat, seed: int
) -> np.ndarray:
    """Returns the images after the standard AutoAttack, on the classifier's export to PyTorch."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        export.write_pytorch(classifier, Path(folder))
        module = runpy.run_path(f"{folder}/model.py")["load"]().to(device).requires_grad_(False)
    torch_images = torch.tensor(images).permute(0, 3, 1, 2).contiguous()
    their_logits = module(torch_images[:8].to(device)).cpu()
    np.testing.assert_allclose(their_logits, classifier(images[:8]), atol=2e-2)
    peer = AutoAttack(
        module, norm=threat.norm.capitalize(), eps=threat.epsilon, seed=seed, device=device
    )
    attacked = peer.run_standard_evaluation(torch_images, torch.tensor(labels).long())[0]
    return attacked.permute(0, 2, 3, 1).cpu().numpy()


def main() -> None:
    """Runs both attacks, and prints what each leaves and what it costs."""
    parser = inputs.parser(__doc__)
    parser.add_argument("--workdir", type=Path, help="a finished run, in place of --weights")
    parser.add_argument("--num-images", type=int, default=1000)
    parser.add_argument("--norm", choices=NORMS, default="linf", help="for --weights")
    parser.add_argument("--epsilon", type=number, help="for --weights: 8/255, or 0.5 in L2")
    args = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    classifier, test, threat = load(args)
    pixels, labels = test.take(slice(args.num_images))
    images = to_float(pixels)

    start = time.perf_counter()
    batcher = CountingBatcher(classifier, images.shape[1:])
    batch = search.make_batch(jax.random.key(args.seed), images, labels, threat)
    _, ours = adaptive.run(batcher, batch)
    our_seconds = time.perf_counter() - start
    gradients = np.array([batcher.gradients_by_id[row] for row in range(len(labels))])
    print(f"apgd_adaptive leaves {ours.sum()} of {len(labels)}", flush=True)

    start = time.perf_counter()
    attacked = run_pyautoattack(classifier, images, labels, threat, args.seed)
    their_seconds = time.perf_counter() - start
    theirs = inputs.correct(classifier, attacked, labels)

    summary = {
        "device": devices.describe(),
        "num_images": len(labels),
        "seed": args.seed,
        "norm": threat.norm,
        "epsilon": threat.epsilon,
        "natural": int(inputs.correct(classifier, images, labels).sum()),
        "robust": {"apgd_adaptive": int(ours.sum()), "pyautoattack": int(theirs.sum())},
        "broken_only_by": {
            "apgd_adaptive": int(np.sum(theirs & ~ours)),
            "pyautoattack": int(np.sum(ours & ~theirs)),
        },
        "gradients_on_a_survivor": round(gradients[ours].sum() / max(ours.sum(), 1), 1),
        "all_gradients_per_survivor": round(gradients.sum() / max(ours.sum(), 1), 1),
        "seconds": {"apgd_adaptive": round(our_seconds), "pyautoattack": round(their_seconds)},
        "speedup": round(their_seconds / our_seconds, 1),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
