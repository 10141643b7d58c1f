import ast
import graphlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
BELOW = {
    "core": set(),
    "sim": {"core"},
    "emu": {"core"},
    "methods": {"sim", "emu", "core"},
    "hw_profiles": set(),
    "scenarios": set(),
}


def imported(source):
    """Yield the dotted name of everything that the source imports from hwbed, even inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "use absolute imports"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name for name in names if name.split(".")[0] in ("hwbed", *BELOW))


def upward(layer, source):
    allowed = tuple(f"hwbed.{name}." for name in (layer, *BELOW[layer]))
    return [name for name in imported(source) if not f"{name}.".startswith(allowed)]


@pytest.mark.parametrize("layer", sorted(set(FOLDERS.values()) - {"hwbed"}))
def test_imports_point_down(layer):
    for path in (ROOT / layer).rglob("*.py"):
        assert not upward(layer, path.read_text(encoding="utf-8")), path


@pytest.mark.parametrize(
    "source",
    ["import hwbed", "from hwbed import run", "def f():\n from hwbed.emu import x", "import methods"],
)
def test_an_upward_import_is_caught(source):
    assert upward("sim", source)


def test_methods_import_each_other_without_cycles():
    graph = {}
    for path in (ROOT / "methods").rglob("*.py"):
        method = path.relative_to(ROOT / "methods").parts[0].removesuffix(".py")
        names = [name.split(".") for name in imported(path.read_text(encoding="utf-8"))]
        graph.setdefault(method, set()).update({name[2] for name in names if name[1] == "methods"} - {method})
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("batching") < order.index("serving")


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "from hwbed.cli.app import app; app(['--help'], standalone_mode=False)",
            "numba torch pandas matplotlib",
        ),
        ("import hwbed.emu, hwbed.methods.mixfp4.study", "numba torch transformers matplotlib"),
        ("import hwbed.methods.batching, hwbed.methods.crossover.study", "numba torch matplotlib simpy"),
        (
            "import " + ", ".join(f"hwbed.methods.{name}.study" for name in ("ifci", "pvi", "ksos", "mmfld")),
            "numba torch sklearn zuko matplotlib",
        ),
        (
            "import " + ", ".join(f"hwbed.methods.{name}.study" for name in ("aes", "ace", "eco_moe")),
            "numba torch gymnasium mujoco cma matplotlib",
        ),
        (
            "import "
            + ", ".join(
                f"hwbed.methods.{name}.study" for name in ("antic", "triforces", "tft_dsg", "detailmaster")
            ),
            "numba torch ase h5py pysz zfpy trimesh transformers diffusers matplotlib",
        ),
    ],
)
def test_heavy_libraries_load_only_when_used(code, absent, tmp_path):
    probe = f"{code}; import sys; print('loaded', *set({absent!r}.split()) & set(sys.modules))"
    done = subprocess.run(
        [sys.executable, "-c", probe], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines()[-1] == "loaded"
