import pytest

import wscat_jax
from tests.support import assert_same_run, digits_arrays, read_settings
from wscat_jax.data.prepared import prepare
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError


@pytest.mark.slow
def test_fit_gives_arrays_the_run_of_the_command_line(unbroken, tmp_path):
    settings = read_settings(unbroken).values()
    arrays, names = digits_arrays(), tuple("abcdefghij")
    arrays["x_train"] = arrays["x_train"][..., 0] / 255
    model = wscat_jax.fit(**arrays, workdir=tmp_path, class_names=names, settings=settings)
    assert (model.class_names, model.image_shape) == (names, (8, 8, 1))
    assert_same_run(tmp_path, unbroken)
    stored = prepare(read_settings(tmp_path).data, seed=1)
    assert stored.fingerprint == files.read_json(unbroken / "config.json")["data"]
    assert stored.class_names == names
    with pytest.raises(UserError, match=r"train\.epochs is '3', but must be of type int"):
        wscat_jax.fit(**arrays, workdir=tmp_path, settings={"train.epochs": "3"})
