"""A run in gs://, on a stand-in: a local folder that, like a bucket, cannot rename."""

import importlib.util
import signal

import pytest
from etils.epath import backend
from fsspec.implementations.local import LocalFileSystem
from orbax.checkpoint._src.path import gcs_utils
from orbax.checkpoint._src.serialization import tensorstore_utils
from tensorboardX import record_writer

import wscat_jax
from launch import main
from tests.support import assert_same_run, assert_trees_equal, signal_at
from wscat_jax.utils.errors import Interrupted, UserError


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Leads each of the libraries that reach a bucket to the folder."""

    def local(path):
        return str(path).replace("gs://", f"{tmp_path}/")

    class Bucket(LocalFileSystem):
        cachable = False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(local(path))

        def glob(self, path):
            return [one.removeprefix(f"{tmp_path}/") for one in LocalFileSystem().glob(local(path))]

        def find(self, path, *args, **options):
            return LocalFileSystem().find(local(path), *args, **options)

        def walk(self, path, **options):
            for place, *rest in LocalFileSystem().walk(local(path)):
                yield place.removeprefix(f"{tmp_path}/"), *rest

        def mv(self, *paths, **options):
            raise OSError("A bucket cannot rename.")

    class Events:
        def directory_check(self, path):
            pass

        def open(self, path):
            return Bucket(auto_mkdir=True).open(path, "wb")

    def store(directory, *args, build=tensorstore_utils.build_kvstore_tspec, **options):
        return build(local(directory), *args, **options)

    def find_spec(name, *args, find=importlib.util.find_spec):
        return name == "gcsfs" or find(name, *args)

    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: Bucket(auto_mkdir=True))
    monkeypatch.setattr(tensorstore_utils, "build_kvstore_tspec", store)
    monkeypatch.setattr(gcs_utils, "is_hierarchical_namespace_enabled", lambda path: False)
    monkeypatch.setitem(record_writer.REGISTERED_FACTORIES, "gs", Events())
    monkeypatch.setattr(importlib.util, "find_spec", find_spec)
    return "gs://bucket/runs/one", tmp_path / "bucket/runs/one"


@pytest.mark.slow
def test_a_run_in_a_bucket_stops_resumes_and_opens(bucket, unbroken, tiny_flags, monkeypatch):
    url, folder = bucket
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        signal_at(patch, signal.SIGTERM, 13)
        main.run(["train", f"--workdir={url}", *tiny_flags])
    assert f"are in {url}" in main.run(["train", f"--workdir={url}"])
    assert_same_run(folder, unbroken)
    assert_trees_equal(wscat_jax.load(url), wscat_jax.load(unbroken))
    assert main.run(["tables", "gs://bucket/runs"]) == main.run(["tables", str(folder)])
    assert len(list(folder.glob("tensorboard/*/events.*"))) == 2


def test_a_bucket_without_its_extra_names_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install '\.\[gcs\]'"):
        wscat_jax.load("gs://bucket/run")
