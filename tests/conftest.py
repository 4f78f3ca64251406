"""All tests run on four CPU devices, and share one cache of compiled programs."""

import os
import shutil
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"

import jax
import numpy as np
import pytest
from PIL import Image

from launch import main
from tests.support import TINY, digits_arrays
from wscat_jax import models

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session", autouse=True)
def _compilation_cache(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("compiled"))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
    jax.config.update("jax_compilation_cache_dir", cache)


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
