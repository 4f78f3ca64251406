"""Scores images that were attacked elsewhere, such as on a surrogate model, as one more column."""

import numpy as np
from jax.typing import ArrayLike

from wscat_jax.attacks.search import AttackBatch
from wscat_jax.attacks.user_attack import ExternalAttack
from wscat_jax.runtime.tracing import LogitsFn
from wscat_jax.utils.pixels import as_floats


class TransferAttack(ExternalAttack):
    """An attack that only looks up the point that the user has given for each image.

    Attributes:
        images: the attacked images, as floats or as uint8, each in the row of its test image.
    """

    num_gradients = 0.5  # A forward pass.

    def __init__(self, name: str, images: ArrayLike) -> None:
        """Keeps the images. An evaluation checks that they fit its test images."""
        super().__init__(name)
        self.images = np.asarray(images)

    def propose(self, logits_fn: LogitsFn, batch: AttackBatch) -> np.ndarray:
        """Returns the given points for the images of the batch."""
        return as_floats(self.images[batch.ids]).astype(np.float32)
