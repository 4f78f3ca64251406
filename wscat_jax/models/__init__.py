"""ResNets, pretrained ViTs, users' own networks, and the files that hold their weights."""

from wscat_jax.models.classifier import Classifier
from wscat_jax.models.network import Network
from wscat_jax.models.torch_import import load_wide_resnet

__all__ = ["Classifier", "Network", "load_wide_resnet"]
