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


def test_test_images_that_the_earlier_run_may_have_seen_are_warned_of(unbroken, tmp_path, caplog):
    arrays = digits_arrays()
    np.savez(tmp_path / "less.npz", x_train=arrays["x_train"][1:], y_train=arrays["y_train"][1:])
    keys = f"train.start_from={unbroken} data.path={tmp_path / 'less.npz'} method=standard"
    main.run(["train", f"--workdir={tmp_path / 'run'}", *(f"--config.{k}" for k in keys.split())])
    (warning,) = files.read_json(tmp_path / "run/training.json")["warnings"]
    assert "may have trained on them" in warning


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
