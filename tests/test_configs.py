"""Configs, flags, and the mistakes that can be made in them."""

import json

import jax
import numpy as np
import pytest

from launch import flags, main
from tests.support import ROOT
from wscat_jax import config as configuration
from wscat_jax import methods, sweeps
from wscat_jax.data.dataset import Dataset, Examples
from wscat_jax.data.splits import Split
from wscat_jax.utils.errors import UserError
from wscat_jax.prepare import Data
from wscat_jax.tailor import tailor


@pytest.mark.parametrize("name", ["digits", "cifar10", "cifar100", "imagenet32", "custom"])
def test_every_config_builds_for_every_method(name):
    for method in methods.METHODS:
        config = flags.load_config(f"{name}:{method}")
        configuration.check(config)
        assert config.method == method
        assert config.is_locked
    supervised = flags.load_config(f"{ROOT}/configs/{name}.py:supervised")
    assert (supervised.method, supervised.data.num_labeled) == ("wscat_sup", 0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cifar10", (4000, 0.92, 5, 0.05, 50)),
        ("cifar100", (10_000, 0.8, 1, 0.05, 500)),
        ("imagenet32", (10_000, 0.92, 1, 0.3, 1000)),
    ],
)
def test_the_papers_settings(name, expected):
    config = flags.load_config(name)
    train, cost = config.train, config.teacher.consistency_cost
    own = config.data.num_labeled, train.unlabeled_share, train.robust_weight, train.beta, cost
    assert own == expected
    assert (config.model, train.epochs, train.batch_size) == ("wrn-28-10", 100, 128)
    assert config.epsilon * train.attack_step_share == pytest.approx(2 / 255)


def test_flags_take_values_as_people_type_them():
    typed = ["--config.epsilon", "4/255", "--config.data.flip=False", "--config.data.std=(1, .5)"]
    config = flags.override(configuration.defaults(), [*typed, "--config.train.beta=1e-2"])
    assert (config.epsilon, config.train.beta) == (4 / 255, 0.01)
    assert (config.data.flip, config.data.std) == (False, (1, 0.5))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.epsilon=8", "write 8/255"),
        ("--config.epsilon=1/0", "invalid number"),
        ("--config.train.batch_size=30", "multiple of 4, such as --config.train.batch_size=32"),
        ("--config.train.epoch=3", "Did you mean 'train.epochs'"),
        ("--config.train.epochs=many", "invalid int"),
        ("--config.train.epochs=0", "above 0"),
        ("--config.train.unlabeled_share=1", "below 1"),
        ("--config.seed=-1", "not negative"),
        ("--config.model=wrn-27-10", "wrn-DEPTH-WIDTH"),
        ("--config.eval.attacks=pgd,auto", "Unknown attack 'auto'"),
        ("--config.data.path=nowhere.npz", "nowhere.npz"),
        (f"--config.data.path={__file__}", "as an .npz file"),
        ("--config.data.num_labeled=105", "multiple of 10"),
        ("--config.data.validation_share=0", "no image for the validation set"),
        ("--config.data.image_size=1000", "limit of 256 x 256"),
        ("--config.data.pseudo_labels=nowhere.npz", "nowhere.npz"),
        ("--config.teacher.method=wscat", "Choose from: standard, mean_teacher, fixmatch"),
        ("--config.teacher.model=vgg", "wrn-DEPTH-WIDTH"),
        ("--config.train.relabel_rate=2", "at most 1"),
        ("--config.train.batch_size=400000000", "GiB of memory"),
        ("--config=:fast", "Unknown config ''"),
        ("--workdir=gs://bucket/run", "is a URL"),
        ("--config.data.path=~nobody_at_all", "does not exist"),
        ("--config.data.pseudo_labels=~nobody.npz", "nobody.npz"),
        ("--workdir=", "invalid path"),
        ("--process-id=0", "--coordinator=HOST:PORT"),
        ("--coordinator=localhost", "--coordinator=HOST:PORT"),
        ("--config.data.mean=.5,.5,.5", "1 channels"),
        ("--config=digits:wscatt", "Did you mean 'wscat'"),
        ("--config=cifar", "Did you mean 'cifar10'"),
        ("--config=nowhere.py", "nowhere.py"),
        ("--config=custom", "--config.data.path"),
        (f"--workdir={__file__}", "as the work directory"),
        ("--fast", "--fast"),
    ],
)
def test_mistakes_get_one_line_before_any_work(flag, message, tmp_path, capsys):
    assert main.main(["train", "--config=digits", f"--workdir={tmp_path / 'run'}", flag]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 3", "Cannot load the config"),
        ("config.sede = 2", "sede"),
        ("config.unlock().sede = 2", "Did you mean 'seed'"),
        ("config.seed = None", "seed is None"),
        ("config.data.std = ('a',)", "data.std"),
    ],
)
def test_mistakes_in_a_config_file_are_named(body, message, tmp_path):
    lines = ["from wscat_jax.config import defaults", "config = defaults()", body, "return config"]
    (tmp_path / "mine.py").write_text("\n    ".join(["def get_config():", *lines]))
    with pytest.raises(UserError, match=message):
        main.run(["train", f"--config={tmp_path}/mine.py", f"--workdir={tmp_path}"])


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "imagenet32", "custom"])
def test_fast_is_wscat_on_the_same_split(name):
    fast, faithful = flags.load_config(f"{name}:fast"), flags.load_config(name)
    configuration.check(fast)
    assert (fast.method, fast.epsilon, fast.data) == ("wscat", faithful.epsilon, faithful.data)
    assert fast.train.beta == faithful.train.beta > 0


@pytest.mark.parametrize(
    ("backend", "size", "expected"),
    [
        ("cpu", 100, ("wrn-10-1", "wrn-10-1", 8, 30)),
        ("cpu", 60_000, ("wrn-10-1", "wrn-10-1", 64, 1)),
        ("gpu", 2000, ("wrn-16-4", "wrn-16-4", 128, 300)),
        ("gpu", 60_000, ("wrn-28-4", "wrn-16-4", 128, 83)),
    ],
)
def test_open_keys_suit_the_data_but_given_and_stored_ones_hold(
    backend, size, expected, monkeypatch
):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    rows = np.arange(size)
    examples = Examples(np.broadcast_to(np.uint8(0), (size, 32, 32, 3)), rows % 2)
    split = Split(rows[: size // 2], rows[:0], rows[size // 2 :], rows[:0])
    data = Data(Dataset(examples, examples, ("a", "b")), split, examples, (), ())
    config = flags.override(flags.load_config("custom:fast"), ["--config.teacher.epochs=7"])
    chosen = tailor(config, data)
    assert (
        chosen.model,
        chosen.teacher.model,
        chosen.train.batch_size,
        chosen.train.epochs,
    ) == expected
    assert (chosen.teacher.epochs, chosen.train.unlabeled_share) == (7, 0.5)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert tailor(config, data, stored=chosen) == chosen


@pytest.mark.parametrize("command", [["evaluate", "--workdir"], ["tables"]])
def test_a_directory_without_a_run_is_named(command, tmp_path):
    with pytest.raises(UserError, match=tmp_path.name):
        main.run([*command, str(tmp_path)])


def test_numpys_numbers_are_stored_as_plain_ones():
    config = configuration.from_stored({"seed": np.int64(3), "data.mean": np.float32([0.5])})
    assert json.dumps([config.seed, config.data.mean]) == "[3, [0.5]]"


def test_the_tables_have_the_papers_rows():
    assert [len(sweeps.rows(table)) for table in "12345"] == [12, 4, 4, 4, 6]
    assert [row.method for row in sweeps.rows("5", "cifar10")] == ["wscat", "rst"]
