"""Imports go only down the layers, and the library stays light."""

import ast
import subprocess
import sys

from tests.support import ROOT

LAYERS = [
    "errors progress",
    "files hosts",
    "losses optim checkpoints metrics workdir scores report",
    "models data attacks",
    "methods pseudo_labels",
    "steps",
    "evaluate feed memory",
    "train",
    "nrf theory predict export",
    "presets",
    "config",
    "prepare",
    "tailor",
    "stages",
    "assess",
    "experiment",
    "sweeps api",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_go_only_down():
    package = ROOT / "wscat_jax"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for top, *rest in imports(path):
            if top == "wscat_jax" and rest[0] != own:
                assert LEVEL[rest[0]] < LEVEL[own], f"{path} imports {rest[0]}"
            assert top != "ml_collections" or LEVEL[own] >= LEVEL["presets"], path


def test_the_losses_and_attacks_load_no_framework():
    script = "import sys; from wscat_jax import attacks, losses; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert not {"flax", "orbax", "tensorflow_datasets", "ml_collections"} & set(loaded)
