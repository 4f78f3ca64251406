"""Unpacks the work directories that earlier releases stored, and checks how they open and resume.

The small samples lie in this folder. `write_samples.py` and `test_format_1.py` describe them.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import wscat_jax
from launch import main
from tests.support import epochs, read_results

STORED_FOLDER = "/home/user"  # The samples were written as if in this folder.


def unpack(archive_path, folder, monkeypatch):
    """Unpacks a sample into `folder`, points its absolute paths there, and changes into it."""
    with tarfile.open(archive_path) as archive:
        archive.extractall(folder, filter="data")
    for path in (*folder.rglob("*.json"), *folder.rglob("*.csv")):
        path.write_bytes(path.read_bytes().replace(STORED_FOLDER.encode(), bytes(folder)))
    monkeypatch.chdir(folder)


def unpack_small(commit, folder, monkeypatch):
    """Unpacks the committed sample of a released commit, as `unpack` does."""
    unpack(Path(__file__).with_name(f"{commit}.tar.xz"), folder, monkeypatch)


def contents(folder):
    """Returns the bytes of every file below the folder, by its path."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_figures(workdir, expected, most_images=0):
    """Checks that the run has the expected accuracies.

    Another processor rounds otherwise, and may so tip `most_images` the other way.
    """
    results = read_results(workdir)
    assert set(results) >= set(expected)
    assert results["num_images"] == expected["num_images"]
    for name, size in expected["num_images"].items():
        tolerance = 100 * most_images / size + 1e-9
        if name != "mean":  # The first release took it of unlike samples.
            assert results["accuracy"][name] == pytest.approx(
                expected["accuracy"][name], abs=tolerance
            )


def assert_opens(workdir, *flags):
    """Checks that a finished digits run loads, is tabulated, and keeps its figures and weights."""
    expected = read_results(workdir)
    model_bytes = (workdir / "model.safetensors").read_bytes()
    classifier = wscat_jax.load(workdir)
    assert (classifier.class_names, classifier.image_shape) == (tuple("0123456789"), (8, 8, 1))
    assert f"{expected['accuracy']['pgd']:.2f}" in main.run(["tables", str(workdir)])
    main.run(["train", f"--workdir={workdir}", *flags])
    assert_figures(workdir, expected, most_images=1)
    assert (workdir / "model.safetensors").read_bytes() == model_bytes


def assert_evaluates_to_its_figures(workdir):
    """Checks that a new evaluation of a finished run stores exactly the figures that it had."""
    before = read_results(workdir)
    main.run(["evaluate", f"--workdir={workdir}"])
    after = read_results(workdir)
    for key in ("accuracy", "num_images", "train_seconds"):
        assert after[key] == before[key], key
    # Format 2 stored the whole path of a table of labels, where results now hold its last part.
    label_sources = before.get("label_sources", {})
    expected = {Path(source).name: count for source, count in label_sources.items()}
    assert after.get("label_sources", {}) == expected


def assert_resumes(workdir, unbroken, *flags, rtol):
    """Checks that a stopped run goes on from its checkpoint, with the losses of an unbroken one."""
    before = epochs(workdir)
    assert 0 < len(before) < len(epochs(unbroken))
    main.run(["train", f"--workdir={workdir}", *flags])
    assert epochs(workdir)[: len(before)] == before
    assert wscat_jax.load(workdir / "last-epoch").image_shape
    resumed_losses = [epoch["loss"] for epoch in epochs(workdir)]
    unbroken_losses = [epoch["loss"] for epoch in epochs(unbroken)]
    np.testing.assert_allclose(resumed_losses, unbroken_losses, rtol=rtol)
