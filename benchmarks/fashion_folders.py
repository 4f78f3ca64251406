"""Writes Fashion-MNIST (Xiao, Rasul and Vollgraf 2017, MIT licence) as folders, with few labels.

The files come with Debian's package dataset-fashion-mnist.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = "t-shirt,trouser,pullover,dress,coat,sandal,shirt,sneaker,bag,ankle boot"


def main() -> None:
    """Writes the folders train/, unlabeled/ and test/."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--labels-per-class", type=int, default=100)
    args = parser.parse_args()
    names = CLASSES.split(",")

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((args.source / name).read_bytes())[header:], np.uint8)

    for part, prefix in (("train", "train"), ("test", "t10k")):
        images = read(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        seen = np.zeros(len(names), int)
        for number, label in enumerate(read(f"{prefix}-labels-idx1-ubyte.gz", 8)):
            seen[label] += 1
            hidden = part == "train" and seen[label] > args.labels_per_class
            folder = args.out / ("unlabeled" if hidden else f"{part}/{names[label]}")
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[number]).save(folder / f"{number:05}.png")


if __name__ == "__main__":
    main()
