"""Downloads, from a local stand-in for a mirror that serves files and no listings."""

import hashlib
import http.server
import re
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants

from launch import flags
from tests.support import write_encoder, write_folders
from wscat_jax import config
from wscat_jax.models import pretrained
from wscat_jax.models.source import parse
from wscat_jax.pipeline import resolve
from wscat_jax.pipeline.plan import make_plan
from wscat_jax.pipeline.request import Request, to_settings
from wscat_jax.utils.errors import UserError

NAME, OLD, NEW = "someone/model", "a" * 40, "b" * 40


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        found = re.fullmatch(rf"/{NAME}/resolve/(\w+)/(.+)", self.path)
        commit = found and found[1].replace("main", self.server.main)
        path = found and self.server.root / commit / found[2]
        content = path.read_bytes() if path and path.exists() else b""
        self.send_response(self.server.status or (200 if content else 404))
        self.send_header("Content-Length", len(content))
        if content:
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    write_encoder(tmp_path / OLD)
    write_encoder(tmp_path / NEW, hidden_size=32)
    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.root, server.main, server.status, server.requests = tmp_path, OLD, None, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url = f"{endpoint}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_files_come_by_name_and_then_from_the_cache(mirror):
    (mirror.root / OLD / "preprocessor_config.json").write_text('{"image_mean": 0.25}')
    first = pretrained.load(parse(NAME))
    assert (first.network.mean, parse(NAME).commit()) == ((0.25,) * 3, OLD)
    mirror.requests.clear()
    assert pretrained.load(parse(NAME)).network == first.network
    assert not mirror.requests


def test_a_model_without_a_preprocessor_loads_again_when_the_hub_fails(mirror):
    first = pretrained.load(parse(NAME))
    mirror.status = 403
    assert pretrained.load(parse(NAME)).network == first.network


def test_a_run_keeps_to_its_revision_when_the_model_changes(mirror, tmp_path, monkeypatch):
    images = write_folders(tmp_path / "images", {"train/a": 10, "train/b": 10, "unlabeled": 20})
    keys = {"data.path": str(images), "model": NAME, "teacher.model": NAME, "data.image_size": 56}
    settings, root = (
        config.freeze(config.update(flags.load_config("custom:finetune"), keys)),
        tmp_path / "run",
    )
    run = resolve.for_training(settings, root)
    revisions = make_plan(run).run.config.revisions
    assert revisions == {NAME: OLD}
    with run.lock():
        run.with_config_fields(revisions=revisions).register()
    mirror.main = NEW
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "elsewhere"))
    assert parse(NAME).commit() == NEW
    mirror.requests.clear()
    resumed = to_settings(Request(flags.load_config("custom:finetune"), keys), root)
    plan = make_plan(resolve.for_training(resumed, root))
    assert (
        plan.student.spec.network.config.hidden_size
        == plan.encoder.network.config.hidden_size
        == 16
    )
    assert {path.split("/")[-2] for path in mirror.requests} == {OLD}


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_is_named_in_one_line(status, mirror):
    mirror.status = status
    with pytest.raises(UserError, match=rf"^.*config.json cannot be downloaded .*{status}.*$"):
        pretrained.load(parse(NAME))


def test_a_download_that_breaks_off_gives_its_cause_and_a_way_out(mirror, monkeypatch):
    def break_off(*args, **options):
        raise OSError("It is not in the cache.") from ConnectionResetError("peer closed connection")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", break_off)
    with pytest.raises(UserError, match=f"peer closed connection.* run `hf download {NAME} "):
        pretrained.load(parse(NAME))
