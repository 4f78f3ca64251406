"""The rule for results that a release of format 1 or 2 stored.

Those releases did not refuse a model or a test set that gives false figures, such as a random model
or test images that were trained on. They stored the figures beside a warning. So an old result is
shown only if each of its warnings is known to be harmless, and every old result gets one note.
"""

import dataclasses

from wscat_jax.results import Results

NOTE = (
    "An earlier release stored these results. Any Mean in them may be of columns with different "
    "numbers of images, and their figures are withheld if another warning casts doubt on the "
    "measurement. To replace them, evaluate the run again with wscat evaluate."
)
# Words of the warnings that tell of the training or of a poor model, and not of the measurement.
HARMLESS_WARNINGS = (
    "The teacher is weak",
    "unlabelled images resemble no class",
    "This is not the published",
    "Catastrophic overfitting",
    "of the 256 grey levels",
    "The model is not clearly better than a random guess",
    "The model predicts one class for every image",
)


def reviewed(results: Results) -> Results:
    """Returns old results with `NOTE` added, and with `is_withheld` set if a warning casts doubt.

    Results that a later release has stored for the same run are returned as they are.
    """
    if results.versions:  # Every release since format 3 records them.
        return results
    is_doubtful = not all(_is_harmless(warning) for warning in results.warnings)
    return dataclasses.replace(results, warnings=[*results.warnings, NOTE], is_withheld=is_doubtful)


def _is_harmless(warning: str) -> bool:
    """Returns whether the warning is one that leaves the figures true."""
    return any(words in warning for words in HARMLESS_WARNINGS)
