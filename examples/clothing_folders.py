"""Lays out some of the Clothing Dataset as a user's folders, for the tutorial on photographs.

git clone https://github.com/alexeygrigorev/clothing-dataset-small
python examples/clothing_folders.py clothing-dataset-small photos

The photographs were collected and labelled by Alexey Grigorev and contributors, under CC0.
"""

import argparse
import csv
import random
import shutil
from pathlib import Path

LABELS_PER_CLASS = 20
NUM_UNLABELED = 200


def main() -> None:
    """Writes train/, unlabeled/ and test/, and beside them a table of the labels left out."""
    parser = argparse.ArgumentParser(description="Lays out the clothes for the tutorial.")
    parser.add_argument("source", type=Path, help="the data set, with train/ and test/")
    parser.add_argument("out", type=Path, help="a new folder")
    args = parser.parse_args()
    shutil.copytree(args.source / "test", args.out / "test")

    rng = random.Random(0)
    others = []
    for folder in sorted((args.source / "train").iterdir()):
        photographs = sorted(folder.iterdir())
        rng.shuffle(photographs)
        (args.out / "train" / folder.name).mkdir(parents=True)
        for path in photographs[:LABELS_PER_CLASS]:
            shutil.copy(path, args.out / "train" / folder.name)
        others += photographs[LABELS_PER_CLASS:]

    rng.shuffle(others)
    (args.out / "unlabeled").mkdir()
    with Path(f"{args.out}.answers.csv").open("w", newline="") as file:
        answers = csv.writer(file, lineterminator="\n")
        for path in others[:NUM_UNLABELED]:
            shutil.copy(path, args.out / "unlabeled")
            answers.writerow([f"unlabeled/{path.name}", path.parent.name])


if __name__ == "__main__":
    main()
