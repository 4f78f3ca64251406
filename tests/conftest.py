"""All tests run on four CPU devices, and share a cache of compiled programs with later runs."""

import gc
import logging
import os
import shutil
import tarfile
from importlib.metadata import version
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# The tests are tiny, so compiling is most of their time. These flags cut it to a quarter.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
if version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"

import filelock
import jax
import numpy as np
import pytest

from launch import commands, main
from tests.support import (
    FOLDER_CLASSES,
    FOLDER_FLAGS,
    REFERENCE,
    ROOT,
    TINY,
    digits_arrays,
    write_folders,
)
from wscat_jax import models
from wscat_jax.attacks import ensemble, registry, squares
from wscat_jax.pipeline import evaluate
from wscat_jax.report import page

SHARED = ROOT.parent / "shared"
LONG_RUNS = {"folder_run", "own_run", "finetuned"}
# The only reasons for which a test may skip under --fail-on-skip.
ALLOWED_SKIPS = ("needs the files in ../shared",)  # They are no part of the repository.


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="fail if a test is skipped")


def pytest_sessionfinish(session):
    terminal = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--fail-on-skip") and not hasattr(session.config, "workerinput"):
        for report in terminal.stats.get("skipped", ()):
            if not (reason := report.longrepr[2]).endswith(ALLOWED_SKIPS):
                terminal.write_line(f"\n{report.nodeid} may not skip. {reason}", red=True)
                session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that takes a long run is slow. One worker makes the run on folders, and its tests."""
    for item in items:
        if LONG_RUNS & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if "folder_run" in item.fixturenames and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("onnx"))


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, fill)` is a folder that all workers share, and that the first to ask fills."""
    own = tmp_path_factory.getbasetemp()
    common = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def folder(name, fill):
        path, mark = common / name, common / f"{name}.done"
        with filelock.FileLock(common / f"{name}.lock"):
            if not mark.exists():
                path.mkdir(exist_ok=True)
                fill(path)
                mark.touch()
        return path

    return folder


@pytest.fixture(scope="session", autouse=True)
def _caches(once):
    os.environ["XDG_CACHE_HOME"] = str(once("cache", lambda path: None))
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    main.set_up()
    jax.config.update("jax_compilation_cache_dir", str(ROOT / ".pytest_cache/jax"))


@pytest.fixture(scope="module", autouse=True)
def _unload_programs():
    """Each compiled program holds memory maps, and XLA crashes when a process has 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _keep_small_programs():
    """Most of the tests' time goes to compiling those. The command line does not keep them."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def _plain_logging():
    """Undoes the command line's own handler, so that `caplog` sees the messages."""
    logger = logging.getLogger("wscat_jax")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def shared():
    if not SHARED.exists():
        pytest.skip("needs the files in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def reference_model():
    return models.load_wide_resnet(REFERENCE / "wrn-10-1.safetensors")


@pytest.fixture(scope="session")
def cifar_test():
    """The first 256 test images of CIFAR-10, as floats, and their labels."""
    stored = np.load(REFERENCE / "cifar10-test-256.npz")
    return stored["images"].astype(np.float32) / 255, stored["labels"]


@pytest.fixture
def one_device(monkeypatch):
    """All sees a lone CPU device, and so the attacks work in threads."""
    devices = jax.local_devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)


@pytest.fixture
def short_square(monkeypatch):
    """AutoAttack's Square makes 250 queries, for tests that do not depend on its strength."""
    member = squares.search(250)
    monkeypatch.setitem(ensemble.MEMBERS, "square", member)
    monkeypatch.setitem(registry.ATTACKS, "square", registry.from_search("Square", "", member))


@pytest.fixture
def optimized():
    """For the few tests that compute for longer than they compile."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def no_evaluation(monkeypatch):
    """A run ends once its model is stored."""
    monkeypatch.setattr(evaluate, "evaluate_model", lambda *args: None)
    monkeypatch.setattr(commands, "_summary", lambda *args: "")


@pytest.fixture
def no_report(monkeypatch):
    """The report's page, whose charts take seconds, is left empty."""
    monkeypatch.setattr(page, "render", lambda *args: "")


@pytest.fixture(scope="session")
def tiny_flags(once):
    """The flags of a run of both stages that takes seconds."""
    folder = once("digits", lambda path: np.savez(path / "digits.npz", **digits_arrays()))
    return [*TINY, f"--config.data.path={folder / 'digits.npz'}"]


@pytest.fixture(scope="session")
def unbroken(once, tiny_flags):
    """The work directory of that run. Tests only read it."""
    return once("unbroken", lambda path: main.run(["train", f"--workdir={path}", *tiny_flags]))


@pytest.fixture
def finished(unbroken, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.fixture(scope="session")
def images(once):
    """Two classes, one bright and one dark, some unlabelled images, and no test folder."""

    def fill(root):
        write_folders(root, {f"train/{FOLDER_CLASSES[0]}": 50, "unlabeled/a": 25}, low=100)
        write_folders(root, {f"train/{FOLDER_CLASSES[1]}": 40, "unlabeled/b": 25}, high=150)

    return once("images", fill)


@pytest.fixture(scope="session")
def folder_command(images):
    return ["train", "--config=custom:fast", f"--config.data.path={images}", *FOLDER_FLAGS]


@pytest.fixture(scope="session")
def folder_run(once, folder_command):
    """The work directory of `custom:fast` on those images. Tests only read it."""
    return once("folder_run", lambda path: main.run([*folder_command, f"--workdir={path}"]))


@pytest.fixture
def released(tmp_path):
    """What the release of format 1 stored, with its configs and examples."""
    with tarfile.open(ROOT / "tests/released/format-1.tar.xz") as archive:
        archive.extractall(tmp_path / "released", filter="data")
    return tmp_path / "released"


@pytest.fixture
def example(released):
    """The folders of the released and the current examples, or one if the files are the same."""

    def folders(*names):
        both = released / "examples", ROOT / "examples"
        return {tuple((f / name).read_bytes() for name in names): f for f in both}.values()

    return folders
