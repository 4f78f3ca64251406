"""The finished run that `train.start_from` names, whose weights a new student starts from."""

from typing import Any, NamedTuple

import jax
import numpy as np

from wscat_jax.data.prepared import Data
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.models import Classifier, Network, model_file
from wscat_jax.models.classifier import AnyNetwork
from wscat_jax.models.network import Variables
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.plugins import Plugins


class Start(NamedTuple):
    variables: Variables
    facts: dict[str, Any]  # What the new run's results must say of it.


def start(path: str, network: AnyNetwork, data: Data, plugins: Plugins) -> Start:
    """The earlier weights, fitted to the classes of `data`. A new class starts from zeros."""
    workdir = Workdir(files.run_path(path))
    workdir.check_finished()
    if (name := model_file.architecture(workdir.model)) != network.architecture:
        raise UserError(
            f"train.start_from is a run of {name}, but this is one of {network.architecture}. "
            f"Give --config.model={name}."
        )
    earlier = model_file.read(workdir.model, plugins)
    _check_fits(earlier, data, path)
    variables = jax.tree.map(np.array, earlier.variables)
    if isinstance(network, Network):
        old = earlier.class_names
        places = [old.index(name) if name in old else -1 for name in data.class_names]
        variables["params"]["fc"] = {
            part: np.where(np.array(places) >= 0, weights[..., places], 0)
            for part, weights in variables["params"]["fc"].items()
        }
    facts: dict[str, Any] = {"started_from": str(workdir.root)}
    if outside_data := files.read_json(workdir.training).get("outside_data"):
        facts["outside_data"] = outside_data
    if len(data.split.test) and workdir.read_config()["data"] != data.fingerprint:
        facts["warnings"] = [
            "The test images are held out of other labels than those of the run that this one "
            "starts from. That run may have trained on them, which flatters the figures. Give a "
            "test folder."
        ]
    return Start(variables, facts)


def _check_fits(earlier: Classifier, data: Data, path: str) -> None:
    shape = data.dataset.image_shape
    if isinstance(earlier.network, Network):
        if len(earlier.network.mean) != shape[-1]:
            raise UserError(
                f"{path} takes images of {len(earlier.network.mean)} channels, and these have "
                f"{shape[-1]}. Leave out train.start_from."
            )
    elif (earlier.class_names, earlier.image_shape) != (data.class_names, shape):
        raise UserError(
            f"{path} has other classes or another image shape. Only a built-in network can start "
            "from such a run."
        )
