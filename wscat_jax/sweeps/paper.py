"""The figures of the WSCAT paper's supplement, Tables 1-5 (Zhang, Wu and Yang, CVPR 2025)."""

from typing import NamedTuple

COLUMNS = ("natural", "fgsm", "pgd", "cw", "autoattack", "mean", "nrf")
EPSILON = 8 / 255  # In the L∞ norm.
NUM_LABELED = {"cifar10": 4000, "cifar100": 10000, "imagenet32": 10000}  # If not supervised.
MAIN_MODEL = "wrn-28-10"  # The network of Tables 2-5.


class PaperRow(NamedTuple):
    """Names a row of a table. A `supervised` row is trained with the labels of all the images."""

    dataset: str
    model: str
    method: str
    supervised: bool = False


# The accuracies are in percent, in the order of `COLUMNS`, and written as the paper prints them.
# Table 1, by data set, network and method.
_SUPERVISED = {
    ("cifar10", "resnet-50", "standard"): "95.15 42.37 0.02 0.01 0.00 0.00 0.00",
    ("cifar10", "resnet-50", "trades"): "80.34 56.05 51.74 49.27 47.99 55.10 43.92",
    ("cifar10", "resnet-50", "wscat_sup"): "82.37 59.84 57.84 52.50 51.41 59.07 45.86",
    ("cifar10", "resnet-152", "standard"): "95.26 49.42 0.01 0.00 0.00 0.00 0.00",
    ("cifar10", "resnet-152", "trades"): "81.52 56.56 51.55 49.96 48.15 55.48 57.01",
    ("cifar10", "resnet-152", "wscat_sup"): "80.98 59.92 58.46 52.89 52.09 59.35 58.56",
    ("cifar10", "wrn-28-10", "standard"): "96.23 43.34 0.01 0.02 0.00 0.00 0.00",
    ("cifar10", "wrn-28-10", "trades"): "84.65 60.92 56.34 54.12 52.85 59.97 50.44",
    ("cifar10", "wrn-28-10", "wscat_sup"): "84.18 61.42 59.72 54.02 52.91 60.74 55.12",
    ("cifar100", "wrn-28-10", "standard"): "78.62 16.27 0.34 0.09 0.00 0.00",
    ("cifar100", "wrn-28-10", "trades"): "58.69 33.74 30.77 28.31 27.02 33.00",
    ("cifar100", "wrn-28-10", "wscat_sup"): "59.71 34.61 32.63 28.80 27.46 33.92",
}
# Tables 2-4, by data set and method. Each entry is a mean and its standard deviation.
_SEMI_SUPERVISED = {
    "cifar10": {
        "wscat": "80.93±0.14 59.62±0.16 58.52±0.22 53.15±0.08 52.23±0.06 59.40±0.05",
        "wscat_fixed": "79.04±0.45 57.56±0.22 54.55±0.17 51.66±0.03 50.77±0.06 57.20±0.06",
        "wscat_self": "80.72±0.12 58.71±0.25 54.58±0.43 52.20±0.34 51.20±0.34 57.80±0.27",
        "wscat_std": "76.65±0.30 55.33±0.37 53.75±0.18 48.68±0.10 48.00±0.02 54.88±0.03",
    },
    "cifar100": {
        "wscat": "55.14±0.52 28.41±0.09 25.26±0.32 22.99±0.41 21.82±0.40 27.43±0.29",
        "wscat_fixed": "55.09±0.08 27.43±0.35 23.84±0.36 22.65±0.03 21.83±0.01 26.97±0.02",
        "wscat_self": "54.70±1.48 27.55±0.49 24.08±0.11 22.04±0.58 20.77±0.72 26.36±0.44",
        "wscat_std": "51.66±0.18 25.22±0.46 21.89±0.29 19.39±0.40 18.70±0.15 23.83±0.05",
    },
    "imagenet32": {
        "wscat": "34.64±2.76 12.63±0.13 9.89±0.35 8.01±0.37 7.27±0.33 10.59±0.32",
        "wscat_fixed": "33.28±0.00 12.54±0.00 9.94±0.00 8.02±0.00 7.14±0.00 10.52±0.00",
        "wscat_self": "32.32±0.00 12.62±0.00 9.80±0.00 8.06±0.00 7.06±0.00 10.46±0.00",
        "wscat_std": "31.43±0.11 8.61±0.19 6.90±0.20 5.11±0.23 4.61±0.23 7.09±0.27",
    },
}
# Table 5: the seconds that one epoch takes.
_EPOCH_SECONDS = {
    PaperRow("cifar10", MAIN_MODEL, "wscat"): 315,
    PaperRow("cifar10", MAIN_MODEL, "rst"): 314,
    PaperRow("cifar100", MAIN_MODEL, "wscat"): 318,
    PaperRow("cifar100", MAIN_MODEL, "rst"): 318,
    PaperRow("imagenet32", MAIN_MODEL, "wscat"): 782,
    PaperRow("imagenet32", MAIN_MODEL, "rst"): 800,
}

# The rows of each table, by the table's number.
TABLES = {
    "1": [PaperRow(*names, supervised=True) for names in _SUPERVISED],
    "2": [PaperRow("cifar10", MAIN_MODEL, name) for name in _SEMI_SUPERVISED["cifar10"]],
    "3": [PaperRow("cifar100", MAIN_MODEL, name) for name in _SEMI_SUPERVISED["cifar100"]],
    "4": [PaperRow("imagenet32", MAIN_MODEL, name) for name in _SEMI_SUPERVISED["imagenet32"]],
    "5": list(_EPOCH_SECONDS),
}


def figures(row: PaperRow) -> dict[str, tuple[str, str]]:
    """Returns the mean and the standard deviation that the paper prints for a row, by column.

    Both are text, and the second is empty where the paper gives none. The columns are among
    `COLUMNS` and "epoch_seconds". There are none if the paper has no such row.
    """
    printed = {}
    for column, entry in zip(COLUMNS, _accuracies(row).split(), strict=False):
        mean, _, std = entry.partition("±")
        printed[column] = (mean, std)
    if row in _EPOCH_SECONDS:
        printed["epoch_seconds"] = (str(_EPOCH_SECONDS[row]), "")
    return printed


def _accuracies(row: PaperRow) -> str:
    """Returns the row's line of accuracies, or an empty text if the paper has none."""
    if row.supervised:
        return _SUPERVISED.get((row.dataset, row.model, row.method), "")
    if row.model != MAIN_MODEL:
        return ""
    return _SEMI_SUPERVISED.get(row.dataset, {}).get(row.method, "")
