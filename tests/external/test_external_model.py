"""An external model is read rightly, or refused with the flag that mends it."""

import json
import re
import shlex

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from launch import flags, main
from tests.support import REFERENCE, read_results, write_folders
from wscat_jax import config
from wscat_jax.models import load_wide_resnet, torch_import
from wscat_jax.pipeline import resolve
from wscat_jax.pipeline.plan import make_plan
from wscat_jax.utils import files, plugins
from wscat_jax.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("no_report")

LEVELS = np.linspace(30, 225, 12)
TEXT_ORDER = sorted(map(str, range(12)))
ALL_STATED = [
    f"--config.data.classes={','.join(map(str, range(12)))}",
    "--config.data.mean=0",
    "--config.data.std=1",
    "--config.data.image_size=8",
]
GAIN = [1]  # A test may edit the model.


def _by_level(images, order=range(12)):
    return -jnp.abs(255 * images.mean(axis=(1, 2, 3))[:, None] - LEVELS[np.array(order)]) * GAIN[0]


def plain():
    return lambda x: _by_level(x)


def in_text_order():
    return lambda x: _by_level(x, list(map(int, TEXT_ORDER)))


def wants_halves():
    return lambda x: _by_level(x / 2 + 0.5)


def as_probabilities():
    return lambda x: jax.nn.softmax(_by_level(x) / 8)


def by_noise():
    return lambda x: jnp.sin(x.reshape(len(x), -1)[:, :12] * 1e4)


def stale():
    """It was trained at 8 pixels, and its config says 16."""

    def logits_fn(images):
        return _by_level(images * 8 / images.shape[1])

    logits_fn.pretrained_cfg = {"input_size": (1, 16, 16), "mean": (0,), "std": (1,)}
    return logits_fn


def write_levels(folder, count=5, names=range(12)):
    for name, level in zip(names, LEVELS.astype(int), strict=False):
        write_folders(folder.parent, {f"{folder.name}/{name}": count}, level - 3, level + 4)
    return folder.parent


@pytest.fixture
def data(tmp_path):
    return write_levels(tmp_path / "images/test")


def audit(factory, data, *more):
    workdir = data.parent / "run"
    keys = [
        f"--config.data.path={data}",
        "--config.eval.attacks=fgsm",
        "--config.eval.num_report_images=1",
    ]
    main.run(["evaluate", f"--model={__name__}:{factory}", f"--workdir={workdir}", *keys, *more])
    return read_results(workdir)


@pytest.mark.parametrize(
    ("factory", "flag", "wrong"),
    [
        (
            "in_text_order",
            f"--config.data.classes={','.join(TEXT_ORDER)}",
            "classes=0,1,2,3,4,5,6,7,8,9,10,11",
        ),
        ("wants_halves", "--config.data.mean=0.5 --config.data.std=0.5", "mean=0 std=1"),
        ("stale", "--config.data.image_size=8", "image_size=16"),
    ],
)
@pytest.mark.slow
def test_a_misread_model_is_refused_and_a_stated_flag_holds(factory, flag, wrong, data):
    with pytest.raises(UserError, match=re.escape(f"and 100.0% with {flag}. The accuracy")):
        audit(factory, data)
    assert not (data.parent / "run").exists()
    assert audit(factory, data, *shlex.split(flag))["accuracy"]["natural"] == 100
    (data.parent / "run").rename(data.parent / "right")
    stated = [f"--config.data.{key}" for key in wrong.split()]
    assert audit(factory, data, *ALL_STATED, *stated)["accuracy"]["natural"] < 30


def test_the_classes_may_be_listed_in_a_file(data, tmp_path):
    (tmp_path / "classes.txt").write_text("\r\n".join([*TEXT_ORDER, ""]), "utf-8-sig")
    flag = f"--config.data.classes={tmp_path / 'classes.txt'}"
    assert audit("in_text_order", data, flag)["accuracy"]["natural"] == 100
    with pytest.raises(UserError, match="has 12 logits, but 2 classes are named"):
        audit("in_text_order", data, "--config.data.classes=0,1")


def test_it_is_tested_on_val_and_never_on_train(tmp_path):
    data = write_levels(tmp_path / "images/train")
    with pytest.raises(UserError, match=r"only training images.*test/CLASS/"):
        audit("plain", data)
    write_levels(data / "val", count=2)
    assert audit("plain", data)["num_images"]["natural"] == 24


def test_copies_of_training_images_are_counted_and_not_scored(data):
    def copy(paths, folder):
        for path in paths:
            (data / folder / path.parent.name).mkdir(parents=True, exist_ok=True)
            Image.open(path).save(data / folder / path.parent.name / f"{path.stem}.bmp")

    paths = sorted(data.glob("test/*/*.png"))
    copy(paths[:7], "train")
    copy(paths[7:9], "unlabeled")
    results = audit("plain", data)
    assert (results["num_images"]["natural"], results["left_out"]) == (51, {"test": 9})
    copy(paths, "train")
    with pytest.raises(UserError, match="No image is left to test on: all 60"):
        audit("plain", data)


def test_an_npz_may_hold_only_test_images_of_some_classes(tmp_path):
    labels = np.array([3, 7, 7, 9])
    images = np.broadcast_to(LEVELS[labels, None, None], (4, 8, 8)).astype(np.uint8)
    np.savez(path := tmp_path / "data.npz", x_test=images, y_test=labels)
    assert audit("plain", path)["accuracy"]["natural"] == 100
    np.savez(path, x_test=images, y_test=labels, x_train=images[:1])
    assert audit("plain", path)["left_out"] == {"test": 1}


def test_photographs_that_nothing_resizes_are_refused_at_once(tmp_path):
    for name in "01":
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.new("L", (1500, 1000), int(name)).save(tmp_path / "images" / name / "a.png")
    with pytest.raises(UserError, match="1000 x 1500 pixels, which is past the limit"):
        audit("plain", tmp_path / "images")


def not_differentiable():
    return lambda x: jax.lax.while_loop(lambda y: y.sum() < -1e9, jnp.abs, _by_level(x))


def test_an_error_in_the_gradient_takes_one_line(data):
    with pytest.raises(UserError, match=r"Cannot attack .*while_loop") as error:
        audit("not_differentiable", data)
    assert "\n" not in str(error.value)


@pytest.mark.slow
def test_no_radius_keeps_the_figure_of_an_earlier_model(data, monkeypatch):
    audit("plain", data, "--epsilon=0.001,0.002,0.003")
    monkeypatch.setattr(f"{__name__}.GAIN", [2])
    command = ["evaluate", f"--model={__name__}:plain", f"--workdir={data.parent / 'run'}"]
    main.run([*command, "--epsilon=0.001,0.002"])
    kept = [
        json.loads(path.read_text())["epsilon"] for path in data.parent.glob("run/**/results.json")
    ]
    assert sorted(kept) == [0.001, 0.002]
    assert len((data.parent / "run/epsilon_curve.csv").read_text().splitlines()) == 3


@pytest.mark.slow
def test_there_is_no_verdict_in_l2_between_two_sizes(data):
    for side in (8, 16):
        audit("plain", data, "--config.norm=l2", f"--config.data.image_size={side}")
        (data.parent / "run").rename(data.parent / str(side))
    runs = [str(data.parent / name) for name in ("8", "16")]
    printed = " ".join(main.run(["compare", *runs, f"--out={data.parent / 'page.html'}"]).split())
    assert "no verdict under attack" in printed
    assert "better" not in printed
    assert str(data.parent) not in (data.parent / "page.html").read_text()


@plugins.scope()
def taught(factory, data, **keys):
    plugins.trust([name := f"{__name__}:{factory}"])
    keys = {"data.path": str(data), "teacher.model": name, "model": "tiny"} | keys
    settings = config.freeze(config.update(flags.load_config("custom"), keys))
    return make_plan(resolve.for_training(settings, data.parent / "run")).teacher.pseudo_label()


def test_a_teacher_is_read_as_an_audit_reads_it(data):
    write_levels(data / "train")
    write_levels(data / "unlabeled", count=1)
    truth = list(map(int, TEXT_ORDER))
    with pytest.raises(UserError, match=r"with --config\.data\.mean=0\.5"):
        taught("wants_halves", data)
    halves = taught("wants_halves", data, **{"data.mean": (0.5,), "data.std": (0.5,)})
    assert halves.labels.tolist() == truth
    probabilities = taught("as_probabilities", data).probabilities
    assert probabilities.max(axis=1).min() > 0.7  # A second softmax would leave under 0.2.
    with pytest.raises(UserError, match=r"where a guess gets 8\.3%"):
        taught("by_noise", data)


@pytest.mark.slow
def test_an_external_teacher_is_not_scored_on_images_from_train(tmp_path):
    data = write_levels(tmp_path / "images/train", count=10)
    write_levels(data / "unlabeled", count=1)
    keys = f"data.path={data} teacher.model={__name__}:plain model=tiny train.epochs=1"
    keys += " train.attack_steps=1 eval.attacks=natural eval.theory=false eval.num_report_images=1"
    command = ["train", "--config=custom", *(f"--config.{key}" for key in keys.split())]
    printed = main.run([*command, f"--workdir={tmp_path / 'run'}"])
    assert not re.search(r"teacher.* test images", " ".join(printed.split()))
    assert "teacher_test_accuracy" not in read_results(tmp_path / "run")


@pytest.mark.slow
def test_weights_whose_normalisation_is_guessed_wrongly_are_refused(cifar_test, tmp_path):
    images, answers = cifar_test[0], np.load(REFERENCE / "autoattack.npz")["logits"].argmax(axis=-1)
    weights = load_file(REFERENCE / "wrn-10-1.safetensors")
    files.write_arrays(tmp_path / "data.npz", {"x_test": images, "y_test": answers})
    command = ["evaluate", "--config=custom", f"--config.data.path={tmp_path / 'data.npz'}"]
    command += ["--config.eval.attacks=natural", "--config.eval.num_report_images=1"]
    checkpoint = f"--checkpoint={REFERENCE / 'wrn-10-1.safetensors'}"
    main.run([*command, checkpoint, f"--workdir={tmp_path / 'right'}"])
    assert read_results(tmp_path / "right")["accuracy"]["natural"] == 100
    weights["conv1.weight"] = weights["conv1.weight"] * 2.5  # Now it wants a std of about 0.5.
    save_file(weights, tmp_path / "other.safetensors")
    command += [f"--checkpoint={tmp_path / 'other.safetensors'}", f"--workdir={tmp_path / 'wrong'}"]
    with pytest.raises(UserError, match=r"two ways.*--config\.data\.std=0\.5,0\.5,0\.5"):
        main.run(command)
    assert not (tmp_path / "wrong").exists()


@pytest.mark.slow
def test_weights_whose_activation_is_guessed_wrongly_are_refused(cifar_test, tmp_path):
    checkpoint, images = REFERENCE / "wrn-10-1.safetensors", cifar_test[0]
    mean, std = torch_import.CIFAR10
    model = load_wide_resnet(checkpoint, mean=mean, std=std, architecture="wrn-10-1-silu")
    files.write_arrays(
        tmp_path / "data.npz", {"x_test": images, "y_test": model(images).argmax(-1)}
    )
    command = ["evaluate", "--config=custom", f"--config.data.path={tmp_path / 'data.npz'}"]
    with pytest.raises(UserError, match=r"100\.0% with --config\.model=wrn-10-1-silu\."):
        main.run([*command, f"--checkpoint={checkpoint}", f"--workdir={tmp_path / 'run'}"])
