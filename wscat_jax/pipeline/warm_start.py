"""The finished run that `train.start_from` names, whose weights a new student starts from."""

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
    """The parent's weights, fitted to the classes of `data`. A new class starts from zeros."""
    parent.check_finished()
    root, path = parent.workdir.root, parent.workdir.model
    name = parent.config.settings.model
    if parent.config.weights:  # An audit's config does not name its network.
        name = model_file.architecture(path)
    if name != network.architecture:
        raise UserError(
            f"train.start_from is a run of {name}, but this is one of {network.architecture}. "
            f"Give --config.model={name}."
        )
    model, shape = model_file.read(path), data.dataset.image_shape
    variables = jax.tree.map(np.array, model.variables)
    if isinstance(network, CustomNetwork):
        if (model.class_names, model.image_shape) != (data.class_names, shape):
            raise UserError(
                f"{root} has other classes or another image shape. A network of your own "
                "cannot start from such a run."
            )
        return variables
    if isinstance(network, Vit) and isinstance(model.network, Vit):
        if (count := model.network.config.num_hidden_layers) < network.config.num_hidden_layers:
            raise UserError(f"{root} has fewer blocks. Give --config.num_blocks={count}.")
        variables = pretrained.fitted_to(network, variables)
    elif len(model.network.mean) != shape[-1]:
        raise UserError(
            f"{root} takes images of {len(model.network.mean)} channels, and these have "
            f"{shape[-1]}. Leave out train.start_from."
        )
    old = model.class_names
    columns = np.array([old.index(name) if name in old else -1 for name in data.class_names])
    variables["params"]["fc"] = jax.tree.map(
        lambda weights: np.where(columns >= 0, weights[..., columns], 0), variables["params"]["fc"]
    )
    return variables
