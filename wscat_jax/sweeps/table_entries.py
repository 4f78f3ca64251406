"""Works out the entries of a table of many runs: means over seeds, and the paper's figures."""

import math
import os
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from wscat_jax.attacks.threat import Threat
from wscat_jax.results import Results, Scores
from wscat_jax.sweeps import paper
from wscat_jax.sweeps.grouping import FinishedRun, Group, varying_keys, with_evaluation_keys
from wscat_jax.utils.files import public_name
from wscat_jax.utils.keys import with_short_paths

PAPER_EPSILON_TOLERANCE = 0.01  # Relative. So a radius of 0.0314 counts as the paper's 8/255.
KEYS_WITH_COLUMNS = ("method", "model", "checkpoint")  # Every table shows these by themselves.


class Figure(NamedTuple):
    """A mean and its standard deviation, as a table prints them. One seed has no deviation."""

    mean: str
    std: str = ""

    def __str__(self) -> str:
        return f"{self.mean} ± {self.std}" if self.std else self.mean


class Sample(NamedTuple):
    """The figures on one sample of test images.

    Attributes:
        num_images: the size of the sample, as text. It is empty for the paper's figures.
        figures: by column, which is "robust", "natural", an attack, "mean" or "epoch_seconds".
    """

    num_images: str
    figures: Mapping[str, Figure]


class Entry(NamedTuple):
    """One config in a table: the seeds that were run, or the paper's figures for that config.

    Attributes:
        name: the data set, the network and the method.
        samples: the figures on each sample of test images, the largest sample first.
        results: the results of each seed. An entry of the paper has none.
        settings: this config's values of the keys in which the table's runs differ.
        warnings: the warnings of all the seeds.
        folder: in a table with an entry for each run, the folder of that run's results.
    """

    name: paper.PaperRow
    samples: Sequence[Sample]
    results: Sequence[Results] = ()
    settings: Mapping[str, Any] = {}
    warnings: Sequence[str] = ()
    folder: str = ""

    @property
    def threat(self) -> Threat:
        """The threat under which the figures were measured."""
        return self.results[0].identity.threat if self.results else Threat(paper.EPSILON)

    @property
    def robust_kind(self) -> str:
        """The weakest `Results.robust_kind` among the seeds, or an empty text for the paper."""
        kinds = {results.robust_kind for results in self.results}
        for kind in ("upper bound", "estimate", "measured"):
            if kind in kinds:
                return kind
        return ""


def make_entries(groups: Sequence[Group]) -> list[Entry]:
    """Returns an entry for each group, followed by the paper's if the paper has that experiment."""
    entries = []
    for group in groups:
        name = _name(group.results[0])
        settings = _distinguishing_keys(group, groups)
        entries.append(
            Entry(name, _samples(group.results), group.results, settings, group.warnings)
        )
        printed = paper.figures(name)
        if printed and _has_conditions_of_paper(group.results[0]):
            figures = {column: Figure(mean, std) for column, (mean, std) in printed.items()}
            entries.append(Entry(name, [Sample("", figures)]))
    return entries


def make_entries_of_runs(runs: Sequence[FinishedRun]) -> list[Entry]:
    """Returns an entry for each run, with its values of the keys in which any two runs differ.

    Each folder is named from the deepest one that holds them all.
    """
    configs = with_short_paths([run.keys for run in with_evaluation_keys(runs)])
    varying = [name for name in varying_keys(configs) if name not in KEYS_WITH_COLUMNS]
    top = os.path.commonpath([run.workdir.run_root.parent for run in runs])
    entries = []
    for run, keys in zip(runs, configs, strict=True):
        results = run.results
        entry = Entry(
            name=_name(results),
            samples=_samples([results]),
            results=[results],
            settings={name: keys[name] for name in varying if name in keys},
            warnings=results.warnings,
            folder=os.path.relpath(run.workdir.results_dir, top),
        )
        entries.append(entry)
    return entries


def _name(results: Results) -> paper.PaperRow:
    """Returns the data set, the network and the method of a run, as the paper's rows name them."""
    info = results.info
    return paper.PaperRow(
        info.dataset, public_name(info.model), info.method, supervised=not info.num_unlabeled
    )


def _distinguishing_keys(group: Group, all_groups: Sequence[Group]) -> dict[str, Any]:
    """Returns the group's values of the keys that vary among the groups of its data set.

    The method, the model and the checkpoint are left out, since they have columns of their own.
    """
    dataset = group.results[0].info.dataset
    configs = [other.keys for other in all_groups if other.results[0].info.dataset == dataset]
    keys = {}
    for name in varying_keys(configs):
        if name in group.keys and name not in KEYS_WITH_COLUMNS:
            keys[name] = group.keys[name]
    return keys


def _has_conditions_of_paper(results: Results) -> bool:
    """Returns whether a run has the paper's threat, and either its number of labels or them all."""
    info = results.info
    is_supervised = not info.num_unlabeled
    has_same_labels = is_supervised or info.num_labeled == paper.NUM_LABELED.get(info.dataset)
    has_same_radius = math.isclose(results.epsilon, paper.EPSILON, rel_tol=PAPER_EPSILON_TOLERANCE)
    return has_same_labels and has_same_radius and results.identity.threat.norm == "linf"


def _samples(results_by_seed: Sequence[Results]) -> list[Sample]:
    """Returns the means over the seeds on each sample of test images, the largest sample first.

    The first sample also has the time of an epoch. A column that any seed lacks is left out. If the
    results of any seed are withheld, there is one sample without figures.
    """
    if any(results.is_withheld for results in results_by_seed):  # The entry's warnings say why.
        return [Sample("", {})]
    worst_cases = [results.worst_case for results in results_by_seed]
    samples: list[Sample] = []
    for scores_by_seed in zip(*(results.samples() for results in results_by_seed), strict=True):
        values_by_column = _accuracies(scores_by_seed, worst_cases)
        if not samples:
            seconds = [results.info.epoch_seconds for results in results_by_seed]
            values_by_column["epoch_seconds"] = seconds
        figures = {}
        for column, values in values_by_column.items():
            if None not in values:
                figures[column] = _mean_and_std(values)
        samples.append(Sample(str(scores_by_seed[0].size), figures))
    return samples


def _accuracies(
    scores_by_seed: Sequence[Scores], worst_cases: Sequence[Scores | None]
) -> dict[str, list[Any]]:
    """Returns every seed's accuracy on one sample, by column, with None where a seed lacks it.

    Args:
        scores_by_seed: each seed's scores on that sample.
        worst_cases: each seed's scores under all attacks together. They give the column "robust",
            if all of them were measured on a sample of this size.
    """
    accuracies: dict[str, list[Any]] = {}
    for column in scores_by_seed[0].accuracy:
        accuracies[column] = [scores.accuracy.get(column) for scores in scores_by_seed]
    size = scores_by_seed[0].size
    robust = [scores.accuracy["robust"] for scores in worst_cases if scores and scores.size == size]
    if len(robust) == len(worst_cases):
        accuracies["robust"] = robust
    return accuracies


def _mean_and_std(values: Sequence[float]) -> Figure:
    """Returns the mean of the values and, if there are several, their sample standard deviation."""
    mean = f"{statistics.mean(values):.2f}"
    if len(values) == 1:
        return Figure(mean)
    return Figure(mean, f"{statistics.stdev(values):.2f}")
