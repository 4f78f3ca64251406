import numpy as np
import pytest

from wscat_jax.evaluation.ledger import Ledger


def test_an_interrupted_measurement_resumes_for_the_same_subject_only(tmp_path):
    path, measured = tmp_path / "ledger.npz", []

    def measure(rows, on_progress):
        measured.append(rows.start)
        if len(measured) == 2:
            raise KeyboardInterrupt
        return np.arange(10)[rows]

    with pytest.raises(KeyboardInterrupt):
        Ledger(path, "model").column("x", 10, 4, measure)
    assert Ledger(path, "model").column("x", 10, 4, measure).tolist() == list(range(10))
    assert Ledger(path, "model").column("x", 3, 4, measure).tolist() == [0, 1, 2]
    assert measured == [0, 4, 4, 8]
    Ledger(path, "another model").column("x", 3, 4, measure)
    assert measured[4:] == [0]
