"""An audit, a new teacher and a resumed teacher all get their model from `load_checked`."""

import pytest

from launch import flags
from tests.external.test_external_model import _by_level, write_levels
from wscat_jax import config, external
from wscat_jax.data.sources import DataContext, LoadMode
from wscat_jax.models import source
from wscat_jax.pipeline import resolve
from wscat_jax.utils import plugins
from wscat_jax.utils.errors import UserError

CLASSES = tuple(str(number) for number in range(12))


def small_images():
    def logits_fn(images):
        return _by_level(images)

    logits_fn.image_shape = (4, 4, 1)
    return logits_fn


def lost_weights(path="weights.pt"):
    raise FileNotFoundError(path)


@pytest.fixture
def load(tmp_path):
    """Calls `load_checked` on twelve classes of grey levels, with a factory of this module."""
    write_levels(tmp_path / "images/test")

    @plugins.scope()
    def load(factory, role, keys=None, **options):
        name = f"{__name__}:{factory}"
        plugins.trust([name])
        keys = {"data.path": str(tmp_path / "images"), "data.image_size": 0, **(keys or {})}
        settings = config.freeze(config.update(flags.load_config("custom"), keys))

        def load_data(class_names):
            context = DataContext(class_names=class_names)
            return resolve.load_data(
                settings, tmp_path / "run", load_mode=LoadMode.TEST, context=context
            )

        return external.load_checked(source.parse(name), settings, load_data, role, **options)

    return load


def test_only_an_audit_gets_the_test_images_at_the_models_size(load):
    audited = load("small_images", external.Role.AUDIT)
    assert audited.test_images.shape == (60, 4, 4, 1)
    assert audited.data.test.images.shape == (60, 8, 8, 1)
    teacher = load("small_images", external.Role.TEACHER)
    assert teacher.test_images is None
    assert teacher.model.class_names == audited.model.class_names == CLASSES


def test_a_resumed_teacher_needs_no_file_of_classes(load, tmp_path):
    keys = {"data.classes": str(tmp_path / "gone.txt")}
    resumed = load("small_images", external.Role.TEACHER, keys, stored_class_names=CLASSES)
    assert resumed.model.class_names == CLASSES


def test_only_a_new_teachers_factory_may_be_that_of_an_untrained_network(load):
    with pytest.raises(external.NotAClassifier, match="must name a trained classifier"):
        load("lost_weights", external.Role.TEACHER)
    with pytest.raises(UserError, match=r"Cannot build the model .*weights\.pt"):
        load("lost_weights", external.Role.TEACHER, stored_class_names=CLASSES)


@plugins.scope()
def test_a_run_that_stopped_before_its_pseudo_labels_has_its_teacher_again(tmp_path):
    images = write_levels(tmp_path / "images/test")
    write_levels(images / "train")
    write_levels(images / "unlabeled", count=1)
    name = f"{__name__}:small_images"
    plugins.trust([name])
    keys = {"data.path": str(images), "teacher.model": name, "model": "tiny"}
    settings = config.freeze(config.update(flags.load_config("custom"), keys))
    run = resolve.for_training(settings, tmp_path / "run")
    with run.lock():
        run.register()
    resumed = resolve.for_training(run.settings, tmp_path / "run")
    assert resumed.teacher.describe() == run.teacher.describe()
    assert resumed.teacher.class_names == run.data.class_names
