"""The full work directories of all four releases, which `../shared/README.md` describes.

They hold photographs and larger networks, so they are no part of the repository, and these tests
skip without them. The other files in this folder test the same formats on small samples.
"""

from pathlib import Path

import pytest

import wscat_jax
from launch import main
from tests.released import samples
from tests.support import epochs
from wscat_jax.data import sources
from wscat_jax.report import summary
from wscat_jax.settings import DataSettings
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir

E785177_FLAGS = [
    "--config=custom:pretrained",
    "--config.data.path=photos",
    "--config.model=photo-10-1",
    "--config.train.epochs=40",
    "--config.eval.attacks=pgd",
]


@pytest.fixture
def unpack(shared, tmp_path, monkeypatch):
    """A function that unpacks the full sample of that name, and changes into its folder."""
    return lambda name: samples.unpack(shared / f"released/{name}.tar.gz", tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("name", "run", "natural", "pgd"),
    [
        ("format-1", "finished", "94.44", "68.61"),
        ("e785177", "finished", "94.44", "69.72"),
        ("1056fe9", "finished", "94.44", "69.72"),
        ("1056fe9", "finetuned", "33.33", "0.00"),  # It has three harmless warnings.
        ("c894175", "finished", "95.00", "66.67"),
        ("c894175", "finetuned", "37.50", "0.00"),
    ],
)
def test_a_finished_run_opens_with_its_figures_and_stays_as_it_is(name, run, natural, pgd, unpack):
    unpack(name)
    before = samples.contents(run)
    assert wscat_jax.load(run).class_names
    for command in (["tables", run], ["compare", run, run]):
        printed = main.run(command)
        assert natural in printed
        assert pgd in printed
    assert samples.contents(run) == before


@pytest.mark.slow
@pytest.mark.usefixtures("one_device", "no_report", "optimized")
@pytest.mark.parametrize("name", ["1056fe9", "c894175"])
def test_a_run_on_photographs_is_evaluated_to_its_figures(name, unpack):
    unpack(name)
    samples.assert_evaluates_to_its_figures(Path("finetuned"))


@pytest.mark.slow
@pytest.mark.usefixtures("one_device", "optimized")
def test_the_first_release_is_evaluated_to_its_figures_with_a_mean_of_one_sample(unpack):
    unpack("format-1")
    workdir = Workdir(Path("finished"))
    old = open_run(workdir).results()
    assert "different numbers of images" in old.warnings[-1]
    samples.assert_opens(workdir.root, "--config.eval.num_report_images=8")
    new = open_run(workdir).results()
    assert new.accuracy["mean"] == new.same_images.accuracy["mean"] < old.accuracy["mean"] - 1
    assert f"{new.accuracy['mean']:.2f}" in summary.as_text(new)


@pytest.mark.slow
@pytest.mark.usefixtures("one_device", "no_evaluation", "optimized")
def test_the_stopped_run_of_the_first_release_resumes(unpack):
    unpack("format-1")
    samples.assert_resumes(Path("stopped"), Path("finished"), rtol=2e-2)
    test = sources.load(DataSettings(name="digits")).test
    model = wscat_jax.load("stopped")
    results = wscat_jax.evaluate(model, *test, epsilon=0.2, attacks="pgd", seed=1)
    assert list(results.accuracy.values()) == pytest.approx([94.44, 68.61], abs=2)


@pytest.mark.slow
@pytest.mark.usefixtures("one_device", "no_evaluation", "optimized")
@pytest.mark.parametrize(
    ("name", "flags", "last_epoch", "last_loss"),
    [
        ("e785177", E785177_FLAGS, 40, 1.049),
        ("1056fe9", [], 400, 1.108),
        ("c894175", [], 400, 1.104),
    ],
)
def test_a_stopped_run_on_photographs_resumes(name, flags, last_epoch, last_loss, unpack):
    unpack(name)
    main.run(["train", "--workdir=stopped", *flags])
    last = epochs(Path("stopped"))[-1]
    assert last["epoch"] == last_epoch
    assert last["loss"] == pytest.approx(last_loss, abs=0.05)
