import re
import runpy
from unittest import mock

import jax

import wscat_jax
from tests.support import ROOT, linear_problem, truly_robust
from wscat_jax import config as configuration


def test_the_manual_names_every_key():
    documented = re.findall(r"`([\w.]+)`", (ROOT / "docs/configuration.md").read_text())
    assert set(configuration.flatten(configuration.defaults())) <= set(documented)


def test_the_nnx_examples_train_a_robust_model_and_attack_it(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    names = runpy.run_path(str(ROOT / "examples/attack_your_model.py"))
    assert names["natural"] > names["robust"] > 0.5


def test_the_librarys_snippets_run(monkeypatch):
    linear, images, labels = linear_problem()

    def model(images):
        return linear(images)

    model.class_names = "abcd"
    monkeypatch.setattr(wscat_jax, "fit", mock.create_autospec(wscat_jax.fit))
    monkeypatch.setattr(wscat_jax, "load", mock.create_autospec(wscat_jax.load, return_value=model))
    names = {"x_train": images, "y_train": labels, "images": images, "labels": labels}
    names["key"] = jax.random.key(0)
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.S):
        exec(code, names)
    assert names["robust_accuracy"] == truly_robust(linear, images, labels, 8 / 255).mean()
