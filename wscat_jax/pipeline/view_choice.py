"""Decides whether a frozen teacher is good enough for a run to get views by default.

Views fill most of a batch, so those of a weak teacher would drown out the true labels.
"""

import logging

import numpy as np

from wscat_jax.data import ordering
from wscat_jax.data.prepared import Data
from wscat_jax.pipeline import auto_config, teacher_setup
from wscat_jax.presets import AUTO
from wscat_jax.settings import ExperimentSettings
from wscat_jax.teachers import label_review
from wscat_jax.teachers.frozen import MAX_CHECK_IMAGES, fit
from wscat_jax.teachers.interface import Images

log = logging.getLogger(__name__)


def should_drop_views(settings: ExperimentSettings, data: Data) -> bool:
    """Returns whether the run would get views by default, from a frozen teacher that is weak.

    The teacher is cross-validated on the labelled images. With too few for that, the views stay.
    """
    if settings.data.num_views is not AUTO or settings.teacher.method != "frozen":
        return False
    if not auto_config.choose(settings, data)["data.num_views"]:
        return False
    encoder = teacher_setup.load_frozen_encoder(settings, data)
    rows = np.flatnonzero(data.known_labels >= 0)
    rows = rows[ordering.shuffled(len(rows))[:MAX_CHECK_IMAGES]]
    images, num_classes = Images(data.visible.images, data.originals), len(data.class_names)
    fitted = fit(encoder, images, rows, data.known_labels[rows], num_classes, settings.seed)

    is_correct = fitted.check.outcomes(data.known_labels)
    if not len(is_correct):
        return False
    accuracy = 100 * float(is_correct.mean())
    is_weak = label_review.is_weak(accuracy, num_classes)
    if is_weak:
        log.info("There are no views, since the teacher is only %.0f%% accurate.", accuracy)
    return is_weak
