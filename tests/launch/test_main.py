import os
from unittest import mock

import jax
import pytest

from launch import main


@pytest.mark.parametrize(
    "error",
    [
        ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes."),
        jax.errors.JaxRuntimeError("INTERNAL: CpuCallback error\nCUDA out of memory."),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        MemoryError(),
    ],
)
def test_memory_that_runs_out_gets_one_line_of_advice(error, monkeypatch, capsys):
    monkeypatch.setattr(main, "run", mock.Mock(side_effect=error))
    assert main.main(["tables"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "eval.batch_size" in line


def test_an_unforeseen_error_does_not_look_like_a_failed_gate(monkeypatch, capsys):
    monkeypatch.setattr(main, "run", mock.Mock(side_effect=KeyError("colour")))
    assert main.main(["tables"]) == 70
    assert "KeyError: 'colour'" in capsys.readouterr().err


def test_jax_leaves_gpu_memory_for_pytorch(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    main.set_up()
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
