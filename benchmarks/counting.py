"""Counts the gradients that an attack spends on each image."""

from collections import Counter
from typing import Any

import numpy as np

from wscat_jax.runtime.batching import Batcher


class CountingBatcher(Batcher):
    """A batcher that counts, for each image's id, the steps of searches that it has run.

    Each step takes one gradient. The copies that pad a batch are not counted.
    """

    def __init__(self, *arguments: Any) -> None:
        """Takes the arguments of `Batcher`."""
        super().__init__(*arguments)
        self.gradients_by_id: Counter[int] = Counter()

    def repeat(self, step: Any, rows: Any, state: Any, schedule: np.ndarray, span: range) -> Any:
        """Counts the steps, and then takes them."""
        self.gradients_by_id.update(dict.fromkeys(rows.ids.tolist(), len(span)))
        return super().repeat(step, rows, state, schedule, span)
