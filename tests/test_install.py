import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT

FROM_THE_WHEEL = """
import sys
from wscat_jax.data import sources
from wscat_jax.launch import flags, main
from wscat_jax.settings import DataSettings

assert main.__file__.startswith(sys.argv[1]) and sources.__file__.startswith(sys.argv[1])
name = flags.load_config("digits:wscat").data.name
print(*flags.PACKAGED, len(sources.load(DataSettings(name=name)).test.labels))
"""


def test_the_manuals_small_install_allows_the_versions_that_the_requirements_do():
    lowest = re.findall(r"^[^,\s]+", (ROOT / "requirements.txt").read_text(), re.M)
    manual = re.findall(r'"(\w+>=[\d.]+)"', (ROOT / "docs/library.md").read_text())
    assert manual and set(manual) <= set(lowest)


@pytest.mark.slow
def test_the_wheel_is_one_whole_package_that_finds_its_configs_and_data(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["wscat_jax"]
    for path in (ROOT / "wscat_jax").rglob("*.*"):
        assert path.suffix == ".pyc" or (site / path.relative_to(ROOT)).exists()
    command, env = [sys.executable, "-c", FROM_THE_WHEEL, site], os.environ | {"PYTHONPATH": site}
    printed = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    assert printed.split() == ["cifar10", "cifar100", "custom", "digits", "imagenet32", "360"]
