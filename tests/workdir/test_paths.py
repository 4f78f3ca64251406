"""A work directory is data: it may name code, but cannot have it imported."""

import sys

import pytest
import safetensors.numpy
from safetensors.numpy import load_file

import wscat_jax
from launch import main
from wscat_jax import config as configuration
from wscat_jax.models import tensor_files
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError


@pytest.fixture
def stranger(tmp_path, monkeypatch):
    """The name of a network in a module that could be imported, and must not be."""
    (tmp_path / "stranger.py").write_text("from tests.networks import plain")
    monkeypatch.syspath_prepend(tmp_path)
    yield "stranger:plain"
    assert not sys.modules.pop("stranger", None)


def store(workdir, key, name):
    """Sets one key in the run's `config.json`."""
    stored = files.read_json(workdir / "config.json")
    keys = configuration.update(configuration.from_stored(stored["config"]), {key: name})
    files.write_json(workdir / "config.json", stored | {"config": keys.to_dict()})


@pytest.mark.parametrize("key", configuration.PLUGIN_KEYS)
def test_resuming_imports_nothing_that_the_config_names(key, finished, stranger):
    store(finished, key, stranger)
    assert "wscat" in main.run(["tables", str(finished)])
    for name in ("model.safetensors", "pseudo_labels.npz"):
        (finished / name).unlink()
    flag_lists = [[]]
    if key != "teacher.model":  # Naming other code does not make the stored name trusted.
        flag_lists.append(["--config.teacher.model=tests.networks:plain"])
    for flags in flag_lists:
        with pytest.raises(UserError, match=f"add --config.{key}={stranger} or, in Python"):
            main.run(["train", f"--workdir={finished}", *flags])


@pytest.mark.parametrize(
    "command", ["train", "evaluate", "predict {}/a.png", "export --format=onnx --out={}/a.onnx"]
)
def test_opening_imports_nothing_that_the_model_file_names(command, finished, stranger, tmp_path):
    path = finished / "model.safetensors"
    named = tensor_files.read_metadata(path) | {"architecture": stranger}
    path.write_bytes(safetensors.numpy.save(load_file(path), named))
    (tmp_path / "a.png").touch()
    with pytest.raises(UserError, match=f"add --config.model={stranger} or"):
        main.run([*command.format(tmp_path).split(), f"--workdir={finished}"])
    with pytest.raises(UserError, match=f"model='{stranger}'"):
        wscat_jax.load(finished)
