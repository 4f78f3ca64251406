import shutil

import numpy as np
import pytest

from launch import main
from tests.support import digits_arrays, epochs, read_settings, write_folders
from wscat_jax.pipeline import resolve
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("no_evaluation")


def test_a_run_goes_on_where_the_earlier_one_ended(unbroken, tmp_path):
    main.run(["train", f"--workdir={tmp_path}", f"--config.train.start_from={unbroken}"])
    before, after = ([e["ce"] for e in epochs(run)[3:]] for run in (unbroken, tmp_path))
    assert after[0] < before[-1] + 0.05 < before[0]
    assert files.read_json(tmp_path / "training.json")["started_from"] == str(unbroken)


def train(workdir, **keys):
    main.run(["train", f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in keys.items())])
    return resolve.for_evaluation(read_settings(workdir), workdir).data


def test_no_image_that_an_ancestor_trained_on_is_scored(unbroken, tmp_path):
    arrays = digits_arrays()
    moved = {
        f"{x}_test": np.concatenate([arrays[f"{x}_test"], arrays[f"{x}_train"][:7]]) for x in "xy"
    }
    np.savez(tmp_path / "moved.npz", **moved, **{k: arrays[k][7:] for k in ("x_train", "y_train")})
    keys = {"train.start_from": unbroken, "data.path": tmp_path / "moved.npz", "method": "standard"}
    for name in ("second", "third"):
        data = train(tmp_path / name, **keys)
        assert (data.left_out, sorted(data.test_rows)) == ({"test": 7}, list(range(101)))
        keys = {"train.start_from": tmp_path / name}


def test_images_that_the_parent_saw_are_known_at_any_size(unbroken, tmp_path):
    np.savez(tmp_path / "no_test.npz", **{k: digits_arrays()[k] for k in ("x_train", "y_train")})
    keys = {"train.start_from": unbroken, "data.path": tmp_path / "no_test.npz"}
    with pytest.raises(UserError, match="No image is left to test on"):
        train(tmp_path / "run", **keys, **{"data.image_size": 7})


@pytest.mark.slow
def test_a_run_keeps_its_parents_test_images_and_outlives_it(tmp_path):
    data = write_folders(tmp_path / "images", {"train/a": 20, "train/b": 20, "unlabeled": 20})
    keys = {"data.path": data, "model": "tiny", "method": "standard", "train.epochs": 1}
    main.run(
        [
            "train",
            "--config=custom",
            f"--workdir={tmp_path / 'parent'}",
            *(f"--config.{k}={v}" for k, v in keys.items()),
        ]
    )
    before = train(tmp_path / "parent").test_names(100)
    write_folders(data, {"train/a/new": 10})
    rows = "".join(f"unlabeled/{n:04}.png,{'ab'[n % 2]}\n" for n in range(20))
    (table := tmp_path / "parent/to_label.csv").write_text(f"path,label\n{rows}")
    child = train(tmp_path / "child", **{"train.start_from": table.parent, "data.labels": table})
    assert (child.test_names(100), child.num_labeled) == (before, 62)
    shutil.rmtree(table.parent)
    orphan = train(tmp_path / "child")
    assert (orphan.test_names(100), orphan.fingerprint) == (before, child.fingerprint)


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
