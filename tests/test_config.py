import json

import numpy as np
import pytest

from launch import flags
from tests.support import ROOT
from wscat_jax import config as configuration
from wscat_jax import methods
from wscat_jax.settings import KEYS, ExperimentSettings
from wscat_jax.utils.errors import UserError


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


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "imagenet32", "custom"])
def test_fast_is_wscat_on_the_same_split(name):
    fast, faithful = flags.load_config(f"{name}:fast"), flags.load_config(name)
    configuration.check(fast)
    assert (fast.method, fast.epsilon, fast.data) == ("wscat", faithful.epsilon, faithful.data)
    assert fast.train.beta == faithful.train.beta > 0


def test_the_cpu_preset_keeps_the_papers_problem_and_method():
    cpu, faithful = (
        configuration.flatten(flags.load_config(n)) for n in ("cifar10:cpu", "cifar10")
    )
    kept = ["method", "epsilon", "seed", "train.robust_weight", "data.image_size"]
    kept += ["data.name", "data.num_labeled", "data.validation_share"]
    assert [cpu[name] for name in kept] == [faithful[name] for name in kept]
    assert cpu["train.beta"] > 0
    assert (cpu["eval.theory"], faithful["eval.theory"]) == (False, True)


@pytest.mark.parametrize("name", ["custom", "custom:fast", "custom:pretrained", "custom:finetune"])
def test_nrf_and_the_theory_are_left_to_the_papers_configs(name):
    custom, paper = flags.load_config(name), flags.load_config("cifar10")
    assert ("nrf" in custom.eval.attacks, custom.eval.theory) == (False, False)
    assert ("nrf" in paper.eval.attacks, paper.eval.theory) == (True, True)


def test_numpys_numbers_are_stored_as_plain_ones():
    config = configuration.from_stored({"seed": np.int64(3), "data.mean": np.float32([0.5])})
    assert json.dumps([config.seed, config.data.mean]) == "[3, [0.5]]"


@pytest.mark.parametrize("name", [name for name, key in KEYS.items() if key.rules()])
def test_every_number_is_checked(name):
    configuration.check(configuration.defaults())
    for value in (-1, np.nan, np.inf) if KEYS[name].kind is not int else (-1,):
        given = [value] if KEYS[name].kind is tuple else value
        with pytest.raises(UserError, match=name):
            configuration.check(configuration.from_stored({name: given}))


def test_freezing_keeps_every_key_apart():
    values = {name: number for number, name in enumerate(KEYS)}
    assert ExperimentSettings().updated(values).values() == values


@pytest.mark.parametrize("method", ["rst", "wscat_std"])
def test_no_preset_replaces_the_teacher_that_defines_a_method(method):
    for choices in (f"{method},fast", f"fast,{method}", f"pretrained,{method}"):
        assert flags.load_config(f"cifar10:{choices}").teacher.method == ""
    for given, teacher in (({}, ""), ({"teacher.method": "fixmatch"}, "fixmatch")):
        keys = configuration.update(flags.load_config("cifar10:fast"), {**given, "method": method})
        assert keys.teacher.method == teacher
        assert configuration.from_stored(keys.to_dict()) == keys
