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
    """Returns a teacher that trains a network by a built-in `method`, and labels with it.

    Args:
        method: the name of the method, such as "mean_teacher".
        inputs: the run's data.
        flip_tta: whether to average the predictions for each image and for its mirror image. That
            is done only if `data.flip` is on too.
    """
    stage = inputs.stage(method)
    averages_mirror_images = flip_tta and stage.spec.step.flip

    def pseudo_label(duration: Duration) -> PseudoLabels:
        targets = Targets(inputs.labels, inputs.validation)
        result = loop.train(stage, targets, duration)
        batcher = Batcher(result.classifier, stage.images.shape[1:])

        def predict(images: Images, rows: np.ndarray) -> np.ndarray:
            def predict_chunk(chunk: np.ndarray) -> np.ndarray:
                pixels = images.pixels[chunk]
                batches = [pixels, pixels[:, :, ::-1]] if averages_mirror_images else [pixels]
                return np.mean([batcher.map(probabilities, batch) for batch in batches], axis=0)

            return inference.in_chunks("labelling", predict_chunk, rows)

        return inference.pseudo_label(
            inputs,
            predict,
            seconds=result.loop_state.seconds,
            outside_data=inputs.source.name if inputs.source.is_pretrained else "",
            unseen=inputs.labels < 0,
        )

    return PreparedTeacher(stage.describe(), pseudo_label, stage)
