"""Writes the files of an evaluation: its figures, its outcome on each image, and its pages."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wscat_jax.data.prepared import Data
from wscat_jax.report import page, radii, verdicts
from wscat_jax.results import Results, Scores
from wscat_jax.training.history import Epoch
from wscat_jax.utils import files
from wscat_jax.utils.pixels import to_float
from wscat_jax.workdir.paths import Workdir
from wscat_jax.workdir.stored_run import OUTCOME_PREFIX, PROFILE_PREFIX


def prepare_folder(workdir: Workdir) -> None:
    """Creates the folder for results, and refuses one where they would replace others' files."""
    workdir.check_own_results()
    workdir.results_dir.mkdir(exist_ok=True)


def write_partial(scores: Scores, seed: int, epsilon: float, workdir: Workdir) -> None:
    """Writes the accuracies that an unfinished evaluation has so far to `partial_results.json`."""
    content = {"seed": seed, "epsilon": epsilon, **scores.to_dict()}
    files.write_json(workdir.partial_results, content)


def write_report(
    results: Results,
    epochs: Sequence[Epoch],
    pseudo_label_probs: np.ndarray | None,
    workdir: Workdir,
) -> None:
    """Writes `report.html`, which shows the results, the epochs and the pseudo-labels."""
    files.write_bytes(workdir.report, page.render(results, epochs, pseudo_label_probs).encode())


def write_scores_and_outcomes(results: Results, workdir: Workdir) -> None:
    """Writes `outcomes.npz` and `results.json`, and removes the partial results."""
    assert results.image_set and results.profile
    ids, labels, image_shape, original_hashes = results.image_set
    arrays: dict[str, Any] = {
        "images": ids,
        "labels": labels,
        "image_shape": image_shape,
        "originals": original_hashes,
    }
    for attack, is_correct in results.outcomes.items():
        arrays[OUTCOME_PREFIX + attack] = is_correct
    for name, value in results.profile._asdict().items():
        arrays[PROFILE_PREFIX + name] = value
    if results.robust is not None:
        arrays["robust"] = results.robust
    files.write_arrays(workdir.outcomes, arrays)
    files.write_json(workdir.results, results.to_dict() | {"verdict": verdicts.verdict(results)})
    workdir.partial_results.unlink(missing_ok=True)


def write_adversarial(results: Results, data: Data, path: Path) -> None:
    """Writes each attack's adversarial images, with the clean images, to an `.npz` file."""
    num_images = results.num_images["natural"]
    pixels, labels = data.test.take(slice(num_images))
    arrays = {
        "clean": to_float(pixels),
        "labels": labels,
        "class_names": results.class_names,
        "names": data.test_names(num_images),
        "rows": data.test_rows[:num_images],
        "epsilon": results.epsilon,
        **results.adversarial,
    }
    files.write_arrays(path, arrays)


def write_curve(curve: Sequence[Results], workdir: Workdir) -> None:
    """Writes the table and the page of one model's results at several radii."""
    prepare_folder(workdir)
    files.write_bytes(workdir.curve_table, f"{radii.as_text(curve, 'csv')}\n".encode())
    files.write_bytes(workdir.curve_page, radii.render(curve).encode())
