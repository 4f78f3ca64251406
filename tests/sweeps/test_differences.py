import numpy as np
import pytest

from benchmarks import coverage
from tests.support import make_results
from wscat_jax.evaluation import headline
from wscat_jax.results import ImageSet
from wscat_jax.sweeps import differences, shared_images
from wscat_jax.sweeps.grouping import Group


@pytest.mark.parametrize("case", coverage.CASES[1::2] + coverage.CASES[-3:-2], ids=str)
def test_the_interval_covers_the_truth(case):
    measured = coverage.simulate(case, trials=300)
    assert measured["covered"] >= 92
    if case.seeds == 10 and case.luck > 0.05:
        assert measured["covered"] <= 99.5
        assert measured["images_alone"] < 85


def test_two_runs_get_the_interval_of_paired_proportions():
    first, second = np.zeros((2, 1, 1000), bool)
    first[0, :40], second[0, 40:120] = True, True
    reach = 1.96 * np.sqrt((120 - 40**2 / 1000) / 999 / 1000 + 2e-6) * 100
    expected = pytest.approx((4 - reach, 4 + reach), abs=1e-3)
    assert differences.interval(first, second, paired=True) == expected
    assert differences.interval(first, second, paired=False) == expected
    assert differences.interval(first, first, paired=True) == pytest.approx(
        (-0.277, 0.277), abs=1e-3
    )


def test_images_are_paired_by_their_pixels_and_labels():
    def of(images, labels=(0, 0, 0), size=3, side=8):
        image_set = ImageSet(np.array(images), np.array(labels), (side,))
        return make_results({}, image_set=image_set, outcomes={"pgd": np.ones(size)})

    def places(*records):
        return shared_images.find(records, "pgd").tolist()

    assert places(of([7, 8, 9]), of([9, 7, 8], size=2)) == [[0, 2], [1, 0]]
    assert places(of([7, 8, 9]), of([7, 8, 9], (0, 1, 0))) == [[0, 2], [0, 2]]
    assert places(of([7, 8, 9]), of([1, 2, 3])) == [[], []]
    assert places(of([7, 8, 9]), of([1, 2, 3], side=16)) == [[0, 1, 2]] * 2


def test_the_robust_figures_are_compared_with_the_error_of_their_samples():
    def group(short, sample_size):
        natural, rows = np.ones(1000, bool), np.arange(1000)
        columns = {"apgd_short": short, "autoattack": short[:sample_size]}
        found = headline.estimate(natural, columns, sample_size)
        del found["unbroken"]  # The results have it among their outcomes.
        results = make_results(
            {"natural": 100},
            image_set=ImageSet(rows, 0 * rows, (8,)),
            outcomes={"natural": natural},
            **found,
        )
        return Group("", {}, [results])

    def first_row(*sizes):
        rows = np.arange(1000)
        return differences.compare(*map(group, (rows % 10 < 5, rows % 10 < 6), sizes)).differences[
            0
        ]

    measured, estimated = first_row(1000, 1000), first_row(10, 10)
    assert measured[:4] == estimated[:4] == ("robust", 1000, 50, 60)
    assert (measured.sign, estimated.sign) == (1, 0)
    assert first_row(1000, 0).column == "natural"
