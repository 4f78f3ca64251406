"""Orbax checkpoints of one stage: arrays, and the host loop's own state, saved together."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from wscat_jax.utils import files, io_errors

MIN_INTERVAL = 5  # Seconds between saves.
MAX_INTERVAL = 300
MAX_SAVING_FRACTION = 0.02  # Between those two, saving holds up training by no more than this.


class Checkpoints:
    """Keeps the newest complete checkpoint. A save that is cut short is discarded."""

    def __init__(self, directory: Path) -> None:
        self._directory = files.absolute(directory)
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
            self._manager = ocp.CheckpointManager(self._directory, options=options)

    def is_due(self, step: int) -> bool:
        """Every host must ask, and all get the same answer."""
        return self._manager.should_save(step)

    def set_interval(self, seconds: float) -> None:
        """Spaces the next saves by the `seconds` for which the last one held up training."""
        gap = round(seconds / MAX_SAVING_FRACTION)
        self._policy.minimum_interval_secs = min(max(MIN_INTERVAL, gap), MAX_INTERVAL)

    def save(self, step: int, arrays: Any, loop_state: dict[str, Any]) -> None:
        """Writes a checkpoint. On an accelerator, that goes on in the background.

        `arrays` must be on the host, so that the checkpoint does not depend on the devices.
        """
        stamped = {"format_version": files.FORMAT_VERSION, **loop_state}
        items = ocp.args.Composite(
            arrays=ocp.args.StandardSave(arrays), record=ocp.args.JsonSave(stamped)
        )
        with io_errors.writing(self._directory):
            if not files.in_bucket(self._directory):  # Orbax does not fail cleanly half-way.
                size = sum(array.nbytes for array in jax.tree.leaves(arrays))
                io_errors.check_room(self._directory, size)
            self._manager.save(step, args=items, force=True)

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def restore(self, template: Any) -> tuple[Any, dict[str, Any]]:
        """The newest checkpoint's arrays, in the structure of `template`, and its loop state."""
        loop_state = self._restore(record=ocp.args.JsonRestore())["record"]
        files.check_version(loop_state.pop("format_version", None), self._directory)
        return self._restore(arrays=ocp.args.StandardRestore(template))["arrays"], loop_state

    def close(self) -> None:
        """Waits for the last save."""
        with io_errors.writing(self._directory):
            self._manager.close()

    def _restore(self, **items: Any) -> Any:
        step = self.latest_step()
        remedy = f"Delete it, and `train` starts the {self._directory.name} again."
        with io_errors.reading(self._directory / str(step), "a checkpoint", remedy):
            return self._manager.restore(step, args=ocp.args.Composite(**items))
