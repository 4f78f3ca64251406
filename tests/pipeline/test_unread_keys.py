import dataclasses
import json
import shutil

import pytest

from launch import main
from wscat_jax.methods import METHODS
from wscat_jax.pipeline import unread_keys
from wscat_jax.settings import ExperimentSettings
from wscat_jax.sweeps import grouping
from wscat_jax.utils import plugins

derived = METHODS["trades"]._replace(loss=METHODS["pgd_at"].loss)


@pytest.mark.parametrize(
    ("values", "unread", "read"),
    [
        (
            {"method": "wscat"},
            "teacher.threshold train.extra_share",
            "train.contrast teacher.consistency_cost",
        ),
        ({"method": "trades"}, "train.contrast train.beta teacher.epochs", "train.robust_weight"),
        ({"method": "mean_teacher"}, "train.schedule train.ema_decay", "train.learning_rate"),
        ({"method": "rst"}, "train.beta", "train.schedule train.ema_decay"),
        ({"method": "uat"}, "train.robust_weight train.attack_statistics", "train.attack_steps"),
        ({"method": "standard"}, "train.epsilon_ramp train.soft_labels", "train.label_smoothing"),
        (
            {"method": "standard", "train.weight_perturbation": 0.1},
            "train.beta",
            "train.epsilon_ramp",
        ),
        (
            {"method": "examples.mart:mart", "method_settings.weight": 1.0},
            "train.beta",
            "train.attack_steps",
        ),
        (
            {"method": "examples.ikl:ikl"},
            "train.extra_share",
            " ".join(unread_keys.LOSS_KEYS.values()),
        ),
        (
            {"method": f"{__name__}:derived"},
            "train.soft_labels teacher.epochs",
            " ".join(unread_keys.LOSS_KEYS.values()),
        ),
    ],
)
def test_what_a_method_reads(values, unread, read):
    with plugins.scope():
        plugins.trust([values["method"]])
        found = set(unread_keys.find(ExperimentSettings().updated(values)))
    assert set(unread.split()) <= found
    assert not set(read.split()) & found


def test_a_flag_that_is_not_read_gets_a_notice(tiny_flags, tmp_path, caplog):
    command = [
        "train",
        "--dry-run",
        f"--workdir={tmp_path}",
        *tiny_flags,
        "--config.train.contrast=paper",
    ]
    main.run(command)
    assert "does not read" not in caplog.text
    main.run([*command, "--config.method=rst"])
    assert "rst does not read train.contrast" in caplog.text


@pytest.mark.parametrize(("method", "num_rows"), [("rst", 1), ("wscat", 2)])
def test_runs_that_differ_only_in_such_a_key_are_one_experiment(
    method, num_rows, unbroken, tmp_path
):
    for contrast in ("release", "paper"):
        path = shutil.copytree(unbroken, tmp_path / contrast) / "config.json"
        stored = json.loads(path.read_text())
        stored["config"]["method"], stored["config"]["train"]["contrast"] = method, contrast
        path.write_text(json.dumps(stored))
    assert len(grouping.table_rows(grouping.read_runs([tmp_path]))) == num_rows


@pytest.mark.parametrize(("value", "num_rows"), [("kl", 1), ("cross_entropy", 2)])
def test_a_run_that_is_older_than_a_key_joins_the_seeds_that_do_not_read_it(
    value, num_rows, unbroken
):
    (run,) = grouping.read_runs([unbroken])
    keys = {name: v for name, v in run.keys.items() if name != "train.attack_loss"}
    newer = run._replace(keys=keys, results=dataclasses.replace(run.results, seed=2))
    older = run._replace(keys=run.keys | {"train.attack_loss": value})
    assert len(grouping.table_rows([older, newer])) == num_rows
