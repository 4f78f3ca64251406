import re
import runpy

from tests.support import ROOT
from wscat_jax import config as configuration


def test_the_manual_names_every_key():
    documented = re.findall(r"`([\w.]+)`", (ROOT / "docs/configuration.md").read_text())
    assert set(configuration.flatten(configuration.defaults())) <= set(documented)


def test_the_nnx_examples_train_a_robust_model_and_attack_it(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    names = runpy.run_path(str(ROOT / "examples/attack_your_model.py"))
    assert names["natural"] > names["robust"] > 0.7


def test_the_librarys_examples_run():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.S):
        exec(code, names)
    assert abs(names["grads"]["embed"]).max() > 0
    assert 0 < abs(names["adversarial"] - names["images"]).max() <= 8 / 255 + 1e-6
