"""The model that an evaluation measures, be it a run's own or an external one."""

import dataclasses
from typing import Any, NamedTuple

from wscat_jax.data.hashes import SeenImages
from wscat_jax.models import model_file
from wscat_jax.pipeline.run import Run
from wscat_jax.results import RunInfo
from wscat_jax.workdir.migration import open_run


class EvaluatedModel(NamedTuple):
    """A model that is ready to be evaluated, with all that its report needs.

    Attributes:
        run: gives the test images, the settings and the folder for the results.
        logits_fn: the model, as a function from images to logits.
        info: how the model was made.
        seen_images: the images that the model was trained on, as far as they are known.
        is_external: whether the model's weights lie outside the work directory.
    """

    run: Run
    logits_fn: Any
    info: RunInfo
    seen_images: SeenImages = SeenImages()
    is_external: bool = False

    @classmethod
    def of_finished_run(cls, run: Run) -> "EvaluatedModel":
        """Returns the model that is stored in the run's work directory."""
        stored = open_run(run.workdir)
        if run.workdir.is_main:  # The data may have moved since the config was stored.
            stored = dataclasses.replace(stored, config=run.config)
        return cls(run, model_file.read(run.workdir.model), stored.info(), stored.seen_images())
