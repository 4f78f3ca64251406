import logging

import pytest

from tests.support import linear_problem
from wscat_jax import evaluate
from wscat_jax.evaluation import forecast


@pytest.mark.usefixtures("one_device")
def test_it_counts_the_work_that_is_left(tmp_path, monkeypatch, caplog):
    """A gradient takes 3 s, so that PGD takes a minute for each image."""
    monkeypatch.setattr(forecast, "_seconds_per_gradient", lambda evaluator: 3)
    model, images, labels = linear_problem(size=30)
    labels[20:] = (labels[20:] + 1) % 4
    options = {"attacks": "pgd", "num_report_images": 5, "curve_scales": (0.5, 2)}
    options["is_shuffled"] = True  # The report then takes five images that are right.
    with caplog.at_level(logging.INFO, forecast.log.name):
        for _ in range(2):
            evaluate(model, images, labels, epsilon=0.04, cache=tmp_path / "cache.npz", **options)
    first, resumed = caplog.messages
    assert f"at epsilon 0.04 may take about {20 + 2 * 5 + 5} min" in first
    assert "about 5 min" in resumed


@pytest.mark.parametrize(
    ("shortest", "longest", "text"),
    [
        (5, 70, "about 1 min"),
        (120, 120, "about 2 min"),
        (120, 3 * 3600, "between 2 min and 3.0 hours, depending on how robust the model is"),
    ],
)
def test_a_range_is_given_only_if_its_ends_differ(shortest, longest, text):
    assert forecast.describe_time(shortest, longest) == text
