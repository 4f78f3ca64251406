"""An epoch of the whole training loop, with validation and saving, beside as many bare steps.

The images are random, and have CIFAR-10's shape and split. The last line is JSON.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from wscat_jax import config as configuration
from wscat_jax import feed, prepare, stages, steps, train
from wscat_jax.data.dataset import from_arrays
from wscat_jax.workdir import Workdir


def bare_seconds(stage: train.Stage, num_steps: int) -> float:
    """Of one step, over steps that are sent back to back."""
    step, key = steps.compile_train_step(stage.recipe), jax.random.key(0)
    state, *inputs = steps.replicate((steps.init_state(stage.recipe, key), key, stage.labels))
    images, rows = next(feed.resident(stage.images, [stage.sampler.rows(0)]))
    for count in (2, num_steps):
        begun = time.perf_counter()
        for _ in range(count):
            state, _ = step(state, inputs[0], images, inputs[1], rows)
        jax.block_until_ready(state)
    return (time.perf_counter() - begun) / num_steps


def main() -> None:
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="wrn-10-1" if on_cpu else "wrn-28-10")
    parser.add_argument("--num-images", type=int, default=1250 if on_cpu else 50_000)
    args = parser.parse_args()
    images = np.random.default_rng(0).integers(0, 256, (args.num_images + 1, 32, 32, 3), np.uint8)
    labels = np.arange(args.num_images) % 10
    arrays = {"x_train": images[1:], "y_train": labels, "x_test": images[:1], "y_test": labels[:1]}
    keys = {"method": "wscat_sup", "model": args.model, "train.epochs": 4}
    config = configuration.from_stored({**keys, "data.validation_share": 800 / 50_000})
    data = prepare.load_data(config, from_arrays(arrays))
    with tempfile.TemporaryDirectory() as scratch:
        workdir = Workdir(Path(scratch))
        stage = stages.plan(config, data, workdir).student
        history = train.fit(stage, workdir).record.history
    loop = float(np.diff([epoch["seconds"] for epoch in history]).mean()) / stage.steps_per_epoch
    bare = bare_seconds(stage, min(100, stage.steps_per_epoch))
    times = {"loop_ms": round(1000 * loop, 1), "bare_ms": round(1000 * bare, 1)}
    facts = {"device": stages.device_name(), "model": args.model, "num_images": args.num_images}
    print(json.dumps({**facts, **times, "overhead": round(loop / bare - 1, 3)}))


if __name__ == "__main__":
    main()
