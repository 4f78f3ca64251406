"""Makes the configs of a sweep, from a grid or from a table's row, and names their folders."""

import hashlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from wscat_jax import config
from wscat_jax.pipeline.request import Request
from wscat_jax.utils.errors import UserError

MAX_RUNS = 1000
MAX_NAME_LENGTH = 100  # A longer name of a folder is cut short, and ends in a digest of the whole.
DIGEST_LENGTH = 8


class Variation(NamedTuple):
    """One config of a sweep, which is run once for every seed.

    Attributes:
        folder: holds the runs of all the seeds. It is relative to the sweep's work directory.
        request: the config and its flags, without the seed.
    """

    folder: str
    request: Request


def from_grid(
    grid: Mapping[str, Sequence[Any]], request: Request, num_seeds: int
) -> list[Variation]:
    """Returns a variation of the request for every choice of one value for each key of the grid.

    Args:
        grid: the values to try, by config key.
        request: the config and the flags that all the variations share.
        num_seeds: the number of runs of each variation. A sweep of over `MAX_RUNS` is refused.
    """
    num_runs = num_seeds * math.prod(len(values) for values in grid.values())
    if num_runs > MAX_RUNS:
        raise UserError(f"This sweep has {num_runs:,} runs, and the limit is {MAX_RUNS:,}.")
    variations = []
    for combination in itertools.product(*grid.values()):
        values = dict(zip(grid, combination, strict=True))
        variations.append(Variation(_folder_name(values), request.with_flags(values)))
    return variations


def from_table_row(request: Request) -> Variation:
    """Returns the request of a named sweep's row as a variation, in DATA-LABELS/MODEL/METHOD."""
    assert request.config is not None
    values = config.flatten(request.config) | dict(request.flags)
    data = f"{values['data.name']}-{values['data.num_labeled'] or 'all'}"
    folder = "/".join([data, values["model"], values["method"]])
    return Variation(folder.replace(":", "."), request)


def _folder_name(values: Mapping[str, Any]) -> str:
    """Returns the name of one folder for these values of config keys, as KEY=VALUE,KEY=VALUE.

    The values are quoted as in a URL, so that a path among them cannot lead to another folder.
    """
    parts = []
    for key in sorted(values):
        value = values[key]
        text = f"{value:.8g}" if isinstance(value, float) else str(value)
        parts.append(f"{key}={quote(text, safe='')}")
    name = ",".join(parts)
    if len(name) <= MAX_NAME_LENGTH:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:DIGEST_LENGTH]
    return f"{name[:MAX_NAME_LENGTH]}-{digest}"
