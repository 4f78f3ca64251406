import numpy as np
import pytest

from tests.support import make_results
from wscat_jax.evaluation import scores
from wscat_jax.report import summary
from wscat_jax.results import Results


def summarize(outcomes, labels):
    figures = scores.summarize(outcomes, np.zeros((len(labels), 3)), labels, "abc")
    return Results(
        identity=make_results({}).identity,
        seed=0,
        same_images=figures.same_images,
        per_class=figures.per_class,
        **figures.overall.to_dict(),
    )


def test_the_mean_is_harmonic_and_needs_all_five_parts():
    def scored(counts):
        flags = {k: np.arange(10_000) < n for k, n in zip(scores.MEAN_OF, counts, strict=False)}
        return summarize(flags, np.arange(10_000) // 5000)

    paper = scored([8093, 5962, 5852, 5315, 5223])
    assert paper.accuracy["mean"] == pytest.approx(59.40, abs=0.005)
    assert paper.interval["mean"] == pytest.approx([58.5, 60.3], abs=0.15)
    assert paper.per_class["pgd"] == [100, 17.04, None]
    assert scored([9515, 4237, 2, 1, 0]).accuracy["mean"] == 0
    assert "mean" not in scored([8093, 5962, 5852, 5315]).accuracy


def test_wilson_intervals():
    assert scores.wilson_interval(np.arange(100) < 50) == pytest.approx([40.38, 59.62], abs=0.01)
    assert scores.wilson_interval(np.zeros(100)) == pytest.approx([0, 3.70], abs=0.01)


def test_confusion_and_the_accuracy_of_the_most_confident():
    logits, labels = (
        np.log([[0.9, 0.1], [0.2, 0.8], [0.7, 0.3], [0.6, 0.4]]),
        np.array([0, 1, 1, 1]),
    )
    assert scores.confusion(logits, labels).tolist() == [[1, 0], [2, 1]]
    curve = scores.by_confidence(logits, logits.argmax(axis=1) == labels)
    np.testing.assert_allclose(
        list(curve.values()), [[0.6, 0.7, 0.8], [100, 75, 50], [50, 200 / 3, 100]]
    )


def test_columns_of_unlike_sizes_are_also_scored_on_the_images_that_they_share():
    outcomes = dict.fromkeys(scores.MEAN_OF, np.arange(1000) < 100) | {
        "autoattack": np.arange(64) < 48
    }
    figures = summarize(outcomes, np.zeros(1000, int))
    assert (figures.accuracy["pgd"], figures.same_images.accuracy["pgd"]) == (10, 100)
    assert figures.accuracy["mean"] == pytest.approx(5 / (4 / 100 + 1 / 75))
    whole, shared = ({row[0]: row[1] for row in rows} for _, rows in summary.blocks(figures))
    assert "AutoAttack" not in whole
    assert (shared["PGD"], shared["AutoAttack"]) == ("100.00", "75.00")


def test_the_mean_of_one_image_has_a_true_interval():
    outcomes = dict.fromkeys(scores.MEAN_OF, np.ones(1, bool))
    figures = scores.summarize(outcomes, np.eye(2)[:1], np.zeros(1, int), "ab")
    assert figures.overall.interval["mean"] == pytest.approx([2.5, 100], abs=1)


def test_of_many_classes_neighbours_share_a_cell_of_the_confusion_matrix():
    logits = np.zeros((3, 21_843))
    logits[[0, 1, 2], [1, 21_842, 21_842]] = 1
    counts = scores.confusion(logits, np.array([0, 0, 21_841]))
    assert counts.shape == (256, 256)
    assert (counts[0, 0], counts[0, -1], counts[-1, -1], counts.sum()) == (1, 1, 1, 3)
