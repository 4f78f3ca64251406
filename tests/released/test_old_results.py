"""Results of formats 1 and 2 get one note, and are withheld if a warning casts doubt on them."""

from pathlib import Path

import pytest

from launch import main
from tests.released import samples
from tests.support import read_results
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.migration import old_results, open_run
from wscat_jax.workdir.paths import Workdir

PGD = "69.72"  # Of `finished` in both samples.
# The first sentences of warnings that the releases of formats 1 and 2 stored.
BESIDE_FALSE_FIGURES = [
    "The model ends in a softmax.",
    "The model is random: the same images gave other logits the second time.",
    "An image's logits depend on the other images of its batch, or on its place there, so the "
    "result would mislead.",
    "The gradient is NaN or infinite at 3 of 64 images.",
    "Masked gradients: the loss has zero gradient at 60 of 64 images, so the attacks that follow "
    "it overstate the robustness.",
    "Masked gradients: the cross-entropy has zero gradient at 360 of 360 images, so FGSM and PGD "
    "overstate the robustness.",
    "The weights may be misread.",
    "7 of the 360 test images are also among the training images, which flatters the figures.",
    "The test images come nearly class by class, so the first 16 are no fair sample.",
    "The data has no test images of its own, so some were held out of its labelled ones.",
]
BESIDE_TRUE_FIGURES = [
    "The teacher is weak: it is right on 38.2% of 34 labelled images without knowing their labels, "
    "and a student seldom does better.",
    "2 of the 38 unlabelled images resemble no class, and get pseudo-labels all the same.",
    "This is not the published wscat, whose teacher is mean_teacher: here it is frozen.",
    "Catastrophic overfitting: validation CW accuracy fell from 40.0% to 2.0% by epoch 9, while "
    "natural accuracy held.",
    "The training images use only 17 of the 256 grey levels, so epsilon swamps their signal.",
    "The model is not clearly better than a random guess.",
    "The model predicts one class for every image.",
]


@pytest.fixture(autouse=True, params=["e785177", "1056fe9"])
def _sample(request, tmp_path, monkeypatch):
    samples.unpack_small(request.param, tmp_path, monkeypatch)


def results_with(**fields):
    """Stores these fields in the results of `finished`, and returns the results as read again."""
    workdir = Workdir(Path("finished"))
    files.write_json(workdir.results, read_results(workdir.root) | fields)
    return open_run(workdir).results()


def test_every_warning_of_a_false_figure_withholds_it():
    for warning in BESIDE_FALSE_FIGURES:
        assert results_with(warnings=[*BESIDE_TRUE_FIGURES, warning]).is_withheld, warning


def test_a_withheld_figure_is_neither_tabulated_nor_compared():
    results_with(warnings=BESIDE_FALSE_FIGURES[:1])
    printed = main.run(["tables", "finished"])
    assert BESIDE_FALSE_FIGURES[0] in printed
    assert old_results.NOTE in " ".join(printed.split())
    assert PGD not in printed
    with pytest.raises(UserError, match="wscat evaluate"):
        main.run(["compare", "finished", "finished"])


@pytest.mark.parametrize("warnings", [[], BESIDE_TRUE_FIGURES])
def test_a_figure_with_harmless_warnings_is_shown_with_one_note(warnings):
    assert results_with(warnings=warnings).warnings == [*warnings, old_results.NOTE]
    assert PGD in main.run(["tables", "finished"])
    assert PGD in main.run(["compare", "finished", "finished"])


def test_results_that_a_later_release_stored_are_shown_whatever_they_warn_of():
    results = results_with(warnings=["Masked gradients."], versions={"wscat_jax": "0.1.0"})
    assert results.warnings == ["Masked gradients."]
    assert not results.is_withheld
