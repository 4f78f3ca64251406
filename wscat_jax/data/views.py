"""Views: distorted copies of the training images, which the teacher labels like any other image.

A student memorises a few hundred images long before it is robust. The teacher can label any
picture, so views give the student many more to learn from (compare Beyer et al., CVPR 2022).
"""

import functools
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from wscat_jax.data import distortions, image_io
from wscat_jax.data.dataset import Originals
from wscat_jax.utils import progress
from wscat_jax.utils.pixels import resize

MIXED_FRACTION = 0.5  # This part of the views shows a piece of a second image.
BLOCK_SIZE = 64  # This many views are drawn together.
MAX_GROUP_SIZE = 512  # At most this many of the source images are in memory at once.
# The student's views are drawn at twice their side, up to this one, so that a crop stays sharp.
MAX_OVERSAMPLED_SIDE = 224
# The random streams of the order of the source images, and of each view. The sampler has 0 and 1.
ORDER_STREAM = 2
VIEW_STREAM = 3


class Views:
    """A list of views, each of which depends only on the source images, the seed and its index.

    Every source image gets the same number of views, to within one. Nothing is drawn until it is
    asked for.

    Args:
        originals: the training images at their full size.
        rows: those of them that views may show.
        count: the number of views.
        shape: the (H, W, C) in which the student takes images.
        seed: seeds the distortions.
    """

    def __init__(
        self, originals: Originals, rows: np.ndarray, count: int, shape: tuple[int, ...], seed: int
    ) -> None:
        self.originals = originals
        self.shape = shape
        self.seed = seed
        # The views of one group of images lie together, and mix only the images of that group.
        shuffled = np.random.default_rng([seed, ORDER_STREAM]).permutation(rows)[:count]
        self.groups = np.array_split(shuffled, math.ceil(len(shuffled) / MAX_GROUP_SIZE))
        self._group_starts = np.cumsum([0, *(len(group) for group in self.groups)])
        self._count = count

    def __len__(self) -> int:
        """Returns the number of views."""
        return self._count

    def source(self, index: int) -> tuple[int, int]:
        """Returns the group of the image that a view mainly shows, and its place in that group."""
        position = index * self._group_starts[-1] // self._count
        group = np.searchsorted(self._group_starts, position, side="right") - 1
        return int(group), int(position - self._group_starts[group])

    def at_size(self, size: tuple[int, ...]) -> Sequence[np.ndarray]:
        """Returns the views as uint8 images of this height and width, best read in their order."""
        return _ViewsAtSize(self, size)

    @functools.cached_property
    def pixels(self) -> np.ndarray:
        """All the views as the student takes them, uint8 [len(self), H, W, C]."""
        size = tuple(max(side, min(2 * side, MAX_OVERSAMPLED_SIDE)) for side in self.shape[:2])
        views = self.at_size(size)
        pixels = np.empty((len(self), *self.shape), np.uint8)
        with progress.bar("making views", len(self), delay=2) as bar:
            for index, view in enumerate(views):
                pixels[index] = resize(view, self.shape[:2])
                bar.update()
        return pixels


class _ViewsAtSize(Sequence[np.ndarray]):
    """Draws the views a block at a time. It keeps only the last block, and the last group."""

    def __init__(self, views: Views, size: tuple[int, ...]) -> None:
        self._views = views
        self._size = size
        self._block = functools.lru_cache(maxsize=1)(self._draw_block)
        self._group_images = functools.lru_cache(maxsize=1)(self._read_group)

    def __len__(self) -> int:
        return len(self._views)

    def __getitem__(self, index: Any) -> Any:
        """Returns the view at this whole-number `index`, as uint8 [H, W, C]."""
        if not 0 <= index < len(self):
            raise IndexError(index)
        block, place = divmod(int(index), BLOCK_SIZE)
        return self._block(block)[place]

    def _draw_block(self, block: int) -> list[np.ndarray]:
        """Returns the views of one block, which it draws on several threads."""
        futures = []
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for index in range(len(self))[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE]:
                group, place = self._views.source(index)
                rng = np.random.default_rng([self._views.seed, VIEW_STREAM, index])
                futures.append(pool.submit(_draw, rng, self._group_images(group), place))
        return [future.result() for future in futures]

    def _read_group(self, group: int) -> list[np.ndarray]:
        """Returns the source images of one group, stretched to the size of the views."""
        originals = [self._views.originals[row] for row in self._views.groups[group]]
        stretch = functools.partial(resize, size=self._size)
        return list(image_io.transform(originals, self._views.shape[-1], stretch))


def _draw(rng: np.random.Generator, images: Sequence[np.ndarray], place: int) -> np.ndarray:
    """Returns a view of the image at this `place`, which may show a piece of any of the others."""

    def distort(image: np.ndarray) -> np.ndarray:
        return distortions.change_colors(rng, distortions.rotated_crop(rng, image))

    view = distort(images[place])
    if rng.random() < MIXED_FRACTION:
        other = distort(images[rng.integers(len(images))])
        view = distortions.paste_box(rng, view, other)
    return view
