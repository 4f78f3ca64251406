import re

import numpy as np
import pytest

from launch import main
from tests.support import digits_arrays, epochs
from wscat_jax import teachers
from wscat_jax.teachers import pseudo_labels
from wscat_jax.training import history
from wscat_jax.utils import files

pytestmark = pytest.mark.usefixtures("no_evaluation")


@pytest.mark.parametrize(
    ("method", "parts"),
    [("uat", {"ce"}), ("rst", {"ce", "kl"}), ("wscat_std", {"ce", "kl", "con"})],
)
@pytest.mark.slow
def test_a_standard_teacher_teaches(method, parts, tiny_flags, tmp_path, caplog):
    main.run(["train", f"--workdir={tmp_path}", *tiny_flags, f"--config.method={method}"])
    assert re.search("Teacher: standard .* 32 labelled and 0 unlabelled", caplog.text)
    assert re.search(f"Student: {method} .* 8 labelled and 24 unlabelled", caplog.text)
    *_, teacher, first, _, last = epochs(tmp_path)
    assert set(teacher) - set(history.BOOKKEEPING) == {"loss", "ce"}
    assert set(last) - set(history.BOOKKEEPING) == {"loss", *parts}
    assert files.read_json(tmp_path / "training.json")["pseudo_label_accuracy"] > 30
    assert last["loss"] < first["loss"]
    assert last["val_cw"] > 15


def test_a_teacher_is_one_function_and_need_not_train(tiny_flags, tmp_path, monkeypatch):
    def nearest_neighbour(task):
        pixels = task.train.pixels.reshape(-1, 64).astype(float)
        known = np.flatnonzero(task.labels >= 0)
        assert len(known) == 40  # The validation labels and the hidden ones are withheld.
        nearest = np.linalg.norm(pixels[task.rows, None] - pixels[known], axis=-1).argmin(axis=1)
        shares = np.eye(task.num_classes, dtype=np.float32)[task.labels[known[nearest]]]
        return teachers.PreparedTeacher(
            "nearest", lambda: pseudo_labels.PseudoLabels(task.rows, shares, 0)
        )

    monkeypatch.setitem(teachers.TEACHERS, "nearest", nearest_neighbour)
    main.run(["train", f"--workdir={tmp_path}", *tiny_flags, "--config.teacher.method=nearest"])
    assert {epoch["stage"] for epoch in epochs(tmp_path)} == {"student"}
    assert files.read_json(tmp_path / "training.json")["pseudo_label_accuracy"] > 80


@pytest.mark.parametrize(
    ("method", "flip", "averages"),
    [("cutmix", True, True), ("cutmix", False, False), ("standard", True, False)],
)
@pytest.mark.slow
def test_a_teacher_averages_over_mirror_images_only_where_they_keep_their_class(
    method, flip, averages, tiny_flags, tmp_path
):
    arrays = digits_arrays()
    images = np.concatenate([arrays["x_train"], arrays["x_train"][156:, :, ::-1]])
    labels = np.append(arrays["y_train"][:156], np.full(200, -1))
    np.savez(tmp_path / "data.npz", **{**arrays, "x_train": images, "y_train": labels})
    flags = [f"--config.teacher.method={method}", f"--config.data.flip={flip}"]
    flags += [f"--config.data.path={tmp_path / 'data.npz'}", "--config.data.num_labeled=0"]
    main.run(["train", f"--workdir={tmp_path / 'run'}", *tiny_flags, *flags])
    plain, mirrored = np.split(np.load(tmp_path / "run/pseudo_labels.npz")["probabilities"], 2)
    assert np.allclose(plain, mirrored, atol=1e-5) == averages
