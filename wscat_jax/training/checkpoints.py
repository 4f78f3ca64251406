"""Saves and restores a stage's checkpoints with Orbax.

A checkpoint has two items: "arrays", and "record", which is the training loop's state as JSON.
"""

import asyncio
import contextlib
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from wscat_jax.runtime import hosts
from wscat_jax.training import devices
from wscat_jax.utils import files, io_errors
from wscat_jax.utils.errors import UserError

# The least and the most seconds between two saves.
MIN_INTERVAL = 5
MAX_INTERVAL = 300
# Within those limits, saves are spaced so that they take at most this fraction of the time.
MAX_SAVING_FRACTION = 0.02


class Checkpoints:
    """A directory that keeps the newest complete checkpoint. A save that is cut short is discarded.

    The caller must `close` it.
    """

    def __init__(self, directory: Path) -> None:
        """Opens the `directory`, which is made if it does not exist."""
        self._directory = files.absolute(directory)
        self._cleanup = contextlib.ExitStack()
        self._policy = ocp.checkpoint_managers.ContinuousCheckpointingPolicy(
            minimum_interval_secs=MIN_INTERVAL
        )
        options = ocp.CheckpointManagerOptions(
            save_decision_policy=self._policy,
            preservation_policy=ocp.checkpoint_managers.LatestN(1),
            cleanup_tmp_directories=True,
            # On a CPU, a background save slows the step by an amount that cannot be timed.
            enable_async_checkpointing=jax.default_backend() != "cpu",
        )
        with io_errors.writing(self._directory):
            path = self._directory
            if not _is_plain(path) and not files.in_bucket(path):
                path = self._link_with_plain_name()
            # Orbax treats the path as a glob pattern only when it merges OCDBT files. A bucket has
            # no links, so a path with special characters is written there without that format.
            handlers = _handlers(use_ocdbt=_is_plain(path))
            self._manager = ocp.CheckpointManager(path, options=options, handler_registry=handlers)

    def is_due(self, step: int) -> bool:
        """Returns whether to save now. Every host must ask, and all get the same answer."""
        return self._manager.should_save(step)

    def set_interval(self, seconds: float) -> None:
        """Sets the time between saves, so that saving takes only a small part of the training.

        Args:
            seconds: the time for which the last save held up training.
        """
        interval = round(seconds / MAX_SAVING_FRACTION)
        self._policy.minimum_interval_secs = min(max(MIN_INTERVAL, interval), MAX_INTERVAL)

    def save(self, step: int, arrays: Any, loop_state: dict[str, Any]) -> None:
        """Writes a checkpoint. On an accelerator, the writing goes on in the background.

        `arrays` must be on the host, so that the checkpoint does not depend on the devices.
        """
        record = {"format_version": files.FORMAT_VERSION, **loop_state}
        stored = jax.tree.map(_to_stored, arrays)
        items = ocp.args.Composite(
            arrays=ocp.args.StandardSave(stored), record=ocp.args.JsonSave(record)
        )
        with io_errors.writing(self._directory):
            if not files.in_bucket(self._directory):  # Orbax does not fail cleanly half-way.
                size = sum(array.nbytes for array in jax.tree.leaves(stored))
                io_errors.check_room(self._directory, size)
            self._manager.save(step, args=items, force=True)

    def latest_step(self) -> int | None:
        """Returns the step of the newest checkpoint, or None if there is none."""
        return self._manager.latest_step()

    def restore(self, template: Any) -> tuple[Any, dict[str, Any]]:
        """Returns the newest checkpoint's arrays, structured as `template`, and its loop state."""
        loop_state = self._restore(record=ocp.args.JsonRestore())["record"]
        files.check_version(loop_state.pop("format_version", None), self._directory)
        self._complete_index()
        wanted = jax.tree.map(_to_stored, template)
        try:
            stored = self._restore(arrays=ocp.args.StandardRestore(wanted))["arrays"]
        except UserError as error:
            # Without a template, restoring fails only if the files themselves are at fault.
            self._restore(arrays=ocp.args.StandardRestore())
            raise self._mismatch_error() from error
        if jax.tree.map(np.shape, stored) != jax.tree.map(np.shape, wanted):
            raise self._mismatch_error()
        return jax.tree.map(_from_stored, stored, template), loop_state

    def close(self) -> None:
        """Waits for the last save to finish, and releases the directory."""
        with self._cleanup, io_errors.writing(self._directory):
            self._manager.close()

    def _link_with_plain_name(self) -> Path:
        """Returns a temporary link to the directory, for Orbax to use. It lasts until `close`."""
        self._directory.mkdir(parents=True, exist_ok=True)
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="wscat-"))
        link = Path(folder, self._directory.name)
        link.symlink_to(self._directory)
        return link

    def _complete_index(self) -> None:
        """Writes the checkpoint's index of arrays, if Orbax misread the path and left it out."""
        arrays = self._manager.directory / str(self.latest_step()) / "arrays"
        with hosts.together(), self._reading():
            has_data = (arrays / "ocdbt.process_0").exists()
            if hosts.is_leader() and has_data and not (arrays / "manifest.ocdbt").exists():
                context = ocp.type_handlers.get_ts_context()
                merge = ocp.type_handlers.merge_ocdbt_per_process_files
                asyncio.run(merge(arrays, context, use_zarr3=False))

    def _restore(self, **items: Any) -> Any:
        """Returns the named items of the newest checkpoint, each read by its Orbax arguments."""
        with self._reading():
            return self._manager.restore(self.latest_step(), args=ocp.args.Composite(**items))

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which a failure to read the newest checkpoint becomes a `UserError`.

        Such a failure need not mean damage, so the message does not advise deleting anything.
        """
        remedy = (
            "If that happens again, move it out of the work directory, and `train` starts the "
            f"{self._directory.name} again."
        )
        return io_errors.reading(self._directory / str(self.latest_step()), "a checkpoint", remedy)

    def _mismatch_error(self) -> UserError:
        """Returns the error for an intact checkpoint whose arrays do not fit the template."""
        return UserError(
            f"The checkpoint {self._directory / str(self.latest_step())} is intact, but holds "
            "other arrays than the network and the method now have. Resume with the code that "
            "began the run, or train in a new --workdir."
        )


def _is_plain(path: Path) -> bool:
    """Returns whether Orbax and TensorStore are sure to take the path literally.

    Orbax globs it without escaping it. TensorStore takes a backslash for a slash, and refuses
    names that end in `.__lock` or are not UTF-8.
    """
    name = str(path).removeprefix("gs://")
    return bool(re.fullmatch(r"[\w ./=,+-]+", name)) and ".__lock" not in name


def _handlers(*, use_ocdbt: bool) -> Any:
    """Returns Orbax's writers and readers of a checkpoint's two items."""
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    arrays = ocp.StandardCheckpointHandler(use_ocdbt=use_ocdbt)
    record = ocp.JsonCheckpointHandler()
    registry.add("arrays", ocp.args.StandardSave, arrays)
    registry.add("arrays", ocp.args.StandardRestore, arrays)
    registry.add("record", ocp.args.JsonSave, record)
    registry.add("record", ocp.args.JsonRestore, record)
    return registry


def _to_stored(array: Any) -> np.ndarray:
    """Returns the array in a form that Orbax can save.

    A PRNG key becomes its bits, an empty array becomes a scalar 0, and any other stays as it is.
    """
    if not array.size:
        return np.zeros((), np.uint8)
    return np.asarray(jax.random.key_data(array) if devices.is_key(array) else array)


def _from_stored(stored: np.ndarray, template: Any) -> Any:
    """Undoes `_to_stored`. The `template` shows whether the array was empty, or was a PRNG key."""
    if not template.size:
        return template
    if devices.is_key(template):
        return devices.key_from_bits(stored, like=template)
    return stored
