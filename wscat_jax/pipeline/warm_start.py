"""Starts a new student from the weights of the finished run that `train.start_from` names."""

import jax
import numpy as np

from wscat_jax.data.prepared import Data
from wscat_jax.models import model_file, pretrained
from wscat_jax.models.classifier import AnyNetwork
from wscat_jax.models.custom_model import CustomNetwork
from wscat_jax.models.network import Variables
from wscat_jax.models.vit import Vit
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.stored_run import StoredRun


def initial_variables(parent: StoredRun, network: AnyNetwork, data: Data) -> Variables:
    """Returns the parent run's weights, adapted to the new run's `network` and to its classes.

    Classes are matched by name, and one that the parent lacks starts from zeros. A parent that is
    unfinished, or whose network does not fit, is refused.
    """
    parent.check_finished()
    _check_same_architecture(parent, network)
    root = parent.workdir.root
    model = model_file.read(parent.workdir.model)
    variables = jax.tree.map(np.array, model.variables)
    shape = data.dataset.image_shape

    if isinstance(network, CustomNetwork):  # Its last layer is unknown, so it cannot be adapted.
        if (model.class_names, model.image_shape) != (data.class_names, shape):
            raise UserError(
                f"{root} has other classes or another image shape. A network of your own "
                "cannot start from such a run."
            )
        return variables
    if isinstance(network, Vit) and isinstance(model.network, Vit):
        num_blocks = model.network.config.num_hidden_layers
        if num_blocks < network.config.num_hidden_layers:
            raise UserError(f"{root} has fewer blocks. Give --config.num_blocks={num_blocks}.")
        variables = pretrained.adapt_variables(network, variables)
    elif len(model.network.mean) != shape[-1]:
        raise UserError(
            f"{root} takes images of {len(model.network.mean)} channels, and these have "
            f"{shape[-1]}. Leave out train.start_from."
        )

    parent_classes = model.class_names
    columns = np.array(
        [parent_classes.index(name) if name in parent_classes else -1 for name in data.class_names]
    )

    def select_classes(weights: np.ndarray) -> np.ndarray:
        return np.where(columns >= 0, weights[..., columns], 0)

    variables["params"]["fc"] = jax.tree.map(select_classes, variables["params"]["fc"])
    return variables


def _check_same_architecture(parent: StoredRun, network: AnyNetwork) -> None:
    """Refuses a parent run whose network has another architecture than `network`."""
    name = parent.config.settings.model
    if parent.config.weights:  # An audit's config does not name its network.
        name = model_file.architecture(parent.workdir.model)
    if name != network.architecture:
        raise UserError(
            f"train.start_from is a run of {name}, but this is one of {network.architecture}. "
            f"Give --config.model={name}."
        )
