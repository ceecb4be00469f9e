"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import defaultdict

from tests.paths import ROOT

SOURCE = ROOT / "src" / "anyshard"
TREES = {path.relative_to(SOURCE): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}


def is_private(name):
    is_of_named_tuple = name in ("_replace", "_asdict", "_fields", "_make")
    return name.startswith("_") and not name.endswith("__") and not is_of_named_tuple


def is_own(node):
    return ast.unparse(node.value) in ("self", "cls", "super()")


def private_members(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_own(node):
            yield node.attr
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                yield getattr(member, "name", None) or getattr(getattr(member, "target", None), "id", None)


def test_no_package_reads_the_private_attributes_of_another():
    members = defaultdict(set)
    for path, tree in TREES.items():
        members[path.parent].update(private_members(tree))
    ours, trespasses = set().union(*members.values()), []
    for path, tree in TREES.items():
        if path.parent.name == "_torch":  # which exists to hold the uses of torch's private interface
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and is_private(node.attr) and not is_own(node):
                is_of_transformers = (
                    str(path.parent).startswith(("models", "convert", "hf", "integrations")) and node.attr not in ours
                )
                is_documented = ast.unparse(node.value) in ("aten", "os")
                if node.attr not in members[path.parent] and not is_of_transformers and not is_documented:
                    trespasses.append(f"{path}:{node.lineno} {ast.unparse(node)}")
            elif isinstance(node, ast.ImportFrom) and node.module != "anyshard":
                trespasses += [f"{path}:{node.lineno} {each.name}" for each in node.names if is_private(each.name)]
    assert not trespasses


def test_the_dependencies_are_what_the_source_imports():
    imported = set()
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.Import):
            imported.update(each.name.partition(".")[0] for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module.partition(".")[0])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = project["dependencies"] + extras["serve"] + extras["train"] + extras["gpu"]
    assert {re.match(r"\w+", each)[0] for each in requirements} == imported - sys.stdlib_module_names - {"anyshard"}


def test_transformers_is_imported_only_when_it_is_needed():
    program = "import sys, anyshard.cli; anyshard.quantize; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)
