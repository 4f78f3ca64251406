"""Sorts the finished runs on disk into groups whose runs differ only in their seed."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wscat_jax.attacks.threat import Threat
from wscat_jax.methods import METHODS
from wscat_jax.pipeline import unread_keys
from wscat_jax.results import Results
from wscat_jax.settings import KEYS, ExperimentSettings, shapes_training
from wscat_jax.training import history
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, list_some
from wscat_jax.utils.keys import with_short_paths
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir

# These keys name files, and each seed of one config may have a file of its own.
PER_SEED_KEYS = ("data.pseudo_labels", "train.start_from", "weights")


class FinishedRun(NamedTuple):
    """A run that has results, with the keys by which it is grouped.

    Attributes:
        workdir: the run's paths, with the folder that the results were read from.
        results: the results, without the outcomes of single images.
        keys: every config key that shaped the training, except the seed. "data" is a fingerprint of
            the training images, "weights" identifies an external model, and "checkpoint" is "best"
            or "last".
        settings: the whole config.
    """

    workdir: Workdir
    results: Results
    keys: dict[str, Any]
    settings: ExperimentSettings

    @property
    def shared_keys(self) -> dict[str, Any]:
        """The keys as all seeds of one config share them: a per-seed key is only True or False."""
        return {
            name: bool(value) if name in PER_SEED_KEYS else value
            for name, value in self.keys.items()
        }


class Group(NamedTuple):
    """Runs that differ only in their seed.

    Attributes:
        name: names the group on a page and in messages. It is empty for a row of a table.
        keys: the config keys that the runs have in common, as in `FinishedRun`.
        results: the results of each run, in the order of the seeds.
        histories: for each run, the metrics of its epochs. A row of a table has none.
    """

    name: str
    keys: Mapping[str, Any]
    results: Sequence[Results]
    histories: Sequence[Sequence[Mapping[str, Any]]] = ()

    @property
    def seeds(self) -> list[int]:
        """The seed of each run."""
        return [results.seed for results in self.results]

    @property
    def warnings(self) -> list[str]:
        """The warnings of all the runs, each once."""
        warnings: list[str] = []
        for results in self.results:
            warnings += results.warnings
        return list(dict.fromkeys(warnings))


def read_runs(
    directories: Iterable[Path], epsilon: float | None = None, *, last_epoch: bool = False
) -> list[FinishedRun]:
    """Returns the runs in or below the directories, in the order of their seeds, without copies.

    A run's results at another radius, on other test images or of its last epoch lie in a folder
    inside the run. They are not read unless that very folder is one of the `directories`, or an
    argument asks for them.

    Args:
        directories: each must hold at least one run with results.
        epsilon: the radius whose results are read. None means each run's own.
        last_epoch: whether to read the results of each run's last epoch, which all must have.
    """
    runs = []
    for directory in directories:
        workdirs = []
        for path in files.find(directory, "results.json"):
            workdir = Workdir.of_results(files.absolute(path.parent))
            if workdir.results_dir in (workdir.run_root, files.absolute(directory)):
                workdirs.append(workdir)
        if not workdirs:
            raise UserError(f"There is no run with a results.json in or below {directory}.")
        if last_epoch:
            workdirs = [_evaluated_last_epoch(workdir) for workdir in workdirs]
        runs += [read_run(workdir, epsilon) for workdir in workdirs]
    return without_copies(runs)


def _evaluated_last_epoch(workdir: Workdir) -> Workdir:
    """Returns the run with the like results of its last epoch, or refuses a run without those."""
    last_epoch = workdir.last_epoch
    if not last_epoch.results.exists():
        raise UserError(
            f"The last epoch has no results in {last_epoch.results_dir}. Run `wscat evaluate "
            f"--workdir={workdir.run_root} --last-epoch` first."
        )
    return last_epoch


def read_run(workdir: Workdir, epsilon: float | None = None) -> FinishedRun:
    """Returns the run with the results in `workdir`, or with its results at the radius `epsilon`.

    It refuses a run that has not been evaluated at that radius.
    """
    run = open_run(workdir)
    stored = run.config
    settings = stored.settings
    if epsilon is not None:
        at_epsilon = workdir.at(Threat(epsilon, norm=settings.norm))
        if at_epsilon.results.exists():
            workdir = at_epsilon
            run = open_run(workdir)
    results = run.results()
    # Radii are told apart by six digits, as in the names of their folders.
    if epsilon is not None and f"{results.epsilon:.6g}" != f"{epsilon:.6g}":
        raise UserError(
            f"{workdir.root} has no results at this epsilon. Run `wscat evaluate "
            f"--workdir={workdir.root} --epsilon={epsilon!r}` first."
        )
    keys = _training_keys(settings, results)
    keys["method"] = results.info.method
    keys["model"] = results.info.model
    keys["data"] = stored.data
    keys["weights"] = stored.weights
    keys["checkpoint"] = "last" if results.info.last_epoch else "best"
    return FinishedRun(workdir, results, keys, settings)


def _training_keys(settings: ExperimentSettings, results: Results) -> dict[str, Any]:
    """Returns the config keys that shaped a run's training, except the seed, sorted by name."""
    # A user's method must not be imported, so only the results can tell which keys it ignores. A
    # built-in method is asked, since results need not record those keys.
    unread = results.info.unread_keys or ()
    if settings.method in METHODS:
        unread = unread_keys.find(settings)
    keys = {}
    for name, value in sorted(settings.values().items()):
        if shapes_training(name) and name != "seed" and name not in unread:
            keys[name] = value
    return keys


def without_copies(runs: Iterable[FinishedRun]) -> list[FinishedRun]:
    """Returns the runs in the order of their seeds, with only the last copy of each run."""
    distinct = {}
    for run in runs:
        results = run.results
        distinct[results.identity, results.seed, repr((run.keys, results.num_images))] = run
    return sorted_by_seed(distinct.values())


def sorted_by_seed(runs: Iterable[FinishedRun]) -> list[FinishedRun]:
    """Returns the runs in the order of their seeds. Runs of one seed keep their order."""
    return sorted(runs, key=lambda run: run.results.seed)


def table_rows(runs: Sequence[FinishedRun]) -> list[Group]:
    """Sorts runs into the rows of a table, and returns each row as a group without a name.

    The runs of a row were trained and evaluated alike, and each has another seed.
    """
    rows = _split(with_evaluation_keys(runs), _row_signature)
    # A seed that occurs twice splits its row by the per-seed keys, and failing that by the model.
    rows = _split_repeated_seeds(rows, lambda run: repr(run.keys))
    rows = _split_repeated_seeds(rows, lambda run: run.results.identity.model)
    keys_by_row = with_short_paths([_common_keys(row) for row in rows])
    groups = []
    for row, keys in zip(rows, keys_by_row, strict=True):
        groups.append(Group("", keys, [run.results for run in row]))
    return groups


def read_group(name: str, runs: Sequence[FinishedRun]) -> Group:
    """Returns the runs as one group to compare, and reads their outcomes and their histories.

    It refuses runs that differ in more than their seed, runs that repeat a seed, and a run whose
    figures are known to be false.
    """
    differing = varying_keys([run.shared_keys for run in runs])
    if differing:
        raise UserError(
            f"The runs in {name} differ in more than their seed: in {list_some(differing)}. Give "
            "the folder of one run, or of one config's seeds."
        )
    for run in runs:
        if run.results.is_withheld:
            raise UserError(
                f"The figures in {run.workdir.results} are withheld, because a warning casts doubt "
                "on them. To compare that run, first run `wscat evaluate` on it again."
            )
    if _repeats_a_seed(runs):
        raise UserError(f"{name} holds a seed twice, which would count as two runs. Keep one.")
    results = [open_run(run.workdir).with_outcomes(run.results) for run in runs]
    histories = [history.read(run.workdir.history) for run in runs]
    return Group(name, _common_keys(runs), results, histories)


def varying_keys(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the names of the keys that have different values in some of the configs.

    A config that lacks a key does not read that key, and so agrees with any value.
    """
    values_by_key: dict[str, list[Any]] = {}
    for keys in configs:
        for name, value in keys.items():
            values_by_key.setdefault(name, []).append(value)
    names = []
    for name, (first, *others) in values_by_key.items():
        if any(other != first for other in others):
            names.append(name)
    return names


def with_evaluation_keys(runs: Sequence[FinishedRun]) -> list[FinishedRun]:
    """Returns the runs with two more keys: "eval.attacks", and "test" for their test images.

    A run whose results do not identify their test images counts as tested like the other runs of
    its training data.
    """
    test_by_data = {}
    for run in runs:
        if run.results.identity.images:
            test_by_data[run.keys["data"]] = run.results.identity.images
    extended = []
    for run in runs:
        attacks = ",".join(sorted(set(run.results.accuracy) - {"natural", "mean"}))
        test = run.results.identity.images or test_by_data.get(run.keys["data"])
        extended.append(run._replace(keys=run.keys | {"eval.attacks": attacks, "test": test}))
    return extended


def _row_signature(run: FinishedRun) -> Hashable:
    """Returns a value that is equal for runs of the same keys, threat and numbers of test images.

    Keys at their default are left out. So a run that has a key at its default is not split from a
    run that lacks the key.
    """
    changed_keys = {}
    for name, value in run.shared_keys.items():
        if name not in KEYS or value != KEYS[name].default:
            changed_keys[name] = value
    sample_sizes = frozenset(run.results.num_images.items())
    return repr(changed_keys), run.results.identity.threat, sample_sizes


def _split(
    runs: Sequence[FinishedRun], signature: Callable[[FinishedRun], Hashable]
) -> list[list[FinishedRun]]:
    """Returns the runs as lists, one for each value of their `signature`."""
    runs_by_signature: dict[Hashable, list[FinishedRun]] = {}
    for run in runs:
        runs_by_signature.setdefault(signature(run), []).append(run)
    return list(runs_by_signature.values())


def _split_repeated_seeds(
    rows: Sequence[list[FinishedRun]], signature: Callable[[FinishedRun], Hashable]
) -> list[list[FinishedRun]]:
    """Returns the rows, with each one that holds a seed twice split by its runs' `signature`."""
    split_rows = []
    for row in rows:
        if _repeats_a_seed(row):
            split_rows += _split(row, signature)
        else:
            split_rows.append(row)
    return split_rows


def _repeats_a_seed(runs: Sequence[FinishedRun]) -> bool:
    """Returns whether two of the runs have the same seed."""
    return len({run.results.seed for run in runs}) < len(runs)


def _common_keys(runs: Sequence[FinishedRun]) -> dict[str, Any]:
    """Returns the runs' keys, with "one per seed" as the value of each key in which they differ."""
    keys = dict(runs[0].keys)
    for name in varying_keys([run.keys for run in runs]):
        keys[name] = "one per seed"
    return keys
