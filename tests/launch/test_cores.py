import os
import platform
import subprocess
import sys

import pytest

from launch import cores
from tests.support import ROOT


@pytest.mark.parametrize(
    ("most", "batch", "count"), [(6, None, 4), (6, 48, 6), (4, 50, 2), (2, 7, 1)]
)
def test_the_devices_always_divide_the_batch(most, batch, count):
    assert cores.count(most, batch) == count


@pytest.mark.slow
def test_the_cpu_is_split_once_and_not_against_the_users_word():
    script = (
        "from launch.cores import *; split(2, 8); n = jax.device_count(); split(4, 8); print(n)"
    )
    plain = {key: value for key, value in os.environ.items() if key != "JAX_NUM_CPU_DEVICES"}
    counts = [
        int(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=env))
        for env in (plain, plain | {"JAX_NUM_CPU_DEVICES": "3"})
    ]
    assert counts == [2, 3]


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is set")
def test_a_threads_freed_memory_is_not_mapped_again():
    script = """
import os, resource, threading
from launch import cores

def work():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        b"1" * 100_000_000
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

os.cpu_count = lambda: 2
cores.keep_freed_memory()
threading.Thread(target=work).start()
"""
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)) < 20
