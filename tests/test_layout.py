"""Imports go only down the layers, and the library stays light."""

import ast
import subprocess
import sys

from tests.support import ROOT

PACKAGE = ROOT / "wscat_jax"
LAYERS = [
    "utils",
    "losses settings runtime",
    "models data attacks",
    "results objectives",
    "report",
    "methods",
    "training",
    "evaluation inference",
    "external",
    "teachers",
    "presets",
    "config",
    "workdir",
    "pipeline",
    "sweeps",
    "api",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_go_only_down_and_the_config_dict_stays_at_the_top():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for top, *rest in imports(path):
            if top == "wscat_jax" and rest[0] != own:
                assert LEVEL[rest[0]] < LEVEL[own], f"{path} imports {rest[0]}"
            assert top != "ml_collections" or own in ("config", "presets"), path


def test_the_tests_mirror_the_folders():
    for package in PACKAGE.glob("*/__init__.py"):
        assert list((ROOT / "tests" / package.parent.name).glob("test_*.py")), package


def test_the_core_loads_only_jax_optax_and_chex_and_evaluate_loads_no_framework():
    imports = (
        "import chex, optax",
        "from wscat_jax import attacks, losses, objectives",
        "from wscat_jax import evaluate",
    )
    script = "import sys" + "".join(f"; {line}; print(*sys.modules)" for line in imports)
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    base, core, more = (
        {name.split(".")[0] for name in line.split()} for line in printed.splitlines()
    )
    assert core - base - sys.stdlib_module_names == {"wscat_jax"}
    assert not {"flax", "orbax", "tensorflow_datasets", "ml_collections"} & more
