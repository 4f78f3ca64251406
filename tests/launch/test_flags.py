"""Flags and config files, and the mistakes that can be made in them."""

import pytest

from launch import flags, main
from launch.arguments import make_parser
from wscat_jax import config as configuration
from wscat_jax.settings import KEYS
from wscat_jax.utils.errors import UserError


def test_flags_take_values_as_people_type_them():
    typed = ["--config.epsilon", "4/255", "--config.data.flip=False", "--config.data.std=(1, .5)"]
    arguments = ["train", "--workdir=run", *typed, "--config.train.beta=1e-2"]
    config = configuration.from_stored(flags.overrides(*make_parser().parse_known_args(arguments)))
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
        ("--config.train.epochs=1e12", "invalid int"),
        ("--config.teacher.epochs=1000000000000", "at most 1000000"),
        ("--config.train.attack_steps=1000000000", "at most 10000"),
        ("--config.train.beta=1e999999999", "finite"),
        ("--config.cpu_devices=1000000000000", "at most 1024"),
        ("--config.model=wrn-10000-100", "too large"),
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
        ("--workdir=s3://bucket/run", "is a URL"),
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


def test_help_explains_every_key(capsys):
    with pytest.raises(SystemExit):
        main.run(["train", "--help"])
    printed = "".join(capsys.readouterr().out.split())
    for name, key in KEYS.items():
        assert "".join(f"--config.{name} {key.kind.__name__.upper()} {key.help}".split()) in printed
