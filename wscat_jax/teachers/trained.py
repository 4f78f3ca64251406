"""Teachers that train a network without any attack, and label with its averaged weights."""

import numpy as np

from wscat_jax.models.classifier import probabilities
from wscat_jax.runtime.batching import Batcher
from wscat_jax.teachers import inference
from wscat_jax.teachers.interface import Images, PreparedTeacher, TeacherInputs
from wscat_jax.teachers.pseudo_labels import PseudoLabels
from wscat_jax.training import loop
from wscat_jax.training.stage import Duration, Targets


def trained(method: str, inputs: TeacherInputs, *, flip_tta: bool = False) -> PreparedTeacher:
    """`flip_tta` is test-time augmentation by mirror images, which also needs `data.flip`."""

    stage = inputs.stage(method)

    def pseudo_label(duration: Duration) -> PseudoLabels:
        targets = Targets(inputs.labels, inputs.validation)
        classifier, loop_state, _ = loop.train(stage, targets, duration)
        batcher = Batcher(classifier, stage.images.shape[1:])

        def of_pixels(pixels: np.ndarray) -> np.ndarray:
            views = [pixels, pixels[:, :, ::-1]] if flip_tta and stage.spec.step.flip else [pixels]
            return np.mean([batcher.map(probabilities, view) for view in views], axis=0)

        def predict(images: Images, rows: np.ndarray) -> np.ndarray:
            return inference.in_chunks(
                "labelling", lambda chunk: of_pixels(images.pixels[chunk]), rows
            )

        return inference.pseudo_label(
            inputs,
            predict,
            seconds=loop_state.seconds,
            outside_data=inputs.source.name if inputs.source.is_pretrained else "",
            unseen=inputs.labels < 0,
        )

    return PreparedTeacher(stage.describe(), pseudo_label, stage)
