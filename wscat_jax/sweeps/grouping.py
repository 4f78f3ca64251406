"""Finds finished runs, and sorts them into groups that differ only in their seed."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wscat_jax.attacks.threat import Threat
from wscat_jax.methods import METHODS
from wscat_jax.pipeline import unread_keys
from wscat_jax.results import Results
from wscat_jax.settings import KEYS, ExperimentSettings, shapes_training
from wscat_jax.sweeps.groups import Group, varying_keys
from wscat_jax.training import history
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, list_some
from wscat_jax.utils.keys import distinct_values
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir

PER_SEED_KEYS = ("data.pseudo_labels", "train.start_from", "weights")  # Each seed may have its own.


class Member(NamedTuple):
    """A finished run, as a group sees it."""

    workdir: Workdir
    results: Results
    keys: dict[str, Any]  # All that shaped its training, but for the seed.
    settings: ExperimentSettings

    @property
    def shared_keys(self) -> dict[str, Any]:
        return {key: bool(v) if key in PER_SEED_KEYS else v for key, v in self.keys.items()}


def read_runs(directories: Iterable[Path], epsilon: float | None = None) -> list[Member]:
    """The runs in or below the `directories`, by seed. A copy of a run is read only once."""
    runs = []
    for directory in directories:
        folders = [path.parent for path in files.find(directory, "results.json")]
        found = [Workdir.of_results(files.absolute(folder)) for folder in folders]
        top = files.absolute(directory)
        found = [workdir for workdir in found if workdir.results_dir in (workdir.root, top)]
        if not found:
            raise UserError(f"There is no run with a results.json in or below {directory}.")
        runs += [_read(workdir, epsilon) for workdir in found]
    return without_copies(runs)


def read_run(root: Path) -> Member:
    """Returns the finished run in `root`, with its own results."""
    return _read(Workdir(root), None)


def without_copies(runs: Iterable[Member]) -> list[Member]:
    """Returns the runs by seed, with one of each set of copies."""
    distinct = {}
    for run in runs:
        results = run.results
        distinct[results.identity, results.seed, repr((run.keys, results.num_images))] = run
    return sorted(distinct.values(), key=lambda run: run.results.seed)


def table_rows(runs: Sequence[Member]) -> list[Group]:
    """Groups of runs that were trained and evaluated alike, and that each have another seed."""
    # A run that has no fingerprint of its test images counts as tested like the others.
    tests = {run.keys["data"]: images for run in runs if (images := run.results.identity.images)}
    labelled = []
    for run in runs:
        attacks = ",".join(sorted(set(run.results.accuracy) - {"natural", "mean"}))
        test = run.results.identity.images or tests.get(run.keys["data"])
        labelled.append(run._replace(keys=run.keys | {"eval.attacks": attacks, "test": test}))
    rows = _split(
        labelled,
        lambda run: repr(_without_defaults(run.shared_keys)),
        lambda run: (run.results.identity.threat, frozenset(run.results.num_images.items())),
    )
    # A seed that occurs twice splits its row by the per-seed keys, and failing that by the model.
    for key in (lambda run: repr(run.keys), lambda run: run.results.identity.model):
        rows = [part for row in rows for part in (_split(row, key) if _repeats(row) else [row])]
    shown = distinct_values([_common_keys(row) for row in rows])
    return [
        Group("", keys, [run.results for run in row]) for row, keys in zip(rows, shown, strict=True)
    ]


def read_group(name: str, runs: Sequence[Member]) -> Group:
    """The runs as one group to compare, with their outcomes and their training curves."""
    if unlike := varying_keys([run.shared_keys for run in runs]):
        raise UserError(
            f"The runs in {name} differ in more than their seed: in {list_some(unlike)}. Give the "
            "folder of one run, or of one config's seeds."
        )
    for run in (run for run in runs if run.results.is_false):
        raise UserError(
            f"The figures in {run.workdir.results} are false, as its warnings show. Run `wscat "
            "evaluate` on it again."
        )
    if _repeats(runs):
        raise UserError(f"{name} holds a seed twice, which would count as two runs. Keep one.")
    results = [open_run(run.workdir).with_outcomes(run.results) for run in runs]
    histories = [history.read(run.workdir.history) for run in runs]
    return Group(name, _common_keys(runs), results, histories)


def _read(workdir: Workdir, epsilon: float | None) -> Member:
    stored = open_run(workdir).config
    settings = stored.settings
    if epsilon is not None:
        other = workdir.at(Threat(epsilon, norm=settings.norm))
        workdir = other if other.results.exists() else workdir
    results = open_run(workdir).results()
    if epsilon is not None and f"{results.epsilon:.6g}" != f"{epsilon:.6g}":
        raise UserError(
            f"Run `wscat evaluate --workdir={workdir.root} --epsilon={epsilon!r}` first."
        )
    values = sorted(settings.values().items())
    unread = results.info.unread_keys or ()
    if settings.method in METHODS:  # Older runs have no record of them.
        unread = unread_keys.find(settings)
    keys = {
        name: v for name, v in values if shapes_training(name) and name not in ("seed", *unread)
    }
    keys |= {"method": results.info.method, "model": results.info.model}
    keys |= {"data": stored.data, "weights": stored.weights}
    return Member(workdir, results, keys, settings)


def _split(runs: Sequence[Member], *signatures: Callable[[Member], Any]) -> list[list[Member]]:
    parts: dict[Any, list[Member]] = {}
    for run in runs:
        parts.setdefault(tuple(signature(run) for signature in signatures), []).append(run)
    return list(parts.values())


def _without_defaults(keys: dict[str, Any]) -> dict[str, Any]:
    """Old runs get a newer key at its default, which must not split them from runs that omit it."""
    return {name: v for name, v in keys.items() if name not in KEYS or v != KEYS[name].default}


def _repeats(runs: Sequence[Member]) -> bool:
    """Whether a seed occurs twice."""
    return len({run.results.seed for run in runs}) < len(runs)


def _common_keys(runs: Sequence[Member]) -> dict[str, Any]:
    return runs[0].keys | dict.fromkeys(varying_keys([run.keys for run in runs]), "one per seed")
