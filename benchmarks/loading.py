"""The time and the peak memory of loading a folder, by its number of images.

Each load is all that `train` does with its data before training, in a fresh process: first
decoding, and then from the cache.
"""

import argparse
import contextlib
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from worker import Worker

from wscat_jax.data.prepared import prepare
from wscat_jax.settings import DataSettings


def write(root: Path, numbers: range, side: int) -> None:
    """Writes a random image for each of the `numbers` into a data folder.

    A tenth of the images is labelled, a tenth is for testing, and the rest is unlabelled.
    """
    for number in numbers:
        part, label = number % 10, number // 10 % 10
        folder = root / {0: f"train/{label}", 1: f"test/{label}"}.get(part, "unlabeled")
        folder.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (side, side, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png", compress_level=1)


def load(root: Path) -> tuple[float, int]:
    """Loads the folder as `train` does, and returns the seconds taken and the peak bytes."""
    begun = time.perf_counter()
    data = prepare(DataSettings(path=str(root)), seed=1)
    _ = data.normalisation, data.seen_images, data.fingerprint  # Each is a pass over the images.
    return time.perf_counter() - begun, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    """Prints the time and the memory of loading, for each number of images."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-images", type=int, nargs="+", default=[5000, 50_000])
    parser.add_argument("--side", type=int, default=32)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, written = Path(scratch, "images"), 0
        os.environ["XDG_CACHE_HOME"] = scratch
        for count in sorted(args.num_images):
            write(root, range(written, count), args.side)
            written, pixels = count, count * args.side**2 * 3
            for occasion in ("decoding", "cached"):
                with contextlib.closing(Worker()) as worker:
                    seconds, peak = worker.run(load, root)
                print(
                    f"{count:6} images, {pixels / 1e6:.0f} MB of pixels, {occasion}: "
                    f"{seconds:.1f} s, peak {peak / 1e6:.0f} MB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
