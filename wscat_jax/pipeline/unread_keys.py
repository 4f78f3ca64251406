"""Finds the config keys that a run never reads. Runs that differ only there are one experiment."""

import logging
from collections.abc import Collection

from wscat_jax import methods
from wscat_jax.methods import METHODS, registry
from wscat_jax.settings import KEYS, ExperimentSettings

# The keys that a run may leave unread, by their field in `methods.Settings`. `epsilon` and `norm`
# are not among them, since the evaluation reads those two.
LOSS_KEYS = {
    key.field: name
    for name, key in KEYS.items()
    if key.section in ("train", "teacher") and hasattr(methods.Settings, key.field)
}

log = logging.getLogger(__name__)


def mention(settings: ExperimentSettings) -> None:
    """Logs a warning that names the stated keys which the run never reads, if there are any."""
    names = [name for name in find(settings) if name in settings.stated]
    if names:
        log.warning("With this config, %s does not read %s.", settings.method, ", ".join(names))


def find(settings: ExperimentSettings) -> list[str]:
    """Returns the sorted names of the config keys that a run with these settings never reads.

    The run's method must be built in, or be code that the user has named in this call.
    """
    train = settings.train
    student = registry.find(settings.method)
    teacher = None  # The method that trains the teacher. Some teachers need no training.
    if student.teacher:
        teacher = METHODS.get(settings.teacher.method or student.teacher)

    unread = _unread_loss_keys([student, teacher] if teacher else [student])
    if train.weight_perturbation:  # The perturbation ramps up with the radius.
        unread.discard("train.epsilon_ramp")

    if student.schedule:
        unread |= {"train.schedule", "train.ema_decay"}
    if not teacher:
        unread |= {"teacher.epochs", "teacher.learning_rate"}
    if not student.teacher:
        unread |= {"train.soft_labels", "train.relabel_rate", "train.pseudo_validation"}
        if not train.feature_distillation:
            unread |= {"teacher.method", "teacher.model"}
        if not student.uses_unlabeled:
            unread.add("train.unlabeled_share")
    if not (student.teacher and train.relabel_rate):
        unread.add("train.relabel_threshold")
    if not (student.teacher and (train.relabel_rate or train.soft_labels)):
        unread.add("train.label_temperature")
    if not settings.data.extra:
        unread.add("train.extra_share")
    return sorted(unread)


def _unread_loss_keys(run_methods: Collection[methods.Method]) -> set[str]:
    """Returns the names of the `LOSS_KEYS` that none of these methods may read."""
    unread = set()
    for field, name in LOSS_KEYS.items():
        if not any(method.may_read(field) for method in run_methods):
            unread.add(name)
    return unread
