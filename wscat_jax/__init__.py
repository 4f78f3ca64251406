"""Semi-supervised adversarial training (WSCAT) and AutoAttack in JAX.

The public surface is `fit`, `load` and `evaluate`, and the modules `objectives`, `losses`,
`attacks`, `models` and `methods`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from wscat_jax.utils.version import VERSION

if TYPE_CHECKING:
    from wscat_jax.api import fit, load
    from wscat_jax.evaluation.evaluate import evaluate

__all__ = ["evaluate", "fit", "load"]
__version__ = VERSION


def __getattr__(name: str) -> Any:
    """Imports on first use, so that only `fit` and `load` load a training framework."""
    if name in ("attacks", "losses", "methods", "models", "objectives"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "evaluation.evaluate" if name == "evaluate" else "api"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
