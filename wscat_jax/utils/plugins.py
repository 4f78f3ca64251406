"""Imports plugins, which are users' own code, named as package.module:name.

A work directory is data. It records such names, but a plugin is imported only if it is trusted,
which means that the user has named it in this very command or call.
"""

import contextlib
import inspect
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

# A frame whose file name begins with one of these is not in the user's own code.
_LIBRARY_PATHS = (*sysconfig.get_paths().values(), str(Path(__file__).parents[1]), "<")
# By each trusted name, the object that the user has handed over, or None if it must be imported.
_trusted: ContextVar[Mapping[str, Any]] = ContextVar("trusted")


def is_plugin(name: object) -> bool:
    """Returns whether the value names a user's code, as package.module:name does."""
    return isinstance(name, str) and ":" in name


def name_of(function: Any) -> str:
    """Returns the package.module:name by which a command would import a function or a class."""
    function = getattr(function, "func", function)  # A `functools.partial` is unwrapped.
    named = function if hasattr(function, "__qualname__") else type(function)
    module = named.__module__
    if module == "__main__":
        module = Path(getattr(sys.modules[module], "__file__", module)).stem
    return f"{module}:{named.__qualname__}"


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Begins the `with` block with no plugin trusted, and undoes its calls of `trust` at the end.

    Each command, and each call of the public API, runs in a scope of its own.
    """
    token = _trusted.set({})
    try:
        yield
    finally:
        _trusted.reset(token)


def trust(names: Iterable[Any] = (), objects: Mapping[str, Any] | None = None) -> None:
    """Allows these plugins to be loaded until the current `scope` ends.

    Args:
        names: values that the user has given. Those that name no plugin are ignored.
        objects: code that the user has handed over, by name. It is used in place of an import.
    """
    trusted = dict(_trusted.get({}))
    for name in names:
        if is_plugin(name):
            trusted.setdefault(name, None)
    if objects:
        trusted.update(objects)
    _trusted.set(trusted)


def is_untrusted(name: str) -> bool:
    """Returns whether the name is that of a plugin which the user has not allowed in this scope."""
    return is_plugin(name) and name not in _trusted.get({})


def require(wanted: Mapping[str, str]) -> None:
    """Refuses to go on if an untrusted plugin is needed, and says which flags would allow it.

    Args:
        wanted: by config key, the value that the run needs. Values that name no plugin pass.
    """
    untrusted: dict[str, str] = {}
    for key, name in wanted.items():
        if is_untrusted(name) and name not in untrusted.values():
            untrusted[key] = name
    if not untrusted:
        return
    flags = []
    arguments = []
    for key, name in untrusted.items():
        flags.append(shlex.quote(f"--config.{key}={name}"))
        if key == "model":
            arguments.append(f"model={name!r}")
        else:
            arguments.append(f"settings={{{key!r}: {name!r}}}")
    raise UserError(
        "This run needs code from outside wscat-jax, and opening a run imports none by itself. "
        f"If you trust that code, add {' '.join(flags)} or, in Python, {' and '.join(arguments)}."
    )


def load(key: str, name: str) -> Any:
    """Returns the object that a trusted plugin's name stands for, and imports it if need be.

    Args:
        key: the config key that holds the name, for messages.
        name: the plugin's package.module:name.

    Raises:
        UserError: if the plugin is not trusted, or cannot be imported.
    """
    require({key: name})
    advice = "Write package.module:name, with the module installed or on Python's path."
    with reported_as_user_error(f"Cannot import the {key} {name}", advice):
        handed_over = _trusted.get()[name]
        return handed_over or pkgutil.resolve_name(name)


@contextlib.contextmanager
def reported_as_user_error(failure: str, advice: str) -> Iterator[None]:
    """Turns any failure of a user's code in the `with` block into a `UserError` of one line.

    The line gives the cause and its place in the user's code. Running out of memory passes through
    unchanged, so that the caller can try a smaller batch.

    Args:
        failure: begins the line, such as "Cannot build the model".
        advice: ends the line. It may be empty.
    """
    try:
        yield
    except (Exception, SystemExit) as error:  # The user's exit status could read as a passed gate.
        if is_out_of_memory(error):
            raise
        message = f"{failure}: {_describe_cause(error)}{_describe_location(error)}. {advice}"
        raise UserError(message.rstrip()) from error


def _describe_cause(error: BaseException) -> str:
    """Returns the first line of the error's message, or its type's name if it has no message."""
    if isinstance(error, SystemExit):
        return f"it calls sys.exit({error.code!r})"
    first_line, _, _ = str(error).strip().partition("\n")
    return first_line.rstrip(".") or type(error).__name__


def _describe_location(error: BaseException) -> str:
    """Returns " (FILE, line N)" for the innermost user's code in the error's traceback, if any."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(_LIBRARY_PATHS):
            return f" ({Path(frame.filename).name}, line {frame.lineno})"
    return ""


def accepts_arguments(function: Any, count: int) -> bool:
    """Returns whether the function's signature allows a call with `count` positional arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True
