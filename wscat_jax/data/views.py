"""Views: distorted copies of the training images, which the teacher labels like any other image.

A student memorises a few hundred images long before it is robust. The teacher can label any
picture, so views give the student many more to learn from (compare Beyer et al., CVPR 2022).
"""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from wscat_jax.data import distortions, image_io
from wscat_jax.data.dataset import Originals
from wscat_jax.utils import progress
from wscat_jax.utils.pixels import resize

BLOCK_SIZE = 256  # This many views are drawn together.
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
        self.source_rows = np.random.default_rng([seed, ORDER_STREAM]).permutation(rows)[:count]
        self._count = count

    def __len__(self) -> int:
        """Returns the number of views."""
        return self._count

    def source_row(self, index: int) -> int:
        """Returns the row of the image that a view shows. The views of one image lie together."""
        return int(self.source_rows[index * len(self.source_rows) // self._count])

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
    """Draws the views a block at a time. It keeps only the last block."""

    def __init__(self, views: Views, size: tuple[int, ...]) -> None:
        self._views = views
        self._size = size
        self._block = functools.lru_cache(maxsize=1)(self._draw_block)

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
        views = self._views
        indices = range(len(views))[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE]
        rows = sorted({views.source_row(index) for index in indices})
        stretched = image_io.transform(
            [views.originals[row] for row in rows],
            views.shape[-1],
            functools.partial(resize, size=self._size),
        )
        image_of_row = dict(zip(rows, stretched, strict=True))

        def draw(index: int) -> np.ndarray:
            rng = np.random.default_rng([views.seed, VIEW_STREAM, index])
            cropped = distortions.rotated_crop(rng, image_of_row[views.source_row(index)])
            return distortions.change_colors(rng, cropped)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(draw, indices))
