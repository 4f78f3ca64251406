"""Reads a run that began under format 2, which the release at commit 1056fe9 wrote.

Format 2 differs from format 3 in these ways:

- A name such as `none` was never a class.
- `val/` never stood in for a missing `test/`.
- A copy of a test image could be trained on.
- An evaluation refused no faulty model. It stored the figures, with a warning. See `old_results`.
"""

from pathlib import Path
from typing import Any

import numpy as np

from wscat_jax.data import copies, prepared, sources, splits
from wscat_jax.data.dataset import Dataset
from wscat_jax.data.hashes import SeenImages, first_copies
from wscat_jax.data.manifest import Manifest
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import DataContext, LoadMode
from wscat_jax.results import Results
from wscat_jax.settings import DataSettings, ExperimentSettings
from wscat_jax.workdir.migration import old_results
from wscat_jax.workdir.migration.format_3 import Format3Run, without_scoring


def upgrade_config(content: dict[str, Any]) -> None:
    """Brings the content of a `config.json` from format 2 to format 3, in place.

    Format 2 marked a run that had begun under format 1 as `verbatim`. That becomes `first_format`.
    """
    began_as_format_1 = content.pop("verbatim", False)
    content["first_format"] = 1 if began_as_format_1 else 2


class Format2Run(Format3Run):
    """A run that keeps the training images that format 2 gave it, copies of test images included.

    It is scored only on the test images that it has not trained on.
    """

    def unchecked_results(self) -> Results:
        """Returns the stored results. Old ones get a note, and are withheld if in doubt."""
        return old_results.reviewed(self._read_results())

    def _read_results(self) -> Results:
        """Returns the content of `results.json`, before the rule for old results is applied."""
        return super().unchecked_results()

    def _read_manifest(
        self,
        root: Path,
        table: Path | None,
        settings: DataSettings,
        load_mode: LoadMode,
        context: DataContext,
    ) -> Manifest:
        """Returns the image files below `root`, with their labels and their folders' splits.

        A doubtful name such as `none` is a class only if the run's record of labels has it.
        """
        recorded_names = [label.name for label in self.labels().values()]
        context = context._replace(class_names=recorded_names, has_every_class=True)
        return sources.read_manifest(
            root, table, settings, load_mode, context, tables_give_splits=False
        )

    def _split(
        self,
        dataset: Dataset,
        settings: ExperimentSettings,
        test_order: np.ndarray,
        load_mode: LoadMode,
        seen: SeenImages,
    ) -> Data:
        """Returns the data as format 2 split it. Test images that were trained on are unscored."""
        pixel_hashes = prepared.hash_pixels(dataset)
        all_thumbnails = copies.thumbnails_of(dataset)
        first_copy = self._first_copies(pixel_hashes, len(dataset.train.labels))
        split = splits.split(
            dataset, settings.data, settings.seed, first_copy, test_order=test_order
        )
        near_pairs = None  # The run trains on near-copies.
        data = Data.of(
            dataset, settings.data, split, pixel_hashes, first_copy, near_pairs, all_thumbnails
        )
        trained_hashes = np.concatenate([data.seen_images.hashes, seen.hashes])
        was_trained_on = np.isin(data.test_hashes, trained_hashes).any(axis=1)
        return without_scoring(data, split.test[was_trained_on])

    def _first_copies(self, pixel_hashes: np.ndarray, num_train: int) -> np.ndarray:
        """Returns, for each image, the row of the first image that counted as its copy.

        Copies were sought only among the training images, which are the first `num_train` rows.
        Each test image is its own first copy.
        """
        test_rows = np.arange(num_train, len(pixel_hashes))
        return np.concatenate([first_copies(pixel_hashes[:num_train]), test_rows])
