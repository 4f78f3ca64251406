"""Removes those of a run's results that no longer hold, so that no stale figure is shown.

It removes only what it has read and recognised as this run's. The cache of outcomes always stays,
since it checks its own identity. So results that turn out to hold after all cost no new attacks.
"""

import contextlib
from collections.abc import Iterator

from wscat_jax.experiment.migration import open_run
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.results import Identity, Results
from wscat_jax.utils import hosts
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.io_errors import RESULT_FOLDERS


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
def removed_on_refusal(workdir: Workdir) -> Iterator[None]:
    """Removes all the results of a model if the block refuses it.

    Use it only where the same reading of the model gave those results. A refusal then shows that
    the model has changed. A missing package or file shows nothing of the kind.
    """
    try:
        yield
    except UserError as error:
        if hosts.is_leader() and not isinstance(error.__cause__, ImportError | OSError):
            with workdir.lock():
                _remove([folder for folder, _ in _own_results(workdir)])
        raise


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
        for path in (folder.results, folder.partial_results, folder.outcomes, folder.report):
            path.unlink(missing_ok=True)
        with contextlib.suppress(UserError):
            folder.test_folder.check_own_results()
            folder.test_folder.curve_table.unlink(missing_ok=True)
            folder.test_folder.curve_page.unlink(missing_ok=True)
