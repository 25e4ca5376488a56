"""The package's modules import one another in one direction."""

import ast
import graphlib
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "python"
MODULES = {
    ".".join(path.relative_to(SOURCES).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCES.glob("isobit/**/*.py*")
    if path.suffix in (".py", ".pyi")
}


def imports_of(path):
    """The package's modules that a file names in an import, inside its functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in MODULES else node.module


def test_no_modules_import_one_another_in_a_circle():
    graph = {name: set(imports_of(path)) & set(MODULES) for name, path in MODULES.items()}
    assert "isobit._planning" in graph["isobit._kernel"]
    graphlib.TopologicalSorter(graph).prepare()
