import pytest

from launch import main
from wscat_jax.data import catalog
from wscat_jax.utils.errors import UserError


def test_train_prints_the_resolved_config_and_what_it_uses(images, tmp_path):
    flags = ["--config=custom", f"--config.data.path={images}", "--config.data.zoom=0.2"]
    text = main.run(["train", "--dry-run", f"--workdir={tmp_path / 'run'}", *flags])
    for words in ("model = 'wrn-10-1'", "train.batch_size = 8", "zoom of up to 20%", "run: new"):
        assert words in text
    assert not (tmp_path / "run").exists()


def test_a_sweep_lists_every_run_and_shows_a_mistake(tiny_flags, tmp_path):
    command = ["sweep", "--dry-run", f"--workdir={tmp_path / 'runs'}", *tiny_flags, "--seeds=1,2"]
    text = main.run([*command, "--grid=train.beta=0,0.5"])
    assert "differs from that in:\n  train.beta = 0.5\nClasses" in text
    assert text.count(": new") == 4
    with pytest.raises(UserError, match="does not exist"):
        main.run([*command, "--grid=data.extra=,missing.npz"])
    assert not (tmp_path / "runs").exists()


def test_it_downloads_no_data_set(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "is_prepared", lambda name: False)
    monkeypatch.setattr(catalog, "load", None)
    text = main.run(["reproduce", "2", "--dry-run", f"--workdir={tmp_path}"])
    assert "12 runs" in text and "cifar10 is yet to be downloaded" in text
    assert not list(tmp_path.iterdir())


def test_a_run_that_exists_is_checked_against_the_flags(unbroken):
    command = ["train", "--dry-run", f"--workdir={unbroken}"]
    assert "trained already" in main.run(command)
    with pytest.raises(UserError, match="holds a run with another config"):
        main.run([*command, "--config.train.beta=1"])
