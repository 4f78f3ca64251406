"""All tests run on four CPU devices, and share one cache of compiled programs."""

import logging
import os
import shutil
from importlib.metadata import version
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# The tests are tiny, so compiling is most of their time. These flags cut it to a quarter.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import numpy as np
import pytest
from PIL import Image

from launch import main
from tests.support import TINY, digits_arrays
from wscat_jax import models

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session", autouse=True)
def _caches(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    main.set_up()


@pytest.fixture(autouse=True)
def _plain_logging():
    """Undoes the command line's own handler, so that `caplog` sees the messages."""
    logger = logging.getLogger("wscat_jax")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def shared():
    if not SHARED.exists():
        pytest.skip("needs the reference files in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def reference_model(shared):
    return models.load_wide_resnet(shared / "reference/wrn-10-1.safetensors")


@pytest.fixture(scope="session")
def cifar_test(shared):
    """The first 256 test images of CIFAR-10, as floats, and their labels."""
    sheet = np.asarray(Image.open(shared / "cifar10/test.webp"))
    images = sheet.reshape(100, 32, 100, 32, 3).swapaxes(1, 2).reshape(-1, 32, 32, 3)[:256]
    return images.astype(np.float32) / 255, np.load(shared / "cifar10/labels.npz")["test"][:256]


@pytest.fixture(scope="session")
def tiny_flags(tmp_path_factory):
    """The flags of a run of both stages that takes seconds."""
    path = tmp_path_factory.mktemp("data") / "digits.npz"
    np.savez(path, **digits_arrays())
    return [*TINY, f"--config.data.path={path}"]


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, tiny_flags):
    """The work directory of that run. Tests only read it."""
    workdir = tmp_path_factory.mktemp("unbroken")
    main.run(["train", f"--workdir={workdir}", *tiny_flags])
    return workdir


@pytest.fixture
def finished(unbroken, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(unbroken, tmp_path / "run")
