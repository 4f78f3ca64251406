"""Opens a work directory of any release, so that it reads like one of the current format.

No module outside this package knows what an earlier format stored. Each earlier format has a module
here, whose class extends that of the next newer format and overrides only what differs:

    StoredRun (the current format) <- Format3Run <- Format2Run <- Format1Run

A run has two format numbers. `format_version` is that of the release that last wrote its
`config.json`, and says how to read that file. `first_format` is that of the release that began the
run, and chooses the class. So a run keeps the rules for data that it began with, and its split
stays the same when a later release resumes it.
"""

from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.migration import format_1, format_2, format_3
from wscat_jax.workdir.paths import Workdir
from wscat_jax.workdir.stored_config import StoredConfig
from wscat_jax.workdir.stored_run import StoredRun

RUN_CLASSES = {1: format_1.Format1Run, 2: format_2.Format2Run, 3: format_3.Format3Run}


def open_run(workdir: Workdir) -> StoredRun:
    """Returns the run in a work directory, whichever release wrote it. No file is changed.

    Raises:
        UserError: if the directory has no `config.json`, or one that cannot be read.
    """
    if not workdir.config.exists():
        raise UserError(
            f"{workdir.root} holds no run: it has no config.json. Start one with `train` and "
            "--config."
        )
    config = _read_config(workdir)
    run_class = RUN_CLASSES.get(config.first_format, StoredRun)
    return run_class(workdir, config, open_run)


def _read_config(workdir: Workdir) -> StoredConfig:
    """Returns the content of `config.json`, upgraded step by step to the current format."""
    content = files.read_json(workdir.config)
    version = content.pop("format_version")
    content["config"].pop("preset_revision", None)  # A key of formats 1 and 2 that nothing reads.
    if version <= 1:
        format_1.upgrade_config(content)
    if version <= 2:
        format_2.upgrade_config(content)
    if "stated" not in content:
        format_3.upgrade_config(content)
    return StoredConfig(**content)
