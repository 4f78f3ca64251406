"""The search for near-copies, on thumbnails."""

import io
import zipfile

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from wscat_jax.data import near_copies, neighbors, sources, thumbnails
from wscat_jax.settings import DataSettings


def saved_again(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=50)
    return Image.open(file)


def stamped(image):
    copy = image.copy()
    copy.paste("white", (10, 10, 30, 30))
    return saved_again(copy)


def thumbnails_of(images):
    return thumbnails.of_images(np.stack([np.asarray(x.resize((64, 64))) for x in images]))


def textures(count, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (count, 8, 8, 1), np.uint8)
    return thumbnails.of_images(pixels)


def has_copy(queries, references):
    return near_copies.Judge(references).has_copy(queries, references)


@pytest.fixture(scope="module")
def clothes(shared):
    with zipfile.ZipFile(shared / "clothing/clothing.zip") as archive:
        names = np.random.default_rng(0).permutation(sorted(archive.namelist()))[:1200]
        images = [Image.open(io.BytesIO(archive.read(name))).convert("RGB") for name in names]
    return images, thumbnails_of(images)


@pytest.mark.parametrize(
    "change",
    [
        saved_again,
        ImageOps.mirror,
        stamped,
        lambda image: image.reduce(3),
        lambda image: ImageEnhance.Brightness(image).enhance(1.15),
        lambda image: image.rotate(2, Image.Resampling.BILINEAR),
        lambda image: ImageOps.mirror(ImageOps.crop(image, 3)),
    ],
)
def test_altered_photographs_are_found(change, clothes):
    images, references = clothes
    assert has_copy(thumbnails_of(map(change, images[:100])), references).mean() >= 0.95


def test_unrelated_photographs_are_not(clothes):
    _, references = clothes
    assert has_copy(references[:400], references[400:]).mean() < 0.01


def test_unrelated_digits_are_not_but_mirrored_ones_are():
    train, test = (thumbnails.of_images(x.images) for x in sources.load(DataSettings("digits"))[:2])
    assert has_copy(test, train).mean() < 0.01
    assert has_copy(train[:100, :, ::-1], train).all()


def test_classes_that_are_one_pattern_under_noise_are_no_copies():
    noise = np.random.default_rng(0).normal(0, 4, (200, 16, 16))
    images = (textures(2)[np.arange(200) % 2] + noise).clip(0, 255).astype(np.uint8)
    assert not has_copy(images[:50], images[50:]).any()


def test_small_objects_before_one_background_are_no_copies():
    rng = np.random.default_rng(0)
    images = textures(1).repeat(144, axis=0)
    for number, image in enumerate(images):
        top, left = divmod(number, 12)
        image[top : top + 4, left : left + 4] = rng.integers(0, 256, (4, 4))
    assert not has_copy(images[::3], np.delete(images, np.s_[::3], axis=0)).any()


def test_flat_and_tiny_images_are_no_copies():
    rng = np.random.default_rng(0)
    flat = np.arange(200, dtype=np.uint8).reshape(-1, 1, 1, 1) + np.zeros((16, 16, 1), np.uint8)
    faint = flat + (np.arange(16) > 7).reshape(16, 1)
    tiny = rng.integers(0, 256, (2000, 2, 2, 3), np.uint8)
    for images in (flat, faint, tiny):
        both = np.concatenate([thumbnails.of_images(images), textures(200)])
        first, pairs = near_copies.Judge(both).groups(both)
        assert (first.tolist(), len(pairs)) == (list(range(len(both))), 0)


@pytest.mark.parametrize("count", [1, 2, 5, 9])
def test_a_copy_is_found_among_very_few_images(count):
    references = textures(count)
    queries = np.concatenate([references[:1, :, ::-1] // 2, textures(3, seed=1)])
    assert has_copy(queries, references).tolist() == [True, False, False, False]


def test_many_variants_of_one_image_are_one_group():
    noise = np.random.default_rng(0).normal(0, 2, (30, 16, 16))
    variants = (textures(1, seed=1) + noise).clip(0, 255).astype(np.uint8)
    images = np.concatenate([variants, textures(8000)])
    first, _ = near_copies.Judge(images).groups(images)
    assert first.tolist() == [0] * 30 + list(range(30, 8030))


def test_a_chain_is_not_one_group_and_its_links_are_kept():
    start, end = textures(2, seed=1).astype(float)
    frames = np.linspace(start, end, 30).round().astype(np.uint8)
    images = np.concatenate([frames, textures(8000)])
    first, pairs = near_copies.Judge(images).groups(images)
    assert np.bincount(first).max() < 15
    linked = near_copies.connected(len(images), np.concatenate([pairs, [*enumerate(first)]]))
    assert linked[:31].tolist() == [0] * 30 + [30]


def test_the_comparisons_grow_as_the_images_do(monkeypatch):
    compared = []

    def cells(*args, cells=neighbors._cells):
        for asking, cell in cells(*args):
            if len(args[3]) == len(args[1]):  # Else the tree's root will yield this cell again.
                compared.append(len(asking) * len(cell))
            yield asking, cell

    monkeypatch.setattr(neighbors, "_cells", cells)
    for images in (textures(8000), np.zeros((8000, 16, 16), np.uint8)):
        compared.clear()
        descriptors = neighbors.compute_descriptors(images)
        neighbors.nearest(descriptors, descriptors, 3)
        assert 0 < sum(compared) <= 8000 * neighbors.NUM_TREES * neighbors.CELL_SIZE
