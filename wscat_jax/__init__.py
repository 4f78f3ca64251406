"""Semi-supervised adversarial training (WSCAT) and AutoAttack in JAX.

The public surface is `fit` and `load`, and the modules `losses`, `attacks`, `models` and
`methods`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wscat_jax.api import fit, load

__all__ = ["fit", "load"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the losses and the attacks load no training framework."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("wscat_jax.api"), name)
