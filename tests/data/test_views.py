import numpy as np
import pytest

from tests.support import write_folders
from wscat_jax.data import distortions, image_io, views
from wscat_jax.data.views import Views
from wscat_jax.utils.pixels import resize


def gradients(count, side=32, channels=3):
    """Smooth images that all differ."""
    corners = np.random.default_rng(0).integers(0, 256, (count, 3, 3, channels), np.uint8)
    return np.stack([resize(image, (side, side)) for image in corners])


@pytest.mark.parametrize("shape", [(16, 16, 3), (12, 20, 1), (8, 8, 4), (8, 8, 7), (1, 1, 3)])
def test_a_view_depends_only_on_the_seed_and_its_index(shape, monkeypatch):
    images = gradients(6, channels=shape[-1])
    first = Views(images, np.arange(6), 30, shape, seed=1)
    assert first.pixels.shape == (30, *shape)
    in_order = list(first.at_size((9, 9)))
    monkeypatch.setattr(views, "BLOCK_SIZE", 4)
    backwards = list(reversed(Views(images, np.arange(6), 30, shape, seed=1).at_size((9, 9))))
    np.testing.assert_array_equal(in_order, backwards[::-1])
    assert len({view.tobytes() for view in in_order}) == 30
    assert not np.array_equal(first.pixels, Views(images, np.arange(6), 30, shape, seed=2).pixels)


def test_the_teacher_sees_the_students_view_at_its_own_size():
    made = Views(gradients(6, side=96), np.arange(6), 40, (24, 24, 3), seed=0)
    shrunk = np.stack([resize(view, (24, 24)) for view in made.at_size((112, 80))])
    differences = np.abs(shrunk.astype(int) - made.pixels).mean(axis=(1, 2, 3))
    assert differences.max() < 4 < np.abs(shrunk[1:].astype(int) - made.pixels[:-1]).mean()


@pytest.mark.parametrize("count", [3, 10, 47])
def test_the_sources_share_the_views_equally_and_no_other_image_is_read(count):
    rows = np.arange(0, 20, 2)
    made = Views(dict(zip(rows, gradients(10), strict=True)), rows, count, (8, 8, 3), seed=0)
    assert len(made.pixels) == count
    shown = [made.source_row(index) for index in range(count)]
    counts = np.bincount(shown, minlength=20)[rows]
    assert counts.sum() == count
    assert counts.max() - counts.min() <= 1


def test_files_give_the_views_of_their_pixels(tmp_path):
    paths = image_io.find(write_folders(tmp_path, {"a": 4}))
    arrays = np.stack(list(image_io.decode(paths, (8, 8, 1))))
    from_files, from_arrays = (Views(x, np.arange(4), 9, (8, 8, 1), 0) for x in (paths, arrays))
    np.testing.assert_array_equal(from_files.pixels, from_arrays.pixels)


def test_a_crop_never_shows_anything_but_the_image():
    image = np.full((13, 30, 1), 200, np.uint8)
    for seed in range(300):
        assert (distortions.rotated_crop(np.random.default_rng(seed), image) == 200).all()


def test_half_of_the_images_keep_their_hue():
    red = np.broadcast_to(np.uint8([160, 80, 80]), (2, 2, 3))
    rngs = map(np.random.default_rng, range(400))
    colors = np.array([distortions.change_colors(rng, red)[0, 0] for rng in rngs])
    is_still_red = (colors[:, 0] > colors[:, 1]) & (colors[:, 1] == colors[:, 2])
    assert is_still_red.mean() == pytest.approx(0.5, abs=0.07)
