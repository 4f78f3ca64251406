import types

import jax
import pytest

from wscat_jax.training import memory
from wscat_jax.utils.errors import UserError

SPEC = types.SimpleNamespace(network=types.SimpleNamespace(architecture="wrn-70-16"))


def test_a_step_past_xlas_share_of_a_gpu_names_the_variable_that_raises_it(monkeypatch):
    with pytest.raises(UserError, match=r"smaller model\.$"):
        memory.check(2**50, SPEC, (32, 32, 3), 512)
    gpu = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 60 * 2**30})
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    memory.check(60 * 2**30, SPEC, (32, 32, 3), 512)
    with pytest.raises(UserError, match=r"65 GiB.* may use 60 GiB.*XLA_CLIENT_MEM_FRACTION=0\.95"):
        memory.check(65 * 2**30, SPEC, (32, 32, 3), 512)
