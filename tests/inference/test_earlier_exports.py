"""An export to PyTorch by an earlier release is still recognised as ours."""

import hashlib
from pathlib import Path

import jax
import numpy as np
import pytest

from wscat_jax import models
from wscat_jax.inference import export
from wscat_jax.models.classifier import variable_shapes
from wscat_jax.utils.errors import UserError

EARLIER_CODE = Path(__file__).with_name("earlier_model.txt")  # The first `pytorch_vit.py`.
CURRENT_DIGESTS = {
    export.RESNET_CODE: "41b2cde97ac1879116a0312799eb211137dab6c9797dbfe95b33632a2bf7b999",
    export.VIT_CODE: "beefd3fb303c03fc2b9cb852ee7902bd6d6f5427c06440b98defcfeae0563924",
}


def test_an_earlier_export_is_replaced_unless_it_is_edited(tmp_path):
    network = models.Network("wrn-10-1", 2, (0.5,), (0.5,))
    variables = jax.tree.map(
        lambda leaf: np.zeros(leaf.shape, np.float32), variable_shapes(network)
    )
    model = models.Classifier(network, variables, ("a", "b"))
    export.write_pytorch(model, tmp_path)
    module = tmp_path / "model.py"

    module.write_bytes(EARLIER_CODE.read_bytes() + b"# An edit.\n")
    with pytest.raises(UserError, match="has been edited"):
        export.write_pytorch(model, tmp_path)

    module.write_bytes(EARLIER_CODE.read_bytes())
    export.write_pytorch(model, tmp_path)
    assert module.read_bytes() == export.RESNET_CODE.read_bytes()


@pytest.mark.parametrize("path", CURRENT_DIGESTS, ids=lambda path: path.name)
def test_a_change_of_the_exported_code_records_the_version_before_it(path):
    assert hashlib.sha256(path.read_bytes()).hexdigest() == CURRENT_DIGESTS[path], (
        "Move the digest from CURRENT_DIGESTS to export.EARLIER_CODE_DIGESTS, and put the new one "
        "in its place. Otherwise users' exports of that version would look edited."
    )
