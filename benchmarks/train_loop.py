"""An epoch of the whole training loop, with validation and saving, beside as many bare steps.

The images are random, and have CIFAR-10's shape and split. The last line is JSON.
"""

import argparse
import json
import tempfile
from pathlib import Path

import jax
import numpy as np

from wscat_jax import config
from wscat_jax.data.dataset import from_arrays
from wscat_jax.pipeline import resolve
from wscat_jax.pipeline.plan import make_plan
from wscat_jax.pipeline.stages import labeled_targets
from wscat_jax.training import devices, loop
from wscat_jax.training.profiling import profile_step
from wscat_jax.training.stage import Duration

TIMING_SECONDS = 10


def main() -> None:
    """Prints the time of a step within the loop, and that of a bare step."""
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="wrn-10-1" if on_cpu else "wrn-28-10")
    parser.add_argument("--num-images", type=int, default=1250 if on_cpu else 50_000)
    args = parser.parse_args()
    images = np.random.default_rng(0).integers(0, 256, (args.num_images + 1, 32, 32, 3), np.uint8)
    labels = np.arange(args.num_images) % 10
    arrays = {"x_train": images[1:], "y_train": labels, "x_test": images[:1], "y_test": labels[:1]}
    keys = {"method": "wscat_sup", "model": args.model, "train.epochs": 4}
    given = config.from_stored({**keys, "data.validation_share": 800 / 50_000})
    settings = config.freeze(given)
    with tempfile.TemporaryDirectory() as scratch:
        run = resolve.for_training(settings, Path(scratch), from_arrays(arrays))
        stage, targets = make_plan(run).student, labeled_targets(run.data)
        history = loop.train(stage, targets, Duration(stage.planned_steps)).loop_state.history
    whole = float(np.diff([epoch["seconds"] for epoch in history]).mean()) / stage.steps_per_epoch
    bare = profile_step(stage, targets, TIMING_SECONDS).step
    times = {"loop_ms": round(1000 * whole, 1), "bare_ms": round(1000 * bare, 1)}
    facts = {"device": devices.describe(), "model": args.model, "num_images": args.num_images}
    print(json.dumps({**facts, **times, "overhead": round(whole / bare - 1, 3)}))


if __name__ == "__main__":
    main()
