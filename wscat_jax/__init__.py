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

_PUBLIC_MODULES = ("attacks", "losses", "methods", "models", "objectives")
_MODULE_OF_FUNCTION = {"evaluate": "evaluation.evaluate", "fit": "api", "load": "api"}


def __getattr__(name: str) -> Any:
    """Returns a public function or module, which is imported on its first use.

    A user of the attacks, the losses or `evaluate` therefore loads no training framework.
    """
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _MODULE_OF_FUNCTION:
        module = importlib.import_module(f"{__name__}.{_MODULE_OF_FUNCTION[name]}")
        return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
