"""Orbax checkpoints of one stage: arrays, and the host loop's own record, saved together."""

from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from wscat_jax import files


class Checkpoints:
    """Keeps the newest complete checkpoint. A save that is cut short is discarded."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(self._directory, options=options)

    def save(self, step: int, arrays: Any, record: dict[str, Any]) -> None:
        """Starts a save, which goes on in the background.

        `arrays` must be on the host, so that the checkpoint does not depend on the devices.
        """
        stamped = {"format_version": files.FORMAT_VERSION, **record}
        items = ocp.args.Composite(
            arrays=ocp.args.StandardSave(arrays), record=ocp.args.JsonSave(stamped)
        )
        self._manager.save(step, args=items)

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def restore(self, template: Any) -> tuple[Any, dict[str, Any]]:
        """The newest checkpoint's arrays, in the structure of `template`, and its record."""
        record = self._restore(record=ocp.args.JsonRestore())["record"]
        files.check_version(record.pop("format_version", None), self._directory)
        return self._restore(arrays=ocp.args.StandardRestore(template))["arrays"], record

    def close(self) -> None:
        """Waits for the last save."""
        self._manager.close()

    def _restore(self, **items: Any) -> Any:
        return self._manager.restore(self.latest_step(), args=ocp.args.Composite(**items))
