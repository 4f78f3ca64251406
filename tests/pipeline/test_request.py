"""What the user has stated holds, whichever way it reaches a run."""

import itertools
import json
import shutil

import numpy as np
import pytest

import wscat_jax
from launch import flags, main
from tests.external.test_external_model import LEVELS, write_levels
from tests.support import digits_arrays, read_results, read_settings
from wscat_jax import config
from wscat_jax.methods import METHODS
from wscat_jax.pipeline import dry_run, train
from wscat_jax.pipeline.request import Request, to_settings
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.paths import Workdir

MODELS = "tests.external.test_external_model"
pytestmark = pytest.mark.usefixtures("no_report")


def write_config(path, *lines, start="defaults()", end="choose(config, choices)"):
    body = [f"config = {start}", *lines, f"return {end}"]
    head = "from configs import custom\nfrom wscat_jax.config import choose, defaults\n"
    path.write_text(head + "\n    ".join(["def get_config(choices=''):", *body]))
    return path


def settings_of(spec, root, **keys):
    return to_settings(Request(flags.load_config(str(spec)), keys), root)


@pytest.mark.parametrize("preset", ["finetune", "supervised", "fast", "pretrained"])
def test_a_named_method_holds_wherever_it_stands(preset):
    for method in METHODS:
        first, second = (
            flags.load_config(f"custom:{a},{b}")
            for a, b in itertools.permutations([method, preset])
        )
        assert first == second
        assert first.stated == {"method": method}


def test_two_methods_are_refused():
    with pytest.raises(UserError, match="two methods, wscat and trades"):
        flags.load_config("custom:wscat,fast,trades")


def test_no_preset_overrides_what_a_config_file_assigns(tmp_path):
    lines = "config.method = 'wscat'", "config.train.attack_steps = 10", "config.data.zoom = 0.1"
    path = write_config(tmp_path / "mine.py", *lines, start="custom.get_config()")
    settings = settings_of(f"{path}:finetune", tmp_path, seed=1)
    assert (settings.method, settings.train.attack_steps, settings.data.zoom) == ("wscat", 10, 0.1)
    assert settings.train.optimizer == "adamw"
    assert settings.stated >= {"method", "train.attack_steps", "data.zoom", "seed"}
    assert "train.optimizer" not in settings.stated
    assert settings_of(f"{path}:trades,finetune", tmp_path).method == "trades"


def test_a_config_file_keeps_its_own_order_and_references(tmp_path):
    lines = ["config.method = 'uat'", "config.teacher.epochs = config.train.get_ref('epochs')"]
    lines += ["config.train.epochs = 7"]
    path = write_config(tmp_path / "mine.py", *lines, start="choose(defaults(), 'trades')")
    settings = settings_of(path, tmp_path)
    assert (settings.method, settings.teacher.epochs) == ("uat", 7)


@pytest.mark.parametrize(
    ("lines", "keys", "expected"),
    [
        (["config.norm = 'l2'"], {}, 0.5),
        (["config.epsilon = 0.25"], {"norm": "l2"}, 0.25),
        (["config.epsilon, config.norm = 0.25, 'l2'"], {}, 0.25),
        (["config.epsilon, config.norm = 0.25, 'l2'"], {"norm": "linf"}, 8 / 255),
    ],
)
def test_a_norm_brings_its_radius_unless_one_is_stated(lines, keys, expected, tmp_path):
    path = write_config(tmp_path / "mine.py", *lines)
    assert settings_of(path, tmp_path, **keys).epsilon == expected


def test_only_the_users_normalisation_is_stated(tmp_path):
    copy = shutil.copy(flags.PACKAGED["cifar10"], tmp_path / "copy.py")
    for spec in ("cifar10", copy):
        assert settings_of(spec, tmp_path).stated_normalisation is None
    packaged = flags.load_config("cifar10").data
    lines = [f"config.data.{key} = {packaged[key]!r}" for key in ("name", "mean", "std")]
    own = settings_of(write_config(tmp_path / "mine.py", *lines), tmp_path)
    assert own.stated_normalisation == (packaged.mean, packaged.std)
    mean, std = packaged.mean, (1.0, 1.0, 1.0)
    assert settings_of("cifar10", tmp_path, **{"data.std": std}).stated_normalisation == (mean, std)


class Planned(Exception):
    pass


def test_every_entrance_resolves_a_request_alike(tmp_path, monkeypatch):
    """The teacher labels rightly only if it gets its stated normalisation."""

    def plan(*arguments, plan_training=train.plan_training):
        resolved, planned = plan_training(*arguments)
        raise Planned(resolved, planned.teacher.pseudo_label().labels)

    monkeypatch.setattr(train, "plan_training", plan)
    monkeypatch.setattr(dry_run, "plan_training", plan)
    classes = np.arange(120) % 12
    noise = np.random.default_rng(0).integers(-3, 4, (120, 8, 8))
    images = (LEVELS[classes, None, None] + noise).astype(np.uint8)
    arrays = {"x_train": images[:96], "y_train": np.where(np.arange(96) < 60, classes[:96], -1)}
    arrays |= {"x_test": images[96:], "y_test": classes[96:]}
    np.savez(data := tmp_path / "data.npz", **arrays)
    keys = {"teacher.model": f"{MODELS}:wants_halves", "data.mean": (0.5,), "data.std": (0.5,)}
    keys |= {"model": "tiny", "seed": 2}
    typed = [f"--config.{name}={np.ravel(value)[0]}" for name, value in keys.items()]
    typed += [f"--config.data.path={data}", f"--workdir={tmp_path / 'run'}"]
    entrances = [
        lambda c=command: main.run([*c.split(), "--config=custom:wscat_self,fast", *typed])
        for command in ("train", "train --dry-run", "sweep", "sweep --dry-run")
    ]
    entrances.append(
        lambda: wscat_jax.fit(
            **arrays, workdir=tmp_path / "run", preset="wscat_self,fast", settings=keys
        )
    )
    named_sweep = ["reproduce", "digits", "--config.data.num_labeled=0", "--config.method=wscat"]
    entrances.append(lambda: main.run([*named_sweep, *typed]))
    runs = []
    for enter in entrances:
        with pytest.raises(Planned) as planned:
            enter()
        resolved, labels = planned.value.args
        np.testing.assert_array_equal(labels, classes[resolved.data.split.unlabeled])
        assert set(resolved.config.stated) - {"data.num_labeled"} == {*keys, "method", "data.path"}
        runs.append(resolved.settings.updated({"data.path": ""}))
    assert runs[:5] == [runs[0]] * 5
    assert runs[0].method == "wscat_self"


def test_a_run_stores_what_was_stated(unbroken):
    stated = json.loads((unbroken / "config.json").read_text())["stated"]
    assert {"method", "epsilon", "data.path"} <= set(stated)
    assert "train.beta" not in stated
    assert read_settings(unbroken).stated == set(stated)


@pytest.mark.parametrize(("mean", "is_stated"), [(0.4914, False), (0.5, True)])
def test_an_earlier_run_keeps_a_normalisation_that_its_user_gave(mean, is_stated, finished):
    stored = files.read_json(finished / "config.json") | {"format_version": 3}
    del stored["stated"]
    packaged = flags.load_config("cifar10").data
    stored["config"]["data"] |= {"name": "cifar10", "std": packaged.std}
    stored["config"]["data"]["mean"] = [mean, *packaged.mean[1:]]
    files.write_json(finished / "config.json", stored)
    assert bool(read_settings(finished).stated_normalisation) == is_stated


def test_an_audit_measures_what_its_config_file_says_now(tmp_path):
    data, workdir = write_levels(tmp_path / "images/test"), tmp_path / "run"
    lines = [f"config.data.path = {str(data)!r}", "config.eval.attacks = 'fgsm'"]
    lines += ["config.eval.num_report_images = 1"]
    command = ["evaluate", f"--config={tmp_path}/mine.py", f"--model={MODELS}:plain"]
    for line, epsilon, accuracy in [
        ("config.epsilon = 2 / 255", 2 / 255, 100),
        ("config.epsilon = 12 / 255", 12 / 255, 0),
        ("pass", 8 / 255, pytest.approx(50, abs=49)),
    ]:
        write_config(tmp_path / "mine.py", *lines, line, start="custom.get_config()")
        main.run([*command, f"--workdir={workdir}"])
        results = read_results(workdir)
        assert (results["epsilon"], results["accuracy"]["fgsm"]) == (epsilon, accuracy)
    assert read_results(workdir / "epsilon-0.00784314")["accuracy"]["fgsm"] == 100
    write_config(tmp_path / "mine.py", *lines, "config.data.mean, config.data.std = (.01,), (1,)")
    main.run([*command, f"--workdir={workdir}"])
    assert "mean 0.01 and std 1" in read_results(workdir)["reading"][0]


def test_a_flag_that_is_taken_out_of_an_audits_command_no_longer_holds(tmp_path):
    data, workdir = write_levels(tmp_path / "images/test"), tmp_path / "run"
    again = ["evaluate", f"--model={MODELS}:plain", f"--workdir={workdir}"]
    command = [*again, f"--config.data.path={data}", "--config.eval.attacks=fgsm"]
    main.run([*command, "--config.epsilon=2/255"])
    assert "epsilon 2/255" in main.run(again)
    assert "epsilon 8/255" in main.run(command)
    shutil.rmtree(workdir)
    assert "in L2" in main.run([*command, "--config.norm=l2"])
    assert "in L2" not in main.run([*command, "--config.epsilon=2/255"])


def test_a_trained_run_is_attacked_at_the_radius_of_the_config_file(finished, tmp_path):
    lines = "config.data.name = 'digits'", "config.epsilon = 8 / 255", "config.eval.theory = False"
    path, before = write_config(tmp_path / "mine.py", *lines), read_results(finished)
    printed = main.run(["evaluate", f"--config={path}", f"--workdir={finished}"])
    assert "epsilon 8/255" in printed
    assert read_results(finished / "epsilon-0.0313725")["epsilon"] == 8 / 255
    assert read_results(finished) == before


def test_a_radius_that_is_not_stated_is_the_runs_own_and_that_is_said(finished, caplog):
    main.run(["evaluate", "--config=digits", f"--workdir={finished}"])
    assert "at its own epsilon of 0.05. For the config's 0.2, add --epsilon" in caplog.text


@pytest.mark.parametrize("command", ["train", "sweep --seeds=1,2"])
def test_a_dry_run_refuses_the_directories_that_training_does(command, tiny_flags, tmp_path):
    folder = tmp_path / "run" / ("" if command == "train" else "seed2")
    arguments = [*command.split(), "--dry-run", *tiny_flags, f"--workdir={tmp_path / 'run'}"]
    with Workdir(folder).lock(), pytest.raises(UserError, match="in use by a live run"):
        main.run(arguments)
    (folder / "checkpoints").mkdir()
    with pytest.raises(UserError, match=r"holds checkpoints but no config\.json"):
        main.run(arguments)
    shutil.rmtree(folder)
    folder.touch()
    with pytest.raises(UserError, match="as the work directory"):
        main.run(arguments)


def test_a_stated_teacher_is_not_replaced_by_a_classifier(tmp_path):
    data = write_levels(tmp_path / "images/train")
    write_levels(data / "unlabeled", count=1)
    command = ["train", "--dry-run", "--config=custom", f"--workdir={tmp_path / 'run'}"]
    command += [f"--config.data.path={data}", f"--config.teacher.model={MODELS}:plain"]
    assert "teacher.method = 'classifier'" in main.run(command)
    with pytest.raises(UserError, match="plain"):  # It is no network that FixMatch could train.
        main.run([*command, "--config.teacher.method=fixmatch"])


@pytest.mark.slow
@pytest.mark.parametrize("key", ["data.extra", "data.pseudo_labels"])
def test_a_finished_run_refuses_a_replaced_input(key, tiny_flags, tmp_path, no_evaluation):
    def write(shift):
        images, labels = 255 - digits_arrays()["x_train"], (np.arange(256) + shift) % 10
        files.write_arrays(path, {"image": images, "label": labels, "labels": labels})

    path = tmp_path / "input.npz"
    command = ["train", *tiny_flags, f"--config.{key}={path}", f"--workdir={tmp_path / 'run'}"]
    write(0)
    main.run(command)
    write(1)
    with pytest.raises(UserError, match=r"training data differs|names has changed"):
        main.run(command)
    write(0)
    main.run(command)


def test_a_copy_of_a_config_keeps_its_own_record():
    original = flags.load_config("digits:trades")
    changed = to_settings(Request(original, {"seed": 3}), files.run_path("nowhere"))
    assert (changed.stated, original.stated) == ({"method", "seed"}, {"method": "trades"})
    assert config.freeze(original).seed == 1
