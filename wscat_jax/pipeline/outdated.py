"""Removes those of a run's results that no longer hold, so that no stale figure is shown.

It removes only what it has read and recognised as this run's. The cache of outcomes always stays,
since it checks its own identity. So results that turn out to hold after all cost no new attacks.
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
    """Removes the results of any other model, and of test images that have been replaced.

    Args:
        workdir: the folder that is about to get new results.
        current: the identity of those.
    """
    stale = []
    for folder, results in _own_results(workdir):
        identity = results.identity
        if not identity.model.outputs:  # The oldest results are checked as they are read.
            continue
        is_same_place = folder.test_folder.results_dir == workdir.test_folder.results_dir
        has_other_images = is_same_place and identity.images != current.images
        if identity.model != current.model or has_other_images:
            stale.append(folder)
    _remove(stale)


@contextlib.contextmanager
def removed_if_changed(workdir: Workdir, model: Any) -> Iterator[None]:
    """If the block refuses the model, removes the results that are not of this very model.

    A refusal may just as well come from the data or from a flag, and then the results stay.

    Args:
        workdir: where earlier results may lie.
        model: maps images to any form of logits, and normalises them as it did for those results.
    """
    try:
        yield
    except UserError:
        earlier = _own_results(workdir) if workdir.config.exists() else []
        stale = [folder for folder, results in earlier if _has_changed(model, folder, results)]
        if stale and hosts.is_leader():
            with workdir.lock():
                _remove(stale)
        raise


def _has_changed(model: Any, folder: Workdir, results: Results) -> bool:
    """Says whether the model's fingerprint is no longer the one of these results."""
    try:
        shape = tuple(files.read_arrays(folder.outcomes)["image_shape"])
    except UserError:  # Without the shape of its images, there is nothing to compare.
        return False
    images = np.random.default_rng(0).integers(
        0, 256, (logit_conversion.NUM_IMAGES, *shape), np.uint8
    )
    test = Examples(images, np.zeros(len(images), np.int32))
    try:
        _, batcher = logit_conversion.as_logits(model, images, len(results.class_names))
        return identify(batcher, test, results.identity.threat).model != results.identity.model
    except Exception:  # The user's code ran on such images before, and fails on them now.
        return True


def _own_results(workdir: Workdir) -> list[tuple[Workdir, Results]]:
    """Returns each folder of results that this run has written, with those results."""
    root = workdir.root
    nested = [path for path in sorted(root.iterdir()) if path.name.startswith(RESULT_FOLDERS)]
    found = []
    for folder in (workdir.main, *(Workdir(root, path) for path in nested)):
        with contextlib.suppress(UserError):  # What cannot be read is not known to be ours.
            folder.check_own_results()
            results = open_run(folder).own_results()
            if folder.is_main or _has_its_name(folder, results.identity):
                found.append((folder, results))
    return found


def _has_its_name(folder: Workdir, identity: Identity) -> bool:
    """Says whether this run would write such results there. A user's copy has another name."""
    test_folder = folder.on_other_test(identity.images or "")
    places = test_folder, test_folder.at(identity.threat), folder.main.at(identity.threat)
    return any(place.results_dir == folder.results_dir for place in places)


def _remove(folders: list[Workdir]) -> None:
    """Removes the figures in these folders, and each curve over radii that shows any of them."""
    for folder in folders:
        log.info("Removing the results in %s, which no longer hold.", folder.results_dir)
        for path in (folder.results, folder.partial_results, folder.outcomes, folder.report):
            path.unlink(missing_ok=True)
        with contextlib.suppress(UserError):
            folder.test_folder.check_own_results()
            folder.test_folder.curve_table.unlink(missing_ok=True)
            folder.test_folder.curve_page.unlink(missing_ok=True)
