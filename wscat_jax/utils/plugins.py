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
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from wscat_jax.utils.errors import UserError, is_out_of_memory

_LIBRARY_PATHS = (*sysconfig.get_paths().values(), str(Path(__file__).parents[1]), "<")
_trusted: ContextVar[Mapping[str, Any]] = ContextVar("trusted")  # An object, or None to import it.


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


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Spans one call by a user, at whose start and end no plugin is trusted."""
    token = _trusted.set({})
    try:
        yield
    finally:
        _trusted.reset(token)


def trust(names: Iterable[Any] = (), objects: Mapping[str, Any] | None = None) -> None:
    """Allows the code that the user has named, or has handed over as `objects`, in this `scope`."""
    _trusted.set({**dict.fromkeys(filter(is_plugin, names)), **_trusted.get({}), **(objects or {})})


def is_untrusted(name: str) -> bool:
    return is_plugin(name) and name not in _trusted.get({})


def require(wanted: Mapping[str, str]) -> None:
    """Refuses the untrusted plugins among the values of `wanted`, which goes by config key."""
    missing: dict[str, str] = {}
    for key, name in wanted.items():
        if is_untrusted(name) and name not in missing.values():
            missing[key] = name
    if missing:
        flags = " ".join(shlex.quote(f"--config.{key}={name}") for key, name in missing.items())
        arguments = " and ".join(
            f"model={name!r}" if key == "model" else f"settings={{{key!r}: {name!r}}}"
            for key, name in missing.items()
        )
        raise UserError(
            "This run needs code from outside wscat-jax, and opening a run imports none by itself. "
            f"If you trust that code, add {flags} or, in Python, {arguments}."
        )


def load(key: str, name: str) -> Any:
    """What `name`, the value of the config key `key`, stands for."""
    require({key: name})
    advice = "Write package.module:name, with the module installed or on Python's path."
    with reported_as_user_error(f"Cannot import the {key} {name}", advice):
        return _trusted.get()[name] or pkgutil.resolve_name(name)


@contextlib.contextmanager
def reported_as_user_error(what: str, advice: str) -> Iterator[None]:
    """Turns any failure of a user's code into one line, with the place in that code."""
    try:
        yield
    except (Exception, SystemExit) as error:  # Its own status could read as a gate that passed.
        if is_out_of_memory(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_PATHS)]
        location = ""
        if user_frames:
            location = f" ({Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno})"
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        if isinstance(error, SystemExit):
            cause = f"it calls sys.exit({error.code!r})"
        raise UserError(f"{what}: {cause}{location}. {advice}".rstrip()) from error
