"""Writes docs/api.md from the docstrings of the public names in docs/python.md: `python3 run.py api`.

It reads the source, and imports nothing. A package's `__init__.pyi` says where each of its names is defined.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
INTERNAL = {
    "Deployment": {"cost", "limits"},
    "Run": {"traits", "sampled_steps"},
    "Validation": {"records"},
    "Oracle": {"plan"},
    "Champion": {"controller"},
}
ONLY = {
    "Format": {"name", "block_size", "hadamard_seed", "bits_per_value"},
    **{name: {"__init__", "shape"} for name in ("Simplex", "Ball", "Box", "Spectraplex")},
}
"""These two follow the sentence under the table of public names."""
INTRODUCTION = """# API reference

Every [public name](python.md#the-public-names), with its signature and docstring.
Bad input raises `hwbed.InputError`.
`python3 run.py api` writes this page from the source, and a test fails when it is out of date.
"""


def public_names() -> dict[str, list[str]]:
    table = (DOCS / "python.md").read_text().partition("## The public names")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `([\w.]+)` \|(.*)", table, re.MULTILINE)
    return {module: re.findall(r"`([\w.]+)`", names) for module, names in rows}


def source_of(module: str) -> Path:
    parts = module.split(".")[1:]
    has_own_folder = parts and (ROOT / parts[0] / "__init__.py").exists()
    folder = ROOT.joinpath(*parts) if has_own_folder else ROOT.joinpath("hwbed", *parts)
    return folder / "__init__.pyi" if folder.is_dir() else folder.with_suffix(".py")


def named(body: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt, str]]:
    """Yield each definition's name, statement and docstring. An assignment's is the string after it."""
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node, ast.get_docstring(node) or ""
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            is_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            yield ast.unparse(target), node, inspect.cleandoc(following.value.value) if is_text else ""


def definition(module: str, name: str) -> tuple[Path, ast.stmt, str]:
    inner, _, name = name.rpartition(".")
    path = source_of(f"{module}.{inner}" if inner else module)
    body = ast.parse(path.read_text()).body
    for node in body:
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return definition(f"{module}.{node.module}" if node.level else node.module, name)
    *_, (node, text) = ((node, text) for own, node, text in named(body) if own == name)  # after any overloads
    return path, node, text


def signature(node: ast.stmt) -> str:
    if isinstance(node, ast.ClassDef):
        bases = ", ".join(base for base in map(ast.unparse, node.bases) if not base.startswith("_"))
        return f"class {node.name}({bases})" if bases else f"class {node.name}"
    if not isinstance(node, ast.FunctionDef):
        line = ast.unparse(node).removesuffix(" = field(repr=False)")
        return line if len(line) <= 100 else f"{line.partition(' = ')[0]} = ..."
    result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    decorators = [ast.unparse(each).rpartition(".")[2] for each in node.decorator_list]
    if {"property", "cached_property"} & set(decorators):
        return f"{node.name}:{result.removeprefix(' ->')}"
    start = "@classmethod\n" if "classmethod" in decorators else ""
    parts = list(parameters(node.args))
    listed = ", ".join(parts)
    if len(node.name + listed + result) > 96:
        listed = "".join(f"\n    {part}," for part in parts) + "\n"
    return f"{start}def {node.name}({listed}){result}"


def parameters(given: ast.arguments) -> Iterator[str]:
    def written(argument: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    positional = [*given.posonlyargs, *given.args]
    yield from map(written, positional, [None] * (len(positional) - len(given.defaults)) + given.defaults)
    if given.vararg or given.kwonlyargs:
        yield f"*{ast.unparse(given.vararg)}" if given.vararg else "*"
    yield from map(written, given.kwonlyargs, given.kw_defaults)
    if given.kwarg:
        yield f"**{ast.unparse(given.kwarg)}"


def members(node: ast.ClassDef) -> Iterator[str]:
    found = {name: (member, text) for name, member, text in named(node.body)}
    for name, (member, text) in found.items():
        is_public = name in ("__init__", "__call__") or not (name.startswith("_") or name == "model_config")
        if is_public and name in ONLY.get(node.name, found) and name not in INTERNAL.get(node.name, ()):
            lines = signature(member).splitlines() + [f"    # {line}".rstrip() for line in text.splitlines()]
            yield from (f"    {line}" for line in lines)


def entry(module: str, name: str) -> str:
    path, node, text = definition(module, name)
    if not text:
        raise ValueError(f"{module}.{name} is public, and has no docstring in {path.relative_to(ROOT)}.")
    code = "\n".join([signature(node), *(members(node) if isinstance(node, ast.ClassDef) else ())])
    file = path.relative_to(ROOT).as_posix()
    heading = f"{module.rpartition('.')[2]}.{name}"
    return f"### {heading}\n\n```python\n{code}\n```\n\n{text}\n\nIn [{file}](../{file}).\n"


def page() -> str:
    modules = public_names()
    parts = [INTRODUCTION, "\n".join(f"- [{name}](#{name.replace('.', '')})" for name in modules) + "\n"]
    for module, names in modules.items():
        parts += [f"## {module}\n", *(entry(module, name) for name in names)]
    return "\n".join(parts)


if __name__ == "__main__":
    (DOCS / "api.md").write_text(page(), encoding="utf-8")
