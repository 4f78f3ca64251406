"""The sweeps that `wscat reproduce` knows by name: the paper's tables, and one on the digits."""

from wscat_jax import methods
from wscat_jax.sweeps import paper
from wscat_jax.utils.errors import check_choice

TABLES = {
    **paper.TABLES,
    "digits": [paper.PaperRow("digits", "wrn-10-1", method) for method in methods.METHODS],
}


def rows(table: str, dataset: str | None = None) -> list[paper.PaperRow]:
    """Returns the rows of a named sweep, or only those of `dataset`, which the sweep must have."""
    if dataset:
        check_choice("data set", dataset, sorted({row.dataset for row in TABLES[table]}))
    return [row for row in TABLES[table] if dataset is None or row.dataset == dataset]
