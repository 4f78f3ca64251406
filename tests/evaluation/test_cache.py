import types

import numpy as np
import pytest

from tests.support import normal
from wscat_jax.attacks.threat import Threat
from wscat_jax.evaluation import cache as cache_module
from wscat_jax.evaluation.cache import EvalCache
from wscat_jax.results import Identity, ModelFingerprint
from wscat_jax.utils import files


def identity(weights="model", outputs=(1.0, 2.0), images="images", epsilon=0.1):
    return Identity(ModelFingerprint(weights, [outputs]), images, Threat(epsilon))


def test_an_interrupted_measurement_resumes_for_the_same_identity_only(tmp_path):
    path, measured = tmp_path / "cache.npz", []

    def measure(rows, on_progress):
        measured.append(rows.start)
        if len(measured) == 2:
            raise KeyboardInterrupt
        return np.arange(10)[rows]

    with pytest.raises(KeyboardInterrupt):
        EvalCache(path, identity("model")).column("x", 10, 4, measure)
    assert EvalCache(path, identity("model")).column("x", 10, 4, measure).tolist() == list(
        range(10)
    )
    assert EvalCache(path, identity("model")).column("x", 3, 4, measure).tolist() == [0, 1, 2]
    assert measured == [0, 4, 4, 8]
    EvalCache(path, identity("another model")).column("x", 3, 4, measure)
    assert measured[4:] == [0]


@pytest.mark.parametrize(
    ("change", "seed", "is_kept"),
    [
        ({}, 0, True),
        ({"outputs": (1.0001, 2.0)}, 0, True),  # Another device's rounding.
        ({"outputs": (1.01, 2.0)}, 0, False),
        ({"images": "others"}, 0, False),
        ({"epsilon": 0.2}, 0, False),
        ({}, 1, False),
    ],
)
def test_values_hold_only_for_their_identity_and_seed(change, seed, is_kept, tmp_path):
    EvalCache(tmp_path / "cache.npz", identity()).value("x", lambda: 1)
    again = EvalCache(tmp_path / "cache.npz", identity(**change), seed)
    assert again.value("x", lambda: 2) == (1 if is_kept else 2)


def test_a_large_cache_is_written_seldom_and_whole_at_the_end(tmp_path, monkeypatch):
    """The clock gains a tenth of a second for each chunk."""
    path, logits = tmp_path / "cache.npz", normal(0, 5000, 1000)
    clock = types.SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(cache_module, "time", clock)
    sizes = []
    write = files.write_arrays

    def write_and_note_size(path, arrays):
        write(path, arrays)
        sizes.append(path.stat().st_size)

    def measure(rows, on_progress):
        clock.seconds += 0.1
        return logits[rows]

    monkeypatch.setattr(files, "write_arrays", write_and_note_size)
    cache = EvalCache(path, identity())
    cache.column("natural", 5000, 100, measure)
    for number in range(10):
        cache.column(f"attack {number}", 5000, 100, lambda *part: measure(*part)[:, 0] > 0)
    assert EvalCache(path, identity()).length("natural") == 5000  # After 40 of the 55 seconds.
    cache.close()
    assert sum(sizes) < 2.1 * logits.nbytes
    again = EvalCache(path, identity())
    np.testing.assert_array_equal(again.saved("natural"), logits)
    np.testing.assert_array_equal(again.saved("attack 9"), logits[:, 0] > 0)
