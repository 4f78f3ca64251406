"""Writes a small data set whose classes are hues, by dyeing photographs of anything.

It checks that views, which change hues, do no harm where the colour is the label.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

NUM_HUES = 12
IMAGES_PER_CLASS = {"train": 10, "unlabeled": 10, "test": 25}
HUE_SPREAD = 0.25  # How far a hue may stray, as a fraction of the step between classes.
MIN_SATURATION = 90  # Of 255, so that grey things take on the hue too.


def dyed(image: Image.Image, hue: float) -> Image.Image:
    """Returns the image with one `hue` throughout, which is a fraction of the colour wheel."""
    _, saturation, value = image.convert("HSV").split()
    hues = Image.new("L", image.size, round(255 * (hue % 1)))
    saturation = saturation.point(lambda level: max(level, MIN_SATURATION))
    return Image.merge("HSV", (hues, saturation, value)).convert("RGB")


def main() -> None:
    """Writes the folders train/, unlabeled/ and test/. No photograph is used twice."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a folder of at least 540 JPEG photographs")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    paths = sorted(args.source.glob("*.jpg"))
    rng.shuffle(paths)

    for part, count in IMAGES_PER_CLASS.items():
        for label in range(NUM_HUES):
            name = f"hue-{360 * label // NUM_HUES:03}"
            folder = args.out / (part if part == "unlabeled" else f"{part}/{name}")
            folder.mkdir(parents=True, exist_ok=True)
            for _ in range(count):
                path = paths.pop()
                hue = (label + rng.uniform(-HUE_SPREAD, HUE_SPREAD)) / NUM_HUES
                with Image.open(path) as image:
                    dyed(image, hue).save(folder / path.name, quality=95)


if __name__ == "__main__":
    main()
