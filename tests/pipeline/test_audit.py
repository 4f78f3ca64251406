"""An external model: measuring it, learning from it, and comparing."""

import functools
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from launch import main
from tests.support import digits_arrays, read_results, read_settings, write_folders
from wscat_jax.external import loading
from wscat_jax.models.source import parse
from wscat_jax.sweeps import side_by_side
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError

MODEL = f"--model={__name__}:by_brightness"
QUICK = ["--config.eval.attacks=pgd", "--config.eval.batch_size=32"]


def by_brightness():
    """Its classes are not in the order of the alphabet, and it has one that no image has."""

    def logits_fn(images):
        assert images.shape[1:] == (4, 4, 1)
        level = 30 * (images.mean(axis=(1, 2, 3)) - 0.5)
        return jnp.stack([level, 0 * level - 9, -level], axis=-1)

    logits_fn.class_names, logits_fn.image_shape = ["light", "other", "dark"], (4, 4, 1)
    return logits_fn


def write_classes(root, count):
    write_folders(root, {"light": count}, low=100)
    return write_folders(root, {"dark": count}, high=150)


def evaluate(workdir, data, *flags):
    return ["evaluate", f"--workdir={workdir}", f"--config.data.path={data}", *QUICK, *flags]


@pytest.mark.parametrize("below", ["", "test", "val"])
def test_a_factory_is_evaluated_on_bare_class_folders_or_one_part(below, tmp_path, no_report):
    write_classes(tmp_path / "images" / below, 6)
    printed = main.run(evaluate(tmp_path / "run", tmp_path / "images", MODEL))
    results = read_results(tmp_path / "run")
    assert (results["accuracy"], results["num_images"]["pgd"]) == ({"natural": 100, "pgd": 100}, 12)
    assert "stretches the images to 4 x 4" in printed
    assert "by name: dark is 2, light is 0" in printed
    with pytest.raises(UserError, match=f"add {MODEL}"):
        main.run(["evaluate", f"--workdir={tmp_path / 'run'}"])


@pytest.mark.slow
def test_several_radii_give_a_curve_and_the_gate_takes_the_worst(
    tmp_path, no_report, capsys, short_square
):
    data, run = write_classes(tmp_path / "images", 6), tmp_path / "run"
    assert main.main(evaluate(run, data, MODEL, "--epsilon=0.4,2/255", "--fail-under=50")) == 1
    assert re.search(
        r"2/255 .* 100.00 .* 75.75 to 100.00.*\n.*0.4 .* 0.00 ", capsys.readouterr().out
    )
    assert read_results(run)["epsilon"] == 0.4
    (smaller,) = run.glob("epsilon-*")
    curves = [read_results(path)["epsilon_curve"]["epsilon"] for path in (smaller, run)]
    assert curves == [[0, 2 / 255], pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8])]
    assert (
        (run / "epsilon_curve.csv")
        .read_text()
        .splitlines()[2]
        .startswith("0.4,linf,12,100.00,0.00")
    )
    assert main.main(evaluate(run, data, MODEL, "--epsilon=2/255", "--fail-under=100")) == 0
    assert "the gate at 100% passes: AutoAttack broke 0 of the first 12" in capsys.readouterr().out
    for flags, cause in [
        (["--epsilon=0.1,0.2", "--config.eval.attacks=natural"], "needs an attack"),
        (["--epsilon=8"], "write 8/255"),
        (["--fail-under=101"], "no percentage"),
    ]:
        with pytest.raises(UserError, match=cause):
            main.run(evaluate(run, data, MODEL, *flags))


@pytest.mark.parametrize(
    ("flag", "name", "advice"),
    [
        ("--model", "model.onnx", "no gradients"),
        ("--checkpoint", "model.onnx", "no gradients"),
        ("--model", "model.safetensors", "weights alone"),
        ("--checkpoint", "", "is a folder"),
    ],
)
def test_what_cannot_be_attacked_is_named(flag, name, advice, tmp_path):
    (tmp_path / name).touch()
    command = ["evaluate", "--config=digits", f"--workdir={tmp_path / 'run'}"]
    with pytest.raises(UserError, match=advice):
        main.run([*command, f"{flag}={tmp_path / name}"])


def test_timms_resizing_takes_the_shorter_side_and_then_the_centre(monkeypatch):
    config = {"input_size": (3, 8, 8), "crop_pct": 0.8, "mean": (0.1,) * 3, "std": (0.2,) * 3}
    model = functools.partial(np.asarray)
    model.pretrained_cfg = config
    monkeypatch.setattr(loading.plugins, "load", lambda *args: lambda: model)
    loaded = loading.load(parse("timm:model"))
    image = np.random.default_rng(0).integers(0, 256, (20, 33, 3), np.uint8)
    expected = np.asarray(Image.fromarray(image).resize((16, 10), Image.Resampling.BICUBIC))
    np.testing.assert_array_equal(loaded.resizing.apply(image), expected[1:9, 4:12])
    np.testing.assert_allclose(loaded.logits_fn(np.full(3, 0.5)), [2] * 3)
    config["crop_pct"] = 1.3  # The resized image is then smaller than the crop, and is padded.
    assert loading.load(parse("timm:model")).resizing.apply(image).shape == (8, 8, 3)


@pytest.mark.slow
def test_a_run_is_evaluated_on_other_images_and_in_another_norm(finished, tmp_path, no_report):
    before = {path: path.read_bytes() for path in finished.glob("[!.]*.*")}
    arrays = digits_arrays()
    for row, (image, label) in enumerate(zip(arrays["x_test"], arrays["y_test"], strict=True)):
        (tmp_path / f"new/test/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(tmp_path / f"new/test/{label}/{row}.png")
    main.run(evaluate(finished, tmp_path / "new"))
    (other,) = finished.glob("test-*")
    own = read_results(finished)["accuracy"]
    assert read_results(other)["accuracy"]["natural"] == own["natural"]
    flags = ["--config.norm=l2", "--epsilon=0.05", "--config.eval.theory=false", *QUICK]
    assert "epsilon 0.05 in L2" in main.run(["evaluate", f"--workdir={finished}", *flags])
    assert read_results(finished / "epsilon-0.05-l2")["accuracy"]["pgd"] > own["pgd"]
    assert {path: path.read_bytes() for path in before} == before
    with pytest.raises(UserError, match=r"at 0\.05 in L2"):
        main.run(["compare", str(finished), str(finished / "epsilon-0.05-l2")])


@pytest.mark.slow
def test_a_checkpoints_numbered_classes_are_not_sorted_as_text(finished, tmp_path, no_report):
    arrays = digits_arrays()
    for row in np.flatnonzero(arrays["y_test"] >= 2):
        folder = tmp_path / f"new/test/{arrays['y_test'][row]:0{1 + arrays['y_test'][row] % 2}}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(arrays["x_test"][row, ..., 0]).save(folder / f"{row}.png")
    weights = f"--checkpoint={shutil.copy(finished / 'model.safetensors', tmp_path)}"
    main.run(evaluate(tmp_path / "audit", tmp_path / "new", "--config=custom", weights))
    expected = read_results(finished)["per_class"]["natural"][2:]
    assert read_results(tmp_path / "audit")["per_class"]["natural"] == [None, None, *expected]
    main.run(["evaluate", f"--workdir={tmp_path / 'audit'}"])
    assert read_results(tmp_path / "audit")["per_class"]["natural"][2:] == expected


@pytest.mark.slow
def test_a_classifier_teaches_without_labels_and_both_are_compared(tmp_path):
    data, before, after = tmp_path / "images", tmp_path / "before", tmp_path / "after"
    write_classes(data / "test", 8)
    write_folders(data, {"unlabeled/a": 40}, low=100)
    write_folders(data, {"unlabeled/b": 40}, high=150)
    main.run(evaluate(before, data, MODEL, "--epsilon=0.15", "--config.eval.attacks=cw"))
    command = ["train", "--config=custom", f"--config.teacher.model={__name__}:by_brightness"]
    command += ["--config.model=tiny", "--config.norm=linf", "--config.epsilon=0.15"]
    command += ["--config.train.epochs=8", "--config.train.attack_steps=1"]
    command += evaluate(after, data)[1:]
    main.run(command)
    assert read_settings(after).teacher.method == "classifier"
    taught = files.read_arrays(after / "pseudo_labels.npz")["labels"]
    np.testing.assert_array_equal(taught, np.repeat([0, 2], 40))
    results = read_results(after)
    assert results["class_names"] == ["light", "other", "dark"]
    assert (results["num_labeled"], results["teacher_test_accuracy"]) == (0, 100)
    assert results["accuracy"]["natural"] > 80
    main.run(command)
    main.run(["evaluate", f"--workdir={after}"])
    assert read_results(after) == results
    printed = main.run(["compare", str(before), str(after), f"--out={tmp_path / 'page.html'}"])
    assert re.search(r"Natural +\| 16 ", printed)
    page = (tmp_path / "page.html").read_text()
    assert all(part in page for part in ("4 × 4", "8 × 8", "same 16 test images", "255 levels"))
    assert side_by_side.EXPLANATIONS["pgd"] in page  # Only the curves show it.
