"""Users' own code, named as package.module:name.

A work directory is data. It records such names, but only one that the caller has given in this
very call is ever imported.
"""

import contextlib
import pkgutil
import shlex
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from wscat_jax.utils.errors import UserError

_NOT_THE_USERS = (*sysconfig.get_paths().values(), str(Path(__file__).parents[1]), "<")


def is_plugin(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def name_of(function: Any) -> str:
    """The package.module:name of a function or a class, as the command line would import it."""
    function = getattr(function, "func", function)  # What a `functools.partial` wraps.
    named = function if hasattr(function, "__qualname__") else type(function)
    module = named.__module__
    if module == "__main__":
        module = Path(getattr(sys.modules[module], "__file__", module)).stem
    return f"{module}:{named.__qualname__}"


class Plugins:
    """The code that the caller has named, or has handed over as `objects`."""

    def __init__(self, names: Iterable[Any] = (), objects: Mapping[str, Any] | None = None) -> None:
        self._objects = dict(objects or {})
        self.names = frozenset(filter(is_plugin, [*names, *self._objects]))

    def require(self, wanted: Mapping[str, str]) -> None:
        """Refuses the plugins among the values of `wanted`, by config key, that were not named."""
        missing: dict[str, str] = {}
        for key, name in wanted.items():
            if is_plugin(name) and name not in (*self.names, *missing.values()):
                missing[key] = name
        if missing:
            flags = " ".join(shlex.quote(f"--config.{key}={name}") for key, name in missing.items())
            arguments = " and ".join(
                f"model={name!r}" if key == "model" else f"settings={{{key!r}: {name!r}}}"
                for key, name in missing.items()
            )
            raise UserError(
                "This run needs code from outside wscat-jax, and opening a run imports none by "
                f"itself. If you trust that code, add {flags} or, in Python, {arguments}."
            )

    def find(self, key: str, name: str) -> Any:
        """What `name`, the value of the config key `key`, stands for."""
        self.require({key: name})
        if name not in self._objects:
            advice = "Write package.module:name, with the module installed or on Python's path."
            with explained(f"Cannot import the {key} {name}", advice):
                self._objects[name] = pkgutil.resolve_name(name)
        return self._objects[name]


@contextlib.contextmanager
def explained(what: str, advice: str) -> Iterator[None]:
    """Turns any failure of a user's code into one line, with the place in that code."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise UserError(f"{what}: {cause}{place}. {advice}") from error
