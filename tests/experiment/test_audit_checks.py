import dataclasses

import numpy as np
import pytest

from tests.support import REFERENCE
from wscat_jax.data.dataset import from_arrays
from wscat_jax.data.prepared import prepare
from wscat_jax.evaluation import model_check
from wscat_jax.experiment import audit
from wscat_jax.settings import DataSettings


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({}, None),
        ({"mean": (0.0,) * 3, "std": (1.0,) * 3}, "--config.data.std=0.2023,0.1994,0.201"),
        ({"architecture": "wrn-10-1-silu"}, "with --config.model=wrn-10-1."),
    ],
)
@pytest.mark.slow
def test_a_wrong_guess_is_named_with_the_right_one(change, advice, reference_model, cifar_test):
    answers = np.load(REFERENCE / "autoattack.npz")["logits"].argmax(axis=-1)
    data = prepare(DataSettings(), 1, from_arrays({"x_train": cifar_test[0], "y_train": answers}))
    model = dataclasses.replace(reference_model, network=reference_model.network.clone(**change))
    others = audit.alternatives(model, ("activation", "normalisation"))
    found = model_check.check_alternatives(
        model, "", others, data.dataset.train, data.split.labeled
    )
    assert [advice in finding.message for finding in found] == [True] * bool(advice)
