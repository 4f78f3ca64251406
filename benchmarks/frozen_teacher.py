"""How right the frozen teacher is, and whether the images of to_label.csv beat random ones.

python benchmarks/frozen_teacher.py photos photos.truth.csv

The table has the hidden labels. They score the teacher, and stand in for a person who labels.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import stats

from wscat_jax.data import sources
from wscat_jax.data.dataset import UNLABELED
from wscat_jax.models import pretrained, source
from wscat_jax.settings import DataSettings
from wscat_jax.teachers import features, label_review, probe
from wscat_jax.teachers.frozen import DEFAULT_ENCODER


def main() -> None:
    """Prints the teacher's accuracy, and its gain from chosen and from random further labels."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with train/, unlabeled/ and test/")
    parser.add_argument("truth", type=Path)
    parser.add_argument("--more-labels", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()

    given = sources.load(DataSettings(path=str(args.folder)))
    whole = sources.load(DataSettings(path=str(args.folder), labels=str(args.truth)))
    true = dict(zip(whole.file_names, [*whole.train.labels, *whole.test.labels], strict=True))
    truth = np.array([true[name] for name in given.file_names])
    size, num_classes = len(given.train.labels), len(given.class_names)
    paths = [str(args.folder / name) for name in given.file_names]
    encoded = features.encode(
        pretrained.load(source.parse(DEFAULT_ENCODER)), paths, np.arange(len(paths))
    )

    def teach(known: np.ndarray, seen: int = len(paths)) -> np.ndarray:
        labels = np.full(seen, UNLABELED)
        labels[known] = truth[known]
        return probe.fit_predict(encoded[:seen], labels, num_classes, seed=0).probabilities

    def on_test(known: np.ndarray) -> float:
        return 100 * np.mean((teach(known).argmax(axis=1) == truth)[size:])

    hidden = given.train.labels == UNLABELED
    right = (teach(np.flatnonzero(~hidden), size).argmax(axis=1) == truth[:size])[hidden]
    print(f"Pseudo-labels: {100 * right.mean():.1f}% of {len(right)} are right.")

    for per_class in (4, 20):
        scores = []
        for seed in range(args.seeds):
            order = np.random.default_rng(seed).permutation(size)
            first = np.concatenate(
                [order[truth[order] == c][:per_class] for c in range(num_classes)]
            )
            rest = np.random.default_rng([seed, 1]).permutation(np.setdiff1d(order, first))
            chosen = rest[label_review.least_certain(teach(first, size)[rest])]
            more = rest[:0], rest[: args.more_labels], chosen[: args.more_labels]
            scores.append([on_test(np.concatenate([first, rows])) for rows in more])
        before, by_chance, by_choice = np.transpose(scores)
        low, high = stats.ttest_rel(by_choice, by_chance).confidence_interval()
        print(
            f"From {per_class} labels a class, on {len(paths) - size} test images: "
            f"{before.mean():.1f}%. With {args.more_labels} more: {by_chance.mean():.1f}% at "
            f"random, {by_choice.mean():.1f}% as chosen. The gain is {low:.1f} to {high:.1f} "
            f"points, and choice wins {np.sum(by_choice > by_chance)} of {args.seeds} seeds."
        )


if __name__ == "__main__":
    main()
