"""Near-copies and named variants are kept apart wherever exact copies are."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support import write_folders
from wscat_jax.data import dataset, splits
from wscat_jax.data.hashes import SeenImages
from wscat_jax.data.prepared import prepare
from wscat_jax.data.sources import DataContext, LoadMode
from wscat_jax.settings import DataSettings
from wscat_jax.utils import files

AUDITS = [LoadMode.TEST, LoadMode.KNOWN_CLASSES]


@pytest.fixture(scope="module")
def photographs(cifar_test):
    return np.rint(255 * cifar_test[0]).astype(np.uint8)


def altered(images, number=1):
    """Returns a darker copy of each image, which is mirrored if the number is odd."""
    return ((1 - number / 20) * images[:, :, :: (-1) ** number]).astype(np.uint8)


def arrays(train, test=None, labels=None):
    labels = np.arange(len(train)) % 2 if labels is None else labels
    given = {"x_train": train, "y_train": labels}
    if test is not None:
        given |= {"x_test": test, "y_test": np.arange(len(test)) % 2}
    return dataset.from_arrays(given)


def load(root, load_mode=LoadMode.TRAIN, **context):
    return prepare(
        DataSettings(path=str(root)), 1, load_mode=load_mode, context=DataContext(**context)
    )


def unscored_names(data):
    return sorted(data.dataset.file_names[row] for row in data.split.unscored)


def stored(seen, tmp_path):
    files.write_arrays(tmp_path / "seen.npz", seen._asdict())
    return SeenImages(**files.read_arrays(tmp_path / "seen.npz"))


@pytest.fixture
def folder(photographs, tmp_path):
    """Sixty training images, and twenty test images beside three near-copies of training images."""
    root = tmp_path / "images"
    for number, pixels in enumerate(photographs[:80]):
        path = root / ("train" if number < 60 else "test") / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    Image.fromarray(photographs[0]).save(root / "test/a/copy.jpg", quality=70)
    Image.fromarray(photographs[2]).resize((50, 40)).save(root / "test/a/large.png")
    ImageOps.mirror(Image.fromarray(photographs[4])).save(root / "test/a/mirror.png")
    return root


COPIES = ["test/a/copy.jpg", "test/a/large.png", "test/a/mirror.png"]


def test_a_run_does_not_train_on_near_copies_of_its_test_images(folder):
    data = load(folder)
    used = {data.dataset.file_names[row] for row in data.training_rows}
    assert data.left_out == {"training": 3}
    assert not used & {"train/a/0.png", "train/a/2.png", "train/a/4.png"}


@pytest.mark.parametrize("load_mode", AUDITS)
@pytest.mark.parametrize("name", ["train", "training", "unlabeled", "old photos"])
def test_an_audit_does_not_score_copies_of_the_images_beside_the_test(name, load_mode, folder):
    shutil.copy(folder / "train/b/1.png", folder / "test/b/exact.png")
    shutil.copytree(folder / "test", folder / "test backup")
    (folder / "train").rename(folder / name)
    assert unscored_names(load(folder, load_mode)) == [*COPIES, "test/b/exact.png"]


def test_an_audit_of_arrays_does_not_score_near_copies(photographs):
    test = np.concatenate([altered(photographs[:10]), photographs[200:]])
    given = {"x_train": photographs[:200], "x_test": test, "y_test": np.arange(66) % 2}
    data = prepare(DataSettings(), 1, dataset.from_test_arrays(given), load_mode=LoadMode.TEST)
    assert sorted(data.split.unscored) == list(range(10))


def test_a_record_finds_near_copies_at_another_size_and_through_a_child(photographs, tmp_path):
    parent = prepare(DataSettings(image_size=24), 1, arrays(photographs[:80], photographs[80:90]))
    test = np.concatenate([altered(photographs[:10]), photographs[200:]])
    later = arrays(photographs[100:200], test)
    record = stored(parent.seen_images, tmp_path)
    child = prepare(DataSettings(), 1, later, context=DataContext(seen=record))
    assert sorted(child.split.unscored) == list(range(100, 110))

    record = stored(child.seen_images.union(record), tmp_path)
    again = prepare(DataSettings(), 1, later, context=DataContext(seen=record))
    assert [rows.tolist() for rows in again.split] == [rows.tolist() for rows in child.split]
    other = arrays(photographs[240:], altered(photographs[[20, 120, 95]], 2))
    data = prepare(
        DataSettings(), 1, other, load_mode=LoadMode.TEST, context=DataContext(seen=record)
    )
    assert data.test_rows.tolist() == [2]


@pytest.mark.parametrize("seed", range(3))
def test_the_variants_of_a_photograph_stay_on_one_side_of_every_split(seed, photographs):
    images = np.concatenate([altered(photographs[:100], number) for number in range(5)])
    shown = np.tile(np.arange(100), 5)
    data = prepare(DataSettings(), seed, arrays(images, labels=np.where(shown < 60, shown % 2, -1)))
    labeled, validation, unlabeled, test, _ = data.split
    trained = splits.without_validation_share(
        unlabeled, 0.2, seed, data.first_copy, data.near_pairs
    )
    parts = labeled, trained, np.setdiff1d(unlabeled, trained), validation, test
    assert [len(set(shown[rows])) for rows in parts] == [40, 32, 8, 8, 12]
    assert len(set(shown[np.concatenate(parts)])) == 100


def test_only_the_next_link_of_a_chain_is_left_out_beside_a_test_image(photographs):
    whole, chain = arrays(photographs[:20], photographs[20:21]), np.array([[20, 0], [0, 1], [1, 2]])
    split = splits.split(whole, DataSettings(), 1, np.arange(21), near_pairs=chain)
    used = {*split.labeled, *split.validation}
    assert 0 not in used
    assert used & {1, 2}
    kept = splits.without_validation_share(np.arange(1, 6), 0.9, 1, np.arange(20), chain)
    assert kept.tolist() == [1, 2]


@pytest.fixture
def roboflow(tmp_path):
    """Four variants of 15 photographs a class, which only their names show. Classes share names."""
    root = write_folders(tmp_path / "images", {"train/a": 60, "train/b": 60})
    for path in list(root.rglob("*.png")):
        number = int(path.stem)
        path.rename(path.with_name(f"{number % 15}_jpg.rf.{number:032x}.png"))
    return root


def test_roboflows_variants_are_known_by_their_names(roboflow):
    data = load(roboflow)
    shown = np.array([name.partition(".rf.")[0] for name in data.dataset.file_names])
    parts = [
        set(shown[rows]) for rows in (data.split.labeled, data.split.validation, data.split.test)
    ]
    assert list(map(len, parts)) == [20, 4, 6]
    assert len(set.union(*parts)) == 30


def test_a_variant_of_a_training_image_is_not_scored(roboflow, tmp_path):
    record = load(roboflow)
    seen = stored(record.seen_images, tmp_path)
    trained = record.dataset.file_names[record.split.labeled[0]].partition(".rf.")[0]
    variant = f"{trained.replace('train', 'test')}.rf.{'f' * 32}.png"
    write_folders(roboflow, {"test/a": 3, "test/b": 3})
    (roboflow / "test/a/0000.png").rename(roboflow / variant)
    for load_mode in AUDITS:
        assert unscored_names(load(roboflow, load_mode)) == [variant]
    shutil.rmtree(roboflow / "train")
    assert unscored_names(load(roboflow, LoadMode.TEST, seen=seen)) == [variant]


def test_a_published_split_keeps_its_near_copies_also_once_the_run_has_finished(photographs):
    published = arrays(photographs[:100], altered(photographs[:10]))._replace(is_published=True)
    data = prepare(DataSettings(), 1, published)
    context = DataContext(seen=data.seen_images)
    for load_mode in LoadMode:
        assert not prepare(
            DataSettings(), 1, published, load_mode=load_mode, context=context
        ).left_out


@pytest.mark.slow
def test_the_real_cifar_is_known_in_a_file(shared):
    def sheet(name):
        pixels = np.asarray(Image.open(shared / f"cifar10/{name}.webp").convert("RGB"))
        return pixels.reshape(100, 32, 100, 32, 3).swapaxes(1, 2).reshape(-1, 32, 32, 3)

    train, test = np.concatenate([sheet(f"train_{n}") for n in range(5)]), sheet("test")
    data = prepare(DataSettings(), 1, arrays(train, test))
    assert not data.left_out
    assert data.test_rows.tolist() == list(range(10_000))
    assert prepare(DataSettings(), 1, arrays(train[:5000], test), load_mode=LoadMode.TEST).left_out
