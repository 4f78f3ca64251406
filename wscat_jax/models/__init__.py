"""The built-in networks and trained classifiers, and ways to bring in a PyTorch model."""

from wscat_jax.models.classifier import Classifier
from wscat_jax.models.network import Network
from wscat_jax.models.torch_import import load_wide_resnet
from wscat_jax.models.torch_model import from_torch

__all__ = ["Classifier", "Network", "from_torch", "load_wide_resnet"]
