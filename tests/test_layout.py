"""Imports point one way, as docs/architecture.md lists them, and only families/ knows one model from another."""

import ast
import graphlib
import re

import pytest
import tiny

ROOT = tiny.ROOT
FILES = sorted((ROOT / "qkconvert").rglob("*.py"))
TABLE = (ROOT / "docs" / "architecture.md").read_text().partition("## Layout")[2].partition("\n## ")[0]
ROWS = [re.findall(r"`(\w+)(?:/|\.py)`", line.split("|")[1]) for line in TABLE.splitlines() if line.startswith("| `")]
RANK = {name: rank for rank, names in enumerate(ROWS) for name in names}


def module_of(path):
    return path.relative_to(ROOT).with_suffix("").parts[1:]


def imports(path):
    """The package's own modules that a file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*module_of(path)[: -node.level], *(node.module or "").split("."))
            for name in node.names:
                folder = ROOT.joinpath("qkconvert", *base)
                found = (folder / f"{name.name}.py", folder / name.name / "__init__.py", folder.with_suffix(".py"))
                yield next((file for file in found if file.is_file()), folder / "__init__.py")


@pytest.mark.parametrize("path", [p for p in FILES if not module_of(p)[0].startswith("__")], ids=str)
def test_imports_point_down_the_documented_list(path):
    own = module_of(path)[0]
    others = {module_of(file)[0] for file in imports(path)} - {own, "__init__"}
    assert [other for other in others if RANK[other] <= RANK[own]] == []


def test_there_is_no_cycle():
    graph = {path: set(imports(path)) for path in FILES if module_of(path) != ("__init__",)}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_the_fit_and_the_saved_modeling_files_stand_alone():
    for path in (ROOT / "qkconvert" / "fit").glob("*.py"):
        assert "import transformers" not in path.read_text() and "from transformers" not in path.read_text()
        assert {module_of(file)[0] for file in imports(path)} <= {"fit"}
    for path in (ROOT / "qkconvert" / "modeling").glob("modeling_*.py"):
        assert {module_of(file)[-1].partition("_")[0] for file in imports(path)} <= {"modeling"}


def compared_values(path):
    """Whatever a file compares, or tests the start or end of."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Compare):
            yield from (node.left, *node.comparators)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("startswith", "endswith"):
            yield from (node.func.value, *node.args)


OUTSIDE_FAMILIES = [path for path in FILES if module_of(path)[0] not in ("families", "modeling")]


def test_only_families_tests_a_model_type():
    found = [
        f"{path.name}:{value.lineno}"
        for path in OUTSIDE_FAMILIES
        for value in compared_values(path)
        if "model_type" in ast.unparse(value)
    ]
    assert found == []


def searched_texts(path):
    """The literal texts that a file looks for inside another, or at its start or end."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
            candidates = [node.left]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("startswith", "endswith"):
            candidates = node.args
        else:
            continue
        yield from (value for value in candidates if isinstance(value, ast.Constant | ast.Tuple))


def test_only_families_parses_the_name_of_a_projection_or_a_norm():
    found = [
        f"{path.name}:{text.lineno}"
        for path in OUTSIDE_FAMILIES
        for text in searched_texts(path)
        if re.search(r"_proj\b|_norm\b|self_attn\.", ast.unparse(text))
    ]
    assert found == []
