"""A guess about an external model that is not borne out gives no figure."""

import re
import shlex
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import wscat_jax
from launch import main
from tests.external.test_external_model import ALL_STATED, LEVELS, _by_level, write_levels
from tests.support import digits_arrays, read_results
from wscat_jax.evaluation import chance
from wscat_jax.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("no_report")
MODEL = []  # What the factory returns.


def factory():
    return MODEL[-1]


def with_attributes(function, **attributes):
    def model(images):
        return function(images)

    vars(model).update(attributes)
    return model


def audit(model, data, *more):
    MODEL.append(model)
    return evaluate(data, f"--model={__name__}:factory", *more)


def evaluate(data, *more):
    keys = f"data.path={data} eval.attacks=fgsm eval.num_report_images=1 eval.theory=false"
    workdir = data.parent / "audit"
    main.run(["evaluate", f"--workdir={workdir}", *(f"--config.{k}" for k in keys.split()), *more])
    return read_results(workdir)


@pytest.fixture
def data(tmp_path):
    return write_levels(tmp_path / "images/test")


@pytest.fixture
def two_classes(tmp_path):
    return write_levels(tmp_path / "images/test", count=20, names=range(2))


def brightness(images):
    return images.mean(axis=(1, 2, 3))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (-_by_level(x), _by_level(x)),
        lambda x: (_by_level(x), brightness(x)),
        lambda x: (_by_level(x), jnp.stack([brightness(x) - 0.5, 0 * brightness(x)], axis=-1)),
        lambda x: {"scores": _by_level(x), "confidence": brightness(x)},
    ],
)
def test_neither_of_two_outputs_that_fit_is_taken(model, two_classes):
    with pytest.raises(UserError, match=r"may each be its logits.*under the key 'logits'"):
        audit(model, two_classes)
    assert not (two_classes.parent / "audit").exists()


def test_a_name_decides_between_outputs(two_classes):
    results = audit(lambda x: {"early": -_by_level(x), "logits": _by_level(x)}, two_classes)
    assert results["accuracy"]["natural"] == 100


def test_a_background_class_is_not_taken_for_the_first(tmp_path):
    data = write_levels(tmp_path / "images/test", count=1)

    def model(images):
        return jnp.pad(_by_level(images), ((0, 0), (1, 0)), constant_values=-999)

    with pytest.raises(UserError, match=r"no better than chance.*13 classes is a guess"):
        audit(model, data)
    classes = f"--config.data.classes=background,{','.join(map(str, range(12)))}"
    assert audit(model, data, classes)["accuracy"]["natural"] == 100


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: jnp.sin(x.reshape(len(x), -1)[:, :12] * 1e4), "is no better than chance"),
        (lambda x: (1 + brightness(x)[:, None]) * jnp.arange(12.0), "gives one class to all"),
    ],
)
def test_a_useless_model_gets_its_figure_only_once_nothing_is_guessed(model, cause, data):
    with pytest.raises(UserError, match=cause) as refusal:
        audit(model, data)
    assert not (data.parent / "audit").exists()
    named = re.findall(r"--config\.\S*[^\s.,]", str(refusal.value))
    assert [flag.partition("=")[0][14:] for flag in named] == ["classes", "resize", "mean", "std"]
    with pytest.raises(UserError, match=r"stated or corrected\. Its normalisation is a guess"):
        audit(model, data, *named[:2])
    stated = audit(model, data, *named)["accuracy"]
    assert stated["natural"] < 20
    assert audit(model, data, *ALL_STATED)["accuracy"] == stated
    declared = with_attributes(
        model, class_names=range(12), image_shape=(8, 8, 1), normalises_input=True
    )
    assert audit(declared, data)["accuracy"] == stated


def test_a_models_own_class_names_hold_with_a_warning(data):
    model = with_attributes(
        _by_level, class_names=range(12)[::-1], image_shape=(8, 8, 1), normalises_input=True
    )
    results = audit(model, data)
    assert results["accuracy"]["natural"] == 0
    assert "In another order, it would get 100.0%" in results["warnings"][0]


def test_both_ways_out_of_a_doubt_are_given_and_work(data):
    def model(images):
        return _by_level(images / 2 + 0.5)

    with pytest.raises(UserError, match="does not show which") as refusal:
        audit(model, data)
    found = re.search(r"right with (.*), and 100.0% with (.*)\. The", str(refusal.value))
    assert found[1] == "--config.data.mean=0 --config.data.std=1"
    assert audit(model, data, *shlex.split(found[2]))["accuracy"]["natural"] == 100


def test_a_stated_normalisation_has_the_models_channels_and_not_the_datas(data):
    model = with_attributes(lambda x: _by_level(x / 2 + 0.5), image_shape=(8, 8, 3))
    halves = "--config.data.mean=.5,.5,.5", "--config.data.std=.5,.5,.5"
    assert audit(model, data, *halves)["accuracy"]["natural"] == 100
    with pytest.raises(UserError, match="3 channels, but its mean has 2 values"):
        audit(model, data, "--config.data.mean=.5,.5", "--config.data.std=.5,.5")
    with pytest.raises(UserError, match="equally many"):
        audit(model, data, halves[0])


def test_few_images_or_uneven_classes_do_not_mislead_the_judgement_of_chance():
    two, uneven = np.array([0, 1]), np.repeat([0, 1], [95, 5])
    assert chance.describe_failure(two, two, 2) is None
    assert chance.describe_failure(np.full(9, 7), np.full(9, 7), 1000) is None
    assert "50.0%" in chance.describe_failure(np.repeat([0, 1, 0], [76, 20, 4]), uneven, 2)


@pytest.mark.parametrize(
    "names",
    [np.array(["b", "a"]), {1: "a", 0: "b"}, {"1": "a", "0": "b"}, {"a": 1, "b": 0}],
)
def test_class_names_may_be_an_array_or_a_dict(names, tmp_path):
    data = write_levels(tmp_path / "images/test", names="ba")
    model = with_attributes(lambda x: _by_level(x)[:, :2], class_names=names)
    results = audit(model, data)
    assert (list(results["class_names"]), results["accuracy"]["natural"]) == (["b", "a"], 100)
    images = np.broadcast_to(LEVELS[:2, None, None, None], (2, 8, 8, 1)).astype(np.uint8)
    measured = wscat_jax.evaluate(model, images, np.arange(2), epsilon=0, attacks="fgsm")
    assert measured.class_names == ("b", "a")


@pytest.mark.parametrize(
    "attribute",
    [
        {"image_shape": (8, 8)},
        {"image_shape": (3, 8, 8)},
        {"image_shape": 8},
        {"class_names": {"a", "b"}},
        {"class_names": {"a": 0, "b": 0}},
    ],
)
def test_a_wrong_attribute_is_named(attribute, data):
    with pytest.raises(UserError, match=f"The attribute {next(iter(attribute))} of "):
        audit(with_attributes(_by_level, **attribute), data)


def test_a_function_around_a_pytorch_module_is_refused_with_the_way_out(data):
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Conv2d(1, 12, 8), torch.nn.Flatten())
    with pytest.raises(UserError, match="return the module itself"):
        audit(lambda x: module(x), data)


@pytest.mark.parametrize("place", ["import", "factory", "call", "config"])
@pytest.mark.parametrize("status", [0, 1])
def test_a_users_exit_is_never_the_gates_status(place, status, data, monkeypatch, capsys):
    leave = f"sys.exit({status})"
    code = {"factory": f"def f(): {leave}", "call": f"def f(): return lambda x: {leave}"}
    (data.parent / "leaves.py").write_text(f"import sys\n{code.get(place, leave)}")
    monkeypatch.syspath_prepend(data.parent)
    monkeypatch.delitem(sys.modules, "leaves", raising=False)
    command = ["evaluate", "--model=leaves:f", f"--config.data.path={data}", "--fail-under=99"]
    command += [f"--config={data.parent}/leaves.py"] if place == "config" else []
    assert main.main([*command, f"--workdir={data.parent / 'audit'}"]) == 2
    assert "exit" in capsys.readouterr().err.lower()
    sys.modules.pop("leaves", None)


def leaving_attack(key, logits_fn, images, labels, **threat):
    sys.exit(0)


def test_an_exit_in_a_users_attack_is_an_error(data):
    with pytest.raises(UserError, match=r"sys\.exit\(0\)"):
        audit(_by_level, data, f"--config.eval.attacks={__name__}:leaving_attack")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["files", "arrays"])
@pytest.mark.parametrize("way", ["model", "checkpoint", "run"])
def test_our_own_model_gets_larger_images_at_its_size(form, way, finished, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    if way == "model":  # The PyTorch export knows only the built-in networks.
        finished = tmp_path / "wrn"
        keys = "model=wrn-10-1 train.epochs=2 eval.attacks=natural eval.theory=false"
        flags = [f"--config.{key}" for key in keys.split()]
        main.run(["train", "--config=digits:standard", f"--workdir={finished}", *flags])
    arrays, data = digits_arrays(), tmp_path / "large" / "data.npz"
    large = arrays["x_test"].repeat(3, axis=1).repeat(3, axis=2)
    data.parent.mkdir()
    np.savez(data, x_test=large, y_test=arrays["y_test"])
    if form == "files":
        data = data.parent / "images"
        for row, label in enumerate(arrays["y_test"]):
            (data / f"test/{label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(large[row, ..., 0]).save(data / f"test/{label}/{row}.png")
    small = [Image.fromarray(x[..., 0]).resize((8, 8), Image.Resampling.BICUBIC) for x in large]
    logits = wscat_jax.load(finished)(np.stack(small)[..., None])
    expected = 100 * np.mean(logits.argmax(axis=-1) == arrays["y_test"])
    if way == "model":
        main.run(["export", f"--workdir={finished}", "--format=pytorch", f"--out={tmp_path}/out"])
        monkeypatch.syspath_prepend(tmp_path)
        for name in ("out", "out.model"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        results = evaluate(data, "--model=out.model:load")
    elif way == "checkpoint":
        results = evaluate(data, "--config=custom", f"--checkpoint={finished}/model.safetensors")
    else:
        main.run(["evaluate", f"--workdir={finished}", f"--config.data.path={data}"])
        results = read_results(next(finished.glob("test-*")))
    assert results["accuracy"]["natural"] == pytest.approx(expected)
    assert expected > 25


def test_a_stated_resizing_replaces_the_models_own(data):
    def model(images):
        assert images.shape[1:] == (5, 5, 1)
        return _by_level(images)

    bare = with_attributes(
        model, pretrained_cfg={"input_size": (1, 9, 9), "mean": (1,), "std": (2,)}
    )
    flags = "--config.data.resize=bilinear-6,crop-5", "--config.data.mean=0", "--config.data.std=1"
    results = audit(bare, data, *flags)
    assert results["accuracy"]["natural"] == 100
    assert "shorter side to 6 (bilinear), and cuts out the central 5 x 5" in results["reading"][0]
    with pytest.raises(UserError, match="Keep one"):
        audit(bare, data, *flags, "--config.data.image_size=5")
