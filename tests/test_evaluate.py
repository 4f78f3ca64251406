import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from tests.support import linear_problem, truly_robust
from wscat_jax import attacks, scores
from wscat_jax.data.dataset import Examples
from wscat_jax.evaluate import Evaluator, Ledger

MODEL, IMAGES, LABELS = linear_problem(size=101)
LABELS[::10] = (LABELS[::10] + 1) % 4
EXAMPLES = Examples(np.rint(255 * IMAGES).astype(np.uint8), LABELS)
PIXELS = EXAMPLES.images / np.float32(255)


def evaluator(model=MODEL, **options):
    return Evaluator(model, EXAMPLES, **{"epsilon": 0.04, "seed": 0, "batch_size": 32, **options})


def outcomes(evaluator):
    ascents = {name: evaluator.robust(name) for name in ("fgsm", "pgd", "cw")}
    return {
        "natural": evaluator.natural(),
        **ascents,
        "autoattack": evaluator.autoattack()["square"],
    }


def test_every_image_counts_once_whatever_the_batch_size():
    first, again, other = (outcomes(evaluator(batch_size=size)) for size in (32, 32, 101))
    np.testing.assert_equal(first, again)
    np.testing.assert_equal(first, other)
    np.testing.assert_array_equal(first["natural"], MODEL(PIXELS).argmax(axis=-1) == LABELS)
    np.testing.assert_array_equal(first["autoattack"], truly_robust(MODEL, PIXELS, LABELS, 0.04))
    assert not any((correct & ~first["natural"]).any() for correct in first.values())


@pytest.mark.parametrize("name", ["fgsm", "pgd", "cw"])
def test_the_evaluators_ascents_are_the_librarys(name):
    points = getattr(attacks, name)(jax.random.key(0), MODEL, PIXELS, LABELS, epsilon=0.04)
    expected = evaluator().natural() & (MODEL(points).argmax(axis=-1) == LABELS)
    assert np.sum(evaluator().robust(name) != expected) <= (name != "fgsm")  # The starts differ.


def test_zero_epsilon_gives_natural_accuracy():
    figures = outcomes(evaluator(epsilon=0.0))
    np.testing.assert_equal(figures, dict.fromkeys(figures, figures["natural"]))


def test_an_interrupted_measurement_resumes_for_the_same_subject_only(tmp_path):
    path, measured = tmp_path / "ledger.npz", []

    def measure(rows, on_progress):
        measured.append(rows.start)
        if len(measured) == 2:
            raise KeyboardInterrupt
        return np.arange(10)[rows]

    with pytest.raises(KeyboardInterrupt):
        Ledger(path, "model").column("x", 10, 4, measure)
    assert Ledger(path, "model").column("x", 10, 4, measure).tolist() == list(range(10))
    assert Ledger(path, "model").column("x", 3, 4, measure).tolist() == [0, 1, 2]
    assert measured == [0, 4, 4, 8]
    Ledger(path, "another model").column("x", 3, 4, measure)
    assert measured[4:] == [0]


def warnings_of(function):
    judged = evaluator(Partial(function, MODEL))
    figures, stages = {"natural": judged.natural()}, judged.autoattack()
    return " ".join(
        scores.diagnose(judged.logits, LABELS, judged.zero_gradients(32), figures, stages)
    )


def test_warnings():
    assert not warnings_of(lambda model, x: model(x))
    assert "one class" in warnings_of(lambda model, x: 0 * model(x) + jnp.arange(4))
    assert "random guess" in warnings_of(lambda model, x: jnp.sin(100 * model(x)))
    masked = warnings_of(lambda model, x: model(jnp.round(255 * x) / 255))
    assert "zero gradient at 32 of 32" in masked
    assert "Square" in masked


def test_the_mean_is_harmonic_and_needs_all_five_parts():
    def summary(counts):
        flags = {k: np.arange(10_000) < n for k, n in zip(scores.MEAN_OF, counts, strict=False)}
        return scores.summarize(flags, np.arange(10_000) // 5000, num_classes=3)

    paper = summary([8093, 5962, 5852, 5315, 5223])
    assert paper["accuracy"]["mean"] == pytest.approx(59.40, abs=0.005)
    assert paper["interval"]["mean"] == pytest.approx([58.5, 60.3], abs=0.15)
    assert paper["per_class"]["pgd"] == [100, 17.04, None]
    assert summary([9515, 4237, 2, 1, 0])["accuracy"]["mean"] == 0
    assert "mean" not in summary([8093, 5962, 5852, 5315])["accuracy"]


def test_wilson_intervals():
    assert scores.wilson_interval(np.arange(100) < 50) == pytest.approx([40.38, 59.62], abs=0.01)
    assert scores.wilson_interval(np.zeros(100)) == pytest.approx([0, 3.70], abs=0.01)
