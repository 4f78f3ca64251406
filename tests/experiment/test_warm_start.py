import re

import numpy as np
import pytest

from launch import main
from tests.support import digits_arrays, epochs
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("no_evaluation")


def test_a_run_goes_on_where_the_earlier_one_ended(unbroken, tmp_path):
    main.run(["train", f"--workdir={tmp_path}", f"--config.train.start_from={unbroken}"])
    before, after = ([e["ce"] for e in epochs(run)[3:]] for run in (unbroken, tmp_path))
    assert after[0] < before[-1] + 0.05 < before[0]
    assert files.read_json(tmp_path / "training.json")["started_from"] == str(unbroken)


def warnings_of(caplog, workdir, **keys):
    """Those that a new run logs about its test images, which its results repeat."""
    caplog.clear()
    main.run(["train", f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in keys.items())])
    return [message for message in caplog.messages if "test images" in message]


def test_a_model_knows_the_images_that_its_ancestors_trained_on(unbroken, tmp_path, caplog):
    arrays = digits_arrays()
    moved = {
        f"{x}_test": np.concatenate([arrays[f"{x}_test"], arrays[f"{x}_train"][:7]]) for x in "xy"
    }
    np.savez(tmp_path / "moved.npz", **moved, **{k: arrays[k][7:] for k in ("x_train", "y_train")})
    keys = {"train.start_from": unbroken, "data.path": tmp_path / "moved.npz", "method": "standard"}
    for name in ("second", "third"):
        (warning,) = warnings_of(caplog, tmp_path / name, **keys)
        assert warning.startswith("7 of the 108 test images")
        keys = {"train.start_from": tmp_path / name}


def test_held_out_images_that_the_parent_saw_are_counted_at_any_size(unbroken, tmp_path, caplog):
    np.savez(tmp_path / "no_test.npz", **{k: digits_arrays()[k] for k in ("x_train", "y_train")})
    keys = {
        "train.start_from": unbroken,
        "data.path": tmp_path / "no_test.npz",
        "method": "standard",
    }
    (warning,) = warnings_of(caplog, tmp_path / "run", **keys, **{"data.image_size": 7})
    assert re.match(r"(\d+) of the \1 test images", warning)


def test_a_start_that_does_not_fit_is_refused_before_any_work(finished, tiny_flags, tmp_path):
    new = tmp_path / "new"
    command = ["train", f"--workdir={new}", *tiny_flags, f"--config.train.start_from={finished}"]
    with pytest.raises(UserError, match=r"Give --config\.model=tiny-silu"):
        main.run([*command, "--config.model=tiny"])
    np.savez(tmp_path / "rgb.npz", **digits_arrays(channels=3))
    with pytest.raises(UserError, match="images of 1 channels, and these have 3"):
        main.run([*command, f"--config.data.path={tmp_path / 'rgb.npz'}"])
    (finished / "model.safetensors").unlink()
    with pytest.raises(UserError, match="has not finished"):
        main.run(command)
    assert not new.exists()
