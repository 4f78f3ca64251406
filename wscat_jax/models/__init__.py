"""WideResNets and ResNets, and their weights in PyTorch's format."""

from wscat_jax.models.network import Classifier, Network
from wscat_jax.models.state_dict import load_wide_resnet

__all__ = ["Classifier", "Network", "load_wide_resnet"]
