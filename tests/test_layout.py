"""The rules of docs/architecture.md, checked on the source's imports. Those inside functions count too."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest
from checkout import FOLDERS, ROOT

FLOORS = {"hwbed": 4, "serving": 3, "methods": 2, "sim": 1, "emu": 1, "core": 0}
STUDIES_ONLY = tuple(
    f"methods.shared.{name}."
    for name in ("experiment", "hardware_view", "language.settings", "language.steps", "serving_notes")
)


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


SOURCES = [
    path for floor in FLOORS for path in (ROOT / floor).rglob("*.py*") if path.suffix in (".py", ".pyi")
]
MODULES = set(map(module_of, SOURCES))


def imported(source, package=""):
    """Yield the modules of ours that the source imports, each named from its floor's folder."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0 or package, "use absolute imports"
            home = (
                f"hwbed.{package}.{node.module}".replace("hwbed.hwbed.", "hwbed.")
                if node.level
                else node.module
            )
            names = [f"{home}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for parts in (name.split(".") for name in names):
            assert parts[0] == "hwbed" or parts[0] not in FLOORS, f"import it as hwbed.{parts[0]}"
            if parts[0] == "hwbed":
                parts = parts[1:] if parts[1:] and parts[1] in FLOORS else parts
                while ".".join(parts) not in MODULES:
                    parts.pop()
                yield ".".join(parts)


@pytest.fixture(scope="module")
def graph():
    found = {module: set() for module in MODULES}
    for path in SOURCES:
        package = module_of(path) if path.suffix == ".pyi" else ""
        found[module_of(path)].update(imported(path.read_text(encoding="utf-8"), package))
    return found


def paper_of(module):
    floor, paper, *_ = *module.split("."), ""
    return paper if floor == "methods" and paper != "shared" else ""


def is_study(module):
    return f"{module}.".startswith(STUDIES_ONLY) or (bool(paper_of(module)) and "study" in module.split("."))


def goes_up(module, target):
    own, other = module.split(".")[0], target.split(".")[0]
    return own != other and FLOORS[other] >= FLOORS[own]


def takes_a_study_into_a_library(module, target):
    return module.startswith("methods.") and is_study(target) and not is_study(module)


def reaches_into_a_paper(module, target):
    """Another paper may use only what the package itself exports, and what is shared may use no paper."""
    if not module.startswith("methods.") or paper_of(target) in ("", paper_of(module)):
        return False
    return not paper_of(module) or target != f"methods.{paper_of(target)}"


@pytest.mark.parametrize("breaks_the_rule", [goes_up, takes_a_study_into_a_library, reaches_into_a_paper])
def test_no_import_breaks_a_rule(breaks_the_rule, graph):
    edges = [(module, target) for module, targets in graph.items() for target in targets]
    assert len(edges) > 2000
    assert [edge for edge in edges if breaks_the_rule(*edge)] == []


@pytest.mark.parametrize(
    ("breaks_the_rule", "module", "source"),
    [
        (goes_up, "sim.deployment", "import hwbed"),
        (goes_up, "sim.deployment", "from hwbed import run"),
        (goes_up, "sim.deployment", "def f():\n from hwbed.emu import quantize"),
        (goes_up, "methods.ace.study", "from hwbed.serving.plan import search"),
        (takes_a_study_into_a_library, "methods.ace.sampler", "from hwbed.methods.ace.study import settings"),
        (takes_a_study_into_a_library, "methods.ace.sampler", "import hwbed.methods.shared.experiment.study"),
        (reaches_into_a_paper, "methods.pearl.rag", "from hwbed.methods.fatigue.index import Preset"),
        (reaches_into_a_paper, "methods.shared.datasets", "from hwbed.methods import fatigue"),
    ],
)
def test_each_rule_catches_a_breach(breaks_the_rule, module, source):
    (target,) = imported(source)
    assert breaks_the_rule(module, target)


def test_there_is_no_import_cycle(graph):
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES


def test_no_package_has_a_name_that_one_of_its_modules_would_replace():
    for path in SOURCES:
        if path.stem == "__init__" and path.suffix == ".py":
            tree = ast.parse(path.read_text(encoding="utf-8"))
            names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
            assert not {f"{module_of(path)}.{name}" for name in names} & MODULES, path


def test_the_tests_mirror_the_source():
    assert set(FLOORS) == set(FOLDERS.values()) - {"hw_profiles", "scenarios"}
    folders = {path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/**/test_*.py")}
    assert [each for each in folders - {Path("released")} if not (ROOT / each).is_dir()] == []
    assert {Path("methods", paper) for paper in map(paper_of, MODULES) if paper} <= folders


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "from hwbed.cli.app import app; app(['--help'], standalone_mode=False)",
            "numba torch pandas matplotlib",
        ),
        ("from hwbed.emu import *", "numba torch transformers matplotlib"),
        (
            "from hwbed import catalog; [catalog.load_study(name) for name in catalog.studies()]",
            "numba torch transformers matplotlib sklearn zuko gymnasium mujoco cma ase h5py pysz zfpy "
            "trimesh diffusers",
        ),
        ("import hwbed.methods.batching.study.crossover.study", "numba simpy"),
    ],
)
def test_heavy_libraries_load_only_when_used(code, absent, tmp_path):
    probe = f"{code}; import sys; print('loaded', *set({absent!r}.split()) & set(sys.modules))"
    done = subprocess.run(
        [sys.executable, "-c", probe], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines()[-1] == "loaded"
