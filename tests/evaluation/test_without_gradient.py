"""Models without a useful gradient, and images that were attacked elsewhere."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wscat_jax
from launch import main
from tests.support import ROOT, linear_problem, read_results, truly_robust, write_folders
from wscat_jax import attacks
from wscat_jax.utils.errors import BelowThreshold, UserError

MODEL, IMAGES, LABELS = linear_problem(size=64)
TRUTH = truly_robust(MODEL, IMAGES, LABELS, 0.04)
SQUARE = "square(num_queries=300)"


def measure(model, attacks, **options):
    options = {"epsilon": 0.04, "batch_size": 64} | options
    return wscat_jax.evaluate(model, IMAGES, LABELS, attacks=attacks, **options)


def rounding(images):
    return MODEL(jnp.round(255 * images) / 255)


def outside_jax(images):
    shape = jax.ShapeDtypeStruct((len(images), 4), np.float32)
    return jax.pure_callback(lambda array: MODEL(np.asarray(array)), shape, images)


def on_surrogate():
    key = jax.random.key(0)
    return attacks.apgd_targeted(key, MODEL, IMAGES, LABELS, epsilon=0.04, num_steps=10)


@pytest.mark.parametrize("model", [rounding, outside_jax, lambda x: MODEL(x + jnp.sqrt(0 * x))])
def test_square_gives_an_upper_bound_that_passes_no_gate(model):
    with pytest.raises(UserError, match=r"BPDA.*square"):
        measure(model, ["pgd", SQUARE])
    results = measure(model, SQUARE, fail_under=1)
    on_plain_model = measure(MODEL, SQUARE).outcomes["robust"]
    assert TRUTH.sum() <= on_plain_model.sum() < 48
    np.testing.assert_array_equal(results.outcomes["robust"], on_plain_model)
    assert results.robust_kind == "upper bound"
    assert "no useful gradient" in results.warnings[0]
    assert not results.gate["passed"]
    assert "upper bound" in results.gate["reason"]


def test_the_report_of_such_a_model_has_nothing_from_pgd(tmp_path):
    mine = {"mine": lambda key, model, images, labels, epsilon: images}
    results = measure(rounding, mine, report=tmp_path / "report.html")
    assert (results.epsilon_curve, results.headline["attacks"]) == (None, ["mine"])
    page = (tmp_path / "report.html").read_text()
    assert "There is no curve" in page
    assert "under PGD" not in page


def test_the_manuals_straight_through_gradient_gives_the_true_figure():
    manual = (ROOT / "docs/evaluation.md").read_text()
    (code,) = [b for b in re.findall(r"```python\n(.*?)```", manual, re.S) if "stop_gradient" in b]
    names = {"jax": jax, "jnp": jnp, "model": MODEL}
    exec(code, names)
    np.testing.assert_allclose(names["defended"](IMAGES), MODEL(np.round(15 * IMAGES) / 15), 1e-4)
    results = measure(names["defended"], "apgd_adaptive")
    weights, _ = MODEL.args
    truth = results.outcomes["natural"].copy()
    for rival in range(4):  # Rounding keeps the order of values, so the worst point is a corner.
        direction = np.sign(weights[:, [rival]] - weights[:, LABELS]).T.reshape(IMAGES.shape)
        corner = np.clip(IMAGES + 0.04 * direction, 0, 1)
        truth &= names["defended"](corner).argmax(axis=-1) == LABELS
    np.testing.assert_array_equal(results.outcomes["robust"], truth)


def test_transferred_images_are_a_column_that_counts_towards_the_robust_figure():
    def misleading(x):
        return 2 * jax.lax.stop_gradient(MODEL(x)) - MODEL(x)

    points = on_surrogate()
    results = measure(misleading, ["pgd", {"surrogate": points}], keep_adversarial=True)
    assert results.accuracy["pgd"] == 100
    np.testing.assert_array_equal(results.outcomes["surrogate"], TRUTH)
    np.testing.assert_array_equal(results.outcomes["robust"], TRUTH)
    np.testing.assert_array_equal(results.adversarial["surrogate"], points)
    assert "made elsewhere, beat the gradient attacks" in results.warnings[0]
    sample = measure(rounding, {"surrogate": points}, num_images=20)
    assert (sample.outcomes["surrogate"] == TRUTH[sample.rows]).mean() >= 0.9


def test_transferred_images_are_checked_against_the_threat_and_the_test_set():
    points = on_surrogate()
    results = measure(MODEL, {"surrogate": points}, epsilon=0.02)
    assert results.accuracy["surrogate"] == 100
    assert f"beyond epsilon or the bounds at {np.sum(~TRUTH)} images" in results.warnings[0]
    for wrong in (points[:10], points[..., 0]):
        with pytest.raises(UserError, match="one for each test image"):
            measure(MODEL, {"surrogate": wrong})
    with pytest.raises(UserError, match="built-in column"):
        measure(MODEL, {"autoattack": points})


def by_brightness():
    def logits_fn(images):
        level = 30 * (images.mean(axis=(1, 2, 3)) - 0.5)
        return jnp.stack([-level, level], axis=-1)

    logits_fn.class_names, logits_fn.normalises_input = ["dark", "light"], True
    return logits_fn


def rounded_brightness():
    def logits_fn(images):
        return by_brightness()(jnp.round(255 * images) / 255)

    logits_fn.class_names, logits_fn.normalises_input = ["dark", "light"], True
    return logits_fn


@pytest.mark.slow
def test_the_command_line_transfers_saved_images_to_a_model_without_a_gradient(tmp_path):
    write_folders(tmp_path / "images", {"light": 20}, low=100)
    write_folders(tmp_path / "images", {"dark": 20}, high=150)
    saved = tmp_path / "attacked.npz"

    def evaluate(factory, *flags):
        source = f"--model={__name__}:{factory}", f"--config.data.path={tmp_path / 'images'}"
        workdir = f"--workdir={tmp_path / factory}"
        return main.run(["evaluate", *source, workdir, "--config.epsilon=50/255", *flags])

    evaluate("by_brightness", "--config.eval.attacks=fgsm", f"--save-adversarial={saved}")
    expected = read_results(tmp_path / "by_brightness")["accuracy"]["fgsm"]
    assert 0 < expected < 100
    arrays = dict(np.load(saved))
    np.savez(saved, clean=arrays["clean"][::-1], fgsm=arrays["fgsm"][::-1])
    flags = "--config.eval.attacks=natural", f"--transfer={saved}"
    with pytest.raises(BelowThreshold, match="upper bound"):
        evaluate("rounded_brightness", *flags, "--fail-under=1")
    results = read_results(tmp_path / "rounded_brightness")
    assert results["accuracy"]["transferred fgsm"] == expected
    folders = [str(tmp_path / name) for name in ("by_brightness", "rounded_brightness")]
    assert "Natural" in main.run(["compare", *folders, f"--out={tmp_path / 'both.html'}"])

    np.savez(saved, clean=arrays["clean"], fgsm=arrays["fgsm"][:10])
    evaluate("rounded_brightness", *flags)
    assert read_results(tmp_path / "rounded_brightness")["num_images"]["transferred fgsm"] == 10
    for content, cause in [
        ({"clean": arrays["clean"][::2], "fgsm": arrays["fgsm"][::2]}, "20 of the 40 test images"),
        ({"fgsm": arrays["fgsm"]}, "no array `clean`"),
        ({"clean": arrays["clean"]}, "no attacked images"),
        ({"clean": arrays["clean"][:, :4]}, "have the shape"),
    ]:
        np.savez(saved, **content)
        with pytest.raises(UserError, match=cause):
            evaluate("rounded_brightness", *flags)
