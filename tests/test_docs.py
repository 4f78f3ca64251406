import re
import runpy
import sys
from unittest import mock

import jax
import pytest

import wscat_jax
from launch import main
from tests.support import ROOT, linear_problem, truly_robust
from wscat_jax import config as configuration
from wscat_jax import losses

MANUAL = ROOT / "docs/configuration.md"


def with_current_keys(text):
    rows = [
        f"| `{name}` | {default} | {valid} | {meaning} |\n"
        for name, _, default, valid, meaning in configuration.describe_keys()
    ]
    header = "| key | default | valid | meaning |\n|---|---|---|---|\n"
    before, after = text.split(header)
    return "".join([before, header, *rows, re.sub(r"\A(\|.*\n)*", "", after)])


def test_the_manual_has_every_key_as_it_is_declared():
    assert MANUAL.read_text() == with_current_keys(MANUAL.read_text()), "Run scripts/update-docs."


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name}: {file}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_readmes_loss_is_raised_by_its_attack_and_lowered_by_its_gradient():
    _, images, labels = linear_problem()

    def model(params, images):
        features = images.reshape(len(images), -1)
        return features @ params, features

    names = {"model": model}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1], names)
    key, loss = jax.random.key(0), jax.jit(jax.value_and_grad(names["loss"]))
    params = jax.random.normal(key, (images[0].size, 4))
    value, grad = loss(params, key, images, labels)
    logits, z = model(params, images)
    unattacked = 5 * losses.wscat_regularizer(logits, logits, z, z, beta=0.05)
    assert value > (losses.cross_entropy(logits, labels) + unattacked).mean() + 0.1
    assert loss(params - 0.01 * grad, key, images, labels)[0] < value


@pytest.mark.slow
def test_the_nnx_examples_train_a_robust_model_and_attack_it(example, monkeypatch, one_device):
    for folder in example("attack_your_model.py", "nnx_training.py"):
        monkeypatch.syspath_prepend(folder)
        names = runpy.run_path(str(folder / "attack_your_model.py"))
        del sys.modules["nnx_training"]
        assert names["natural"] > names["robust"] > 0.5


@pytest.mark.slow
def test_the_linen_example_trains_on_all_devices(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    names = runpy.run_path(str(ROOT / "examples/linen_training.py"), run_name="__main__")
    del sys.modules["nnx_training"]
    assert names["natural"] > 0.9


def test_the_command_the_changelog_and_the_citation_have_the_packages_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main.run(["--version"])
    assert capsys.readouterr().out == f"wscat-jax {wscat_jax.__version__}\n"
    assert f"\n## {wscat_jax.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
    assert f"\nversion: {wscat_jax.__version__}\n" in (ROOT / "CITATION.cff").read_text()


@pytest.mark.slow
def test_the_librarys_snippets_run(monkeypatch, one_device):
    linear, images, labels = linear_problem()

    def model(images):
        return linear(images)

    model.class_names = "abcd"
    monkeypatch.setattr(wscat_jax, "fit", mock.create_autospec(wscat_jax.fit))
    monkeypatch.setattr(wscat_jax, "load", mock.create_autospec(wscat_jax.load, return_value=model))
    names = {"x_train": images, "y_train": labels, "images": images, "labels": labels}
    names |= {"key": jax.random.key(0), "forward": lambda x: (linear(x), linear(x))}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.S):
        exec(code, names)
    assert names["robust_accuracy"] == truly_robust(linear, images, labels, 8 / 255).mean()


if __name__ == "__main__":
    MANUAL.write_text(with_current_keys(MANUAL.read_text()))
