"""Removes those of a run's results that no longer hold, so that no stale figure is shown.

Only results that have been read and recognised as this run's are removed. The cache of outcomes
always stays, since it checks its own identity. So results that turn out to hold after all cost no
new attacks.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from wscat_jax.data.dataset import Examples
from wscat_jax.evaluation import logit_conversion
from wscat_jax.evaluation.identity import identify
from wscat_jax.results import Identity, Results
from wscat_jax.runtime import hosts
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.io_errors import RESULT_FOLDERS
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir

log = logging.getLogger(__name__)


def remove(workdir: Workdir, current: Identity) -> None:
    """Removes the run's results that are of another model, or of test images that were replaced.

    Args:
        workdir: the run, with the folder that is about to get new results.
        current: the identity of those new results.
    """
    outdated_folders = []
    for folder, results in _read_all_results(workdir):
        if not open_run(folder).has_comparable_identity(results):
            continue  # `StoredRun.results` checks such results whenever they are read.
        has_other_model = results.identity.model != current.model
        is_same_test_folder = folder.test_folder.results_dir == workdir.test_folder.results_dir
        has_replaced_images = is_same_test_folder and results.identity.images != current.images
        if has_other_model or has_replaced_images:
            outdated_folders.append(folder)
    _remove_results(outdated_folders)


def remove_of_last_epoch(workdir: Workdir) -> None:
    """Removes the results of the run's last epoch, whose model is about to be written anew."""
    last_epoch = workdir.last_epoch
    if hosts.is_leader() and last_epoch.is_last_epoch and last_epoch.root.is_dir():
        _remove_results([folder for folder, _ in _read_all_results(last_epoch)])


@contextlib.contextmanager
def removed_if_changed(workdir: Workdir, model: Any) -> Iterator[None]:
    """Removes the run's results that are not of `model`, if the `with` block raises a `UserError`.

    The error is then raised again. A refusal may just as well come from the data or from a flag.
    The model is then unchanged, and its results stay.

    Args:
        workdir: the run in which earlier results may lie.
        model: maps images to any form of logits, and normalises them as it did for those results.
    """
    try:
        yield
    except UserError:
        outdated_folders = []
        if workdir.config.exists():
            for folder, results in _read_all_results(workdir):
                if _has_model_changed(model, folder, results):
                    outdated_folders.append(folder)
        if outdated_folders and hosts.is_leader():
            with workdir.lock():
                _remove_results(outdated_folders)
        raise


def _has_model_changed(model: Any, folder: Workdir, results: Results) -> bool:
    """Returns whether `model` differs from the model of the `results`, which lie in `folder`.

    It compares their fingerprints on images of noise, and so needs no test images. A model that
    fails on those images counts as changed.
    """
    try:
        image_shape = tuple(files.read_arrays(folder.outcomes)["image_shape"])
    except UserError:  # Without the shape of the images, there is nothing to compare.
        return False
    batch_shape = (logit_conversion.NUM_IMAGES, *image_shape)
    noise = np.random.default_rng(0).integers(0, 256, batch_shape, np.uint8)
    examples = Examples(noise, np.zeros(len(noise), np.int32))
    try:
        _, batcher = logit_conversion.as_logits(model, noise, len(results.class_names))
        identity = identify(batcher, examples, results.identity.threat)
        return identity.model != results.identity.model
    except Exception:  # The user's code ran on such images before, and fails on them now.
        return True


def _read_all_results(workdir: Workdir) -> list[tuple[Workdir, Results]]:
    """Returns each folder of results that the run has written, with the results in that folder."""
    folders = [workdir.main]
    for path in sorted(workdir.root.iterdir()):
        if path.name.startswith(RESULT_FOLDERS):
            folders.append(Workdir(workdir.root, path))

    all_results = []
    for folder in folders:
        with contextlib.suppress(UserError):  # Unreadable results are not known to be the run's.
            folder.check_own_results()
            results = open_run(folder).unchecked_results()
            if folder.is_main or _has_expected_name(folder, results.identity):
                all_results.append((folder, results))
    return all_results


def _has_expected_name(folder: Workdir, identity: Identity) -> bool:
    """Returns whether the folder has a name that the run gives to results of that identity.

    A copy that the user has made of some results has another name.
    """
    other_test = folder.on_other_test(identity.images or "")
    expected_folders = (other_test, other_test.at(identity.threat), folder.main.at(identity.threat))
    return any(expected.results_dir == folder.results_dir for expected in expected_folders)


def _remove_results(folders: list[Workdir]) -> None:
    """Removes the results and reports in these folders, and each curve over radii that has them."""
    for folder in folders:
        log.info("Removing the results in %s, which no longer hold.", folder.results_dir)
        for path in (folder.results, folder.partial_results, folder.outcomes, folder.report):
            path.unlink(missing_ok=True)
        with contextlib.suppress(UserError):  # A file of the user's that has a curve's name stays.
            folder.test_folder.check_own_results()
            folder.test_folder.curve_table.unlink(missing_ok=True)
            folder.test_folder.curve_page.unlink(missing_ok=True)
